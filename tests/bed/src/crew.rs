//! The ranks that one thread drives, from init to their end.

use anyhow::{Context, Result};

use crate::arena::Arena;
use crate::check::{check, fill};
use crate::graph::{Capture, Graph};
use crate::memory::Pool;
use crate::nccl::*;
use crate::options::Grouping;
use crate::rank::Rank;
use crate::report::Report;
use crate::step::Step;
use crate::world::{Blocking, Buffers, World};

/// Its communicators are alive from [`Crew::join`] to [`Crew::leave`].
pub struct Crew {
    ranks: Vec<Rank>,
    registrations: Vec<(Comm, usize)>,
}

impl Crew {
    /// Takes each rank's number and pool, and an ID for each communicator.
    pub fn join(world: &World, ids: &[UniqueId], pools: Vec<(usize, Pool)>) -> Result<Self> {
        let blocking = world.blocking;
        let ranks = pools.into_iter();
        let ranks =
            ranks.map(|(number, pool)| Rank { number, pool, communicators: Vec::new(), blocking });
        let mut crew = Self { ranks: ranks.collect(), registrations: Vec::new() };
        let config = Config::new(blocking == Blocking::Yes);
        for &id in ids {
            let mut made = vec![Comm::default(); crew.ranks.len()];
            let places = made.as_mut_ptr();
            crew.together(|index, rank| {
                let (ranks, number) = (world.ranks as i32, rank.number as i32);
                rank.pool.select()?;
                // SAFETY: `made` has a place for each rank, and outlives the group.
                rank.accept(unsafe {
                    ncclCommInitRankConfig(places.add(index), ranks, id, number, &config)
                })
            })?;
            crew.ranks.iter_mut().zip(made).for_each(|(rank, comm)| rank.communicators.push(comm));
            crew.wait()?;
        }
        if world.buffers == Buffers::Registered {
            crew.register()?;
        }
        Ok(crew)
    }

    fn register(&mut self) -> Result<()> {
        for Rank { pool, communicators, .. } in &self.ranks {
            for &comm in communicators {
                let mut handle = 0;
                // SAFETY: the pool is freed only after it is deregistered.
                unsafe { ncclCommRegister(comm, pool.at(0), pool.bytes(), &mut handle) }
                    .finished()?;
                self.registrations.push((comm, handle));
            }
        }
        Ok(())
    }

    pub fn communicators(&self) -> impl Iterator<Item = Comm> {
        self.ranks.iter().flat_map(|rank| &rank.communicators).copied()
    }

    /// Returns each rank's graph, if the step `is_captured`.
    pub fn run(&mut self, step: &Step, is_captured: bool) -> Result<Option<Vec<Graph>>> {
        if !is_captured {
            return self.checked(step, |crew, arenas| crew.make_calls(step, arenas)).map(|()| None);
        }
        let captures = self.ranks.iter().map(|it| it.pool.capture()).collect::<Result<Vec<_>>>()?;
        self.make_calls(step, &self.arenas(step))?;
        let graphs = captures.into_iter().map(Capture::end).collect::<Result<Vec<_>>>()?;
        self.replay(step, &graphs).map(|()| Some(graphs))
    }

    pub fn replay(&mut self, step: &Step, graphs: &[Graph]) -> Result<()> {
        self.checked(step, |crew, _| {
            crew.ranks.iter().zip(graphs).try_for_each(|(rank, it)| rank.pool.replay(it))
        })
    }

    fn arenas(&self, step: &Step) -> Vec<Vec<Arena>> {
        self.ranks.iter().map(|it| step.arenas(it.number)).collect()
    }

    /// Fills the step's buffers, has `start` enqueue its calls, and checks the results.
    fn checked(
        &mut self,
        step: &Step,
        start: impl FnOnce(&Self, &[Vec<Arena>]) -> Result<()>,
    ) -> Result<()> {
        let arenas = self.arenas(step);
        for (rank, arenas) in self.ranks.iter_mut().zip(&arenas) {
            for (call, arena) in step.calls.iter().zip(arenas) {
                fill(&mut rank.pool, call, arena)?;
            }
        }
        start(self, &arenas)?;
        self.ranks.iter().try_for_each(|rank| rank.pool.synchronize())?;
        self.wait()?;
        for (rank, arenas) in self.ranks.iter().zip(&arenas) {
            for (index, (call, arena)) in step.calls.iter().zip(arenas).enumerate() {
                let verdict = check(&rank.pool, call, arena);
                let rank = rank.number;
                if let Some(digest) =
                    verdict.with_context(|| format!("rank {rank}, call {index}"))?
                {
                    Report::Digest { step: step.number, call: index, rank, digest }.send();
                }
            }
        }
        Ok(())
    }

    fn make_calls(&self, step: &Step, arenas: &[Vec<Arena>]) -> Result<()> {
        let make = |index: usize, call: usize, in_group: bool| {
            let rank = &self.ranks[index];
            // SAFETY: the pool fits every step, and `run` completes the calls before it looks.
            unsafe { rank.make(&step.calls[call], &arenas[index][call], in_group) }
                .with_context(|| format!("rank {}, call {call}", rank.number))
        };
        let (ranks, mut calls) = (0..self.ranks.len(), 0..step.calls.len());
        match step.grouping {
            Grouping::Single | Grouping::Queued => calls.try_for_each(|call| {
                self.together(|index, _| make(index, call, ranks.len() > 1))?;
                if ranks.len() > 1 { self.wait() } else { Ok(()) }
            })?,
            // One rank's calls all come before the next rank's, and the other way round below.
            Grouping::Grouped => self.group(|| {
                ranks
                    .clone()
                    .try_for_each(|it| calls.clone().try_for_each(|call| make(it, call, true)))
            })?,
            Grouping::Nested => self.group(|| {
                calls.try_for_each(|call| {
                    self.group(|| ranks.clone().try_for_each(|it| make(it, call, true)))
                })
            })?,
        }
        self.wait()
    }

    pub fn leave(self) -> Result<()> {
        for &(comm, handle) in &self.registrations {
            // SAFETY: this communicator gave the handle.
            unsafe { ncclCommDeregister(comm, handle) }.finished()?;
        }
        for index in 0..self.ranks[0].communicators.len() {
            self.together(|_, rank| {
                // SAFETY: the communicator is alive.
                rank.accept(unsafe { ncclCommFinalize(rank.communicators[index]) })
            })?;
            self.wait()?;
        }
        // SAFETY: each is destroyed once, and the crew ends with them.
        self.communicators().try_for_each(|comm| unsafe { ncclCommDestroy(comm) }.finished())?;
        self.ranks.into_iter().try_for_each(|rank| rank.pool.free())
    }

    /// Does something on each rank, in a group if there are several.
    fn together(&self, action: impl Fn(usize, &Rank) -> Result<()>) -> Result<()> {
        let each = || self.ranks.iter().enumerate().try_for_each(|(index, it)| action(index, it));
        if self.ranks.len() > 1 { self.group(each) } else { each() }
    }

    fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        ncclGroupStart().finished()?;
        calls()?;
        // SAFETY: those who made the calls vouched for their buffers.
        self.ranks[0].accept(unsafe { ncclGroupEnd() }).context("the end of a group")
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the crew's communicators are alive.
        self.communicators().try_for_each(|comm| unsafe { comm.wait() })
    }
}
