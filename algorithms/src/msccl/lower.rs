//! Lowers a parsed file to plans that the executors can run on the buffers that callers really
//! have. The verifier then proves those plans.

use super::header::blocks_per_loop;
use super::parse::{Document, Gpu};
use crate::error::{Defect, Fault};
use crate::schedule::{reach, steps};
use crate::{
    Action, Buffer, Collective, Dependency, Place, Schedule, Sequence, Shape, Step, limits,
};

impl Document {
    /// Returns the ranks to try as the root, since no file names it. The likeliest comes first: the
    /// rank that data flows from, or to.
    pub fn possible_roots(&self) -> Vec<u32> {
        let Some(collective) = self.header.collective.filter(|it| it.has_root()) else {
            return vec![0];
        };
        let against_the_flow = |step: &&Step| match collective.has_output(false) {
            true => step.action.receives_from().is_some(),
            false => step.action.sends_to().is_some(),
        };
        let mut roots: Vec<u32> = (0..self.header.ranks).collect();
        roots.sort_by_cached_key(|&rank| {
            let steps = steps(&self.ranks[rank as usize].sequences);
            steps.filter(against_the_flow).map(|step| step.chunks).sum::<u32>()
        });
        roots
    }

    /// Returns the schedule, not yet proven and with a depth of 1.
    pub fn lower(&self, root: u32) -> Result<Schedule, Fault> {
        let header = &self.header;
        let per_block = self.chunks_per_block(root);
        let mut ranks = Vec::new();
        let mut chunks = 0;
        for (rank, gpu) in (0..).zip(&self.ranks) {
            let sizes = match header.collective {
                Some(it) => [it.input_blocks(header.ranks), it.output_blocks(header.ranks)]
                    .map(|blocks| blocks * per_block),
                None => [0, 1].map(|buffer| gpu.declared[buffer].max(per_block)),
            };
            limits::check(sizes[0].max(sizes[1]).into(), limits::CHUNKS_PER_BUFFER, "chunks")?;
            let mut sequences = gpu.sequences.clone();
            prepend(&mut sequences, gpu.copies.clone());
            check_bounds(rank, &sequences, [sizes[0], sizes[1], gpu.declared[2]])?;
            if let Some(collective) = header.collective.filter(|it| it.has_root() && rank != root) {
                let own_block = rank * per_block;
                replace_absent_buffer(
                    &mut sequences,
                    collective,
                    !header.out_of_place,
                    sizes,
                    own_block,
                );
            }
            chunks += u64::from(sizes[0] + sizes[1]);
            ranks.push(sequences);
        }
        let shape = Shape {
            chunks_per_block: per_block,
            scratch_chunks: 0,
            widest_message: 1,
            depth: 1,
            most_sequences: 1,
            most_incoming: 1,
            most_channels: 1,
            most_messages: 1,
            in_place: header.in_place,
            out_of_place: header.out_of_place,
            protocol: header.protocol,
        };
        let schedule = Schedule::measured(header.collective, root, shape, ranks);
        chunks += u64::from(schedule.shape().scratch_chunks) * u64::from(header.ranks);
        limits::check(chunks, limits::CHUNKS, "chunks in the buffers of all ranks")?;
        Ok(schedule)
    }

    /// Returns the chunks in a block. For a gather or a scatter, RCCL counts one block in
    /// `nchunksperloop`, and msccl-tools counts all.
    fn chunks_per_block(&self, root: u32) -> u32 {
        let (header, chunks) = (&self.header, self.header.chunks_per_loop);
        let single_block = match header.collective {
            Some(Collective::Gather) => Buffer::Input,
            Some(Collective::Scatter) => Buffer::Output,
            collective => return chunks / blocks_per_loop(collective, header.ranks),
        };
        let Gpu { declared, sequences, .. } = &self.ranks[((root + 1) % header.ranks) as usize];
        let block = declared[single_block as usize].max(reach(sequences, single_block));
        if block * header.ranks == chunks { block } else { chunks }
    }
}

/// Checks the steps against the sizes that the file declares, before any buffer is replaced.
fn check_bounds(rank: u32, sequences: &[Sequence], sizes: [u32; 3]) -> Result<(), Fault> {
    for (sequence, Sequence { steps }) in sequences.iter().enumerate() {
        for (index, step) in steps.iter().enumerate() {
            let size_of = |place: &Place| sizes[place.buffer as usize];
            if let Some(place) =
                step.action.places().find(|it| it.chunk + step.chunks > size_of(it))
            {
                return Err(Defect::Malformed.because(format!(
                    "rank {rank}, thread block {sequence}, step {index} uses {}, but that buffer has \
                     {} chunks",
                    place.plus(step.chunks - 1),
                    size_of(&place)
                )));
            }
        }
    }
    Ok(())
}

/// Adds a sequence that runs before all others. It gets the last number, so the file's numbers
/// stay.
fn prepend(sequences: &mut Vec<Sequence>, steps: Vec<Step>) {
    let Some(last) = steps.len().checked_sub(1) else { return };
    let done = Dependency { sequence: sequences.len() as u32, step: last as u32 };
    // A sequence that starts by waiting for another already runs after that one's first step.
    for first in sequences.iter_mut().filter_map(|sequence| sequence.steps.first_mut()) {
        first.after.get_or_insert(done);
    }
    sequences.push(Sequence { steps });
}

/// Adds a sequence that runs `step` after all others.
fn append(sequences: &mut Vec<Sequence>, step: Step) {
    let waits = (0..).zip(sequences.iter()).filter_map(|(sequence, Sequence { steps })| {
        let after = Some(Dependency { sequence, step: steps.len().checked_sub(1)? as u32 });
        Some(Step { action: Action::Wait, chunks: 0, after })
    });
    sequences.push(Sequence { steps: waits.chain([step]).collect() });
}

/// Moves a non-root rank's absent buffer to scratch. A file may use both buffers on every rank, but
/// only the root's caller has both. In place the two are one memory, so they move together.
fn replace_absent_buffer(
    sequences: &mut Vec<Sequence>,
    collective: Collective,
    in_place: bool,
    sizes: [u32; 2],
    own_block: u32,
) {
    let (present, absent) = match collective.has_input(false) {
        true => (Buffer::Input, Buffer::Output),
        false => (Buffer::Output, Buffer::Input),
    };
    let writes_input = steps(sequences)
        .any(|step| step.action.target().is_some_and(|it| it.buffer == Buffer::Input));
    if reach(sequences, absent) == 0 && !writes_input {
        return;
    }
    let stand_in = Place { buffer: Buffer::Scratch, chunk: reach(sequences, Buffer::Scratch) };
    let moved = stand_in.plus(if sizes[0] == sizes[1] { 0 } else { own_block });
    for step in sequences.iter_mut().flat_map(|sequence| &mut sequence.steps) {
        move_places(&mut step.action, |place| match place.buffer {
            buffer if buffer == absent => stand_in.plus(place.chunk),
            buffer if buffer == present && in_place => moved.plus(place.chunk),
            _ => place,
        });
    }
    let copy = |source, target| {
        let chunks = sizes[present as usize];
        Step { action: Action::Copy { source, target }, chunks, after: None }
    };
    let callers = Place { buffer: present, chunk: 0 };
    match present {
        _ if !in_place => {}
        Buffer::Input => prepend(sequences, vec![copy(callers, moved)]),
        _ => append(sequences, copy(moved, callers)),
    }
}

fn move_places(action: &mut Action, moved: impl Fn(Place) -> Place) {
    let places = match action {
        Action::Wait => [None, None],
        Action::Copy { source, target } | Action::Reduce { source, target } => {
            [Some(source), Some(target)]
        }
        Action::Send { source, .. } => [Some(source), None],
        Action::Receive { operand, target, .. } => [operand.as_mut(), target.as_mut()],
    };
    for place in places.into_iter().flatten() {
        *place = moved(*place);
    }
}
