//! The variables that tell a rank its place: rcx's own, and the ones that torchrun sets.

use std::net::IpAddr;
use std::time::Duration;

use rcx_runtime::topology::HostTopology;

use super::Settings;
use super::payload::Payload;
use crate::protocol::EnvChanges;
use crate::spec::RankPlace;

/// What is the same for all ranks of one attempt.
pub struct Shared<'a> {
    pub settings: &'a Settings,
    pub payload: &'a Payload,
    pub name: &'a str,
    pub attempt: u32,
    pub host_timeout: Option<Duration>,
    pub size: usize,
    pub hosts: usize,
    pub master: (IpAddr, u16),
}

impl Shared<'_> {
    /// `host` counts only hosts that have ranks.
    pub fn for_host(&self, host: usize, local_size: usize) -> EnvChanges {
        let mut changes = EnvChanges::new();
        set(&mut changes, &["RCX_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE"], self.size);
        set(&mut changes, &["RCX_LOCAL_SIZE", "LOCAL_WORLD_SIZE"], local_size);
        set(&mut changes, &["GROUP_RANK"], host);
        set(&mut changes, &["GROUP_WORLD_SIZE"], self.hosts);
        set(&mut changes, &["ROLE_NAME"], "default");
        set(&mut changes, &["RCX_JOB", "TORCHELASTIC_RUN_ID"], self.name);
        set(&mut changes, &["RCX_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"], self.attempt);
        set(&mut changes, &["TORCHELASTIC_MAX_RESTARTS"], self.settings.restarts);
        set(&mut changes, &["MASTER_PORT"], self.master.1);
        self.set_default(&mut changes, "MASTER_ADDR", self.master.0);
        // Else a Python rank that is killed takes its last lines with it.
        self.set_default(&mut changes, "PYTHONUNBUFFERED", 1);
        let timeout = self.host_timeout.filter(|it| !it.is_zero());
        let timeout = timeout.map_or("off".into(), |it| format!("{}s", it.as_secs_f64()));
        self.set_default(&mut changes, "RCX_CONNECT_TIMEOUT", timeout);
        if let Some(interface) = &self.settings.network.interface {
            set(&mut changes, &["RCX_IFACE"], interface);
        }
        if let Some(ports) = &self.settings.network.ports {
            set(&mut changes, &["RCX_PORTS"], format_args!("{}-{}", ports.start(), ports.end()));
        }
        changes
    }

    pub fn for_rank(&self, place: &RankPlace, topology: &HostTopology) -> EnvChanges {
        let placed =
            place.env.iter().map(|(name, value)| (name.into(), value.as_ref().map(Into::into)));
        let mut changes: EnvChanges = placed.collect();
        set(&mut changes, &["RCX_RANK", "RANK", "ROLE_RANK"], place.rank);
        set(&mut changes, &["RCX_LOCAL_RANK", "LOCAL_RANK"], place.local_rank);
        if place.local_size > 1 {
            self.set_default(&mut changes, "OMP_NUM_THREADS", threads(place, topology));
        }
        changes
    }

    /// Sets a variable unless the user has.
    fn set_default(&self, changes: &mut EnvChanges, name: &str, value: impl ToString) {
        if self.payload.variable(name).is_none() {
            set(changes, &[name], value);
        }
    }
}

fn set(changes: &mut EnvChanges, names: &[&str], value: impl ToString) {
    changes.extend(names.iter().map(|name| (name.into(), Some(value.to_string().into()))));
}

/// The rank's share of the cores, so that the ranks of a host do not each start a thread per core.
fn threads(place: &RankPlace, topology: &HostTopology) -> usize {
    let usable = topology.cores.len().min(topology.cpu_quota.map_or(usize::MAX, |it| it as usize));
    let share = usable / place.local_size as usize;
    let own = topology
        .cores
        .iter()
        .filter(|core| place.cpus.is_empty() || place.cpus.contains(&core.cpus[0]));
    own.count().min(share).max(1)
}
