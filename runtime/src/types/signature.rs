//! A call's signature: the arguments on which ranks must agree. It is sent with the call's data, so
//! that the receiver detects a mismatch.

use std::fmt;

use rcx_algorithms::Collective;
use rcx_kernels::DataType;
use serde::{Deserialize, Serialize};

use crate::types::call::{Call, Operation, Reduction};

/// Three words: the call's number, its count, and the fields below.
///
/// Collectives are numbered from 1 in each communicator, and messages from 1 for each sender and
/// receiver. Equal signatures also mean that the earlier collectives matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Signature(pub(crate) [u64; 3]);

/// A run of bits in the third word.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

const KIND: Field = Field { shift: 0, bits: 4 };
const TYPE: Field = Field { shift: 4, bits: 4 };
const REDUCTION: Field = Field { shift: 8, bits: 3 };
const BIAS: Field = Field { shift: 11, bits: 1 };
/// A message has no bias, so that bit marks a tagged one.
const TAGGED: Field = BIAS;
const DEVICE: Field = Field { shift: 12, bits: 1 };
const ROOT: Field = Field { shift: 13, bits: 20 };
/// A hash of all earlier collectives.
const PAST: Field = Field { shift: 33, bits: 31 };

pub(crate) const MOST_RANKS: u32 = 1 << ROOT.bits;

// Kinds below these are `Collective`'s numbers.
const ALL_TO_ALL_V: u64 = 8;
const MESSAGE: u64 = 9;
const SPLIT: u64 = 10;
const UNKNOWN_REDUCTION: u64 = 7;
const REDUCTIONS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "premulsum"];

impl Signature {
    /// The signature of a validated call that follows `previous`, which is the default at first.
    pub fn after(previous: &Self, call: &Call, on_device: bool) -> Self {
        let mut fields =
            (call.data_type as u64) << TYPE.shift | u64::from(on_device) << DEVICE.shift;
        let mut count = call.count as u64;
        match &call.operation {
            Operation::Collective(call) => {
                let reduction: u64 = match call.reduction {
                    Reduction::Avg => 4,
                    Reduction::PreMulSum(_) => 5,
                    plain => plain.operator() as u64,
                };
                fields |= (call.collective as u64) << KIND.shift
                    | reduction << REDUCTION.shift
                    | u64::from(!call.bias.is_null()) << BIAS.shift
                    | u64::from(call.root) << ROOT.shift;
            }
            Operation::AllToAllV(_) => (fields, count) = (fields | ALL_TO_ALL_V << KIND.shift, 0),
            Operation::Send { .. } | Operation::Receive { .. } => fields |= MESSAGE << KIND.shift,
        }
        Self::chain(previous, count, fields)
    }

    /// The signature of the send or receive with this number.
    pub(crate) fn of_message(number: u64, call: &Call, on_device: bool) -> Self {
        Self::after(&Self([number - 1, 0, 0]), call, on_device)
    }

    /// The signature of a tagged message. Its number stands for the tag.
    pub(crate) fn of_tagged(tag: u32, count: usize, data_type: DataType) -> Self {
        let fields = MESSAGE << KIND.shift | (data_type as u64) << TYPE.shift | 1 << TAGGED.shift;
        Self([u64::from(tag) + 1, count as u64, fields])
    }

    /// The signature of a vendor's collective, with its root, or else of a message. Its profiler
    /// interface does not tell the reduction.
    pub fn profiled(
        previous: &Self,
        collective: Option<(Collective, u32)>,
        data_type: DataType,
        count: usize,
    ) -> Self {
        let kind = collective.map_or(MESSAGE, |(it, _)| it as u64);
        let root = collective.filter(|(it, _)| it.has_root()).map_or(0, |(_, root)| root);
        let fields = kind << KIND.shift
            | (data_type as u64) << TYPE.shift
            | UNKNOWN_REDUCTION << REDUCTION.shift
            | 1 << DEVICE.shift
            | u64::from(root % MOST_RANKS) << ROOT.shift;
        Self::chain(previous, count as u64, fields)
    }

    pub fn of_split(previous: &Self) -> Self {
        Self::chain(previous, 0, SPLIT << KIND.shift)
    }

    fn chain(previous: &Self, count: u64, fields: u64) -> Self {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let past = mix(mix(previous.0[1]) ^ previous.0[2]) >> PAST.shift;
        Self([previous.number() + 1, count, fields | past << PAST.shift])
    }

    /// Returns a copy with another count, such as that of one peer's piece of an `AllToAllV`.
    pub(crate) fn with_count(self, count: usize) -> Self {
        Self([self.0[0], count as u64, self.0[2]])
    }

    /// Returns a copy with the fingerprint of an algorithm that bypassed selection, or 0 for none.
    pub(crate) fn with_choice(self, fingerprint: u64) -> Self {
        Self([self.0[0], self.0[1], self.0[2] ^ fingerprint << PAST.shift])
    }

    pub fn number(&self) -> u64 {
        self.0[0]
    }

    /// Returns the operation's name, such as "allreduce", or "message" for a send or a receive.
    pub fn name(&self) -> &'static str {
        match self.collective() {
            Some(collective) => collective.name(),
            None if self.is_message() => "message",
            None if self.get(KIND) == SPLIT => "split",
            None => "alltoallv",
        }
    }

    pub fn is_message(&self) -> bool {
        self.get(KIND) == MESSAGE
    }

    /// Whether this is a message that holds up no other call of its rank.
    pub fn is_tagged(&self) -> bool {
        self.is_message() && self.get(TAGGED) == 1
    }

    pub(crate) fn count(&self) -> usize {
        self.0[1] as usize
    }

    /// Returns the bytes in one block.
    pub(crate) fn bytes(&self) -> usize {
        self.count() * DataType::ALL.get(self.get(TYPE) as usize).map_or(0, |it| it.size())
    }

    pub fn is_on_device(&self) -> bool {
        self.get(DEVICE) == 1
    }

    /// Whether finishing this call proves that every rank made the same one.
    pub fn hears_from_all(&self) -> bool {
        self.collective().is_none_or(|it| !it.has_root() && self.0[1] > 0)
    }

    /// Returns whether the same collectives came before both calls.
    pub fn has_the_past_of(&self, other: &Self) -> bool {
        self.get(PAST) == other.get(PAST)
    }

    /// Returns the first argument that differs, with this call's value and the other's.
    pub(crate) fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        let mut pairs = self.arguments().into_iter().zip(other.arguments());
        pairs
            .find(|(ours, theirs)| ours != theirs)
            .map(|((name, ours), (_, theirs))| (name, ours, theirs))
    }

    fn arguments(&self) -> [(&'static str, String); 7] {
        let either =
            |field, set: &str, clear: &str| if self.get(field) == 1 { set } else { clear }.into();
        [
            ("collective", self.name().into()),
            ("count", self.0[1].to_string()),
            ("type", self.type_name().into()),
            ("op", self.reduction_name().into()),
            ("root", self.get(ROOT).to_string()),
            ("bias", either(BIAS, "given", "none")),
            ("memory", either(DEVICE, "device", "host")),
        ]
    }

    fn get(&self, field: Field) -> u64 {
        self.0[2] >> field.shift & ((1 << field.bits) - 1)
    }

    fn collective(&self) -> Option<Collective> {
        Collective::ALL.get(self.get(KIND) as usize).copied()
    }

    fn type_name(&self) -> &'static str {
        DataType::ALL.get(self.get(TYPE) as usize).map_or("?", |it| it.name())
    }

    fn reduction_name(&self) -> &'static str {
        REDUCTIONS.get(self.get(REDUCTION) as usize).unwrap_or(&"?")
    }
}

/// For example "allreduce 1042 (4096 f32, sum)".
impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_tagged() {
            true => write!(formatter, "a message with tag {}", self.number() - 1)?,
            false => write!(formatter, "{} {}", self.name(), self.number())?,
        }
        if self.get(KIND) == SPLIT {
            return Ok(());
        }
        formatter.write_str(" (")?;
        if self.get(KIND) != ALL_TO_ALL_V {
            write!(formatter, "{} ", self.0[1])?;
        }
        formatter.write_str(self.type_name())?;
        if self.collective().is_some_and(Collective::reduces)
            && self.get(REDUCTION) != UNKNOWN_REDUCTION
        {
            write!(formatter, ", {}", self.reduction_name())?;
        }
        if self.collective().is_some_and(Collective::has_root) {
            write!(formatter, ", root {}", self.get(ROOT))?;
        }
        formatter.write_str(")")
    }
}
