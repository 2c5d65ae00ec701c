//! Asks Linux to put shared memory on a NUMA node.

use std::ops::Range;

use libc::{c_int, c_ulong};

use super::whole_pages;

/// Has the pages of this part of a shared mapping allocated on `node` while that has room, whichever
/// process touches them first. A policy that the user gave this thread, as with `numactl`, wins.
///
/// This affects only speed, so nothing reports a refusal: containers often forbid both calls.
pub(crate) fn prefer_node(addresses: Range<usize>, node: u32) {
    if policy_at(None) != Some(libc::MPOL_DEFAULT) {
        return;
    }
    let (pages, bits) = (whole_pages(addresses), c_ulong::BITS as usize);
    let mut mask: Vec<c_ulong> = vec![0; node as usize / bits + 1];
    mask[node as usize / bits] = 1 << (node as usize % bits);
    // Linux reads one bit fewer than it is told.
    let told: usize = mask.len() * bits + 1;
    // SAFETY: the call reads only the mask, and changes no page's contents.
    unsafe {
        let (start, mode) = (pages.start, libc::MPOL_PREFERRED as c_ulong);
        libc::syscall(libc::SYS_mbind, start, pages.len(), mode, mask.as_ptr(), told, 0_usize);
    }
}

/// Returns the policy for an address, or else the calling thread's.
fn policy_at(address: Option<usize>) -> Option<c_int> {
    const MPOL_F_ADDR: usize = 2;
    let (address, flags) = address.map_or((0, 0), |it| (it, MPOL_F_ADDR));
    let mut mode: c_int = 0;
    // SAFETY: without a mask, the call writes only to `mode`.
    let result = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0_usize, 0_usize, address, flags)
    };
    (result == 0).then_some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::os::SharedMemory;

    const PART: usize = 1 << 16;

    #[test]
    fn a_preference_holds_for_every_mapping_unless_the_user_has_a_policy() {
        let (own, file) = SharedMemory::create(c"test", 3 * PART).unwrap();
        let other = SharedMemory::map(&file, 3 * PART).unwrap();
        let part = |memory: &SharedMemory, index: usize| {
            let start = memory.at::<u8>(index * PART).addr();
            start..start + PART
        };
        if policy_at(None).is_none() {
            // The calls are forbidden here, which must not be an error.
            return prefer_node(part(&own, 1), 0);
        }
        prefer_node(part(&own, 1), 0);
        let (mode, mask): (c_ulong, c_ulong) = (libc::MPOL_INTERLEAVE as c_ulong, 1);
        // SAFETY: the call reads only the mask, and the policy ends with this test's thread.
        assert_eq!(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, 2_usize) }, 0);
        prefer_node(part(&own, 2), 0);
        let policies = [0, 1, 2].map(|index| policy_at(Some(part(&other, index).start)).unwrap());
        assert_eq!(policies, [libc::MPOL_DEFAULT, libc::MPOL_PREFERRED, libc::MPOL_DEFAULT]);
    }
}
