//! Chooses the fewest hosts to drop so that no failed link is left, for the verdict's usable hosts.
//! That is a minimum vertex cover.

use std::collections::{BTreeMap, BTreeSet};

/// The problem is NP-hard. After this many branches in one component the rest is chosen greedily.
const BRANCHES: u32 = 20_000;

/// A bit set of the hosts of one connected component.
type Set = u128;

/// Among covers of equal size, prefers to keep `flawless` hosts, and then those early in the list.
pub fn fewest(links: &[[usize; 2]], flawless: impl Fn(usize) -> bool) -> BTreeSet<usize> {
    let mut peers: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for &[first, second] in links {
        peers.entry(first).or_default().insert(second);
        peers.entry(second).or_default().insert(first);
    }
    let mut left: BTreeSet<usize> = peers.keys().copied().collect();
    let mut dropped = BTreeSet::new();
    while let Some(first) = left.pop_first() {
        let (mut component, mut next) = (vec![first], 0);
        while let Some(host) = component.get(next) {
            component.extend(peers[host].iter().filter(|peer| left.remove(peer)));
            next += 1;
        }
        component.sort_unstable();
        if component.len() > Set::BITS as usize {
            component.sort_by_key(|host| peers[host].len());
            for host in component {
                if !dropped.contains(&host) {
                    dropped.extend(&peers[&host]);
                }
            }
            continue;
        }
        let set = |is_in: &dyn Fn(usize) -> bool| -> Set {
            component.iter().enumerate().filter(|&(_, &it)| is_in(it)).map(|(at, _)| 1 << at).sum()
        };
        let mut search = Search {
            peers: component.iter().map(|host| set(&|it| peers[host].contains(&it))).collect(),
            flawless: set(&flawless),
            branches: BRANCHES,
        };
        let all = set(&|_| true);
        dropped.extend(members(all & !search.most(all)).map(|place| component[place]));
    }
    dropped
}

struct Search {
    peers: Vec<Set>,
    flawless: Set,
    branches: u32,
}

impl Search {
    /// The best subset of `among` that has no failed link inside it.
    fn most(&mut self, among: Set) -> Set {
        let near = |host: usize| self.peers[host] & among;
        // Keeping a host with at most one failed link is never worse than keeping its peer.
        let is_safe = |&host: &usize| {
            near(host).count_ones() <= 1 && self.worth(1 << host) >= self.worth(near(host))
        };
        if let Some(host) = members(among).find(is_safe) {
            return 1 << host | self.most(among & !(1 << host | near(host)));
        }
        let Some(worst) = members(among).max_by_key(|&it| near(it).count_ones()) else { return 0 };
        let (rest, peers) = (among & !(1 << worst), near(worst));
        let without = self.most(rest);
        if self.branches == 0 || self.worth(1 << worst | rest & !peers) <= self.worth(without) {
            return without;
        }
        self.branches -= 1;
        let with = 1 << worst | self.most(rest & !peers);
        if self.worth(with) > self.worth(without) { with } else { without }
    }

    fn worth(&self, kept: Set) -> (u32, u32) {
        (kept.count_ones(), (kept & self.flawless).count_ones())
    }
}

fn members(set: Set) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}
