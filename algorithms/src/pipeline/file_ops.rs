//! Builds one rank's ops from a file's [`Dataflow`], with an op for each level.
//!
//! A value goes straight from the message or the input to wherever it is needed. It is kept in
//! scratch only if a later level needs it and it is not in the output yet, or if it must wait for its
//! chunk of the output because that still holds input.

use std::collections::{BTreeMap, HashMap};

use super::dataflow::{Dataflow, Entry, Origin};
use super::fifos::{End, Fifos};
use super::{FifoEnd, MOST_CHUNKS, MOST_TARGETS, Move, Op, Operand, Variant};
use crate::schedule::Addresses;
use crate::verify::Value;
use crate::{Buffer, PeerChannel, Place};

#[derive(Clone, Copy)]
enum Target {
    Place(Place),
    /// The peer that receives the value as this one.
    Peer(Value),
}

/// Where and when a rank writes its values.
#[derive(Default)]
struct Writes {
    /// By level and value.
    targets: HashMap<(u32, Value), Vec<Target>>,
    /// Where later levels find a value.
    homes: HashMap<Value, Place>,
    scratch_chunks: u32,
}

/// The last level that reads a value, and the reduction that does so if nothing else does there.
type LastRead = (u32, Option<Value>);

impl Writes {
    fn new(flow: &Dataflow, rank: u32, addresses: Addresses, scales: bool) -> Self {
        let (own, mut writes) = (&flow.ranks[rank as usize], Self::default());
        let level_of = |value| flow.entry(value).level;
        let address_of = |value| match flow.entry(value).origin {
            Origin::Initial(place) => Some(addresses.of(place)),
            _ => None,
        };
        let is_there =
            |&(place, value): &(Place, Value)| address_of(value) == Some(addresses.of(place));
        let stores =
            Vec::from_iter(own.stores.iter().copied().filter(|it| scales || !is_there(it)));

        let mut last_reads: HashMap<Value, LastRead> = HashMap::new();
        let mut read = |value, level, reader| {
            let last = last_reads.entry(value).or_insert((level, reader));
            if level >= last.0 {
                *last = (level, reader.filter(|_| level > last.0 || last.1 == reader));
            }
        };
        let mut fan_outs: HashMap<Value, usize> = HashMap::new();
        for &value in &own.values {
            flow.operands(value).into_iter().for_each(|it| read(it, level_of(value), Some(value)));
        }
        for &received in &own.sends {
            let Origin::Received(value) = flow.entry(received).origin else { continue };
            read(value, level_of(received) - 1, None);
            *fan_outs.entry(value).or_default() += 1;
            writes.add(level_of(received) - 1, value, Target::Peer(received));
        }
        for &(_, value) in &stores {
            read(value, level_of(value), None);
            *fan_outs.entry(value).or_default() += 1;
        }

        let holders: HashMap<usize, Value> =
            own.values.iter().filter_map(|&it| Some((address_of(it)?, it))).collect();
        let mut kept = Vec::new();
        for &(place, value) in &stores {
            let (ready, is_one_move) = (level_of(value), fan_outs[&value] < MOST_TARGETS);
            let overwritten = holders.get(&addresses.of(place)).filter(|&&it| it != value);
            let level = match overwritten.and_then(|it| last_reads.get(it)) {
                Some(&last) if last == (ready, Some(value)) && is_one_move => ready,
                Some(&(last, _)) => ready.max(last + 1),
                None => ready,
            };
            writes.add(level, value, Target::Place(place));
            if level > ready {
                kept.push(value);
            } else if address_of(value).is_none() {
                writes.homes.insert(value, place);
            }
        }

        let is_read_later = |value: &&Value| {
            address_of(**value).is_none()
                && last_reads.get(value).is_some_and(|it| it.0 > level_of(**value))
        };
        kept.extend(own.values.iter().filter(is_read_later));
        kept.sort_by_key(|&it| (level_of(it), flow.sender_of(it), flow.entry(it).first_input, it));
        for value in kept {
            if !writes.homes.contains_key(&value) {
                let home = Place { buffer: Buffer::Scratch, chunk: writes.scratch_chunks };
                writes.scratch_chunks += 1;
                writes.homes.insert(value, home);
                writes.add(level_of(value), value, Target::Place(home));
            }
        }
        writes
    }

    fn add(&mut self, level: u32, value: Value, target: Target) {
        self.targets.entry((level, value)).or_default().push(target);
    }
}

impl Dataflow {
    fn sender_of(&self, value: Value) -> Option<u32> {
        let Origin::Received(sent) = self.entry(value).origin else { return None };
        Some(self.entry(sent).rank)
    }

    /// The level and the end at which a rank sends or receives a value that travels.
    fn message_of(&self, received: Value, is_send: bool) -> Option<(u32, End)> {
        let (sender, Entry { rank, level, .. }) =
            (self.sender_of(received)?, *self.entry(received));
        let peer = if is_send { rank } else { sender };
        Some((level - u32::from(is_send), (is_send, PeerChannel { peer, channel: 0 })))
    }
}

/// Counts the chunk from which undefined values are read too.
pub(super) fn scratch_chunks(flow: &Dataflow, rank: u32, addresses: Addresses) -> u32 {
    let values = &flow.ranks[rank as usize].values;
    let reads_undefined = values.iter().any(|&it| flow.entry(it).origin == Origin::Undefined);
    Writes::new(flow, rank, addresses, true).scratch_chunks.max(reads_undefined.into())
}

pub(super) fn build(
    flow: &Dataflow,
    rank: u32,
    addresses: Addresses,
    variant: Variant,
) -> (Vec<FifoEnd>, Vec<Op>) {
    let own = &flow.ranks[rank as usize];
    let mut widths: BTreeMap<(u32, End), u32> = BTreeMap::new();
    let received = own.values.iter().filter_map(|&it| flow.message_of(it, false));
    for message in received.chain(own.sends.iter().filter_map(|&it| flow.message_of(it, true))) {
        *widths.entry(message).or_default() += 1;
    }
    let mut fifos = Fifos::new(&flow.shape, widths.keys().map(|it| it.1));
    let (mut ops, mut fifo_of) = (BTreeMap::<u32, Op>::new(), HashMap::new());
    for (key @ (level, end), chunks) in widths {
        let message = fifos.next_message(end, chunks);
        fifo_of.insert(key, message.fifo);
        ops.entry(level).or_default().messages.push(message);
    }

    let Writes { targets, homes, .. } = Writes::new(flow, rank, addresses, variant.scales);
    let slot = |value, is_send| Operand::Fifo {
        fifo: fifo_of[&flow.message_of(value, is_send).expect("the value travels")],
        chunk: flow.entry(value).chunk_in_message,
    };
    let source = |value: Value, level: u32| {
        let entry = flow.entry(value);
        let operand = match (homes.get(&value).filter(|_| level > entry.level), entry.origin) {
            (Some(&home), _) => Operand::Place(home),
            (None, Origin::Initial(place)) => variant.source(place),
            (None, Origin::Undefined) => {
                Operand::Place(Place { buffer: Buffer::Scratch, chunk: 0 })
            }
            (None, _) => slot(value, false),
        };
        (operand, entry.terms)
    };

    let mut in_order = Vec::from_iter(targets);
    in_order.sort_by_key(|&((level, value), _)| (level, flow.entry(value).first_input, value));
    for of_level in in_order.chunk_by(|a, b| a.0.0 == b.0.0) {
        let mut moves = MoveList::new(flow.shape.chunks_per_block);
        for &((level, value), ref targets) in of_level {
            let mut operands = flow.operands(value);
            if operands.is_empty() || level > flow.entry(value).level {
                operands = vec![value];
            }
            let sources = Vec::from_iter(operands.into_iter().map(|it| source(it, level)));
            for targets in targets.chunks(MOST_TARGETS) {
                let targets = targets.iter().map(|target| match *target {
                    Target::Place(place) => Operand::Place(place),
                    Target::Peer(received) => slot(received, true),
                });
                let (sources, targets) = (sources.clone(), targets.collect());
                moves.add(Move { chunks: 1, sources, targets, finishes: false });
            }
        }
        ops.entry(of_level[0].0.0).or_default().moves = moves.moves;
    }
    (fifos.ends, ops.into_values().collect())
}

/// Joins moves of one chunk whose operands all follow on from each other.
struct MoveList {
    moves: Vec<Move>,
    /// The index of each move, by the move of one chunk that would extend it.
    extensible: HashMap<Move, usize>,
    chunks_per_block: u32,
}

impl MoveList {
    fn new(chunks_per_block: u32) -> Self {
        Self { moves: Vec::new(), extensible: HashMap::new(), chunks_per_block }
    }

    fn add(&mut self, next: Move) {
        let index = self.extensible.remove(&next).unwrap_or_else(|| {
            self.moves.push(Move { chunks: 0, ..next.clone() });
            self.moves.len() - 1
        });
        self.moves[index].chunks += 1;
        // A block's last chunks may be short, so the step to the next block is another than that
        // to the next chunk.
        let starts_block = |operand| match operand {
            Operand::Place(it) | Operand::Scaled(it) => {
                it.buffer != Buffer::Scratch && it.chunk.is_multiple_of(self.chunks_per_block)
            }
            Operand::Fifo { .. } => false,
        };
        let following = next.plus(1);
        let leaves_block = self.chunks_per_block > 1 && following.operands().any(starts_block);
        if !leaves_block && self.moves[index].chunks < MOST_CHUNKS {
            self.extensible.insert(following, index);
        }
    }
}
