//! The ranks that one thread drives, from init to finalize.

use anyhow::{Context, Result};

use crate::check::{check, fill};
use crate::graph::{Capture, Graph};
use crate::job::{Blocking, Buffers, Job};
use crate::layout::Layout;
use crate::memory::Pool;
use crate::nccl::*;
use crate::options::Grouping;
use crate::rank::Rank;
use crate::report::Report;
use crate::step::Step;

/// The communicators are alive from [`ThreadRanks::init`] to [`ThreadRanks::finalize`].
pub struct ThreadRanks {
    ranks: Vec<Rank>,
    registrations: Vec<(Comm, usize)>,
}

impl ThreadRanks {
    /// Initialises the ranks, from each one's number and pool and an ID for each communicator.
    pub fn init(job: &Job, ids: &[UniqueId], pools: Vec<(usize, Pool)>) -> Result<Self> {
        let blocking = job.blocking;
        let ranks = pools.into_iter();
        let ranks =
            ranks.map(|(number, pool)| Rank { number, pool, communicators: Vec::new(), blocking });
        let mut this = Self { ranks: ranks.collect(), registrations: Vec::new() };
        let config = Config::new(blocking == Blocking::Yes);
        for &id in ids {
            let mut made = vec![Comm::default(); this.ranks.len()];
            let places = made.as_mut_ptr();
            this.on_each_rank(|index, rank| {
                let (ranks, number) = (job.ranks as i32, rank.number as i32);
                rank.pool.select()?;
                // SAFETY: `made` has a place for each rank, and outlives the group.
                rank.accept(unsafe {
                    ncclCommInitRankConfig(places.add(index), ranks, id, number, &config)
                })
            })?;
            this.ranks.iter_mut().zip(made).for_each(|(rank, comm)| rank.communicators.push(comm));
            this.wait()?;
        }
        if job.buffers == Buffers::Registered {
            this.register()?;
        }
        Ok(this)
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
            return self
                .checked(step, |this, layouts| this.make_calls(step, layouts))
                .map(|()| None);
        }
        let captures = self.ranks.iter().map(|it| it.pool.capture()).collect::<Result<Vec<_>>>()?;
        self.make_calls(step, &self.layouts(step))?;
        let graphs = captures.into_iter().map(Capture::end).collect::<Result<Vec<_>>>()?;
        self.replay(step, &graphs).map(|()| Some(graphs))
    }

    pub fn replay(&mut self, step: &Step, graphs: &[Graph]) -> Result<()> {
        self.checked(step, |this, _| {
            this.ranks.iter().zip(graphs).try_for_each(|(rank, it)| rank.pool.replay(it))
        })
    }

    fn layouts(&self, step: &Step) -> Vec<Vec<Layout>> {
        self.ranks.iter().map(|it| step.layouts(it.number)).collect()
    }

    /// Fills the step's buffers, has `start` enqueue its calls, and checks the results.
    fn checked(
        &mut self,
        step: &Step,
        start: impl FnOnce(&Self, &[Vec<Layout>]) -> Result<()>,
    ) -> Result<()> {
        let layouts = self.layouts(step);
        for (rank, layouts) in self.ranks.iter_mut().zip(&layouts) {
            for (call, layout) in step.calls.iter().zip(layouts) {
                fill(&mut rank.pool, call, layout)?;
            }
        }
        start(self, &layouts)?;
        self.ranks.iter().try_for_each(|rank| rank.pool.synchronize())?;
        self.wait()?;
        for (rank, layouts) in self.ranks.iter().zip(&layouts) {
            for (index, (call, layout)) in step.calls.iter().zip(layouts).enumerate() {
                let verdict = check(&rank.pool, call, layout);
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

    fn make_calls(&self, step: &Step, layouts: &[Vec<Layout>]) -> Result<()> {
        let make = |index: usize, call: usize, in_group: bool| {
            let rank = &self.ranks[index];
            // SAFETY: the pool fits every step, and `run` completes the calls before it reads the
            // pool.
            unsafe { rank.make(&step.calls[call], &layouts[index][call], in_group) }
                .with_context(|| format!("rank {}, call {call}", rank.number))
        };
        let (ranks, mut calls) = (0..self.ranks.len(), 0..step.calls.len());
        match step.grouping {
            Grouping::Single | Grouping::Queued => calls.try_for_each(|call| {
                self.on_each_rank(|index, _| make(index, call, ranks.len() > 1))?;
                if ranks.len() > 1 { self.wait() } else { Ok(()) }
            })?,
            // Here each rank makes all its calls in turn. In a nested group, each call is made by
            // all ranks in turn.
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

    pub fn finalize(self) -> Result<()> {
        for &(comm, handle) in &self.registrations {
            // SAFETY: this communicator gave the handle.
            unsafe { ncclCommDeregister(comm, handle) }.finished()?;
        }
        for index in 0..self.ranks[0].communicators.len() {
            self.on_each_rank(|_, rank| {
                // SAFETY: the communicator is alive.
                rank.accept(unsafe { ncclCommFinalize(rank.communicators[index]) })
            })?;
            self.wait()?;
        }
        // SAFETY: each is destroyed once, and `self` ends with them.
        self.communicators().try_for_each(|comm| unsafe { ncclCommDestroy(comm) }.finished())?;
        self.ranks.into_iter().try_for_each(|rank| rank.pool.free())
    }

    /// Does something on each rank, in a group if there are several.
    fn on_each_rank(&self, action: impl Fn(usize, &Rank) -> Result<()>) -> Result<()> {
        let each = || self.ranks.iter().enumerate().try_for_each(|(index, it)| action(index, it));
        if self.ranks.len() > 1 { self.group(each) } else { each() }
    }

    fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        ncclGroupStart().finished()?;
        calls()?;
        // SAFETY: the buffers of the group's calls lie in the pools, which outlive the step.
        self.ranks[0].accept(unsafe { ncclGroupEnd() }).context("the end of a group")
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: this thread's communicators are alive.
        self.communicators().try_for_each(|comm| unsafe { comm.wait() })
    }
}
