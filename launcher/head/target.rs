//! Chooses the algorithm directory for a placed job. Set-up, `--dry-run`, `rcx topo` and `rcx tune`
//! all ask here.

use std::path::{Path, PathBuf};

use rcx_algorithms::{Index, Memory};
use rcx_runtime::topology::{DirectoryChoice, Gpu, HostTopology, RankLocality, choose_directory};
use sha2::{Digest, Sha256};

use crate::spec::{Placement, RankPlace};

pub struct Target<'a> {
    ranks: &'a [RankPlace],
    topologies: &'a [HostTopology],
}

impl<'a> Target<'a> {
    pub fn new(placement: &'a Placement, topologies: &'a [HostTopology]) -> Self {
        Self { ranks: &placement.ranks, topologies }
    }

    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    pub fn memory(&self) -> Memory {
        if self.ranks.iter().all(|place| place.gpu.is_some()) {
            Memory::Device
        } else {
            Memory::Host
        }
    }

    /// The directory that ranks search first.
    pub fn directory(&self, users: Option<&Path>) -> DirectoryChoice {
        let at = |path: &Path, reason: &str| DirectoryChoice {
            name: Some(path.display().to_string()),
            reason: reason.to_owned(),
        };
        match (users, self.tuned()) {
            (Some(path), _) => at(path, "you named it"),
            (None, Some(path)) => at(&path, "rcx tune saved it for these ranks on such hosts"),
            (None, None) => self.bundled(),
        }
    }

    fn bundled(&self) -> DirectoryChoice {
        let hosts: Vec<u32> = self.ranks.iter().map(|place| place.host as u32).collect();
        let site = |place: &RankPlace| RankLocality::new(&self.topologies[place.host], place.gpu);
        choose_directory(
            &hosts,
            &self.ranks.iter().map(site).collect::<Vec<RankLocality>>(),
            self.memory(),
        )
    }

    /// The directory that `rcx tune` saved for jobs like this one.
    pub fn tuned(&self) -> Option<PathBuf> {
        // Skip computing the key for users who have never tuned.
        tuned_directories().filter(|all| all.is_dir())?;
        self.tuned_path().filter(|own| own.join(Index::FILE_NAME).exists())
    }

    /// Where [`Self::tuned`] looks. `None` for a user without a home.
    pub fn tuned_path(&self) -> Option<PathBuf> {
        Some(tuned_directories()?.join(self.key()))
    }

    /// Names a tuned directory by the layout and the kind of hardware, not by host names or
    /// addresses. Changing what it hashes orphans every saved directory.
    fn key(&self) -> String {
        let mut hash: Sha256 = Sha256::new();
        let mut earlier_gpus: Vec<Vec<&Gpu>> = vec![Vec::new(); self.topologies.len()];
        for place in self.ranks {
            let host: &HostTopology = &self.topologies[place.host];
            let cpu: &str = host.cpu_model.as_deref().unwrap_or("");
            hash.update(format!("\n{} {cpu} {}", place.host, host.cores.len()));
            let Some(gpu) = place.gpu.map(|index| &host.gpus[index]) else { continue };
            let model: &str = gpu.model.as_deref().unwrap_or("");
            let architecture: &str = gpu.architecture.as_deref().unwrap_or("");
            hash.update(format!(" {model} {architecture} {}", gpu.switch_links));
            for other in &earlier_gpus[place.host] {
                let is_shared: bool = other.bus_id == gpu.bus_id;
                hash.update(if is_shared {
                    " =".to_owned()
                } else {
                    format!(" {}", gpu.links_to(other))
                });
            }
            earlier_gpus[place.host].push(gpu);
        }
        let digits: String = format!("{:x}", hash.finalize());
        let kind: &str = if self.memory() == Memory::Device { "gpu" } else { "cpu" };
        format!("tuned-{kind}-{}-{digits:.12}", self.ranks())
    }
}

fn tuned_directories() -> Option<PathBuf> {
    Some(crate::base::os::base_directory("XDG_DATA_HOME", ".local/share")?.join("rcx"))
}

#[cfg(test)]
mod tests {
    use rcx_runtime::topology::{BusId, GpuLink, Vendor};

    use super::*;

    /// Two hosts, each with two bridged pairs of GPUs, and a rank for each `(host, gpu)`.
    fn key(first_bus: u16, model: &str, ranks: &[(usize, usize)]) -> String {
        let bus = |index: u16| BusId::new(0, (first_bus + index) << 8);
        let gpu = |index| Gpu {
            model: Some(model.into()),
            uuid: Some(format!("GPU-{}", bus(index))),
            links: vec![GpuLink { peer: bus(index ^ 1), count: 4 }],
            ..Gpu::at(Vendor::Nvidia, bus(index))
        };
        let host = HostTopology { gpus: (0..4).map(gpu).collect(), ..HostTopology::default() };
        let place = |&(host, gpu)| {
            let (cpus, visible_gpus) = (vec![], vec![]);
            RankPlace { rank: 0, host, local_rank: 0, gpu: Some(gpu), cpus, visible_gpus }
        };
        let ranks: Vec<RankPlace> = ranks.iter().map(place).collect();
        Target { ranks: &ranks, topologies: &[host.clone(), host] }.key()
    }

    #[test]
    fn the_key_follows_the_hardware_and_the_layout_but_not_addresses() {
        let bridged = key(1, "A100", &[(0, 0), (0, 1)]);
        assert_eq!(
            bridged, "tuned-gpu-2-2edf8ecd65e3",
            "saved directories would no longer be found"
        );
        assert_eq!(key(9, "A100", &[(0, 2), (0, 3)]), bridged);
        let mut keys = vec![
            bridged,
            key(1, "H100", &[(0, 0), (0, 1)]),
            key(1, "A100", &[(0, 0), (0, 2)]),
            key(1, "A100", &[(0, 0), (0, 0)]),
            key(1, "A100", &[(0, 0), (1, 1)]),
        ];
        keys.sort();
        keys.dedup();
        assert_eq!(keys.len(), 5);
    }
}
