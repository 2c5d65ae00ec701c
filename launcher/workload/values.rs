//! A workload's inputs and expected outputs. The results are exact in every type and in any order
//! of reduction.

use rcx_kernels::cpu;
use rcx_runtime::{Collective, DataType, Reduction};

use super::Case;

/// The values of a buffer repeat, so that it is quick to fill and to check.
pub struct Values {
    case: Case,
    ranks: usize,
    /// Elements in a block.
    count: usize,
}

impl Values {
    pub fn new(case: Case, ranks: u32, count: usize) -> Self {
        Self { case, ranks: ranks as usize, count }
    }

    /// The pattern that fills block `block` of a rank's input.
    pub fn input(&self, rank: usize, block: usize) -> Vec<u8> {
        self.period(|index| match self.case.collective.reduces() {
            true => cpu::element(self.case.data_type, self.operand(rank, block, index)),
            false => scramble(rank, block, index).to_ne_bytes(),
        })
    }

    /// The pattern that must fill block `block` of a rank's output.
    pub fn output(&self, rank: usize, block: usize) -> Vec<u8> {
        let root = self.case.root as usize;
        match self.case.collective {
            Collective::AllReduce | Collective::Reduce => self.period(|it| self.reduced(0, it)),
            Collective::ReduceScatter => self.period(|index| self.reduced(rank, index)),
            Collective::AllGather | Collective::Gather => self.input(block, 0),
            Collective::AllToAll => self.input(block, rank),
            Collective::Broadcast => self.input(root, 0),
            Collective::Scatter => self.input(root, rank),
        }
    }

    /// Builds a pattern. Its length is odd, so that misplaced data shows, and long enough for every
    /// rank to contribute.
    fn period(&self, element: impl Fn(usize) -> [u8; 8]) -> Vec<u8> {
        let size = self.case.data_type.size();
        let length = self.count.min((self.ranks | 1).max(1021));
        (0..length).flat_map(|index| element(index).into_iter().take(size)).collect()
    }

    /// At each index, as many ranks as can add up exactly contribute 1, 2 or 4. The others
    /// contribute a value that leaves the result unchanged.
    fn operand(&self, rank: usize, block: usize, index: usize) -> f64 {
        let largest_exact_sum = match self.case.data_type {
            DataType::BF16 | DataType::F16 => 256,
            narrow if narrow.size() == 1 => 8,
            _ => 1 << 24,
        };
        let (contributors, neutral) = match self.case.reduction {
            Reduction::Sum => (largest_exact_sum / 4, 0.0),
            Reduction::Prod => (2, 1.0),
            Reduction::Min => (2, 8.0),
            _ => (2, 0.0),
        };
        match (rank + index) % self.ranks < contributors {
            true => f64::from(1 << (scramble(rank, block, index) % 3)),
            false => neutral,
        }
    }

    fn reduced(&self, block: usize, index: usize) -> [u8; 8] {
        let data_type = self.case.data_type;
        let operands = (0..self.ranks).map(|rank| self.operand(rank, block, index));
        let total = match self.case.reduction {
            Reduction::Prod => operands.product(),
            Reduction::Max => operands.fold(f64::MIN, f64::max),
            Reduction::Min => operands.fold(f64::MAX, f64::min),
            Reduction::Avg => operands.sum::<f64>() / self.ranks as f64,
            _ => operands.sum(),
        };
        cpu::element(data_type, total)
    }
}

/// Bits that look random, and are the same on every host.
fn scramble(rank: usize, block: usize, index: usize) -> u64 {
    [rank, block, index].into_iter().fold(1, |bits: u64, part| {
        let product = (bits ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ product >> 32
    })
}
