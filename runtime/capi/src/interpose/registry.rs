//! Finds the record of a communicator from the handle that the vendor's library gave it. The hooks
//! are its only callers.

use std::collections::BTreeMap;
use std::io::IoSliceMut;
use std::sync::{Mutex, MutexGuard};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{Pid, gettid};
use rcx_runtime::raw::lock;

use super::communicator::{Describe, InterposedComm};

/// An `ncclComm_t`, or a pointer to one.
pub(super) type Address = usize;

pub(super) struct Registry {
    pub(super) describe: Option<Describe>,
    known: BTreeMap<Address, Box<InterposedComm>>,
    /// Communicators without a handle yet, by the pointer at which it will appear. A grouped or
    /// non-blocking split stores its handle after the call has returned.
    awaiting_handle: BTreeMap<Address, Box<InterposedComm>>,
    /// The inits in groups that are still open: the thread, the output pointer, and the handle or
    /// 0.
    in_open_groups: Vec<(Pid, Address, Address)>,
}

pub(super) fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
        describe: None,
        known: BTreeMap::new(),
        awaiting_handle: BTreeMap::new(),
        in_open_groups: Vec::new(),
    });
    lock(&REGISTRY)
}

impl Registry {
    pub(super) fn add(
        &mut self,
        record: Box<InterposedComm>,
        out_pointer: Address,
        handle: Address,
    ) {
        match handle {
            0 => self.awaiting_handle.insert(out_pointer, record),
            _ => self.known.insert(handle, record),
        };
        self.in_open_groups.push((gettid(), out_pointer, handle));
    }

    /// Ends the calling thread's grouped inits. Unless the group `has_succeeded`, they may have
    /// failed or still be running, so the library is not asked about them.
    pub(super) fn end_grouped_inits(&mut self, has_succeeded: bool) {
        if self.in_open_groups.is_empty() {
            return;
        }
        let thread = gettid();
        let own: Vec<_> = self.in_open_groups.extract_if(.., |it| it.0 == thread).collect();
        for (_, out_pointer, handle) in own.into_iter().filter(|_| has_succeeded) {
            self.in_use(if handle == 0 { read(out_pointer) } else { handle });
        }
    }

    pub(super) fn get(&mut self, handle: Address) -> Option<&mut InterposedComm> {
        if !self.awaiting_handle.is_empty() && !self.known.contains_key(&handle) {
            self.collect_handles();
        }
        self.known.get_mut(&handle).map(Box::as_mut)
    }

    /// Returns the record for a handle that is known to be valid, or `None` until its init has
    /// ended.
    pub(super) fn in_use(&mut self, handle: Address) -> Option<&mut InterposedComm> {
        let describe = self.describe?;
        let record = self.get(handle)?;
        record.become_ready(handle, describe).then_some(record)
    }

    /// Notes that the communicator has no work in progress, so its splits have stored their
    /// handles.
    pub(super) fn polled(&mut self, handle: Address) {
        self.collect_handles();
        if self.in_open_groups.iter().all(|it| it.2 != handle) {
            self.in_use(handle);
        }
    }

    pub(super) fn remove(&mut self, handle: Address) -> Option<Box<InterposedComm>> {
        self.known.remove(&handle)
    }

    /// Reads the handles that have appeared. The program may have reused a pointer's memory by now,
    /// so a value read there is only compared with the handles that the program passes.
    fn collect_handles(&mut self) {
        for (out_pointer, record) in std::mem::take(&mut self.awaiting_handle) {
            match read(out_pointer) {
                0 => _ = self.awaiting_handle.insert(out_pointer, record),
                handle => _ = self.known.entry(handle).or_insert(record),
            }
        }
    }
}

/// Reads a handle through the kernel, so that unmapped memory gives 0 and no fault.
fn read(out_pointer: Address) -> Address {
    let mut bytes = [0; size_of::<Address>()];
    let from = RemoteIoVec { base: out_pointer, len: bytes.len() };
    let _ = process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut bytes)], &[from]);
    Address::from_ne_bytes(bytes)
}
