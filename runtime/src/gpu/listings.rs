//! How ranks come to map each other's registered memory, with no call that all must make.
//!
//! An owner *lists* an allocation in the commons. Each peer maps it at its own next call, and writes
//! its address into the listing. Kernels read the listing as they run, so a call that was
//! enqueued earlier takes the zero-copy path if all have mapped it by then.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use rcx_kernels::gpu::layout::{LISTINGS, Listed, Listing};
use rcx_kernels::gpu::{Gpu, Imported, IpcHandle};

use super::commons::Contents;
use super::memory::{self, Export};

/// One rank's side.
pub(super) struct Listings {
    gpu: Gpu,
    rank: usize,
    /// For each rank, whether it is in this process.
    is_here: Vec<bool>,
    own: Vec<Option<Weak<Export>>>,
    last_stamp: u32,
    /// By owner and listing: the stamp, and the mapping if it took one and the driver gave it.
    mapped: HashMap<(usize, usize), (u64, Option<Imported>)>,
    changes_seen: u64,
    endings_seen: u64,
}

impl Listings {
    pub fn new(gpu: Gpu, rank: u32, is_here: Vec<bool>) -> Self {
        Self {
            gpu,
            rank: rank as usize,
            is_here,
            own: vec![None; LISTINGS],
            last_stamp: 0,
            mapped: HashMap::new(),
            changes_seen: 0,
            endings_seen: 0,
        }
    }

    /// The start of the export, listed now if it was not. `None` if there is no room.
    pub fn list(&mut self, commons: &Contents, export: &Arc<Export>) -> Option<Listed> {
        let is_it = |it: &Option<Weak<Export>>| {
            it.as_ref().is_some_and(|it| it.as_ptr() == Arc::as_ptr(export))
        };
        let index = self.own.iter().position(is_it).or_else(|| self.add(commons, export))?;
        let stamp = commons.listings[self.rank][index].stamp.load(Relaxed) as u32;
        Some(Listed { listing: index as u32, stamp, offset: 0 })
    }

    fn add(&mut self, commons: &Contents, export: &Arc<Export>) -> Option<usize> {
        let index = self.own.iter().position(Option::is_none)?;
        self.last_stamp = self.last_stamp.checked_add(1)?;
        self.own[index] = Some(Arc::downgrade(export));
        let (listing, stamp) = (&commons.listings[self.rank][index], self.last_stamp.into());
        // A reader that sees any of the new words sees the old stamp gone.
        fence(Release);
        listing.start.store(export.allocation.start as u64, Relaxed);
        for (word, bytes) in listing.handle.iter().zip(export.handle.0.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        enter(listing, self.rank, stamp, export.allocation.start as u64);
        listing.stamp.store(stamp, Release);
        commons.changes.fetch_add(1, Release);
        Some(index)
    }

    /// Withdraws what is no longer registered, unless a kernel may already have offered it.
    pub fn withdraw(&mut self, commons: &Contents, is_idle: impl FnOnce() -> bool) {
        let endings = memory::endings();
        if endings == self.endings_seen || !is_idle() {
            return;
        }
        self.endings_seen = endings;
        for (own, listing) in self.own.iter_mut().zip(&commons.listings[self.rank]) {
            if own.take_if(|it| !it.upgrade().is_some_and(|it| it.is_in_use())).is_some() {
                enter(listing, self.rank, 0, 0);
                listing.stamp.store(0, Release);
                commons.changes.fetch_add(1, Release);
            }
        }
    }

    /// Maps what the peers have listed, and returns the mappings of what they have withdrawn.
    pub fn follow_peers(&mut self, commons: &Contents) -> Vec<Imported> {
        let (changes, mut withdrawn) = (commons.changes.load(Acquire), Vec::new());
        if std::mem::replace(&mut self.changes_seen, changes) == changes {
            return withdrawn;
        }
        for owner in (0..self.is_here.len()).filter(|&it| it != self.rank) {
            for (index, listing) in commons.listings[owner].iter().enumerate() {
                let (key, stamp) = ((owner, index), listing.stamp.load(Acquire));
                if self.mapped.get(&key).map_or(0, |it| it.0) != stamp {
                    withdrawn.extend(self.mapped.remove(&key).and_then(|it| it.1));
                    if stamp != 0 {
                        self.mapped.insert(key, (stamp, self.map(owner, listing, stamp)));
                    }
                }
            }
        }
        withdrawn
    }

    /// Without this rank's address in the listing, calls on that memory are staged.
    fn map(&self, owner: usize, listing: &Listing, stamp: u64) -> Option<Imported> {
        let start = listing.start.load(Relaxed);
        let handle = listing.handle.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        fence(Acquire);
        if listing.stamp.load(Relaxed) != stamp {
            return None;
        }
        let imported = match self.is_here[owner] {
            true => None,
            false => Some(self.gpu.import(IpcHandle(handle.as_flattened().try_into().ok()?)).ok()?),
        };
        enter(listing, self.rank, stamp, imported.as_ref().map_or(start, |it| it.as_ptr() as u64));
        imported
    }
}

fn enter(listing: &Listing, rank: usize, stamp: u64, address: u64) {
    for (word, half) in listing.addresses[rank].iter().zip([address as u32, (address >> 32) as u32])
    {
        word.store(stamp << 32 | u64::from(half), Release);
    }
}
