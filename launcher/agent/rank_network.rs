//! The part of `rank_env`'s job layer that tells other libraries which interface and ports to use.
//! Left alone, they go by the host's name or by the first interface, and either may lead nowhere.
//!
//! A library gets nothing that the user has set already, in a variable, in its own files or in the
//! script that the ranks run.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use rcx_runtime::{SocketConfig, nccl_setting, own_addresses};

use super::program::Invocation;
use super::rank_env::RankEnv;
use super::{pmi, scripts};
use crate::base::error::{Error, Result};
use crate::protocol::JobInfo;

struct Interfaces {
    /// Those that the job may use, the one that leads to rank 0 first. Never empty.
    chosen: Vec<String>,
    /// All that have an address for other hosts, in the kernel's order.
    all: Vec<String>,
    /// `--iface` chose them.
    are_given: bool,
}

/// `programs` are those of this host's ranks.
pub fn configure(
    env: &mut RankEnv,
    job: &JobInfo,
    programs: &[&Invocation],
    host: &str,
) -> Result<()> {
    let interfaces = Interfaces::find(job)
        .map_err(|error| Error::usage(format!("cannot use --iface on {host}: {error}")))?;
    if let Some(interfaces) = &interfaces {
        // Gloo and TensorPipe, both in PyTorch, use the address of the host's name.
        offer(env, "GLOO_SOCKET_IFNAME", &interfaces.chosen[0]);
        offer(env, "TP_SOCKET_IFNAME", &interfaces.chosen[0]);
        configure_nccl(env, interfaces);
    }
    let interfaces = interfaces.filter(|it| it.are_given || it.all.len() > 1);
    let (names, ports) = (interfaces.as_ref().map(|it| &*it.chosen), job.network.ports.as_ref());
    if names.is_some() || ports.is_some() {
        // Each MPI refuses two of its settings together, so rcx's would break a script that sets
        // the other.
        let texts = scripts::texts(programs, env);
        let unless = |rival: &str| names.filter(|_| !texts.iter().any(|it| it.contains(rival)));
        configure_open_mpi(env, programs, unless("btl_tcp_if_exclude"), ports);
        configure_mpich(env, unless("_INTERFACE_HOSTNAME"), ports);
    }
    Ok(())
}

impl Interfaces {
    /// `None` if nothing is known, or needed as on one host.
    fn find(job: &JobInfo) -> rcx_runtime::Result<Option<Self>> {
        let own = own_addresses();
        let names = |addresses: &[IpAddr]| {
            let mut names: Vec<String> = Vec::new();
            for (name, _) in addresses.iter().flat_map(|it| own.iter().find(|own| own.1 == *it)) {
                names.extend((!names.contains(name)).then(|| name.clone()));
            }
            names
        };
        let (allowed, are_given) = (job.network.addresses()?, job.network.interface.is_some());
        let proven = source_towards(job.master).filter(|it| allowed.contains(it));
        let mut chosen = Vec::from_iter(proven);
        if are_given {
            chosen.extend(allowed);
            chosen.extend(chosen.is_empty().then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
        }
        let is_routed = |it: &IpAddr| {
            !it.is_loopback() && !matches!(it, IpAddr::V6(it) if it.is_unicast_link_local())
        };
        let all: Vec<IpAddr> = own.iter().map(|it| it.1).filter(is_routed).collect();
        let found = Self { chosen: names(&chosen), all: names(&all), are_given };
        Ok(Some(found).filter(|it| !it.chosen.is_empty()))
    }
}

/// The address from which this host would reach `peer`. Connecting a UDP socket sends nothing.
fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

fn offer(env: &mut RankEnv, name: &str, value: impl ToString) {
    if env.get(name).is_none() {
        env.change(name, Some(value.to_string()));
    }
}

/// NCCL takes the `ib` interfaces if there are any, and else all but Docker's. It starts up through
/// the first, and spreads its traffic over all, so it is left alone if they look right.
fn configure_nccl(env: &mut RankEnv, Interfaces { chosen, all, are_given }: &Interfaces) {
    let taken: Vec<&String> = all.iter().filter(|name| !name.starts_with("docker")).collect();
    let is_right = all.iter().any(|name| name.starts_with("ib"))
        || (taken.first() == Some(&&chosen[0])
            && !taken[1..].iter().any(|name| SocketConfig::is_host_only(name)));
    let users = nccl_setting("NCCL_SOCKET_IFNAME", |name| env.get(name).map(Into::into));
    if users.is_none() && (*are_given || !is_right) {
        for name in ["NCCL_SOCKET_IFNAME", "RCX_NCCL_IFNAME"] {
            env.change(name, Some(format!("={}", chosen.join(","))));
        }
    }
}

fn configure_open_mpi(
    env: &mut RankEnv,
    programs: &[&Invocation],
    interfaces: Option<&[String]>,
    ports: Option<&RangeInclusive<u16>>,
) {
    let settings = open_mpi_settings(env, programs);
    let is_free = |start: &str| !settings.iter().any(|setting| setting.starts_with(start));
    // Open MPI refuses `if_include` together with `if_exclude`, wherever each was set.
    if let Some(names) = interfaces.filter(|_| is_free("btl_tcp_if_")) {
        offer(env, "OMPI_MCA_btl_tcp_if_include", names.join(","));
    }
    if let Some(ports) = ports.filter(|_| is_free("btl_tcp_port_")) {
        for family in ["v4", "v6"] {
            offer(env, &format!("OMPI_MCA_btl_tcp_port_min_{family}"), ports.start());
            offer(env, &format!("OMPI_MCA_btl_tcp_port_range_{family}"), ports.len());
        }
    }
}

/// The names of Open MPI's variables, and the lines of its files, each of which starts with a name.
fn open_mpi_settings(env: &RankEnv, programs: &[&Invocation]) -> Vec<String> {
    let path = |name: &str| env.get(name).map(PathBuf::from);
    let launcher = env.which("mpirun");
    let linked = programs.iter().map(|it| &*it.executable).chain(launcher.as_deref());
    let prefixes = linked.filter_map(|it| pmi::open_mpi_prefix(it, env)).chain(path("OPAL_PREFIX"));
    let folders = prefixes.map(|it| it.join("etc")).chain(["/etc/openmpi".into()]);
    let mut files: Vec<PathBuf> = folders.map(|it| it.join("openmpi-mca-params.conf")).collect();
    files.extend(path("HOME").map(|home| home.join(".openmpi/mca-params.conf")));
    let listed = env.get("OMPI_MCA_mca_base_param_files").unwrap_or_default().to_string_lossy();
    files.extend(listed.split([',', ':']).map(PathBuf::from));
    let texts: Vec<String> = files.iter().flat_map(fs::read_to_string).collect();
    let variables = env.iter().filter_map(|(name, _)| name.to_str()?.strip_prefix("OMPI_MCA_"));
    let lines = texts.iter().flat_map(|text| text.lines()).map(str::trim_start);
    variables.chain(lines).map(String::from).collect()
}

/// MPICH's own TCP module, and libfabric and UCX, on which both MPIs may run.
fn configure_mpich(
    env: &mut RankEnv,
    interfaces: Option<&[String]>,
    ports: Option<&RangeInclusive<u16>>,
) {
    let has = |env: &RankEnv, end: &str| {
        env.iter().any(|(name, _)| name.as_encoded_bytes().ends_with(end.as_bytes()))
    };
    if let Some(names) = interfaces {
        // MPICH has several spellings of each setting, and refuses these two together.
        if !has(env, "_INTERFACE_HOSTNAME") && !has(env, "_NETWORK_IFACE") {
            offer(env, "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", &names[0]);
        }
        offer(env, "FI_TCP_IFACE", &names[0]);
        offer(env, "FI_SOCKETS_IFACE", &names[0]);
        // The list would hide RDMA adapters from UCX.
        if fs::read_dir("/sys/class/infiniband").into_iter().flatten().next().is_none() {
            offer(env, "UCX_NET_DEVICES", names.join(","));
        }
    }
    if let Some((first, last)) = ports.map(|it| (it.start(), it.end())) {
        if !has(env, "_PORT_RANGE") {
            offer(env, "MPIR_CVAR_CH3_PORT_RANGE", format!("{first}:{last}"));
            offer(env, "UCX_TCP_PORT_RANGE", format!("{first}-{last}"));
        }
        offer(env, "FI_TCP_PORT_LOW_RANGE", first);
        offer(env, "FI_TCP_PORT_HIGH_RANGE", last);
    }
}
