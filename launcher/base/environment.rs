//! Classifies environment variables: which the head forwards to the hosts, and which `RankEnv`
//! removes. In the lists, a trailing `*` matches any suffix.

use std::env;
use std::ffi::{OsStr, OsString};

/// Variables that another launcher sets for its own ranks. In an rcx rank their values would be
/// wrong, and libraries would act on them.
#[rustfmt::skip]
const LAUNCHERS: &[&str] = &[
    "RCX_RANK", "RCX_SIZE", "RCX_LOCAL_*", "RCX_DEVICE*", "RCX_AGENT", "RCX_ATTEMPT", "RCX_JOB",
    "RCX_RUNTIME",
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK",
    "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE", "CROSS_RANK",
    "CROSS_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_*", "NCCL_COMM_ID",
    "OMPI_COMM_WORLD_*", "OMPI_UNIVERSE_SIZE", "OMPI_MCA_orte_*", "OMPI_MCA_ess*",
    "PMI_*", "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_*", "PMIX_HOSTNAME", "PMIX_DSTORE_*",
    "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "HYDI_CONTROL_FD",
    "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS*", "SLURM_NPROCS",
    "SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_STEP*",
];

/// Variables that describe a host or a login. A rank gets its own host's values.
#[rustfmt::skip]
const HOSTS: &[&str] = &[
    "HOSTNAME", "HOST", "HOME", "USER", "LOGNAME", "SHELL", "MAIL", "TMPDIR", "PWD", "OLDPWD",
    "SHLVL", "_", "SSH_*", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR",
    "XDG_SESSION_*", "DBUS_SESSION_BUS_ADDRESS", "KRB5CCNAME", "TMUX", "TMUX_PANE", "STY",
    "SLURMD_NODENAME", "RCX_HOST_ID",
];

/// These are forwarded unless rcx runs under a scheduler, which sets them for each host.
const DEVICES: &[&str] = &["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];
const SCHEDULERS: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"];

/// Libraries inside the agent read these: libpmix, its hwloc, and the rendezvous. So the agent is
/// started with the user's values.
const AGENTS: &[&str] = &["PMIX_*", "HWLOC_*", "RCX_CONNECT_TIMEOUT"];

pub fn for_agent(variables: &[(OsString, OsString)]) -> Vec<(OsString, OsString)> {
    variables.iter().filter(|(name, _)| is_listed(name, AGENTS)).cloned().collect()
}

pub fn is_a_launchers(name: &OsStr) -> bool {
    is_listed(name, LAUNCHERS)
}

/// The variables of this process that the head forwards to every host.
pub fn portable() -> Vec<(OsString, OsString)> {
    let is_scheduled = SCHEDULERS.iter().any(|name| env::var_os(name).is_some());
    let stays = |name: &OsStr| {
        // A name like this can be inherited, but not set.
        let is_malformed = name.is_empty() || name.as_encoded_bytes().contains(&b'=');
        is_malformed
            || is_a_launchers(name)
            || is_listed(name, HOSTS)
            || (is_scheduled && is_listed(name, DEVICES))
    };
    env::vars_os().filter(|(name, _)| !stays(name)).collect()
}

fn is_listed(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_encoded_bytes().starts_with(prefix.as_bytes()),
        None => name == *pattern,
    })
}
