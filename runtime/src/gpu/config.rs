//! Decides at set-up what the ranks' GPUs allow: who may map whose memory, how kernels wait, and on
//! how many CTAs.
//!
//! It is a pure function of what all ranks have told each other, so all come to the same config.

use std::collections::HashMap;

use rcx_algorithms::{NodeMap, RdmaSpeed};
use serde::{Deserialize, Serialize};

use crate::topology::{Distance, PciPlace};

/// A *team* is the ranks of a host that may map each other's arenas. A host with more ranks than
/// this is cut into several, between which data goes through pinned memory.
pub(super) const LARGEST_TEAM: usize = 64;
/// A CTA writes about 46 GB/s, so ten fill the NVLinks of an H100. The rest make up for pulls and
/// for the ends of a call. Every further one would be a multiprocessor less for the program.
const USUAL_CTAS: u32 = 16;
/// From Blackwell on, NVLink is twice as fast. AMD's compute units are taken to be half as fast.
const USUAL_CTAS_ON_FASTER_LINKS: u32 = 32;
/// However many the program asks for.
const MOST_CTAS: u32 = 64;
/// For a rank with a GPU to itself. Programs make many communicators and keep few of them busy at
/// once, so late ones are not starved.
const FEWEST_CTAS_ALONE: u32 = 8;
/// This many CTAs saturate PCIe.
const CTAS_OVER_PCIE: u32 = 4;
/// Between hosts with RDMA, where the same CTAs also fill a host's NVLinks. NCCL takes as many
/// channels on hosts of eight linked GPUs.
const CTAS_WITH_RDMA_AND_LINKS: u32 = 16;
/// What one CTA is taken to feed into an RDMA link, which is about what it moves over PCIe.
const MEGABITS_PER_CTA: u32 = 50_000;
/// Launches that end instead of waiting need not be resident together, and every round costs a
/// context switch, so they use this many times the CTAs.
const TIME_SLICED_WAVES: u32 = 8;

/// What a rank tells the others about its GPU.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GpuInfo {
    pub uuid: [u8; 16],
    pub process: u64,
    /// Whether other processes' kernels can run beside this one's.
    pub is_concurrent: bool,
    /// The major compute capability. `None` for AMD's GPUs.
    pub generation: Option<u32>,
    pub multiprocessors: u32,
    pub resident_ctas: u32,
    pub reserved_ctas: u32,
    pub max_ctas: Option<u32>,
    pub pci: Option<PciPlace>,
    /// The farthest GPU with which it uses peer access. `None` if that is disabled.
    pub p2p_level: Option<Distance>,
    pub is_shm_disabled: bool,
}

#[derive(Debug)]
pub(super) struct KernelConfig {
    /// The ranks of this host, this one among them, whose arenas have room for each other.
    pub team: Vec<u32>,
    /// Those of them with which this rank tries peer access.
    pub p2p_peers: Vec<u32>,
    /// Whether all ranks of the communicator try peer access with each other.
    pub is_one_team: bool,
    /// Whether NCCL's rules allow LL128 between all ranks.
    pub may_use_ll128: bool,
    pub is_shm_disabled: bool,
    /// Whether hosts are joined by RDMA rather than TCP.
    pub has_rdma: bool,
    /// Whether processes share a GPU without running at the same time.
    pub is_time_sliced: bool,
    /// The CTAs that must be resident at once.
    pub ctas: u32,
    /// A direct path may launch this many times `ctas`.
    pub waves: u32,
    /// The ranks on this GPU whose kernels run beside this rank's, for each in its process.
    pub ranks_per_gpu: u32,
}

/// Returns the team of `rank`.
pub(super) fn team_of(nodes: &NodeMap, rank: u32) -> &[u32] {
    let mut teams = nodes.hosts()[nodes.host_of(rank)].chunks(LARGEST_TEAM);
    teams.find(|team| team.contains(&rank)).expect("a rank is on its own host")
}

impl KernelConfig {
    /// `distance` is that between the GPUs of two ranks of a host, if it is known.
    pub fn new(
        infos: &[GpuInfo],
        nodes: &NodeMap,
        rank: u32,
        distance: impl Fn(u32, u32) -> Option<Distance>,
        rdma: Option<RdmaSpeed>,
    ) -> Self {
        let mut first_on_gpu = HashMap::new();
        let is_time_sliced = infos.iter().any(|info| {
            let first = *first_on_gpu.entry(info.uuid).or_insert(info);
            first.process != info.process && !(first.is_concurrent && info.is_concurrent)
        });
        let place = |info: &GpuInfo| (info.uuid, is_time_sliced.then_some(info.process));
        let mut sharers: HashMap<_, u32> = HashMap::new();
        infos.iter().for_each(|info| *sharers.entry(place(info)).or_default() += 1);
        let ctas = infos.iter().map(|it| cta_budget(it, sharers[&place(it)])).min().unwrap_or(1);

        // Init proves each pair, so an unknown PCIe distance counts as the nearest.
        let tries = |a: u32, b: u32| {
            let level = infos[a as usize].p2p_level.min(infos[b as usize].p2p_level);
            a != b && level.is_some_and(|level| distance(a, b).unwrap_or(Distance::Pix) <= level)
        };
        let (team, own) = (team_of(nodes, rank), &infos[rank as usize]);
        let is_one_team = team.len() == infos.len()
            && team.iter().all(|&a| team.iter().all(|&b| a == b || tries(a, b)));
        let is_linked = |host: &Vec<u32>| {
            host[1..]
                .iter()
                .any(|&it| distance(host[0], it) == Some(Distance::Nvl) && tries(host[0], it))
        };
        let most_ctas = match rdma {
            _ if is_one_team => ctas,
            None => CTAS_OVER_PCIE,
            Some(_) if nodes.hosts().iter().any(is_linked) => CTAS_WITH_RDMA_AND_LINKS,
            Some(speed) => {
                (speed.of_rank / MEGABITS_PER_CTA).clamp(CTAS_OVER_PCIE, CTAS_WITH_RDMA_AND_LINKS)
            }
        };
        let is_on_nvlink = |a: u32, b: u32| {
            infos[a as usize].uuid == infos[b as usize].uuid
                || distance(a, b).is_some_and(|it| it <= Distance::Nvl)
        };
        let are_alike = infos.iter().all(|it| it.generation == own.generation)
            || infos.iter().all(|it| it.generation >= Some(9));
        let may_use_ll128 = is_one_team
            && !is_time_sliced
            && team.len() > 1
            && are_alike
            && own.generation >= Some(7)
            && team.iter().all(|&a| team.iter().all(|&b| is_on_nvlink(a, b)));
        let is_limited = infos.iter().any(|it| it.max_ctas.is_some());
        let here = infos.iter().filter(|it| (it.uuid, it.process) == (own.uuid, own.process));
        Self {
            team: team.to_vec(),
            p2p_peers: team.iter().copied().filter(|&peer| tries(rank, peer)).collect(),
            is_one_team,
            may_use_ll128,
            is_shm_disabled: infos.iter().any(|it| it.is_shm_disabled),
            has_rdma: rdma.is_some(),
            is_time_sliced,
            ctas: ctas.min(most_ctas),
            waves: if is_time_sliced && !is_limited { TIME_SLICED_WAVES } else { 1 },
            ranks_per_gpu: sharers[&place(own)].div_ceil(here.count() as u32),
        }
    }
}

/// Kernels that wait for each other must all fit on their GPUs at once, beside those of other
/// communicators. So each communicator takes three quarters of what is left, at most.
fn cta_budget(info: &GpuInfo, sharers: u32) -> u32 {
    let free = info.resident_ctas.saturating_sub(info.reserved_ctas);
    let least = if sharers == 1 { FEWEST_CTAS_ALONE.min(info.resident_ctas / 8) } else { 1 };
    let usual = match info.generation {
        Some(..=9) => USUAL_CTAS,
        _ => USUAL_CTAS_ON_FASTER_LINKS,
    };
    let most = info.max_ctas.unwrap_or(usual).min(MOST_CTAS);
    (free * 3 / 4 / sharers).max(least).min(most).min(leaving_room(info, sharers)).max(1)
}

/// On a shared GPU, the ranks that wait must leave some multiprocessors to the one that computes.
fn leaving_room(info: &GpuInfo, sharers: u32) -> u32 {
    // A fifth of what is reserved is for messages, which seldom wait beside a large collective.
    let waiting = info.reserved_ctas * 4 / 5 / sharers * (sharers - 1);
    let room = (info.multiprocessors * 15 / 16).saturating_sub(waiting);
    (room * 15 / 16).checked_div(sharers - 1).unwrap_or(u32::MAX)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn infos(gpus: impl IntoIterator<Item = u8>, is_concurrent: bool) -> Vec<GpuInfo> {
        let info = |(process, gpu)| GpuInfo {
            uuid: [gpu; 16],
            process,
            is_concurrent,
            generation: Some(9),
            multiprocessors: 132,
            resident_ctas: 132,
            reserved_ctas: 0,
            max_ctas: None,
            pci: None,
            p2p_level: Some(Distance::Pxb),
            is_shm_disabled: false,
        };
        (0..).zip(gpus).map(info).collect()
    }

    #[test]
    fn only_processes_on_one_gpu_without_mps_are_time_sliced() {
        let is_time_sliced = |gpus: [u8; 3], mps| {
            KernelConfig::new(&infos(gpus, mps), &NodeMap::uniform(1, 3), 0, |_, _| None, None)
                .is_time_sliced
        };
        assert!(!is_time_sliced([0, 1, 2], false) && !is_time_sliced([0, 1, 1], true));
        assert!(is_time_sliced([0, 1, 1], false));
    }

    #[test]
    fn ranks_that_wait_in_two_communicators_leave_multiprocessors_empty() {
        for sharers in 2..=8 {
            let mut info = infos([0], true).remove(0);
            let first = cta_budget(&info, sharers);
            info.reserved_ctas = (first + first.div_ceil(4)) * sharers;
            let waiting = (first + cta_budget(&info, sharers)) * (sharers - 1);
            assert!(first >= 12 && waiting <= 132 - 8, "{sharers}: {first}, {waiting}");
        }
    }

    #[test]
    fn the_ctas_follow_the_gpu_unless_the_program_asks() {
        let info = infos([0], true).remove(0);
        assert_eq!([1, 2].map(|sharers| cta_budget(&info, sharers)), [16; 2]);
        assert_eq!(cta_budget(&GpuInfo { generation: Some(10), ..info.clone() }, 1), 32);
        assert_eq!(cta_budget(&GpuInfo { max_ctas: Some(40), ..info }, 2), 40);
    }

    #[test]
    fn ll128_needs_nvlink_between_like_gpus() {
        let may_use = |generations: [Option<u32>; 2], distance| {
            let mut infos = infos(0..2, false);
            infos.iter_mut().zip(generations).for_each(|(info, it)| info.generation = it);
            KernelConfig::new(&infos, &NodeMap::uniform(1, 2), 0, |_, _| distance, None)
                .may_use_ll128
        };
        let linked = Some(Distance::Nvl);
        assert!(may_use([Some(8); 2], linked) && may_use([Some(9), Some(10)], linked));
        assert!(!may_use([Some(8), Some(9)], linked) && !may_use([None; 2], linked));
        assert!(!may_use([Some(9); 2], Some(Distance::Pix)) && !may_use([Some(9); 2], None));
    }

    #[test]
    fn between_hosts_the_ctas_follow_the_links() {
        let (infos, nodes) = (infos(0..16, false), NodeMap::uniform(2, 8));
        let ctas = |distance, gigabits: Option<u32>| {
            let rdma = gigabits.map(|it| RdmaSpeed { of_rank: it * 1000, of_host: it * 8000 });
            KernelConfig::new(&infos, &nodes, 0, |_, _| Some(distance), rdma).ctas
        };
        let speeds = [None, Some(25), Some(400)];
        assert_eq!(speeds.map(|it| ctas(Distance::Nvl, it)), [4, 16, 16]);
        assert_eq!(speeds.map(|it| ctas(Distance::Pix, it)), [4, 4, 8]);
    }

    #[test]
    fn a_pair_tries_peer_access_if_both_allow_its_distance() {
        let mut infos = infos(0..5, false);
        let nodes = NodeMap::new(vec![0, 0, 0, 0, 1]);
        let distance = |a: u32, b: u32| {
            Some([Distance::Nvl, Distance::Pxb, Distance::Phb][(a + b) as usize % 3])
        };
        let peers =
            |infos: &[GpuInfo]| KernelConfig::new(infos, &nodes, 0, distance, None).p2p_peers;
        assert_eq!(peers(&infos), [1, 3]);
        infos.iter_mut().for_each(|it| it.p2p_level = Some(Distance::Sys));
        assert_eq!(peers(&infos), [1, 2, 3]);
        (infos[1].p2p_level, infos[3].p2p_level) = (Some(Distance::Nvl), None);
        assert_eq!(peers(&infos), [2]);
    }
}
