//! SIMD reductions for the CPU executor.
//!
//! Hosts with different CPUs share a job, so a result's bits depend on the inputs and their order
//! alone, never on the instruction set, the alignment or an element's position. The rules:
//!
//! - Integers wrap.
//! - Floats narrower than `f32` are reduced in `f32` and rounded once, to nearest even.
//! - 8-bit floats saturate at the largest finite value, and so does an infinity.
//! - Min and Max prefer a number to NaN, and order -0 below +0.
//! - A NaN result has every bit set but the sign; the fnuz types have only `0x80`.

mod average;
#[cfg(target_arch = "x86_64")]
mod avx512_bf16;
mod division;
mod format;
mod number;
mod reduce;
mod scaling;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::sync::LazyLock;

pub use division::{divide, divide_using};
pub use scaling::{element, scale};

use crate::{DataType, Operator, average_divisor, average_weight};

/// The vector instructions that a [`Reducer`] uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// AVX-512 with its conversion to bf16.
    Avx512Bf16,
    Avx512,
    Avx2,
    /// What every CPU of the architecture has: SSE2 or NEON.
    Portable,
}

impl InstructionSet {
    /// The fastest comes first.
    pub const ALL: [Self; 4] = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];

    /// Returns the fastest that this CPU has.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            let mut sets = InstructionSet::ALL.into_iter();
            sets.find(|set| set.is_available()).unwrap_or(InstructionSet::Portable)
        });
        *BEST
    }

    #[inline]
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => x86::has_avx512() && is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::has_avx512(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::has_avx2(),
            other => other == Self::Portable,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Portable => "portable",
        })
    }
}

/// Combines buffers of one type with one operator.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    kernel: reduce::Kernel,
}

impl Reducer {
    #[inline]
    pub fn new(data_type: DataType, operator: Operator) -> Self {
        Self { kernel: kernel(InstructionSet::best(), data_type, operator) }
    }

    /// Returns a reducer that uses `set`, if this CPU has it.
    pub fn using(set: InstructionSet, data_type: DataType, operator: Operator) -> Option<Self> {
        set.is_available().then(|| Self { kernel: kernel(set, data_type, operator) })
    }

    /// Reduces two or more inputs from left to right into `out`, in one pass over memory.
    ///
    /// # Safety
    /// Every pointer is valid for `count` elements, at any alignment. `out` either equals an input
    /// or does not overlap it.
    #[inline]
    pub unsafe fn reduce(&self, out: *mut u8, inputs: &[*const u8], count: usize) {
        let [first, second, others @ ..] = inputs else {
            panic!("a reduction needs two inputs or more");
        };
        // SAFETY: the constructors checked the CPU, and every pointer is valid for `count`
        // elements.
        unsafe { (self.kernel)(out, *first, *second, others, count) }
    }
}

/// Averages buffers of one type of float.
#[derive(Clone, Copy, Debug)]
pub struct Averager {
    kernel: average::Kernel,
    ranks: u32,
}

impl Averager {
    /// `None` for integers, which are summed and then [divided](divide).
    pub fn new(data_type: DataType, ranks: u32) -> Option<Self> {
        Self::using(InstructionSet::best(), data_type, ranks)
    }

    /// `None` also if this CPU lacks `set`.
    pub fn using(set: InstructionSet, data_type: DataType, ranks: u32) -> Option<Self> {
        let kernel = match set {
            _ if !set.is_available() => None,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 if data_type == DataType::BF16 => Some(avx512_bf16::AVERAGE),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 | InstructionSet::Avx512 => {
                average::kernel::<x86::Avx512>(data_type)
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => average::kernel::<x86::Avx2>(data_type),
            _ => average::kernel::<reduce::Portable>(data_type),
        };
        Some(Self { kernel: kernel?, ranks })
    }

    /// Runs one step of the average, as [`average_weight`] describes it. The first input holds the
    /// inputs of `terms[0]` ranks, and each other one those of `terms[1]`.
    ///
    /// # Safety
    /// As for [`Reducer::reduce`].
    #[inline]
    pub unsafe fn average(
        &self,
        out: *mut u8,
        inputs: &[*const u8],
        terms: [u32; 2],
        count: usize,
    ) {
        assert!(!inputs.is_empty(), "an average needs an input");
        let all = terms[0] + terms[1] * (inputs.len() as u32 - 1);
        let [first, other] = terms.map(|it| average_weight(it, all));
        let weights = [first, other, average_divisor(all, self.ranks)];
        // SAFETY: the constructors checked the CPU, and every pointer is valid for `count`
        // elements.
        unsafe { (self.kernel)(out, inputs, weights, count) }
    }
}

fn kernel(set: InstructionSet, data_type: DataType, operator: Operator) -> reduce::Kernel {
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Bf16 if data_type == DataType::BF16 => avx512_bf16::kernel(operator),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Bf16 | InstructionSet::Avx512 => {
            reduce::kernel::<x86::Avx512>(data_type, operator)
        }
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => reduce::kernel::<x86::Avx2>(data_type, operator),
        _ => reduce::kernel::<reduce::Portable>(data_type, operator),
    }
}
