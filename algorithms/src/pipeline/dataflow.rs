//! Follows every chunk through all ranks of a file, and gives each value a *level*: the op in which
//! its rank computes or receives it.
//!
//! A file says which rank sends which value to whom, and what is reduced with what. That is kept.
//! Its thread blocks, channels and scratch only schedule this for another kernel, and are replaced:
//! what two ranks exchange at one level becomes one message, which the next level receives.
//!
//! Consecutive reductions on a rank become one, which rounds once. A value that any rank sends,
//! stores or uses twice is rounded on every rank that computes it, so all get the same bits.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{MOST_SOURCES, file_ops};
use crate::verify::{Node, Symbols, UNDEFINED, Value, run_pass};
use crate::{Buffer, Place, Schedule, Shape};

/// A message has at most this many chunks, unless the file's own are wider. The rest waits for a
/// later level.
const WIDEST_MESSAGE: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// Scratch that nothing has written, which only a custom file may read.
    Undefined,
    Initial(Place),
    Received(Value),
    Reduced([Value; 2]),
}

/// A value on one rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Entry {
    pub rank: u32,
    pub origin: Origin,
    /// Equal for values that are computed alike, on whichever rank.
    symbol: u32,
    /// The least rank and chunk among its inputs. Neighbouring chunks are neighbours in this order.
    pub first_input: (u32, u32),
    pub terms: u32,
    pub level: u32,
    /// For a received value, its chunk in the message.
    pub chunk_in_message: u32,
}

/// What one rank has to do.
#[derive(Clone, Default)]
pub(super) struct RankFlow {
    /// The values that it needs, other than the partial results inside a reduction.
    pub values: Vec<Value>,
    /// The values that peers receive from it.
    pub sends: Vec<Value>,
    /// The chunks of its output, each with its final value.
    pub stores: Vec<(Place, Value)>,
}

pub(crate) struct Dataflow {
    pub(super) entries: Vec<Entry>,
    pub(super) ranks: Vec<RankFlow>,
    /// By symbol.
    is_rounded: Vec<bool>,
    pub shape: Shape,
    pub depends_on_placement: bool,
}

/// The values of one pass, in the order of their making.
struct Trace {
    entries: Vec<Entry>,
    sums: HashMap<[u32; 2], u32>,
    /// For each rank, the chunks of the output that change.
    stores: Vec<Vec<(Place, Value)>>,
}

impl Trace {
    fn new(schedule: &Schedule, in_place: bool) -> Self {
        let mut trace = Self { entries: Vec::new(), sums: HashMap::new(), stores: Vec::new() };
        trace.add(0, Origin::Undefined);
        let pass = run_pass(schedule, in_place, &mut trace);
        for rank in 0..schedule.ranks() {
            let outputs = (0..schedule.chunks_in(rank, Buffer::Output))
                .map(|chunk| (Place { buffer: Buffer::Output, chunk }, pass.output(rank, chunk)));
            let changes = |&(place, value): &(Place, Value)| {
                trace.entries[value as usize].origin != Origin::Initial(place)
            };
            trace.stores.push(outputs.filter(changes).collect());
        }
        trace
    }

    fn add(&mut self, rank: u32, origin: Origin) -> Value {
        let value = self.entries.len() as Value;
        let (symbol, first_input, terms) = match origin {
            Origin::Undefined => (value, (rank, 0), 1),
            Origin::Initial(place) => (value, (rank, place.chunk), 1),
            Origin::Received(sent) => {
                let Entry { symbol, first_input, terms, .. } = self.entries[sent as usize];
                (symbol, first_input, terms)
            }
            Origin::Reduced(operands) => {
                let [a, b] = operands.map(|it| self.entries[it as usize]);
                let pair = [a.symbol.min(b.symbol), a.symbol.max(b.symbol)];
                let symbol = *self.sums.entry(pair).or_insert(value);
                (symbol, a.first_input.min(b.first_input), a.terms.saturating_add(b.terms))
            }
        };
        let (level, chunk_in_message) = (0, 0);
        self.entries.push(Entry {
            rank,
            origin,
            symbol,
            first_input,
            terms,
            level,
            chunk_in_message,
        });
        value
    }

    /// Gives an undefined operand an entry on the rank that reads it.
    fn defined(&mut self, rank: u32, value: Value) -> Value {
        if value == UNDEFINED { self.add(rank, Origin::Undefined) } else { value }
    }

    /// Whether a pass in place gives the output that this pass, out of place, does.
    fn agrees_with(&self, in_place: &Self) -> bool {
        // In place, a chunk that stays as it is counts as the input's.
        let changes = |trace: &Self| {
            let is_copy = |&(place, value): &(Place, Value)| {
                let input = Place { buffer: Buffer::Input, ..place };
                trace.entries[value as usize].origin == Origin::Initial(input)
            };
            let of_rank =
                |stores: &Vec<_>| stores.iter().copied().filter(|it| !is_copy(it)).collect();
            trace.stores.iter().map(of_rank).collect::<Vec<Vec<_>>>()
        };
        self.entries == in_place.entries && changes(self) == changes(in_place)
    }
}

impl Symbols for Trace {
    fn initial(&mut self, rank: u32, place: Place) -> Value {
        self.add(rank, Origin::Initial(place))
    }

    fn reduce(&mut self, (node, _): (&Node, usize), source: Value, other: Value) -> Value {
        let operands = [source, other].map(|it| self.defined(node.rank, it));
        self.add(node.rank, Origin::Reduced(operands))
    }

    fn receive(&mut self, rank: u32, sent: Value) -> Value {
        // Where the sender has nothing in particular, the receiver needs no message.
        if sent == UNDEFINED { UNDEFINED } else { self.add(rank, Origin::Received(sent)) }
    }
}

impl Dataflow {
    pub fn new(schedule: &Schedule) -> Self {
        let shape = schedule.shape();
        let trace = Trace::new(schedule, !shape.out_of_place);
        let depends_on_placement = schedule.collective.is_none()
            && shape.in_place
            && shape.out_of_place
            && !trace.agrees_with(&Trace::new(schedule, true));
        let ranks = trace.stores.into_iter().map(|mut stores| {
            stores.retain(|it| it.1 != UNDEFINED);
            RankFlow { stores, ..RankFlow::default() }
        });
        let mut flow = Self {
            is_rounded: vec![false; trace.entries.len()],
            entries: trace.entries,
            ranks: ranks.collect(),
            shape,
            depends_on_placement,
        };
        let needed = flow.decide_rounding();
        let messages = flow.assign_levels(&needed);
        flow.lay_out(messages);
        let scratch_of = |rank| {
            let in_either = [false, true].map(|it| schedule.addresses(rank, it));
            in_either.map(|it| file_ops::scratch_chunks(&flow, rank, it))
        };
        flow.shape.scratch_chunks = (0..schedule.ranks()).flat_map(scratch_of).max().unwrap_or(0);
        flow
    }

    pub(super) fn entry(&self, value: Value) -> &Entry {
        &self.entries[value as usize]
    }

    /// Whether the value exists only inside the reduction that uses it.
    fn is_partial(&self, value: Value) -> bool {
        let Entry { origin, symbol, .. } = *self.entry(value);
        matches!(origin, Origin::Reduced(_)) && !self.is_rounded[symbol as usize]
    }

    /// Returns the operands of a reduction, in an order that is the same on every rank. A chain of
    /// reductions keeps the file's order.
    pub(super) fn operands(&self, value: Value) -> Vec<Value> {
        let Origin::Reduced(mut pair) = self.entry(value).origin else { return Vec::new() };
        pair.sort_by_key(|&it| {
            (!self.is_partial(it), self.entry(it).first_input, self.entry(it).symbol)
        });
        let expand = |it| if self.is_partial(it) { self.operands(it) } else { vec![it] };
        pair.into_iter().flat_map(expand).collect()
    }

    /// Returns the values on which some output depends, each after those that it is made from.
    fn decide_rounding(&mut self) -> Vec<Value> {
        // A store or a send counts as two uses, since one alone is enough to round the value.
        let mut uses = vec![0u8; self.entries.len()];
        for &(_, value) in self.ranks.iter().flat_map(|it| &it.stores) {
            uses[value as usize] = 2;
        }
        let mut needed = Vec::new();
        for (value, entry) in self.entries.iter().enumerate().rev() {
            if uses[value] == 0 {
                continue;
            }
            needed.push(value as Value);
            self.is_rounded[entry.symbol as usize] |= uses[value] > 1;
            match entry.origin {
                Origin::Received(sent) => uses[sent as usize] = 2,
                Origin::Reduced(pair) => {
                    pair.iter().for_each(|&it| uses[it as usize] = 2.min(uses[it as usize] + 1))
                }
                Origin::Undefined | Origin::Initial(_) => {}
            }
        }
        needed.reverse();

        let mut operand_counts = vec![1; self.entries.len()];
        for &value in &needed {
            let Origin::Reduced(pair) = self.entry(value).origin else { continue };
            let count =
                |it: Value| if self.is_partial(it) { operand_counts[it as usize] } else { 1 };
            let mut operands = count(pair[0]) + count(pair[1]);
            if operands > MOST_SOURCES {
                for symbol in pair.map(|it| self.entry(it).symbol) {
                    self.is_rounded[symbol as usize] = true;
                }
                operands = 2;
            }
            operand_counts[value as usize] = operands;
        }
        needed
    }

    /// Returns the received values of each message, by sender, receiver and the level that sends.
    fn assign_levels(&mut self, needed: &[Value]) -> BTreeMap<(u32, u32, u32), Vec<Value>> {
        let widest = self.shape.widest_message.max(WIDEST_MESSAGE) as usize;
        let mut messages: BTreeMap<_, Vec<Value>> = BTreeMap::new();
        // For a message that is full, a later level from which to go on searching.
        let mut full: HashMap<(u32, u32, u32), u32> = HashMap::new();
        for &value in needed {
            if self.is_partial(value) {
                continue;
            }
            let Entry { rank, origin, .. } = *self.entry(value);
            self.ranks[rank as usize].values.push(value);
            self.entries[value as usize].level = match origin {
                Origin::Undefined | Origin::Initial(_) => 0,
                Origin::Reduced(_) => {
                    // The moves of an op are not ordered, so one cannot read what another computes.
                    let readable_at = |it: &Value| {
                        let Entry { origin, level, .. } = *self.entry(*it);
                        level + u32::from(matches!(origin, Origin::Reduced(_)))
                    };
                    self.operands(value).iter().map(readable_at).max().unwrap_or(0)
                }
                Origin::Received(sent) => {
                    let Entry { rank: sender, level: earliest, .. } = *self.entry(sent);
                    let later = |&level: &u32| full.get(&(sender, rank, level)).copied();
                    let mut tried = Vec::from_iter(std::iter::successors(Some(earliest), later));
                    let level = tried.pop().unwrap_or(earliest);
                    full.extend(tried.into_iter().map(|it| ((sender, rank, it), level)));
                    let message = messages.entry((sender, rank, level)).or_default();
                    message.push(value);
                    if message.len() == widest {
                        full.insert((sender, rank, level), level + 1);
                    }
                    self.ranks[sender as usize].sends.push(value);
                    level + 1
                }
            };
        }
        messages
    }

    /// Orders the chunks of each message, and measures the messages.
    fn lay_out(&mut self, messages: BTreeMap<(u32, u32, u32), Vec<Value>>) {
        let mut counts: HashMap<(u32, u32), u32> = HashMap::new();
        let mut senders = vec![HashSet::new(); self.ranks.len()];
        let mut widest_message = 1;
        for ((sender, receiver, _), mut values) in messages {
            values.sort_by_key(|&it| self.entry(it).first_input);
            for (chunk, &value) in (0..).zip(&values) {
                self.entries[value as usize].chunk_in_message = chunk;
            }
            widest_message = widest_message.max(values.len() as u32);
            *counts.entry((sender, receiver)).or_default() += 1;
            senders[receiver as usize].insert(sender);
        }
        self.shape = Shape {
            widest_message,
            // An op sends before the peer's op of the same level has taken the message before.
            depth: 2,
            most_sequences: 1,
            most_incoming: senders.iter().map(HashSet::len).fold(1, usize::max) as u32,
            most_channels: 1,
            most_messages: counts.into_values().fold(1, u32::max),
            ..self.shape
        };
    }
}
