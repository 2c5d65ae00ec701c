//! Applies a call's type and op to its bytes: scaling, reduction, division and bias. Every path of
//! the CPU executor reaches the SIMD kernels through it.

use std::ptr;

use rcx_kernels::DataType;
use rcx_kernels::cpu::{self, Averager, Reducer};

use crate::types::call::{CollectiveCall, Factor, Reduction};

/// The arithmetic of one call. Every input element passes through [`load`](Self::load) once if the
/// op [`scales`](Self::scales), and every result through [`finish`](Self::finish). In between, the
/// op is a plain operator.
pub(super) struct Arithmetic {
    data_type: DataType,
    reducer: Reducer,
    /// Takes the reducer's place in an average of floats.
    averager: Option<Averager>,
    factor: Option<[u8; 8]>,
    divisor: Option<u32>,
}

impl Arithmetic {
    /// # Safety
    /// A factor's address is valid for one element.
    #[inline]
    pub(super) unsafe fn new(data_type: DataType, call: &CollectiveCall, ranks: u32) -> Self {
        let (factor, divisor) = match call.reduction {
            Reduction::Avg if data_type.is_integer() => (None, Some(ranks)),
            Reduction::PreMulSum(Factor::Value(value)) => (Some(value), None),
            Reduction::PreMulSum(Factor::At(address)) => {
                let mut value = [0; 8];
                // SAFETY: the address is valid for one element, and no element is larger than the
                // array.
                unsafe { ptr::copy(address as *const u8, value.as_mut_ptr(), data_type.size()) };
                (Some(value), None)
            }
            _ => (None, None),
        };
        let operator = call.reduction.operator();
        let averager =
            (call.reduction == Reduction::Avg).then(|| Averager::new(data_type, ranks)).flatten();
        Self { data_type, reducer: Reducer::new(data_type, operator), averager, factor, divisor }
    }

    pub(super) fn element_bytes(&self) -> usize {
        self.data_type.size()
    }

    pub(super) fn scales(&self) -> bool {
        self.factor.is_some()
    }

    pub(super) fn needs_terms(&self) -> bool {
        self.averager.is_some()
    }

    /// Copies input, scaling it if the op asks for that.
    ///
    /// # Safety
    /// Both are valid for `bytes`, and are equal or do not overlap.
    #[inline]
    pub(super) unsafe fn load(&self, target: *mut u8, input: *const u8, bytes: usize) {
        // SAFETY: both ranges are valid for `bytes`, and are equal or disjoint.
        unsafe {
            match self.factor {
                Some(factor) => {
                    cpu::scale(self.data_type, target, input, self.count(bytes), factor)
                }
                None => copy(target, input, bytes),
            }
        }
    }

    /// Reduces two or more operands from left to right. `terms` counts the ranks' inputs in the
    /// first operand, and in each other one.
    ///
    /// # Safety
    /// All are valid for `bytes`. The target equals an operand or does not overlap it.
    #[inline]
    pub(super) unsafe fn reduce(
        &self,
        target: *mut u8,
        operands: &[*const u8],
        terms: [u32; 2],
        bytes: usize,
    ) {
        // SAFETY: all ranges hold that many elements, and the target is an operand or disjoint.
        unsafe {
            match self.averager {
                Some(averager) => averager.average(target, operands, terms, self.count(bytes)),
                None => self.reducer.reduce(target, operands, self.count(bytes)),
            }
        }
    }

    /// Divides an integer average, and then applies the bias.
    ///
    /// # Safety
    /// The result, and the bias unless it is null, are valid for `bytes` and do not overlap.
    #[inline]
    pub(super) unsafe fn finish(&self, result: *mut u8, bias: *const u8, bytes: usize) {
        // SAFETY: the result and the bias hold that many elements, and are disjoint.
        unsafe {
            if let Some(divisor) = self.divisor {
                cpu::divide(self.data_type, result, self.count(bytes), divisor);
            }
            if !bias.is_null() {
                self.reducer.reduce(result, &[result, bias], self.count(bytes));
            }
        }
    }

    fn count(&self, bytes: usize) -> usize {
        bytes >> self.data_type.size().trailing_zeros()
    }
}

/// # Safety
/// Both are valid for `bytes`, and are equal or do not overlap.
#[inline]
pub(super) unsafe fn copy(target: *mut u8, source: *const u8, bytes: usize) {
    if !ptr::eq(target, source) {
        // SAFETY: both ranges are valid for `bytes`, and are disjoint since they are not equal.
        unsafe { ptr::copy_nonoverlapping(source, target, bytes) };
    }
}
