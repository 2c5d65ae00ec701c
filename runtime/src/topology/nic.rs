//! Which of a host's RDMA adapters a rank uses.

use std::path::Path;

use super::sysfs::Root;
use super::{BusId, Description, Distance, PciPlace, Variables};

/// Where devices lie in the PCI tree. A topology file corrects sysfs, which in a virtual machine
/// shows no tree.
pub(super) struct PciMap<'a> {
    pub sysfs: Option<&'a Path>,
    pub description: Option<&'a Description>,
}

impl PciMap<'_> {
    pub fn distance(&self, gpu: BusId, nic: BusId) -> Option<Distance> {
        let between = |place: &dyn Fn(BusId) -> Option<PciPlace>| {
            let find = |it: BusId| place(it).or_else(|| place(it.card()));
            Some(find(gpu)?.distance_to(&find(nic)?))
        };
        between(&|it| self.description?.place_of(it))
            .or_else(|| between(&|it| PciPlace::under(self.sysfs?, it)))
    }
}

/// A rank's adapters from best to worst, as indexes into the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicChoice {
    order: Vec<usize>,
    /// This many are equally good, and the rank stripes over them.
    nearest: usize,
}

impl NicChoice {
    /// Each adapter has its distance from the rank's GPU, and its speed unless it is down. One with
    /// less than half the best speed is taken to be for management, however near it is.
    pub fn new(nics: &[(Option<Distance>, Option<u32>)]) -> Self {
        let fastest = nics.iter().filter_map(|it| it.1).max().unwrap_or(0);
        let drawbacks = |&index: &usize| {
            let (distance, speed) = nics[index];
            (speed.is_none(), speed.unwrap_or(0) < fastest / 2, distance.unwrap_or(Distance::Sys))
        };
        let mut order = Vec::from_iter(0..nics.len());
        order.sort_by_key(drawbacks);
        let nearest = order.iter().take_while(|it| drawbacks(it) == drawbacks(&order[0])).count();
        Self { order, nearest }
    }

    /// For a rank with this GPU, given each adapter's address and speed.
    pub(crate) fn on_this_host(
        gpu: Option<BusId>,
        nics: impl Iterator<Item = (Option<BusId>, Option<u32>)>,
    ) -> Self {
        let overlay = || super::overlay_path(&Root(Path::new("/")), &Variables::from_environment());
        let path = crate::base::settings::path(&["RCX_TOPOLOGY"]).or_else(overlay);
        let description = path.and_then(|it| Description::read(&it).ok());
        let map = PciMap { sysfs: Some(Path::new("/sys")), description: description.as_ref() };
        let distance = |nic: Option<BusId>| map.distance(gpu?, nic?);
        Self::new(&Vec::from_iter(nics.map(|(bus_id, speed)| (distance(bus_id), speed))))
    }

    pub fn nearest(&self) -> &[usize] {
        &self.order[..self.nearest]
    }

    /// The order in which a rank's connection of this number tries the adapters.
    pub(crate) fn order_for(&self, turn: usize) -> impl Iterator<Item = usize> {
        let (nearest, others) = self.order.split_at(self.nearest);
        let (later, first) = nearest.split_at(turn % nearest.len().max(1));
        first.iter().chain(later).chain(others).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_take_the_nearest_fast_adapters_in_turns() {
        let [near, far] = [Distance::Pix, Distance::Sys].map(Some);
        let nics = [
            (near, None),
            (near, Some(25)),
            (far, Some(400)),
            (near, Some(400)),
            (near, Some(200)),
        ];
        let choice = NicChoice::new(&nics);
        assert_eq!(choice.nearest(), [3, 4]);
        assert_eq!(Vec::from_iter(choice.order_for(0)), [3, 4, 2, 1, 0]);
        assert_eq!(Vec::from_iter(choice.order_for(1)), [4, 3, 2, 1, 0]);
    }
}
