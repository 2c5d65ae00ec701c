//! Fills a call's memory before the call, and afterwards compares every byte with the reference.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use anyhow::{Result, bail};

use crate::call::{Call, Data};
use crate::layout::{Layout, Segment, Source};
use crate::memory::Pool;
use crate::reference::{Expected, PERIOD};

const GUARD: u8 = 0xa5;
/// How much is copied to or from the pool at a time.
const PERIODS_PER_PIECE: usize = 256;

/// A segment's contents, which repeat.
struct Pattern {
    size: usize,
    period: Vec<Expected>,
    piece: Vec<u8>,
}

impl Pattern {
    fn new(call: &Call, segment: &Segment) -> Self {
        let size = if matches!(segment.source, Source::Guard) { 1 } else { call.element.size() };
        let count = segment.bytes.len() / size;
        let first = (segment.bytes.start - segment.origin) / size;
        let exactly = |bits: u64| Expected { bits, range: None };
        let expected = |index: usize| match segment.source {
            Source::Guard => exactly(GUARD.into()),
            Source::Input(party, at) => exactly(call.input(party, at + index)),
            Source::Reduced(rank, at) => call.reduced(rank, at + index),
            Source::Scalar(rank) => exactly(call.scalar(rank)),
        };
        let period: Vec<Expected> = (first..first + count.min(PERIOD)).map(expected).collect();
        let bytes: Vec<u8> =
            period.iter().flat_map(|it| it.bits.to_le_bytes().into_iter().take(size)).collect();
        Self { size, period, piece: bytes.repeat(count.div_ceil(PERIOD).min(PERIODS_PER_PIECE)) }
    }

    fn pieces(&self, segment: &Segment) -> impl Iterator<Item = Range<usize>> {
        let (length, end) = (self.piece.len(), segment.bytes.end);
        segment.bytes.clone().step_by(length).map(move |at| at..end.min(at + length))
    }

    /// Returns the index of the first wrong element of a piece, its bits, and the right bits.
    fn first_wrong(&self, call: &Call, actual: &[u8]) -> Option<(usize, u64, u64)> {
        if self.piece.starts_with(actual) {
            return None;
        }
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let float = call.element.float();
        let pairs = actual.chunks(self.size).zip(self.piece.chunks(self.size));
        pairs.enumerate().filter(|(_, (got, right))| got != right).find_map(
            |(index, (got, right))| {
                let near = float.zip(self.period[index % PERIOD].range).is_some_and(
                    |(float, (low, high))| (low..=high).contains(&float.decode(bits(got))),
                );
                (!near).then(|| (index, bits(got), bits(right)))
            },
        )
    }
}

pub fn fill(pool: &mut Pool, call: &Call, layout: &Layout) -> Result<()> {
    for segment in &layout.before {
        let pattern = Pattern::new(call, segment);
        for piece in pattern.pieces(segment) {
            pool.write(piece.start, &pattern.piece[..piece.len()])?;
        }
    }
    Ok(())
}

/// Checks a call's memory. Returns a digest of inexact results, for comparing with other ranks and
/// runs.
pub fn check(pool: &Pool, call: &Call, layout: &Layout) -> Result<Option<u64>> {
    let mut digest = (call.data == Data::Inexact).then(DefaultHasher::new);
    let mut actual = Vec::new();
    for segment in &layout.after {
        let pattern = Pattern::new(call, segment);
        for piece in pattern.pieces(segment) {
            actual.resize(piece.len(), 0);
            pool.read(piece.start, &mut actual)?;
            if let Some((index, got, right)) = pattern.first_wrong(call, &actual) {
                bail!(describe(
                    call,
                    layout,
                    segment,
                    piece.start + index * pattern.size,
                    got,
                    right
                ));
            }
            if let (Some(digest), Source::Reduced(..)) = (&mut digest, segment.source) {
                digest.write(&actual);
            }
        }
    }
    Ok(digest.map(|it| it.finish()))
}

fn describe(
    call: &Call,
    layout: &Layout,
    segment: &Segment,
    at: usize,
    got: u64,
    right: u64,
) -> String {
    if matches!(segment.source, Source::Guard) {
        let (name, start) = match (layout.output, layout.input) {
            (Some(output), _) => ("output", output),
            (None, input) => ("input", input.unwrap_or_default()),
        };
        let distance = at as isize - start as isize;
        return format!("a guard byte became {got:#x}, {distance} bytes from the {name}'s start");
    }
    let (name, start) = segment.buffer;
    let index = (at - start) / call.element.size();
    let untouched = got.to_le_bytes()[..call.element.size()].iter().all(|&byte| byte == GUARD);
    let got = if untouched { "unwritten".into() } else { call.element.show(got) };
    format!("element {index} of the {name} is {got}, not {}", call.element.show(right))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::{Alignment, Collective, Op, Placement};
    use crate::element::Type;
    use crate::job::{Buffers, Memory};

    /// Checks an allreduce of one rank after `fault` has overwritten part of a right result.
    fn verdict(data: Data, fault: impl Fn(&Layout) -> (usize, Vec<u8>)) -> Result<Option<u64>> {
        let call = Call {
            collective: Collective::AllReduce,
            element: Type::F32,
            op: Op::Sum,
            data,
            count: 3000,
            ranks: 1,
            root: 0,
            placement: Placement::OutOfPlace,
            alignment: Alignment::Byte,
            communicator: 0,
            stream: 0,
            salt: 1,
        };
        let layout = Layout::new(&call, 0, 0);
        let mut pool = Pool::new(Memory::Host, Buffers::Ordinary, 0, layout.end).unwrap();
        fill(&mut pool, &call, &layout).unwrap();
        let mut input = vec![0; 12_000];
        pool.read(layout.input.unwrap(), &mut input).unwrap();
        pool.write(layout.output.unwrap(), &input).unwrap();
        let (at, bytes) = fault(&layout);
        pool.write(at, &bytes).unwrap();
        check(&pool, &call, &layout)
    }

    #[test]
    fn the_check_finds_wrong_results_changed_inputs_and_stray_writes() {
        for data in [Data::Exact, Data::Inexact] {
            assert!(verdict(data, |_| (0, Vec::new())).is_ok());
            let fault = |place: fn(&Layout) -> usize| {
                let bytes = 2.5f32.to_le_bytes();
                verdict(data, |layout| (place(layout), bytes.into())).unwrap_err().to_string()
            };
            let wrong = fault(|layout| layout.output.unwrap() + 11_996);
            assert!(wrong.starts_with("element 2999 of the output is 2.5"), "{wrong}");
            let changed = fault(|layout| layout.input.unwrap());
            assert!(changed.starts_with("element 0 of the input is 2.5"), "{changed}");
            let stray = fault(|layout| layout.output.unwrap() + 12_000);
            assert!(stray.contains("12000 bytes from the output's start"), "{stray}");
        }
    }
}
