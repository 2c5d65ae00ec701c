//! The registered-buffer table, through which kernels find where each rank has mapped a peer's
//! memory. It lies in the page that the ranks share.
//!
//! An owner enters an export and [offers](super::reg_offer) it to its peers, each of which writes
//! its own address into the entry. Kernels read the entry as they run, so a graph's replay takes
//! the zero-copy path only while the memory is still registered.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use rcx_kernels::gpu::Imported;
use rcx_kernels::gpu::abi::{REG_ENTRIES, RegEntry, RegRef};

use super::memory::{self, Export};
use super::node_page::{Contents, HostView};
use super::peer_mappings::{self, PeerMapping, Watcher};
use crate::Result;

/// One rank's view of the table.
pub(super) struct RegTable {
    rank: usize,
    page: HostView,
    /// Started with the first mapping.
    watcher: Option<Watcher>,
    own: Vec<Option<Arc<Export>>>,
    last_generation: u32,
    /// The peers' memory and its generation, by owner and entry.
    mapped: HashMap<(usize, usize), (u32, PeerMapping)>,
    /// Mappings that no new kernel will use.
    withdrawn: Vec<PeerMapping>,
    changes_seen: u32,
    endings_seen: u64,
}

impl RegTable {
    pub fn new(rank: u32, page: HostView) -> Self {
        Self {
            rank: rank as usize,
            page,
            watcher: None,
            own: vec![None; REG_ENTRIES],
            last_generation: 0,
            mapped: HashMap::new(),
            withdrawn: Vec::new(),
            changes_seen: 0,
            endings_seen: 0,
        }
    }

    /// Returns the export's start, if it has an entry.
    pub fn find(&self, node_page: &Contents, export: &Arc<Export>) -> Option<RegRef> {
        let is_it = |it: &Option<_>| it.as_ref().is_some_and(|it| Arc::ptr_eq(it, export));
        let index = self.own.iter().position(is_it)?;
        let generation = node_page.entries[self.rank][index].generation.load(Acquire) as u32;
        Some(RegRef { entry: index as u32, generation, offset: 0 })
    }

    /// Gives the export an entry, and returns its start. `None` if the table is full.
    pub fn add(&mut self, node_page: &Contents, export: &Arc<Export>) -> Option<RegRef> {
        let index = self.own.iter().position(Option::is_none).filter(|_| !export.has_ended())?;
        self.last_generation = self.last_generation.checked_add(1)?;
        self.own[index] = Some(Arc::clone(export));
        let (entry, generation) = (&node_page.entries[self.rank][index], self.last_generation);
        enter(entry, self.rank, generation, export.range.start);
        entry.generation.store(generation.into(), Release);
        Some(RegRef { entry: index as u32, generation, offset: 0 })
    }

    /// Keeps later kernels from using what is no longer registered. Peers are told to unmap it only
    /// once no kernel can have given them the address.
    pub fn withdraw(&mut self, node_page: &Contents, is_idle: impl FnOnce() -> bool) {
        let endings = memory::endings();
        if endings == self.endings_seen {
            return;
        }
        let slots = self.own.iter_mut().zip(&node_page.entries[self.rank]);
        let ended =
            Vec::from_iter(slots.filter(|it| it.0.as_ref().is_some_and(|it| it.has_ended())));
        ended.iter().for_each(|(_, entry)| enter(entry, self.rank, 0, 0));
        // A replay that starts after the test below must see those stores.
        fence(SeqCst);
        if !ended.is_empty() && !is_idle() {
            return;
        }
        self.endings_seen = endings;
        for (own, entry) in ended {
            *own = None;
            entry.generation.store(0, Release);
            peer_mappings::announce_change(node_page);
        }
    }

    /// Whether a peer still maps memory of this rank's that is no longer registered.
    pub fn awaits_unmapping(&self, node_page: &Contents) -> bool {
        self.own.iter().zip(&node_page.mappings[self.rank]).any(|(own, mappings)| {
            mappings.load(Acquire) > 0 && own.as_ref().is_none_or(|it| it.has_ended())
        })
    }

    /// Enters this rank's address for a peer's export, and keeps the mapping that it took, if any.
    pub fn accept(
        &mut self,
        node_page: &Contents,
        (owner, index): (usize, usize),
        generation: u32,
        (address, mapping): (u64, Option<Imported>),
    ) -> Result<()> {
        let entry = &node_page.entries[owner][index];
        let mapping = mapping.map(|it| PeerMapping::new(it, &self.page, (owner, index)));
        if mapping.is_some() && self.watcher.is_none() {
            match Watcher::start(&self.page) {
                Ok(watcher) => self.watcher = Some(watcher),
                Err(error) => {
                    self.withdrawn.extend(mapping);
                    return Err(error);
                }
            }
        }
        if entry.generation.load(Acquire) != generation.into() {
            self.withdrawn.extend(mapping);
            return Ok(());
        }
        enter(entry, self.rank, generation, address);
        let earlier = mapping.and_then(|it| self.mapped.insert((owner, index), (generation, it)));
        self.withdrawn.extend(earlier.map(|it| it.1));
        Ok(())
    }

    /// Returns the mappings of what the peers have withdrawn.
    pub fn take_withdrawn(&mut self, node_page: &Contents) -> Vec<PeerMapping> {
        let changes = node_page.changes.load(Acquire);
        if std::mem::replace(&mut self.changes_seen, changes) != changes {
            let gone = self.mapped.extract_if(|&(owner, index), (generation, _)| {
                node_page.entries[owner][index].generation.load(Acquire) != u64::from(*generation)
            });
            self.withdrawn.extend(gone.map(|(_, (_, mapping))| mapping));
        }
        std::mem::take(&mut self.withdrawn)
    }
}

fn enter(entry: &RegEntry, rank: usize, generation: u32, address: u64) {
    for (word, half) in entry.addresses[rank].iter().zip([address as u32, (address >> 32) as u32]) {
        word.store(u64::from(generation) << 32 | u64::from(half), Release);
    }
}
