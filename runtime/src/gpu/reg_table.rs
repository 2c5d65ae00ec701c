//! The registered-buffer table, through which ranks map each other's memory for zero-copy calls
//! without a collective registration.
//!
//! An owner publishes an allocation in the page that the ranks share. Each peer maps it at its own
//! next call, and writes its address into the entry. Kernels read the entry as they run, so a call
//! that was enqueued earlier takes the zero-copy path if all have mapped it by then.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use rcx_kernels::gpu::abi::{REG_ENTRIES, RegEntry, RegRef};
use rcx_kernels::gpu::{Gpu, Imported, IpcHandle};

use super::memory::{self, Export};
use super::node_page::Contents;

/// One rank's view of the table.
pub(super) struct RegTable {
    gpu: Gpu,
    rank: usize,
    /// For each rank, whether it is in this process.
    is_here: Vec<bool>,
    own: Vec<Option<Weak<Export>>>,
    last_generation: u32,
    /// By owner and entry: the generation, and the mapping if it took one and the driver gave it.
    mapped: HashMap<(usize, usize), (u64, Option<Imported>)>,
    changes_seen: u64,
    endings_seen: u64,
}

impl RegTable {
    pub fn new(gpu: Gpu, rank: u32, is_here: Vec<bool>) -> Self {
        Self {
            gpu,
            rank: rank as usize,
            is_here,
            own: vec![None; REG_ENTRIES],
            last_generation: 0,
            mapped: HashMap::new(),
            changes_seen: 0,
            endings_seen: 0,
        }
    }

    /// Publishes the export, unless it is published already, and returns its start. `None` if the
    /// table is full.
    pub fn publish(&mut self, node_page: &Contents, export: &Arc<Export>) -> Option<RegRef> {
        let is_it = |it: &Option<Weak<Export>>| {
            it.as_ref().is_some_and(|it| it.as_ptr() == Arc::as_ptr(export))
        };
        let index = self.own.iter().position(is_it).or_else(|| self.add(node_page, export))?;
        let generation = node_page.entries[self.rank][index].generation.load(Relaxed) as u32;
        Some(RegRef { entry: index as u32, generation, offset: 0 })
    }

    fn add(&mut self, node_page: &Contents, export: &Arc<Export>) -> Option<usize> {
        let index = self.own.iter().position(Option::is_none)?;
        self.last_generation = self.last_generation.checked_add(1)?;
        self.own[index] = Some(Arc::downgrade(export));
        let (entry, generation) =
            (&node_page.entries[self.rank][index], self.last_generation.into());
        // A reader that sees any of the new words sees the old generation gone.
        fence(Release);
        entry.start.store(export.allocation.start as u64, Relaxed);
        for (word, bytes) in entry.handle.iter().zip(export.handle.0.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        enter(entry, self.rank, generation, export.allocation.start as u64);
        entry.generation.store(generation, Release);
        node_page.changes.fetch_add(1, Release);
        Some(index)
    }

    /// Withdraws what is no longer registered, unless a kernel may already have given its peers the
    /// address.
    pub fn withdraw(&mut self, node_page: &Contents, is_idle: impl FnOnce() -> bool) {
        let endings = memory::endings();
        if endings == self.endings_seen || !is_idle() {
            return;
        }
        self.endings_seen = endings;
        for (own, entry) in self.own.iter_mut().zip(&node_page.entries[self.rank]) {
            if own.take_if(|it| !it.upgrade().is_some_and(|it| it.is_in_use())).is_some() {
                enter(entry, self.rank, 0, 0);
                entry.generation.store(0, Release);
                node_page.changes.fetch_add(1, Release);
            }
        }
    }

    /// Maps what the peers have published, and returns the mappings of what they have withdrawn.
    pub fn follow_peers(&mut self, node_page: &Contents) -> Vec<Imported> {
        let (changes, mut withdrawn) = (node_page.changes.load(Acquire), Vec::new());
        if std::mem::replace(&mut self.changes_seen, changes) == changes {
            return withdrawn;
        }
        for owner in (0..self.is_here.len()).filter(|&it| it != self.rank) {
            for (index, entry) in node_page.entries[owner].iter().enumerate() {
                let (key, generation) = ((owner, index), entry.generation.load(Acquire));
                if self.mapped.get(&key).map_or(0, |it| it.0) != generation {
                    withdrawn.extend(self.mapped.remove(&key).and_then(|it| it.1));
                    if generation != 0 {
                        self.mapped.insert(key, (generation, self.map(owner, entry, generation)));
                    }
                }
            }
        }
        withdrawn
    }

    /// Without this rank's address in the entry, calls on that memory are staged.
    fn map(&self, owner: usize, entry: &RegEntry, generation: u64) -> Option<Imported> {
        let start = entry.start.load(Relaxed);
        let handle = entry.handle.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        fence(Acquire);
        if entry.generation.load(Relaxed) != generation {
            return None;
        }
        let imported = match self.is_here[owner] {
            true => None,
            false => Some(self.gpu.import(IpcHandle(handle.as_flattened().try_into().ok()?)).ok()?),
        };
        enter(
            entry,
            self.rank,
            generation,
            imported.as_ref().map_or(start, |it| it.as_ptr() as u64),
        );
        imported
    }
}

fn enter(entry: &RegEntry, rank: usize, generation: u64, address: u64) {
    for (word, half) in entry.addresses[rank].iter().zip([address as u32, (address >> 32) as u32]) {
        word.store(generation << 32 | u64::from(half), Release);
    }
}
