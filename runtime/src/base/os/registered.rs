//! The host buffers that an RDMA adapter may use without a copy.
//!
//! An adapter's registration holds pages, and would go on using them after their address had been
//! freed and used again. So this table has only buffers whose end rcx learns of: its own, and those
//! that the program registers. What the adapters have registered ends with the entry.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::{forks, lock};

static TABLE: Mutex<Table> = Mutex::new(Table { entries: BTreeMap::new(), longest: 0 });

struct Table {
    /// Keyed by the buffer's address and then the entry's, since registrations may overlap.
    entries: BTreeMap<(usize, usize), Arc<HostRegion>>,
    longest: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// A mapping of rcx's own, which forked children do not get.
    Mapping,
    /// rcx's own memory on the heap.
    Heap,
    /// The program's memory, registered with the communicator at this address.
    Communicator(usize),
}

pub(crate) struct HostRegion {
    pub(crate) addresses: Range<usize>,
    pub(crate) owner: Owner,
    /// The adapters' registrations, which only their transport can read.
    pub(crate) pins: Mutex<Vec<Box<dyn Any + Send>>>,
    forks: u32,
}

/// Keeps a host buffer registered. The buffer must outlive it.
pub struct HostRegistration(Arc<HostRegion>);

impl HostRegistration {
    pub(crate) fn new(start: *const u8, bytes: usize, owner: Owner) -> Self {
        let addresses = start as usize..(start as usize).saturating_add(bytes);
        let region = HostRegion { addresses, owner, pins: Mutex::default(), forks: forks() };
        let (this, mut table) = (Self(Arc::new(region)), lock(&TABLE));
        table.longest = table.longest.max(bytes);
        table.entries.insert(this.key(), Arc::clone(&this.0));
        this
    }

    fn key(&self) -> (usize, usize) {
        (self.0.addresses.start, Arc::as_ptr(&self.0) as usize)
    }
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        // A forked child would end its parent's registrations, so it leaves the entry in the table.
        if self.0.forks == forks() {
            lock(&TABLE).entries.remove(&self.key());
        }
    }
}

/// Returns a buffer that holds all of `addresses`, and that this communicator may use.
pub(crate) fn find(addresses: &Range<usize>, communicator: usize) -> Option<Arc<HostRegion>> {
    let table = lock(&TABLE);
    let first = addresses.start.saturating_sub(table.longest);
    let near = table.entries.range((first, 0)..=(addresses.start, usize::MAX));
    near.rev().map(|it| it.1).find_map(|it| {
        let is_usable = it.forks == forks()
            && !matches!(it.owner, Owner::Communicator(other) if other != communicator);
        (is_usable && addresses.end <= it.addresses.end).then(|| Arc::clone(it))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_found_whole_by_its_communicator_until_it_is_deregistered() {
        // No allocation has such low addresses.
        let register = |start, bytes| {
            HostRegistration::new(
                std::ptr::without_provenance(start),
                bytes,
                Owner::Communicator(1),
            )
        };
        let found = |range, communicator| find(&range, communicator).map(|it| it.addresses.clone());
        let (outer, _inner) = (register(100, 900), register(200, 100));
        assert_eq!(found(250..300, 1), Some(200..300));
        assert_eq!(found(250..301, 1), Some(100..1000));
        assert_eq!(
            [found(99..200, 1), found(900..1001, 1), found(250..300, 2)],
            [None, None, None]
        );
        drop(outer);
        assert_eq!(found(250..301, 1), None);
    }
}
