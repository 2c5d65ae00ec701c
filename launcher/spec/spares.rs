//! Decides whether a spare can replace a host, for restarts and `--preflight`.

use super::{Host, Job, MapBy};

impl Job {
    /// Returns the spare with the slots of the host at `index`, if it has room for that host's
    /// ranks.
    pub fn replacement_for(&self, spare: &Host, index: usize) -> Option<Host> {
        let needed = self.slots_in_use(index);
        let slots = self.per_host.or(spare.slots);
        let has_room = [slots, spare.max_slots].iter().all(|it| it.is_none() || *it >= needed);
        has_room.then(|| {
            let mut spare = spare.clone();
            spare.slots = self.hosts[index].slots.and(needed);
            spare
        })
    }

    /// The number of ranks on a host, or `None` if that depends on its topology.
    fn slots_in_use(&self, index: usize) -> Option<u32> {
        let slots = |host: &Host| self.per_host.or(host.slots);
        let before = self.hosts[..index].iter().map(|it| slots(it).unwrap_or(1));
        let before = before.fold(0, u32::saturating_add);
        let left = self.ranks.filter(|_| self.map_by == MapBy::Slot);
        let left = left.map_or(u32::MAX, |ranks| ranks.saturating_sub(before).max(1));
        slots(&self.hosts[index]).map(|slots| slots.min(left))
    }
}
