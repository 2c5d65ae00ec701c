//! What each rank puts in, and what a reduction must make of it.
//!
//! Exact data is chosen so that no partial result rounds, in any order, even in an 8-bit float.
//!
//! As in RCCL, each rank of an AllReduceWithBias has a bias of its own, which the op combines with the
//! finished reduction. Rank r's is the input of party `ranks + r`.

use crate::call::{Call, Choice, Collective, Data, Op};
use crate::element::Float;

/// Values repeat after this many elements, so that large buffers are cheap to fill and check. It is
/// prime, so data that is misplaced by a chunk, a slice or 2^32 elements still shows.
pub const PERIOD: usize = 1021;

pub struct Expected {
    pub bits: u64,
    /// The range of floats that are right too: the other zero, and other orders of rounding.
    pub range: Option<(f64, f64)>,
}

impl Call {
    pub fn input(&self, party: usize, index: usize) -> u64 {
        match self.element.float().filter(|_| self.collective.reduces()) {
            Some(float) => float.encode(self.real_input(float, party, index % PERIOD)),
            None => self.random(Choice::Value, party, index % PERIOD),
        }
    }

    /// Returns the factor of a PreMulSum.
    pub fn scalar(&self, rank: usize) -> u64 {
        let random = self.random(Choice::Scalar, rank, 0);
        let Some(float) = self.element.float() else { return random };
        float.encode(match self.data {
            Data::Exact => [2.0, -1.0, -2.0][random as usize % 3],
            Data::Inexact => 0.5 + (random % 1000) as f64 / 1000.0,
        })
    }

    /// Returns an element of the reduction, as `rank` must get it.
    pub fn reduced(&self, rank: usize, index: usize) -> Expected {
        match self.element.float() {
            Some(float) => self.reduced_floats(float, rank, index % PERIOD),
            None => Expected { bits: self.reduced_integers(rank, index), range: None },
        }
    }

    fn has_bias(&self) -> bool {
        self.collective == Collective::AllReduceWithBias
    }

    fn is_premultiplied(&self) -> bool {
        matches!(self.op, Op::PremulHost | Op::PremulDevice)
    }

    fn real_input(&self, float: Float, party: usize, index: usize) -> f64 {
        let random = self.random(Choice::Value, party, index);
        let sign = if random >> 63 == 0 { 1.0 } else { -1.0 };
        // Every whole number up to this one is exact.
        let limit: u64 = 2 << float.mantissa_bits;
        let parties = self.ranks + usize::from(self.has_bias());
        // Where only some inputs can contribute exactly, they take turns from element to element.
        let turn = (party.min(self.ranks) + index) % parties;
        let full_mantissa = sign * (random % limit) as f64 / (limit << (random >> 56 & 3)) as f64;
        match self.op {
            Op::Max | Op::Min if random >> 58 & 15 == 0 && party < self.ranks => f64::NAN,
            Op::Max | Op::Min => float.round(full_mantissa),
            Op::Prod => sign * [3.0, 2.0, 0.5].get(turn).unwrap_or(&1.0),
            _ if self.data == Data::Inexact => float.round(full_mantissa),
            _ => {
                let budget = if self.is_premultiplied() { limit / 2 } else { limit };
                let share = (budget / parties as u64).max(1);
                if (turn as u64) < budget { sign * (random % (share + 1)) as f64 } else { 0.0 }
            }
        }
    }

    fn reduced_floats(&self, float: Float, rank: usize, index: usize) -> Expected {
        let factor = |party: usize| match self.op {
            _ if party >= self.ranks => 1.0,
            _ if self.is_premultiplied() => float.decode(self.scalar(party)),
            _ => 1.0,
        };
        let parties = (0..self.ranks).chain(self.has_bias().then_some(self.ranks + rank));
        let terms: Vec<f64> =
            parties.map(|it| factor(it) * self.real_input(float, it, index)).collect();
        let combine = |total: f64, term: &f64| match self.op {
            Op::Prod => total * term,
            Op::Max => total.max(*term),
            Op::Min => total.min(*term),
            _ => total + term,
        };
        let mut total = terms[1..self.ranks].iter().fold(terms[0], combine);
        if self.op == Op::Avg {
            total = float.round(total / self.ranks as f64);
        }
        let value = float.round(terms[self.ranks..].iter().fold(total, combine));
        let mut slack = 0.0;
        if self.data == Data::Inexact {
            // Each term may be rounded when scaled and when added, in the library and here.
            let share = if self.op == Op::Avg { self.ranks as f64 } else { 1.0 };
            let (inputs, bias) = terms.split_at(self.ranks);
            let size_of = |terms: &[f64]| terms.iter().map(|term| term.abs()).sum::<f64>();
            let size = size_of(inputs) / share + size_of(bias);
            slack = 2.0 * (terms.len() + 1) as f64 * float.error(size);
        }
        Expected { bits: float.encode(value), range: Some((value - slack, value + slack)) }
    }

    fn reduced_integers(&self, rank: usize, index: usize) -> u64 {
        let wrapped = |value: i128| self.element.integer(value as u64);
        let input = |party: usize| self.element.integer(self.input(party, index));
        let term = |rank: usize| match self.is_premultiplied() {
            true => wrapped(input(rank).wrapping_mul(self.scalar(rank).into())),
            false => input(rank),
        };
        let combine = |total: i128, term: i128| match self.op {
            Op::Prod => wrapped(total.wrapping_mul(term)),
            Op::Max => total.max(term),
            Op::Min => total.min(term),
            _ => wrapped(total + term),
        };
        let mut total = (1..self.ranks).map(term).fold(term(0), combine);
        if self.op == Op::Avg {
            total /= self.ranks as i128;
        }
        if self.has_bias() {
            total = combine(total, input(self.ranks + rank));
        }
        total as u64
    }
}
