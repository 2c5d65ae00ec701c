//! Writes a generator's schedule as a file, with every attribute that RCCL's loader requires.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;

use super::header::blocks_per_loop;
use super::spread::spread;
use crate::generate::Task;
use crate::schedule::{reach, steps};
use crate::{
    Action, Buffer, Generated, Generator, NodeMap, PeerChannel, Place, Protocol, Schedule,
    Sequence, Step,
};

/// A generated file that has not been saved yet. It displays as its XML.
pub struct Draft {
    name: String,
    schedule: Schedule,
    bytes: RangeInclusive<u64>,
}

impl Draft {
    pub fn new(generated: &Generated, nodes: &NodeMap) -> Self {
        let task = Task::new(generated.collective, nodes, generated.root);
        Self::for_task(generated.generator, &task, generated.protocol)
    }

    /// Limits the file to calls whose larger buffer has one of these sizes.
    pub fn for_sizes(self, bytes: RangeInclusive<u64>) -> Self {
        let (collective, ranks) = (self.schedule.collective, self.schedule.ranks());
        let blocks = collective.map_or(1, |it| it.blocks(ranks));
        let scale = u64::from(blocks / blocks_per_loop(collective, ranks));
        let most = if *bytes.end() == u64::MAX { u64::MAX } else { (bytes.end() / scale).max(1) };
        Self { bytes: bytes.start().div_ceil(scale)..=most, ..self }
    }

    pub(crate) fn for_task(generator: Generator, task: &Task, protocol: Protocol) -> Self {
        let serial = generator.schedule(task, protocol);
        let sequences = (0..).zip(&serial.plans).map(|(rank, plan)| {
            spread(
                &plan.sequences[0].steps,
                serial.addresses(rank, true),
                plan.shape.scratch_chunks,
            )
        });
        Self {
            name: format!("{generator}_{}", task.collective),
            schedule: Schedule::measured(
                serial.collective,
                serial.root,
                serial.shape(),
                sequences.collect(),
            ),
            bytes: 0..=u64::MAX,
        }
    }

    fn write_rank(
        &self,
        out: &mut fmt::Formatter<'_>,
        rank: u32,
        sequences: &[Sequence],
    ) -> fmt::Result {
        let [input, output] =
            [Buffer::Input, Buffer::Output].map(|buffer| self.schedule.chunks_in(rank, buffer));
        let scratch = reach(sequences, Buffer::Scratch);
        writeln!(
            out,
            r#" <gpu id="{rank}" i_chunks="{input}" o_chunks="{output}" s_chunks="{scratch}">"#
        )?;
        let awaited: HashSet<_> = steps(sequences)
            .filter_map(|step| step.after)
            .map(|it| (it.sequence, it.step))
            .collect();
        for (id, sequence) in (0..).zip(sequences) {
            let to = sequence.steps.iter().find_map(|step| step.action.sends_to());
            let from = sequence.steps.iter().find_map(|step| step.action.receives_from());
            let [send, recv] = [to, from].map(|end| or_unset(end.map(|it| it.peer)));
            let chan = to.or(from).map_or(0, |end| end.channel);
            writeln!(out, r#"  <tb id="{id}" send="{send}" recv="{recv}" chan="{chan}">"#)?;
            for (index, step) in (0..).zip(&sequence.steps) {
                write_step(out, index, step, awaited.contains(&(id, index)))?;
            }
            writeln!(out, "  </tb>")?;
        }
        writeln!(out, " </gpu>")
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (schedule, shape) = (&self.schedule, self.schedule.shape());
        let peers = schedule.plans.iter().flat_map(|plan| steps(&plan.sequences));
        let channels =
            peers.filter_map(|step| step.action.sends_to().map(|it: PeerChannel| it.channel));
        writeln!(
            out,
            concat!(
                r#"<algo name="{}" proto="{}" nchannels="{}" nchunksperloop="{}" ngpus="{}" "#,
                r#"coll="{}" inplace="1" outofplace="1" minBytes="{}" maxBytes="{}">"#
            ),
            self.name,
            shape.protocol.name(),
            channels.max().unwrap_or(0) + 1,
            shape.chunks_per_block * blocks_per_loop(schedule.collective, schedule.ranks()),
            schedule.ranks(),
            schedule.collective.map_or("custom", |collective| collective.name()),
            self.bytes.start(),
            if *self.bytes.end() == u64::MAX { 0 } else { *self.bytes.end() },
        )?;
        for (rank, plan) in (0..).zip(&schedule.plans) {
            self.write_rank(out, rank, &plan.sequences)?;
        }
        writeln!(out, "</algo>")
    }
}

fn write_step(out: &mut fmt::Formatter<'_>, index: u32, step: &Step, awaited: bool) -> fmt::Result {
    let operand = |place: Option<Place>| {
        let buffer = ["i", "o", "s"][place.map_or(0, |it| it.buffer as usize)];
        (buffer, or_unset(place.map(|it| it.chunk)))
    };
    let (source, target) = (operand(step.action.source()), operand(step.action.target()));
    writeln!(
        out,
        concat!(
            r#"   <step s="{}" type="{}" srcbuf="{}" srcoff="{}" dstbuf="{}" dstoff="{}" cnt="{}" "#,
            r#"depid="{}" deps="{}" hasdep="{}"/>"#
        ),
        index,
        step.action.msccl_type(),
        source.0,
        source.1,
        target.0,
        target.1,
        step.chunks,
        or_unset(step.after.map(|it| it.sequence)),
        or_unset(step.after.map(|it| it.step)),
        u8::from(awaited),
    )
}

fn or_unset(number: Option<u32>) -> i64 {
    number.map_or(-1, i64::from)
}

impl Action {
    /// Returns the step's `type` attribute in a file.
    pub fn msccl_type(&self) -> &'static str {
        match self {
            Self::Wait => "nop",
            Self::Copy { .. } => "cpy",
            Self::Reduce { .. } => "re",
            Self::Send { .. } => "s",
            Self::Receive { operand: None, forward: None, .. } => "r",
            Self::Receive { operand: None, .. } => "rcs",
            Self::Receive { forward: None, .. } => "rrc",
            Self::Receive { target: None, .. } => "rrs",
            Self::Receive { .. } => "rrcs",
        }
    }
}
