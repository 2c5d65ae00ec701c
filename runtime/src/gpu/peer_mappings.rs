//! A rank's mappings of its peers' registered memory. They keep that memory allocated, so the owner
//! must be able to have them unmapped, whatever this rank's program is doing.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use rcx_kernels::gpu::Imported;

use super::freeing;
use super::node_page::{Contents, HostView};
use crate::Result;
use crate::base::os::spawn_thread;

/// It is counted in [`Contents::mappings`] until it has been unmapped.
pub(super) struct PeerMapping {
    imported: Option<Imported>,
    page: HostView,
    /// The owner and its entry.
    place: (usize, usize),
}

impl PeerMapping {
    pub fn new(imported: Imported, page: &HostView, place: (usize, usize)) -> Self {
        let mapping = Self { imported: Some(imported), page: page.clone(), place };
        mapping.count().fetch_add(1, Release);
        mapping
    }

    fn count(&self) -> &AtomicU32 {
        &self.page.contents().mappings[self.place.0][self.place.1]
    }
}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        self.imported = None;
        self.count().fetch_sub(1, Release);
    }
}

/// A thread that sleeps until a rank withdraws an entry, and then has its mappings unmapped. It
/// never calls the driver.
pub(super) struct Watcher {
    page: HostView,
    has_ended: Arc<AtomicBool>,
}

impl Watcher {
    pub fn start(page: &HostView) -> Result<Self> {
        let watcher = Self { page: page.clone(), has_ended: Arc::default() };
        let (page, has_ended) = (page.clone(), Arc::clone(&watcher.has_ended));
        spawn_thread("rcx/unmap", move || {
            let changes = &page.contents().changes;
            loop {
                let seen = changes.load(Acquire);
                if has_ended.load(Acquire) {
                    return;
                }
                freeing::registry().unmap_withdrawn();
                futex(changes, libc::FUTEX_WAIT, seen);
            }
        })?;
        Ok(watcher)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.has_ended.store(true, Release);
        announce_change(self.page.contents());
    }
}

/// Wakes the watchers of all ranks.
pub(super) fn announce_change(page: &Contents) {
    page.changes.fetch_add(1, Release);
    futex(&page.changes, libc::FUTEX_WAKE, i32::MAX as u32);
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32) {
    let no_timeout = ptr::null::<libc::timespec>();
    // SAFETY: the word is borrowed for the call, and waiting or waking at most reads it.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, no_timeout) };
}
