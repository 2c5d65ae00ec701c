//! Chooses the transport between hosts during init. All ranks of a communicator use the same one.
//!
//! An RDMA transport is used only after each rank has exchanged a test message over it with a rank
//! of the next host. The ranks agree on the outcome over TCP.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rcx_algorithms::RdmaSpeed;
use rcx_kernels::gpu::Gpu;

use crate::base::os::raise_open_file_limit;
use crate::base::settings::{self, Net};
use crate::base::{log, wait};
use crate::control::{CommShared, NetOffer, PeerTable};
use crate::gpu::Allgather;
use crate::transport::{NetTransport, PluginTransport, VerbsTransport};
use crate::{Error, ErrorKind, Result};

/// The RDMA transports, in order of preference.
const CANDIDATES: [Net; 2] = [Net::Plugin, Net::Verbs];
/// The time limit of the test. A host with eight unresponsive NICs needs most of it to report them.
const TIME_TO_PROVE: Duration = Duration::from_secs(60);
const OTHER_FILES: u64 = 1024;
const FILES_PER_PEER: u64 = 128;

/// The candidates that `auto` has given up, so that later communicators do not wait for them again.
static HAS_FAILED: [AtomicBool; CANDIDATES.len()] = [const { AtomicBool::new(false) }; _];

/// Returns the transports that this rank lists in its peer info. It starts none, since all ranks
/// may turn out to be on one host.
pub(super) fn offer(ranks: u32) -> Result<NetOffer> {
    let choice = settings::net()?;
    let is_present = |&(net, has_failed): &(Net, &AtomicBool)| {
        choice == Net::Auto
            && ranks > 1
            && !has_failed.load(Ordering::Relaxed)
            && match net {
                Net::Verbs => !settings::is_verbs_disabled() && VerbsTransport::is_present(),
                _ => PluginTransport::is_present(),
            }
    };
    let present =
        CANDIDATES.into_iter().zip(&HAS_FAILED).filter(is_present).map(|it| it.0).collect();
    Ok(NetOffer { choice, present })
}

/// Returns the RDMA transport that all ranks will use, or `None` for TCP.
pub(super) async fn choose(
    shared: &CommShared,
    gpu: Option<Gpu>,
    ranks: &mut impl Allgather,
) -> Result<Option<Arc<dyn NetTransport>>> {
    let peers = shared.peers();
    if peers.nodes.hosts().len() == 1 {
        return Ok(None);
    }
    let choice = peers.infos.summary(0).net_choice();
    if let Some(other) = peers.infos.iter().position(|it| it.net_choice() != choice) {
        let [first, other] = [0, other as u32].map(|it| peers.name(it));
        let message = format!(
            "{first} and {other} ask for different transports; give every rank the same RCX_NET"
        );
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    let is_tried = |net: Net| net == choice || peers.infos.iter().any(|it| it.seems_to_have(net));
    for (net, has_failed) in CANDIDATES.into_iter().zip(&HAS_FAILED).filter(|it| is_tried(it.0)) {
        match try_candidate(net, shared, gpu, ranks).await? {
            Ok(()) => return open(net, peers, gpu, choice == Net::Auto).map(Some),
            Err(Some(problem)) if net == choice => {
                let message =
                    format!("--net {net} (RCX_NET or NCCL_NET) cannot be used: {problem}");
                return Err(Error::new(ErrorKind::System, message));
            }
            // The rank with the problem is about to fail the communicator.
            Err(None) if net == choice => std::future::pending().await,
            Err(problem) => {
                has_failed.store(true, Ordering::Relaxed);
                let is_last = net == Net::Verbs || !is_tried(Net::Verbs);
                let next = if is_last { "uses TCP, which is far slower" } else { "tries verbs" };
                problem
                    .inspect(|it| log::warn_once(format_args!("{it}. Between hosts rcx {next}")));
            }
        }
    }
    Ok(None)
}

/// Returns the speed of the slowest rank's links and of the slowest host's, or `None` for TCP. It is
/// the same on all ranks, so that they select and cut calls alike.
pub(super) async fn agree_on_speed(
    shared: &CommShared,
    ranks: &mut impl Allgather,
) -> Result<Option<RdmaSpeed>> {
    let Some(rails) = shared.rdma.get().and_then(|it| it.rails()) else { return Ok(None) };
    let own = rails.choice().speed();
    let all = ranks.all_gather(bytemuck::bytes_of(&[own.of_rank, own.of_host])).await?;
    let speed = all.chunks(8).map(bytemuck::pod_read_unaligned).fold(own, |least, it: [u32; 2]| {
        RdmaSpeed { of_rank: least.of_rank.min(it[0]), of_host: least.of_host.min(it[1]) }
    });
    if shared.peers().rank == 0 {
        let [rank, host] = [speed.of_rank, speed.of_host].map(|it| it / 1000);
        log::info(format_args!(
            "algorithms are chosen for {rank} Gb/s from each rank, and {host} Gb/s from each host"
        ));
    }
    Ok(Some(speed))
}

fn open(
    net: Net,
    peers: &PeerTable,
    gpu: Option<Gpu>,
    may_use_tcp: bool,
) -> Result<Arc<dyn NetTransport>> {
    // Each stripe to each peer keeps a socket, and other launchers may leave the limit at 1,024.
    raise_open_file_limit(OTHER_FILES + FILES_PER_PEER * u64::from(peers.size()));
    let bus_id = peers.info(peers.rank).locality.bus_id();
    match net {
        Net::Verbs => Ok(Arc::new(VerbsTransport::open(bus_id, peers.rank, may_use_tcp)?)),
        _ => Ok(Arc::new(PluginTransport::open(gpu, bus_id, peers.rank)?)),
    }
}

/// The agreed result of a step: it fails on all ranks or on none. Only the lowest rank that failed
/// holds the cause, so that it is reported once.
type Outcome<T> = std::result::Result<T, Option<Error>>;

async fn try_candidate(
    net: Net,
    shared: &CommShared,
    gpu: Option<Gpu>,
    ranks: &mut impl Allgather,
) -> Result<Outcome<()>> {
    let peers = shared.peers();
    let transport = match agree(open(net, peers, gpu, false), peers, ranks).await? {
        Ok(transport) => transport,
        Err(problem) => return Ok(Err(problem)),
    };
    let prove = async |peer: u32| {
        let proof =
            wait::timeout(TIME_TO_PROVE, shared.connector(None).prove(&*transport, net, peer));
        proof.await.unwrap_or_else(|| {
            let [own, other] = [peers.rank, peer].map(|it| peers.name(it));
            let message = format!(
                "no message passed between {own} and {other} by {} in {TIME_TO_PROVE:?}; run `rcx health`",
                transport.name()
            );
            Err(Error::new(ErrorKind::System, message))
        })
    };
    let proofs = wait::join_all(partners(peers).into_iter().map(&prove)).await;
    agree(proofs.into_iter().collect(), peers, ranks).await
}

async fn agree<T>(
    own: Result<T>,
    peers: &PeerTable,
    ranks: &mut impl Allgather,
) -> Result<Outcome<T>> {
    let failures = ranks.all_gather(&[own.is_err().into()]).await?;
    Ok(match failures.iter().position(|&it| it != 0) {
        None => own.map_err(Some),
        Some(first) => Err(own.err().filter(|_| first == peers.rank as usize)),
    })
}

/// Returns this rank's partners in the test: the rank with the same local index on the next host
/// (modulo its ranks), and the ranks of the previous host that pick this one by that rule.
fn partners(peers: &PeerTable) -> BTreeSet<u32> {
    let (hosts, own) = (peers.nodes.hosts(), peers.nodes.host_of(peers.rank));
    let [before, here, next] = [hosts.len() - 1, 0, 1].map(|it| &hosts[(own + it) % hosts.len()]);
    let place = here.partition_point(|&it| it < peers.rank);
    let callers = before.iter().skip(place).step_by(here.len());
    callers.chain([&next[place % next.len()]]).copied().collect()
}
