//! A fixed byte pattern that the memory, GPU and link tests write and then compare against.

use std::sync::LazyLock;

/// A prime, so that data which is displaced by a power of two does not match.
pub const PERIOD: usize = 262_139;

/// Two periods, so that a whole period can be sliced from any offset.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes.repeat(2)
});

/// One period of the pattern, starting at `offset`.
pub fn from(offset: usize) -> &'static [u8] {
    &BYTES[offset % PERIOD..][..PERIOD]
}

pub fn fill(memory: &mut [u8], offset: usize) {
    memory.chunks_mut(PERIOD).for_each(|it| it.copy_from_slice(&from(offset)[..it.len()]));
}

pub fn wrong_bytes(memory: &[u8], offset: usize) -> u64 {
    let expected = from(offset);
    let differing = memory.chunks(PERIOD).filter(|it| !expected.starts_with(it));
    differing.map(|it| it.iter().zip(expected).filter(|(a, b)| a != b).count() as u64).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_and_a_misplaced_page_are_both_counted() {
        let mut memory = vec![0; 1 << 20];
        fill(&mut memory, 5);
        assert_eq!(wrong_bytes(&memory, 5), 0);
        assert_eq!(wrong_bytes(&memory[300_000..], 300_005), 0);
        memory[(1 << 20) - 1] ^= 1;
        assert_eq!(wrong_bytes(&memory, 5), 1);
        memory.copy_within(..4096, 1 << 18);
        assert!(wrong_bytes(&memory, 5) > 4000);
    }
}
