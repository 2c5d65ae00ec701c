//! Chooses the pairs of hosts whose links the scheduler tests.

use std::collections::BTreeSet;

/// Up to this many hosts every pair is tested. Above it each host has about half as many peers.
pub fn all_pairs_limit(is_deep: bool) -> usize {
    if is_deep { 128 } else { 32 }
}

/// The distances at which a host's peers lie before and after it, with the host list as a ring.
///
/// They grow by a constant factor, so each host is tested with both its neighbours, which a ring
/// algorithm uses, and with hosts behind other switches.
pub fn distances(hosts: usize, limit: usize) -> BTreeSet<usize> {
    let farthest = hosts / 2;
    if hosts <= limit {
        return (1..=farthest).collect();
    }
    let count = limit / 4;
    let distance = |step: usize| (farthest as f64).powf(step as f64 / (count - 1) as f64).round();
    (0..count).map(|step| (distance(step) as usize).max(step + 1)).collect()
}

pub fn peers(host: usize, hosts: usize, distances: &BTreeSet<usize>) -> BTreeSet<usize> {
    distances.iter().flat_map(|far| [(host + far) % hosts, (host + hosts - far) % hosts]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_clusters_test_every_pair_and_large_ones_a_bounded_mutual_sample() {
        for hosts in (1..70).chain([1000, 4097]) {
            let distances = distances(hosts, 32);
            for host in [0, hosts / 3, hosts - 1] {
                let own = peers(host, hosts, &distances);
                assert!(!own.contains(&host));
                assert!(own.iter().all(|&peer| peers(peer, hosts, &distances).contains(&host)));
                if hosts <= 32 {
                    assert_eq!(own.len(), hosts - 1);
                } else {
                    assert!((15..=16).contains(&own.len()), "{hosts}: {own:?}");
                    assert!(own.contains(&((host + 1) % hosts)));
                    assert!(own.contains(&((host + hosts / 2) % hosts)));
                }
            }
        }
    }
}
