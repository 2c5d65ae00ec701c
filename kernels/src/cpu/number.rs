//! The four operators, written without branches so that they vectorise.

use crate::Operator;

pub const SUM: u8 = Operator::Sum as u8;
pub const PROD: u8 = Operator::Prod as u8;
pub const MAX: u8 = Operator::Max as u8;
pub const MIN: u8 = Operator::Min as u8;

/// The accumulator of a reduction: a number, or an array of them that is combined lane by lane.
pub trait Number: Copy {
    fn combine<const OPERATOR: u8>(self, other: Self) -> Self;
}

impl<T: Number, const LANES: usize> Number for [T; LANES] {
    #[inline(always)]
    fn combine<const OPERATOR: u8>(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            self[lane] = self[lane].combine::<OPERATOR>(other[lane]);
        }
        self
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            #[inline(always)]
            fn combine<const OPERATOR: u8>(self, other: Self) -> Self {
                match OPERATOR {
                    SUM => self.wrapping_add(other),
                    PROD => self.wrapping_mul(other),
                    MAX => self.max(other),
                    _ => self.min(other),
                }
            }
        }
    )*};
}
integers!(i8, u8, i32, u32, i64, u64);

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            #[inline(always)]
            fn combine<const OPERATOR: u8>(self, other: Self) -> Self {
                let (mine, theirs) = (self.to_bits(), other.to_bits());
                // The only equal numbers with different bits are the two zeros, so `tie` picks the
                // sign.
                let (wins, tie) = match OPERATOR {
                    SUM => return self + other,
                    PROD => return self * other,
                    MAX => (self > other, mine & theirs),
                    _ => (self < other, mine | theirs),
                };
                let winner = if wins | other.is_nan() { mine } else { theirs };
                Self::from_bits(if self == other { tie } else { winner })
            }
        }
    )*};
}
floats!(f32, f64);
