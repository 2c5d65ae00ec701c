//! A [`NetTransport`] for InfiniBand and RoCE, through libibverbs.
//!
//! The receiver writes where it wants its next messages into the sender's memory, and each message
//! is then one RDMA write with its size as immediate data. A connection uses one rail at a time. If
//! that fails it moves to another, or to the socket that it keeps beside it, and later moves back.

mod abi;
mod config;
mod device;
mod gid;
mod gpu_path;
mod host_buffers;
mod notes;
mod pairing;
mod queue_pair;
mod receiver;
mod request;
mod search;
mod sender;
mod socket;
mod staged_copies;

use std::ffi::OsString;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::gpu_memory::{GpuMapping, GpuMemory};
use super::monitor::Monitor;
use super::net::{
    NetComm, NetHandle, NetTransport, SocketBroker, poll_often, size_above_low_memlock,
};
use super::rails::{Rails, Registered, crosses_rails, socket_pair};
use crate::base::os::{Descriptor, SharedMemory, forks, host_name, lock, random_number};
use crate::base::wait::BoxFuture;
use crate::topology::{BusId, NicChoice, RdmaPort, rdma_ports};
use crate::{Error, ErrorKind, Result, nccl_setting};
use config::{Config, DeviceFilter};
use device::{Device, Rail};
use pairing::{HostPorts, Pair, Port};
use queue_pair::QueuePair;
use receiver::Receiver;
use search::{Outages, Search};
use sender::Sender;

const NO_ANSWER: &str = "its packets get no answer; check the switches between the two, and \
                         NCCL_IB_HCA and NCCL_IB_GID_INDEX";

/// Of memory that a peer writes to.
const TARGET_ACCESS: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE;

enum Route {
    None,
    Rail(QueuePair),
    Socket,
}

/// What all communicators of the process share.
struct Adapters {
    config: Config,
    rails: Vec<Arc<Rail>>,
    outages: Outages,
    /// Whether the kernel gives a forked child a copy of registered pages.
    copies_on_fork: bool,
    monitor: &'static Monitor,
}

/// The ports that the user allows.
fn allowed_ports(filter: &DeviceFilter) -> Vec<RdmaPort> {
    let mut ports = rdma_ports();
    ports.retain(|it| it.has_verbs() && filter.allows(&it.adapter, it.number));
    ports
}

/// The ports that verbs would use in a process with this environment, active or not.
pub fn verbs_ports(environment: impl Fn(&str) -> Option<OsString>) -> Vec<RdmaPort> {
    let text = |name| {
        nccl_setting(name, &environment).unwrap_or_default().to_string_lossy().trim().to_lowercase()
    };
    let is_off = match &*text("RCX_NET") {
        "" | "auto" => text("NCCL_IB_DISABLE") == "1" || text("NCCL_NET") == "socket",
        named => named != "verbs",
    };
    let list = nccl_setting("NCCL_IB_HCA", &environment).unwrap_or_default();
    if is_off {
        Vec::new()
    } else {
        allowed_ports(&DeviceFilter(list.to_string_lossy().trim().into()))
    }
}

fn unusable(problem: String) -> Error {
    Error::new(ErrorKind::System, problem)
}

impl Adapters {
    fn shared() -> Result<&'static Self> {
        static OPEN: Mutex<Option<(u32, Result<&'static Adapters>)>> = Mutex::new(None);
        let mut open = lock(&OPEN);
        open.take_if(|it| it.0 != forks());
        open.get_or_insert_with(|| (forks(), Self::open().map(|it| &*Box::leak(Box::new(it)))))
            .1
            .clone()
    }

    fn open() -> Result<Self> {
        let (config, host) = (Config::read()?, host_name());
        let ports = allowed_ports(&config.devices);
        if ports.is_empty() {
            let others =
                Vec::from_iter(allowed_ports(&DeviceFilter::default()).iter().map(RdmaPort::name));
            return Err(unusable(match others.is_empty() {
                true => format!("{host} has no InfiniBand or RoCE port; EFA needs its net plug-in"),
                false => format!(
                    "NCCL_IB_HCA={} leaves {host} no port; choose from {}",
                    config.devices.0,
                    others.join(", ")
                ),
            }));
        }
        let verbs = abi::Functions::load().map_err(|cause| {
            unusable(format!("{host} cannot load {}: {cause}; install libibverbs", abi::LIBRARY))
        })?;
        let verbs: &'static abi::Functions = Box::leak(Box::new(verbs));
        let copies_on_fork = host_buffers::prepare_for_fork(verbs);
        let (monitor, mut rails, mut problem) = (Monitor::shared()?, Vec::<Arc<Rail>>::new(), None);
        for ports in ports.chunk_by(|a, b| a.adapter == b.adapter) {
            // A container's sysfs also shows the adapters of other containers.
            match Device::open(verbs, &ports[0].adapter).map(Arc::new) {
                Ok(device) => {
                    monitor.add(device.event_file(), Arc::downgrade(&device) as _)?;
                    rails.extend(
                        ports.iter().map(|it| Arc::new(Rail::new(Arc::clone(&device), it.clone()))),
                    );
                }
                Err(cause) => {
                    _ = problem.get_or_insert(format!("{host}'s {}: {cause}", ports[0].adapter))
                }
            }
        }
        let Some(first) = rails.first() else { return Err(unusable(problem.unwrap_or_default())) };
        if let Some(bytes) = size_above_low_memlock() {
            let (memory, _) = SharedMemory::create(c"rcx-verbs", bytes)?;
            let registered = first.device.register(&Arc::new(memory), abi::ACCESS_LOCAL_WRITE);
            registered
                .map_err(|cause| unusable(format!("{host}'s {}: {cause}", first.port.name())))?;
        }
        Ok(Self { config, rails, outages: Outages::default(), copies_on_fork, monitor })
    }
}

/// One rank's use of the adapters.
pub(crate) struct VerbsTransport {
    adapters: &'static Adapters,
    own: HostPorts,
    choice: NicChoice,
    /// Connections take the nearest rails in turns.
    turn: AtomicUsize,
    may_use_tcp: bool,
    crosses_rails: bool,
}

impl VerbsTransport {
    /// Whether this host has any active RDMA port, so that TCP would deserve a warning.
    pub(crate) fn is_present() -> bool {
        rdma_ports().iter().any(RdmaPort::is_active)
    }

    pub(crate) fn open(gpu: Option<BusId>, rank: u32, may_use_tcp: bool) -> Result<Self> {
        let (adapters, host) = (Adapters::shared()?, host_name());
        let Adapters { rails, config, .. } = adapters;
        let gids: Vec<_> = rails.iter().map(|it| it.query(config).map(|it| it.1)).collect();
        if let (Err(cause), true) = (&gids[0], gids.iter().all(|it| it.is_err())) {
            // Prefer another error to "port is down", since such a port is often unused on purpose.
            let telling = rails.iter().zip(&gids).find_map(|(rail, gid)| {
                Some((rail, gid.as_ref().err().filter(|&it| it != device::PORT_IS_DOWN)?))
            });
            let (rail, cause) = telling.unwrap_or((&rails[0], cause));
            return Err(unusable(format!("{host}'s {}: {cause}", rail.port.name())));
        }
        let nics = rails.iter().zip(&gids).map(|(rail, gid)| {
            (rail.port.bus_id, gid.is_ok().then_some(rail.port.gigabits_per_second * 1000))
        });
        let choice = NicChoice::on_this_host(gpu, nics);
        let ports = rails.iter().zip(gids).map(|(rail, gid)| Port {
            name: rail.port.name(),
            is_ethernet: rail.port.is_ethernet(),
            gid: gid.ok(),
            rail: config.devices.rail(&rail.port.adapter, rail.port.number),
        });
        let own = HostPorts { host, ports: ports.collect() };
        let (turn, crosses_rails) = (AtomicUsize::new(rank as usize), crosses_rails()?);
        Ok(Self { adapters, own, choice, turn, may_use_tcp, crosses_rails })
    }

    async fn start_sender(&self, socket: Descriptor, search: Search) -> Result<Box<dyn NetComm>> {
        let sender = self.adapters.monitor.watch(Sender::new(self.adapters, socket, search))?;
        poll_often(|| sender.with(Sender::try_connect)).await.map_err(unusable)?;
        Ok(Box::new(sender))
    }
}

impl Rails for VerbsTransport {
    fn choice(&self) -> &NicChoice {
        &self.choice
    }

    fn adapter_name(&self, adapter: usize) -> &str {
        &self.own.ports[adapter].name
    }

    fn takes(&self, adapter: usize, mapping: GpuMapping) -> bool {
        match mapping {
            GpuMapping::DmaBuf => self.adapters.rails[adapter].device.takes_dma_buf(),
            GpuMapping::PeerMemory => gpu_path::has_peer_memory(),
        }
    }

    fn forces_flush(&self, _: usize) -> bool {
        false
    }

    fn fails_over(&self) -> bool {
        true
    }

    fn register_gpu<'a>(
        &'a self,
        adapter: usize,
        memory: &'a Arc<GpuMemory>,
        is_send: bool,
    ) -> BoxFuture<'a, std::result::Result<Registered, String>> {
        let Adapters { rails, config, .. } = self.adapters;
        let access = if is_send { 0 } else { TARGET_ACCESS };
        let region = gpu_path::register(&rails[adapter], memory, access, config);
        Box::pin(async { region.map(|_| Box::new(Arc::clone(memory)) as Registered) })
    }

    fn summary(&self) -> NetHandle {
        NetHandle::new(&(self.choice.nearest(), &self.own, self.crosses_rails))
    }

    /// The sender chooses the rail.
    fn adapters_for(&self, peer: &NetHandle, is_send: bool) -> Result<Vec<usize>> {
        if is_send {
            return Ok(self.choice.nearest().to_vec());
        }
        let (nearest, theirs, crosses): (Vec<usize>, HostPorts, bool) = peer.read()?;
        let wanted = if crosses { self.choice.nearest() } else { &[] };
        let first = |&it: &usize| Some(theirs.pairs(it, &self.own, wanted).next()?.theirs);
        Ok(nearest.iter().filter_map(first).collect())
    }

    fn loop_back(&self, adapter: usize) -> BoxFuture<'_, Result<[Box<dyn NetComm>; 2]>> {
        Box::pin(async move {
            let [to_receiver, to_sender] = socket_pair()?;
            let receiver = self.adapters.monitor.watch(Receiver::new(self.adapters, to_sender))?;
            let pair = self.own.pair(adapter, &self.own).map(|it| Pair { theirs: adapter, ..it });
            let search = Search::new(self.adapters, Vec::from_iter(pair), false);
            Ok([self.start_sender(to_receiver, search).await?, Box::new(receiver)])
        })
    }
}

impl NetTransport for VerbsTransport {
    fn name(&self) -> String {
        let nearest = self.choice.nearest().iter().map(|&it| &*self.own.ports[it].name);
        format!("verbs on {}", Vec::from_iter(nearest).join(" and "))
    }

    fn stripes(&self) -> usize {
        self.choice.nearest().len() * self.adapters.config.queue_pairs
    }

    fn rails(&self) -> Option<&dyn Rails> {
        Some(self)
    }

    fn listen(&self) -> Result<NetHandle> {
        Ok(NetHandle::new(&(random_number()?, &self.own, self.choice.nearest())))
    }

    fn connect<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let (number, theirs, nearest): (u64, HostPorts, Vec<usize>) = handle.read()?;
            let wanted = if self.crosses_rails { &nearest[..] } else { &[] };
            let order = self.choice.order_for(self.turn.fetch_add(1, Ordering::Relaxed));
            let pairs = Vec::from_iter(order.flat_map(|own| self.own.pairs(own, &theirs, wanted)));
            if pairs.is_empty() && !self.may_use_tcp {
                return Err(unusable(format!(
                    "of {} and {}, one has only InfiniBand and the other only RoCE; check NCCL_IB_HCA",
                    self.own.host, theirs.host
                )));
            }
            let search = Search::new(self.adapters, pairs, self.may_use_tcp);
            self.start_sender(sockets.connect(peer, number).await?, search).await
        })
    }

    fn accept<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let receiver =
                Receiver::new(self.adapters, sockets.accept(peer, handle.read()?).await?);
            Ok(Box::new(self.adapters.monitor.watch(receiver)?) as _)
        })
    }
}
