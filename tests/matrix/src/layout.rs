//! One rank's memory for one call: where its buffers lie, and what every byte holds before and after.

use std::ops::Range;

use crate::call::{Alignment, Call, Choice, Collective, Placement};

const GUARD_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Guard,
    /// The input of a rank or a bias, from this element on.
    Input(usize, usize),
    /// The reduction of all inputs as a rank gets it, from this element on.
    Reduced(usize, usize),
    /// A rank's factor for PreMulSum.
    Scalar(usize),
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub bytes: Range<usize>,
    pub source: Source,
    /// The offset of the source's first element, which a later segment may have covered.
    pub origin: usize,
    /// The name and the offset of the buffer that this is part of.
    pub buffer: (&'static str, usize),
}

/// The layout of one call's buffers. Offsets count from the start of the rank's pool.
pub struct Layout {
    /// A buffer is `None` where the call is given a null pointer.
    pub input: Option<usize>,
    pub output: Option<usize>,
    pub bias: usize,
    pub scalar: usize,
    pub end: usize,
    /// The contents before and after the call. Each covers the whole layout, guards included.
    pub before: Vec<Segment>,
    pub after: Vec<Segment>,
}

impl Layout {
    /// `start` is a multiple of 256, and so is `end`.
    pub fn new(call: &Call, rank: usize, start: usize) -> Self {
        let size = call.element.size();
        let block = call.count * size;
        let (input_blocks, output_blocks) = call.collective.blocks(call.ranks);
        let mut end = start + GUARD_BYTES;
        let mut reserve = |bytes: usize, alignment: Alignment| {
            let random = call.random(Choice::Offset, rank, end - start) as usize % 64;
            let at = match alignment {
                Alignment::Aligned => end,
                Alignment::Element => end + random / size * size,
                Alignment::Byte => end + random,
            };
            end = (at + bytes).next_multiple_of(GUARD_BYTES) + GUARD_BYTES;
            at
        };
        let (input, output) = match call.placement {
            Placement::OutOfPlace => (
                reserve(input_blocks * block, call.alignment),
                reserve(output_blocks * block, call.alignment),
            ),
            Placement::InPlace => {
                // The smaller buffer is this rank's block of the larger.
                let blocks = input_blocks.max(output_blocks);
                let shared = reserve(blocks * block, call.alignment);
                let place = |own: usize| if own < blocks { shared + rank * block } else { shared };
                (place(input_blocks), place(output_blocks))
            }
        };
        let bias_bytes = if call.collective == Collective::AllReduceWithBias { block } else { 0 };
        let bias = reserve(bias_bytes, call.alignment);
        let scalar = reserve(size, Alignment::Aligned);

        let whole = |name: &'static str, at: usize, bytes: usize, source: Source| Segment {
            bytes: at..at + bytes,
            source,
            origin: at,
            buffer: (name, at),
        };
        let mut before = vec![whole("layout", start, end - start, Source::Guard)];
        overlay(&mut before, whole("input", input, input_blocks * block, Source::Input(rank, 0)));
        overlay(&mut before, whole("bias", bias, bias_bytes, Source::Input(call.ranks + rank, 0)));
        overlay(&mut before, whole("scalar", scalar, size, Source::Scalar(rank)));
        let mut after = before.clone();
        for (at, count, source) in results(call, rank) {
            let part = whole("output", output + at * size, count * size, source);
            overlay(&mut after, Segment { buffer: ("output", output), ..part });
        }

        let null_if_unused =
            rank != call.root && call.random(Choice::NullWhereUnused, rank, 0) & 1 == 0;
        let (no_input, no_output) = match call.collective {
            Collective::Broadcast | Collective::Scatter => (null_if_unused, false),
            Collective::Reduce | Collective::Gather => (false, null_if_unused),
            _ => (false, false),
        };
        let (input, output) = ((!no_input).then_some(input), (!no_output).then_some(output));
        Self { input, output, bias, scalar, end, before, after }
    }
}

/// Returns what the call writes on `rank`: each part's first element in the output, its count and
/// source.
fn results(call: &Call, rank: usize) -> Vec<(usize, usize, Source)> {
    let Call { count, root, ranks, .. } = *call;
    let all = |source: Source| vec![(0, count, source)];
    let from_each =
        |at: usize| (0..ranks).map(move |it| (it * count, count, Source::Input(it, at)));
    match call.collective {
        Collective::Reduce | Collective::Gather if rank != root => Vec::new(),
        Collective::Pair if rank != (root + 1) % ranks => Vec::new(),
        Collective::AllReduce | Collective::AllReduceWithBias | Collective::Reduce => {
            all(Source::Reduced(rank, 0))
        }
        Collective::ReduceScatter => all(Source::Reduced(rank, rank * count)),
        Collective::AllGather | Collective::Gather => from_each(0).collect(),
        Collective::AllToAll => from_each(rank * count).collect(),
        Collective::Broadcast | Collective::Bcast | Collective::Pair => all(Source::Input(root, 0)),
        Collective::Scatter => all(Source::Input(root, rank * count)),
        Collective::SendRecv => all(Source::Input((rank + ranks - root) % ranks, 0)),
        Collective::AllToAllv => (0..ranks)
            .map(|peer| {
                let source = Source::Input(peer, call.displacement(rank));
                (call.displacement(peer), call.exchanged(peer, rank), source)
            })
            .collect(),
    }
}

/// Lays `top` over the segments, cutting away what it covers.
fn overlay(segments: &mut Vec<Segment>, top: Segment) {
    let Range { start, end } = top.bytes;
    let uncovered = segments.iter().flat_map(|old| {
        let parts =
            [old.bytes.start..old.bytes.end.min(start), old.bytes.start.max(end)..old.bytes.end];
        parts.map(|bytes| Segment { bytes, ..old.clone() })
    });
    *segments = uncovered.chain([top]).filter(|it| !it.bytes.is_empty()).collect();
    segments.sort_by_key(|it| it.bytes.start);
}
