//! The host buffers that an RDMA adapter may use without a copy.
//!
//! An adapter's registration holds pages, and would go on using them after their address had been
//! freed and used again. rcx learns of the end of its own buffers, so their registrations last. A
//! program may free a buffer without deregistering it, so the adapter gets only the part that a call
//! uses, and only for that call. What the adapters have registered ends with the entry.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::{forks, lock};

/// Registering a buffer for one call takes system calls, which cost more than copying a small one.
const LEAST_FOR_A_CALL: usize = 1 << 20;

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
    /// The program's memory, registered with the communicator at this address. It may have been
    /// freed since, so no adapter gets it.
    Communicator(usize),
    /// The part of such memory that a running call of that communicator uses.
    Call(usize),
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

/// Returns a buffer that holds all of `addresses`, and that this communicator's adapters may use.
pub(crate) fn find(addresses: &Range<usize>, communicator: usize) -> Option<Arc<HostRegion>> {
    find_owned(addresses, &[Owner::Mapping, Owner::Heap, Owner::Call(communicator)])
}

/// Lets adapters use a call's buffer if the program has registered it. The call drops the result
/// before it returns.
pub(crate) fn for_call(
    start: *const u8,
    bytes: usize,
    communicator: usize,
) -> Option<HostRegistration> {
    let addresses = start as usize..(start as usize).saturating_add(bytes);
    let is_wanted = bytes >= LEAST_FOR_A_CALL
        && find_owned(&addresses, &[Owner::Communicator(communicator)]).is_some()
        && find_owned(&addresses, &[Owner::Mapping, Owner::Heap]).is_none();
    is_wanted.then(|| HostRegistration::new(start, bytes, Owner::Call(communicator)))
}

fn find_owned(addresses: &Range<usize>, owners: &[Owner]) -> Option<Arc<HostRegion>> {
    let table = lock(&TABLE);
    let first = addresses.start.saturating_sub(table.longest);
    let near = table.entries.range((first, 0)..=(addresses.start, usize::MAX));
    near.rev().map(|it| it.1).find_map(|it| {
        let is_usable = it.forks == forks() && owners.contains(&it.owner);
        (is_usable && addresses.end <= it.addresses.end).then(|| Arc::clone(it))
    })
}

#[cfg(test)]
mod tests {
    use std::ptr::without_provenance;

    use super::*;

    /// No allocation has addresses from here on.
    const START: usize = 1 << 62;
    const MIB: usize = 1 << 20;

    #[test]
    fn adapters_get_a_programs_buffer_only_during_a_call() {
        let start = without_provenance(START);
        let found = |bytes, communicator| {
            find(&(START..START + bytes), communicator).map(|it| (it.addresses.len(), it.owner))
        };
        assert!(for_call(start, MIB, 1).is_none());
        let _registered = HostRegistration::new(start, 4 * MIB, Owner::Communicator(1));
        assert!(found(MIB, 1).is_none());
        for (bytes, communicator) in [(LEAST_FOR_A_CALL - 1, 1), (4 * MIB + 1, 1), (MIB, 2)] {
            assert!(for_call(start, bytes, communicator).is_none());
        }
        let call = for_call(start, 2 * MIB, 1);
        assert!(found(MIB, 1) == Some((2 * MIB, Owner::Call(1))));
        assert!(found(2 * MIB + 1, 1).is_none() && found(MIB, 2).is_none());
        drop(call);
        assert!(found(MIB, 1).is_none());

        // The program has freed it, and rcx allocates at the same address.
        let _own = HostRegistration::new(start, 2 * MIB, Owner::Heap);
        assert!(for_call(start, MIB, 1).is_none() && found(MIB, 1) == Some((2 * MIB, Owner::Heap)));
    }
}
