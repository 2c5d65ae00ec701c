//! The builder with which generators write a rank's steps.

use std::collections::HashMap;

use crate::{Action, Buffer, PeerChannel, Place, SequenceTerms, Step};

pub fn input(chunk: u32) -> Place {
    Place { buffer: Buffer::Input, chunk }
}

pub fn output(chunk: u32) -> Place {
    Place { buffer: Buffer::Output, chunk }
}

pub fn scratch(chunk: u32) -> Place {
    Place { buffer: Buffer::Scratch, chunk }
}

/// Ranks that work together, seen from one of them.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    members: &'a [u32],
    /// The ranks whose inputs each member brings to a reduction. Empty for one each.
    terms: &'a [u32],
    /// This rank's index among the members.
    pub me: u32,
}

impl<'a> Team<'a> {
    pub fn new(members: &'a [u32], rank: u32) -> Self {
        let me = members.iter().position(|&member| member == rank);
        Self { members, terms: &[], me: me.expect("a rank writes only for its own teams") as u32 }
    }

    /// For members that have each reduced the inputs of this many ranks already.
    pub fn with_terms(self, terms: &'a [u32]) -> Self {
        Self { terms, ..self }
    }

    /// The terms of these members together.
    pub fn terms_of(&self, indices: impl IntoIterator<Item = u32>) -> u32 {
        indices.into_iter().map(|it| self.terms.get(it as usize).unwrap_or(&1)).sum()
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub fn rank(&self, index: u32) -> u32 {
        self.members[index as usize]
    }

    /// The index that lies `distance` after this rank's, cyclically.
    pub fn ahead(&self, distance: u32) -> u32 {
        (self.me + distance) % self.size()
    }

    pub fn behind(&self, distance: u32) -> u32 {
        self.ahead(self.size() - distance % self.size())
    }

    /// The other indices, from the next one on, so that members do not all address the same peer.
    pub fn others_ahead(self) -> impl Iterator<Item = u32> {
        (1..self.size()).map(move |distance| self.ahead(distance))
    }

    /// The other indices, in the order in which [`Self::others_ahead`] reaches this rank.
    pub fn others_behind(self) -> impl Iterator<Item = u32> {
        (1..self.size()).map(move |distance| self.behind(distance))
    }
}

/// One rank's steps so far.
pub struct Program {
    pub rank: u32,
    /// The channel of the steps that follow.
    pub channel: u16,
    pub steps: Vec<Step>,
    pub terms: SequenceTerms,
    /// The terms of each chunk that holds a partial result.
    partials: HashMap<Place, u32>,
}

impl Program {
    pub fn new(rank: u32) -> Self {
        Self { rank, channel: 0, steps: Vec::new(), terms: Vec::new(), partials: HashMap::new() }
    }

    pub fn copy(&mut self, source: Place, target: Place, chunks: u32) {
        if source != target {
            self.push(Action::Copy { source, target }, chunks);
            for chunk in 0..chunks {
                self.partials.insert(target.plus(chunk), self.terms_at(source.plus(chunk)));
            }
        }
    }

    pub fn send(&mut self, source: Place, to: u32, chunks: u32) {
        self.push(Action::Send { source, to: self.port(to) }, chunks);
    }

    pub fn receive(&mut self, from: u32, target: Place, chunks: u32) {
        self.take(from, None, Some(target), None, chunks);
    }

    /// `target = message ⊕ operand`, for a message of that many terms.
    pub fn combine(
        &mut self,
        (from, terms): (u32, u32),
        operand: Place,
        target: Place,
        chunks: u32,
    ) {
        self.take(from, Some((operand, terms)), Some(target), None, chunks);
    }

    /// Receives one chunk and sends it on, reduced with `operand` and stored in `target`. The
    /// operand comes with the message's terms.
    pub fn relay(
        &mut self,
        from: u32,
        operand: Option<(Place, u32)>,
        target: Option<Place>,
        to: u32,
    ) {
        self.take(from, operand, target, Some(to), 1);
    }

    fn take(
        &mut self,
        from: u32,
        operand: Option<(Place, u32)>,
        target: Option<Place>,
        to: Option<u32>,
        chunks: u32,
    ) {
        if let Some((operand, theirs)) = operand {
            let terms =
                Vec::from_iter((0..chunks).map(|it| [self.terms_at(operand.plus(it)), theirs]));
            for (chunk, [ours, _]) in (0..).zip(&terms) {
                self.partials.extend(target.map(|it| (it.plus(chunk), ours + theirs)));
            }
            self.terms.push(terms);
        }
        let operand = operand.map(|it| it.0);
        let forward = to.map(|peer| self.port(peer));
        self.push(Action::Receive { from: self.port(from), operand, target, forward }, chunks);
    }

    fn terms_at(&self, place: Place) -> u32 {
        *self.partials.get(&place).unwrap_or(&1)
    }

    fn port(&self, peer: u32) -> PeerChannel {
        PeerChannel { peer, channel: self.channel }
    }

    fn push(&mut self, action: Action, chunks: u32) {
        self.steps.push(Step { action, chunks, after: None });
    }
}
