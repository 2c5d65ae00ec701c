//! A host's RDMA adapters, their distances from its GPUs, and which of them a rank uses.

use std::path::Path;

use rcx_algorithms::RdmaSpeed;
use serde::{Deserialize, Serialize};

use super::sysfs::Root;
use super::{BusId, Description, Distance, HostTopology, PciPlace, RdmaPort, Variables};

/// Where devices lie in the PCI tree. A topology file corrects sysfs, which in a virtual machine
/// shows no tree.
pub(super) struct PciMap<'a> {
    pub sysfs: Option<&'a Path>,
    pub description: Option<&'a Description>,
}

/// A device's PCI position in the topology file, and in sysfs.
type Places = [Option<PciPlace>; 2];

impl PciMap<'_> {
    fn places(&self, bus_id: Option<BusId>) -> Places {
        let find = |place: &dyn Fn(BusId) -> Option<PciPlace>| {
            place(bus_id?).or_else(|| place(bus_id?.card()))
        };
        [find(&|it| self.description?.place_of(it)), find(&|it| PciPlace::under(self.sysfs?, it))]
    }

    /// Fills in the distances between the host's adapters and its GPUs.
    pub fn measure(&self, host: &mut HostTopology) {
        let gpus = Vec::from_iter(host.gpus.iter().map(|it| self.places(Some(it.bus_id))));
        for nic in &mut host.nics {
            let own = self.places(nic.bus_id);
            nic.distances = gpus.iter().map(|gpu| distance(gpu, &own)).collect();
        }
    }
}

fn distance(a: &Places, b: &Places) -> Option<Distance> {
    a.iter().zip(b).find_map(|(a, b)| Some(a.as_ref()?.distance_to(b.as_ref()?)))
}

/// A port of an RDMA adapter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub bus_id: Option<BusId>,
    pub is_up: bool,
    pub megabits_per_second: Option<u32>,
    /// The distance from each of the host's GPUs.
    pub distances: Vec<Option<Distance>>,
}

impl From<RdmaPort> for Nic {
    fn from(port: RdmaPort) -> Self {
        let megabits_per_second = Some(port.gigabits_per_second * 1000).filter(|&it| it > 0);
        Self {
            name: port.name(),
            bus_id: port.bus_id,
            is_up: port.is_active(),
            megabits_per_second,
            distances: Vec::new(),
        }
    }
}

impl HostTopology {
    /// Returns the adapters that a rank with `gpus[gpu]` uses, unless its settings exclude some.
    pub fn nic_choice(&self, gpu: usize) -> NicChoice {
        let merits = |it: &Nic| {
            (
                it.distances.get(gpu).copied().flatten(),
                it.is_up.then_some(it.megabits_per_second.unwrap_or(0)),
            )
        };
        NicChoice::new(&Vec::from_iter(self.nics.iter().map(merits)))
    }
}

/// A rank's adapters from best to worst, as indexes into the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicChoice {
    order: Vec<usize>,
    /// How many of the first adapters are equally good. The rank stripes over those.
    nearest: usize,
    /// Each adapter's distance from the GPU, and its speed unless it is down.
    nics: Vec<(Option<Distance>, Option<u32>)>,
}

impl NicChoice {
    /// Each adapter has its distance from the rank's GPU, and its speed unless it is down. One with
    /// less than half the best speed is taken to be for management, however near it is.
    fn new(nics: &[(Option<Distance>, Option<u32>)]) -> Self {
        let fastest = nics.iter().filter_map(|it| it.1).max().unwrap_or(0);
        let drawbacks = |&index: &usize| {
            let (distance, speed) = nics[index];
            (speed.is_none(), speed.unwrap_or(0) < fastest / 2, distance.unwrap_or(Distance::Sys))
        };
        let mut order = Vec::from_iter(0..nics.len());
        order.sort_by_key(drawbacks);
        let nearest = order.iter().take_while(|it| drawbacks(it) == drawbacks(&order[0])).count();
        Self { order, nearest, nics: nics.to_vec() }
    }

    /// Ranks the adapters for this GPU, given each adapter's PCI address and speed.
    pub(crate) fn on_this_host(
        gpu: Option<BusId>,
        nics: impl Iterator<Item = (Option<BusId>, Option<u32>)>,
    ) -> Self {
        let overlay = || super::overlay_path(&Root(Path::new("/")), &Variables::from_environment());
        let path = crate::base::settings::path(&["RCX_TOPOLOGY"]).or_else(overlay);
        let description = path.and_then(|it| Description::read(&it).ok());
        let map = PciMap { sysfs: Some(Path::new("/sys")), description: description.as_ref() };
        let gpu = map.places(gpu);
        Self::new(&Vec::from_iter(
            nics.map(|(nic, speed)| (distance(&gpu, &map.places(nic)), speed)),
        ))
    }

    pub fn nearest(&self) -> &[usize] {
        &self.order[..self.nearest]
    }

    /// Returns the adapters that are up and not for management, from near to far.
    pub(crate) fn fast(&self) -> impl Iterator<Item = usize> {
        let fastest = self.nics.iter().filter_map(|it| it.1).max().unwrap_or(0);
        let is_fast = move |&it: &usize| self.nics[it].1.is_some_and(|it| it >= fastest / 2);
        self.order.iter().copied().filter(is_fast)
    }

    /// Returns the Mb/s of the rank's nearest adapters, and of all the host's fast ones. As in NCCL,
    /// an adapter that gives no speed counts as 10 Gb/s.
    pub(crate) fn speed(&self) -> RdmaSpeed {
        let of = |nic: usize| self.nics[nic].1.filter(|&it| it > 0).unwrap_or(10_000);
        RdmaSpeed {
            of_rank: self.nearest().iter().copied().map(of).fold(0, u32::saturating_add),
            of_host: self.fast().map(of).fold(0, u32::saturating_add),
        }
    }

    /// An unknown distance counts as the greatest.
    pub(crate) fn distance(&self, nic: usize) -> Distance {
        self.nics[nic].0.unwrap_or(Distance::Sys)
    }

    /// Returns the order in which the rank's connection number `turn` tries the adapters.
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
        assert_eq!(Vec::from_iter(choice.fast()), [3, 4, 2]);
        assert_eq!(choice.speed(), RdmaSpeed { of_rank: 600, of_host: 1000 });
        assert_eq!(Vec::from_iter(choice.order_for(0)), [3, 4, 2, 1, 0]);
        assert_eq!(Vec::from_iter(choice.order_for(1)), [4, 3, 2, 1, 0]);
    }
}
