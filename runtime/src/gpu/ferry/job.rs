//! Turns a group into jobs for the ferry, and works for the GPUs of one host.

use rcx_algorithms::{Algorithm, Collective, Generator};
use rcx_kernels::gpu::layout::{Message, VECTOR, Work};

use super::Ferry;
use crate::comm::Scheduled;
use crate::gpu::batches::Item;
use crate::gpu::launch::uneven;
use crate::gpu::open::Opened;
use crate::gpu::{messages, work};
use crate::{Call, CollectiveCall, Operation, Reduction, Result, Signature};

/// A smaller allreduce is not worth two more launches.
const FEWEST_ROWS_FOR_RAILS: usize = 32;

/// What the thread does for one launch.
#[derive(Default)]
pub(super) struct Job {
    pub number: u64,
    /// It may run any number of times.
    pub is_captured: bool,
    /// In order.
    pub crossings: Vec<Crossing>,
    /// Beside those.
    pub messages: Vec<Message>,
}

// SAFETY: its addresses are the GPU's, which the thread only passes on to the kernel.
unsafe impl Send for Job {}

pub(super) enum Crossing {
    Collective {
        call: Call,
        signature: Signature,
        algorithm: Algorithm,
        is_on_rail: bool,
    },
    /// The pieces of an `AllToAllV`.
    Uneven(Vec<Message>),
    /// The collective with this number is complete.
    Finished(u64),
}

struct Planner<'a> {
    ferry: &'a mut Ferry,
    opened: &'a Opened,
    is_captured: bool,
    items: Vec<Item>,
    job: Job,
}

impl Ferry {
    /// Hands the thread the jobs, whose launches must follow.
    pub(in crate::gpu) fn items(
        &mut self,
        opened: &Opened,
        calls: &[Scheduled],
        is_captured: bool,
    ) -> Result<Vec<Item>> {
        let own_rank = opened.team[opened.rank as usize];
        let mut planner =
            Planner { ferry: self, opened, is_captured, items: Vec::new(), job: Job::default() };
        let mut beside = Vec::new();
        for scheduled in calls.iter().filter(|it| !it.is_empty()) {
            let Scheduled { call, signature, algorithm } = scheduled;
            match (&call.operation, algorithm) {
                (Operation::Collective(details), Some(algorithm)) => {
                    planner.collective(call, details, *signature, algorithm)
                }
                (Operation::AllToAllV(pieces), _) => {
                    let (saving, mut list, _) = uneven(opened, scheduled, pieces)?;
                    messages::pair_own(&mut list, own_rank)?;
                    saving.into_iter().for_each(|it| planner.push(it));
                    planner
                        .job
                        .crossings
                        .extend([Crossing::Uneven(list), Crossing::Finished(signature.number())]);
                }
                _ => beside.extend(messages::of_call(call, *signature)),
            }
        }
        messages::pair_own(&mut beside, own_rank)?;
        planner.job.messages = beside;
        planner.end_job();
        Ok(planner.items)
    }
}

impl Planner<'_> {
    fn collective(
        &mut self,
        call: &Call,
        details: &CollectiveCall,
        signature: Signature,
        algorithm: &Algorithm,
    ) {
        let crossing = |call, is_on_rail| Crossing::Collective {
            call,
            signature,
            algorithm: algorithm.clone(),
            is_on_rail,
        };
        let Some(count) = self.share(call, details, algorithm) else {
            let finished = Crossing::Finished(signature.number());
            return self.job.crossings.extend([crossing(call.clone(), false), finished]);
        };
        // The host's GPUs reduce a share each, so that only the shares leave them.
        let (ranks, bytes) = (self.opened.team.len(), count * call.data_type.size());
        let share = call.output.wrapping_add(self.opened.rank as usize * bytes);
        let plain = |collective| CollectiveCall {
            reduction: details.reduction.without_scaling(),
            ..CollectiveCall::new(collective)
        };
        let scatter = CollectiveCall { collective: Collective::ReduceScatter, ..*details };
        self.push(self.among_team(
            &Call { output: share, count, ..call.clone() },
            &scatter,
            signature,
        ));

        let operation = Operation::Collective(plain(Collective::AllReduce));
        let of_share = Call { operation, input: share, output: share, count, ..*call };
        self.job.crossings.push(crossing(of_share, true));
        if call.count > ranks * count {
            let (input, output) =
                (call.input.wrapping_add(ranks * bytes), call.output.wrapping_add(ranks * bytes));
            let rest = Call { input, output, count: call.count - ranks * count, ..call.clone() };
            self.job.crossings.push(crossing(rest, false));
        }
        let gather = CollectiveCall::new(Collective::AllGather);
        self.push(self.among_team(
            &Call { input: share, count, ..call.clone() },
            &gather,
            signature,
        ));
    }

    /// The count of each rank's share, if the call takes the rails. All ranks decide alike.
    fn share(&self, call: &Call, details: &CollectiveCall, algorithm: &Algorithm) -> Option<usize> {
        let (ranks, vector) = (self.opened.team.len(), VECTOR as usize);
        let is_hierarchical = matches!(algorithm, Algorithm::Generated(it) if matches!(it.generator, Generator::Hierarchical | Generator::HierarchicalRing));
        let has_last_step = !details.bias.is_null()
            || (details.reduction == Reduction::Avg && call.data_type.is_integer());
        let takes_rails = ranks > 1
            && is_hierarchical
            && details.collective == Collective::AllReduce
            && !has_last_step
            && call.block_bytes()
                >= FEWEST_ROWS_FOR_RAILS * self.opened.geometry.row_bytes() as usize;
        takes_rails.then(|| call.block_bytes() / ranks / vector * vector / call.data_type.size())
    }

    fn among_team(&self, call: &Call, details: &CollectiveCall, signature: Signature) -> Item {
        let geometry = &self.opened.geometry;
        let ends_call = details.collective == Collective::AllGather;
        let mut work =
            Work { ends_call, ..work::describe(call, details, signature, self.ferry.ranks) };
        let footprint = work::footprint(&work, details.collective, geometry.ranks);
        work::shape_one_shot(&mut work, details.collective, false, geometry);
        Item::Work { work, stored: None, footprint }
    }

    fn push(&mut self, item: Item) {
        self.end_job();
        self.items.push(item);
    }

    fn end_job(&mut self) {
        if !self.job.crossings.is_empty() || !self.job.messages.is_empty() {
            let job = Job { is_captured: self.is_captured, ..std::mem::take(&mut self.job) };
            self.items.push(self.ferry.submit(job));
        }
    }
}
