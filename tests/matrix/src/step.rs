//! Divides a job's calls into steps. A step fills its buffers, makes its calls, and checks the
//! results.

use std::fmt;

use fastrand::Rng;

use crate::call::{Call, Collective, Data, Op, Placement, spelled};
use crate::job::Job;
use crate::layout::Layout;
use crate::options::{CallAxes, Grouping, Options, Size, or_all};
use crate::sampler::Sampler;

pub struct Step {
    pub number: usize,
    pub grouping: Grouping,
    pub calls: Vec<Call>,
}

impl Step {
    /// Returns the job's steps. The supervisor and every rank derive the same ones from the flags.
    pub fn all(options: &Options, job: &Job) -> Vec<Self> {
        let cases = Sampler::cases(options.calls, job.seed, |it| call(&options.call, job, it));
        let mut remaining = cases.into_iter().flatten().peekable();
        let mut random = Rng::with_seed(!job.seed);
        let groupings = or_all(&options.call.grouping);
        let mut steps = Vec::new();
        while remaining.peek().is_some() {
            let grouping = groupings[random.usize(..groupings.len())];
            let length = if grouping == Grouping::Single { 1 } else { random.usize(2..=5) };
            let mut calls: Vec<Call> = remaining.by_ref().take(length).collect();
            // Outside a group, only a stream's order keeps calls from waiting for each other.
            if matches!(grouping, Grouping::Grouped | Grouping::Nested) {
                calls.iter_mut().for_each(|call| call.stream = random.usize(..2));
            }
            steps.push(Self { number: steps.len(), grouping, calls });
        }
        steps.retain(|step| options.only_step.is_none_or(|only| only == step.number));
        steps
    }

    pub fn is_inexact(&self) -> bool {
        self.calls.iter().any(|call| call.data == Data::Inexact)
    }

    /// Returns a layout for each call, side by side in the rank's pool.
    pub fn layouts(&self, rank: usize) -> Vec<Layout> {
        let mut layouts: Vec<Layout> = Vec::new();
        for call in &self.calls {
            layouts.push(Layout::new(call, rank, layouts.last().map_or(0, |it| it.end)));
        }
        layouts
    }
}

/// Returns the size of a pool in which each of the steps fits.
pub fn pool_bytes(steps: &[Step], rank: usize) -> usize {
    steps.iter().flat_map(|step| step.layouts(rank)).map(|layout| layout.end).max().unwrap_or(0)
}

/// Returns `None` where the choices make no valid call, such as an AllToAll in place.
fn call(axes: &CallAxes, job: &Job, sampler: &mut Sampler) -> Option<Call> {
    let ranks = job.ranks;
    let collective = sampler.pick_weighted("collective", or_all(&axes.collective), |it| match it {
        Collective::AllReduce => 6,
        Collective::Reduce | Collective::ReduceScatter => 2,
        _ => 1,
    });
    let mut placements: Vec<Placement> = or_all(&axes.placement).into();
    placements.retain(|&placement| collective.allows(placement));
    if placements.is_empty() || collective == Collective::Pair && ranks == 1 {
        return None;
    }
    let element = sampler.pick("type", or_all(&axes.element));
    let op = if collective.reduces() { sampler.pick("op", or_all(&axes.op)) } else { Op::Sum };
    let rounds = collective.reduces()
        && element.float().is_some()
        && !matches!(op, Op::Prod | Op::Max | Op::Min);
    let (input_blocks, output_blocks) = collective.blocks(ranks);
    let count = if axes.count.is_empty() {
        let size = sampler.pick_weighted("size", &axes.size, |it| match it {
            Size::Small | Size::Ragged => 3,
            Size::Even => 2,
            _ => 1,
        });
        count(size, element.size(), input_blocks.max(output_blocks), &mut sampler.random)
    } else {
        sampler.pick("count", &axes.count)
    };
    Some(Call {
        collective,
        element,
        op,
        data: if rounds { sampler.pick("data", or_all(&axes.data)) } else { Data::Exact },
        count,
        ranks,
        root: sampler.random.usize(..ranks),
        placement: sampler.pick("placement", &placements),
        alignment: sampler.pick("alignment", or_all(&axes.alignment)),
        communicator: sampler.random.usize(..job.communicators),
        stream: 0,
        salt: sampler.random.u64(..),
    })
}

/// Draws a count. Sizes in bytes are those of the larger buffer, which has `blocks` blocks.
fn count(size: Size, element_size: usize, blocks: usize, random: &mut Rng) -> usize {
    let of_bytes = |bytes: usize, blocks: usize| bytes.div_ceil(element_size * blocks);
    match size {
        Size::Zero => 0,
        Size::One => 1,
        Size::Small => random.usize(2..=64),
        Size::Ragged => of_bytes(2f64.powf(8.0 + 10.0 * random.f64()) as usize, blocks),
        Size::Even => of_bytes(1 << random.u32(8..=20), blocks.next_power_of_two()),
        Size::Passes => of_bytes(random.usize(1 << 20..5 << 20), blocks),
        Size::Large => of_bytes(random.usize(40 << 20..80 << 20), blocks),
        Size::Huge => (1 << 31) + random.usize(1..4096),
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "step {}, {}:", self.number, spelled(&self.grouping))?;
        let mut calls = self.calls.iter().enumerate();
        calls.try_for_each(|(index, call)| write!(formatter, "\n  call {index}: {call}"))
    }
}
