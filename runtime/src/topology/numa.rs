//! Decides on which NUMA node the shared memory that belongs to a rank should lie.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use super::sysfs::Root;

/// The NUMA node of each CPU of a host.
pub(crate) struct NumaMap(pub(super) BTreeMap<u32, u32>);

impl NumaMap {
    pub(crate) fn of_this_host() -> &'static Self {
        static DETECTED: LazyLock<NumaMap> = LazyLock::new(|| Root(Path::new("/")).numa_map());
        &DETECTED
    }

    /// Returns the node of a rank that may run on the CPUs of this affinity mask. It is `None` where
    /// there is nothing to choose: on a host with one node, or if the rank may move between nodes.
    pub(crate) fn home_node(&self, mask: &[u64]) -> Option<u32> {
        let is_allowed =
            |cpu: u32| mask.get(cpu as usize / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1);
        let mut allowed = self.0.iter().filter(|it| is_allowed(*it.0)).map(|it| *it.1);
        let home: u32 = allowed.next()?;
        (allowed.all(|node| node == home) && self.0.values().any(|&node| node != home))
            .then_some(home)
    }
}
