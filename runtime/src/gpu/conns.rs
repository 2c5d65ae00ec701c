//! The GPU executor's connections to a rank's peers. Each is made when a call first needs it, so
//! their memory grows only with the peers that the rank talks to.

use std::collections::HashMap;
use std::sync::Arc;

use rcx_kernels::gpu::abi::{ConnState, DevConn};

use super::arena::CONN_STATES;
use super::gpudirect::GpuDirect;
use super::pinned::PinnedMemory;
use super::region::Division;
use super::routes::Route;
use super::setup::DeviceComm;
use crate::base::os::lock;
use crate::control::CommShared;
use crate::proxy::{ProxyClient, ProxyFifos, Slots};
use crate::types::channel::{NetFifoId, NetFifoShape, Traffic};
use crate::{Result, Signature};

const STATE_BYTES: u64 = size_of::<ConnState>() as u64;

/// One end of a FIFO that a call needs, for each of its CTAs.
#[derive(Clone, Copy, Debug)]
pub(super) struct FifoRequest {
    pub peer: u32,
    pub is_send: bool,
    pub traffic: Traffic,
    /// The FIFO's index among the call's FIFOs in this direction between the two ranks.
    pub index: u32,
    /// For a peer on this host. `None` if the FIFOs fit no region, and so need the proxy.
    pub division: Option<Division>,
    pub net: NetFifoShape,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Memory {
    Regions(Traffic),
    Proxied(NetFifoId),
}

enum Place {
    /// The sender's first region and the receiver's.
    Regions([u64; 2]),
    Proxied(ProxyFifos, u64),
}

pub(super) struct Conns {
    /// By peer and direction, with the address of the states.
    open: HashMap<(u32, bool, Memory), (Place, u64)>,
    /// Zeroed device memory that no connection has yet: its address, and the states that fit.
    free_states: (u64, u32),
    pub proxy: Option<ProxyClient>,
    pub gpudirect: Option<GpuDirect>,
    pub pinned_bytes: usize,
}

impl Conns {
    pub fn new(
        comm: &DeviceComm,
        proxy: Option<ProxyClient>,
        gpudirect: Option<GpuDirect>,
    ) -> Self {
        let states = comm.arena() + u64::from(comm.layout.states_offset);
        let (open, free_states) = (HashMap::new(), (states, CONN_STATES));
        Self { open, free_states, proxy, gpudirect, pinned_bytes: 0 }
    }

    /// Of the slots that GPUDirect keeps in device memory.
    pub fn gpu_bytes(&self) -> usize {
        self.gpudirect.as_ref().map_or(0, GpuDirect::gpu_bytes)
    }

    /// The peers to which it has any connection.
    pub fn peer_count(&self) -> usize {
        std::collections::HashSet::<u32>::from_iter(self.open.keys().map(|it| it.0)).len()
    }

    /// Makes the connection, unless it exists. That may wait for the peer's service thread.
    pub async fn connect(
        &mut self,
        comm: &DeviceComm,
        shared: &CommShared,
        call: Option<Signature>,
        request: FifoRequest,
    ) -> Result<()> {
        let FifoRequest { peer, is_send, traffic, .. } = request;
        let (route, memory) = route_and_memory(comm, shared, request);
        if self.open.contains_key(&(peer, is_send, memory)) {
            return Ok(());
        }
        let regions = comm.layout.regions_per_peer(traffic);
        let (place, fifos) = match (memory, route) {
            (Memory::Proxied(id), _) => {
                let slots = match &mut self.gpudirect {
                    Some(gpudirect) => gpudirect.slots(shared, peer, is_send, id.shape).await,
                    None => Slots::Pinned,
                };
                let fifos = ProxyFifos::new(id.shape, is_send, slots)?;
                let start = self
                    .pin(comm, PinnedMemory::of(comm.gpu(), Arc::clone(&fifos.memory.mapping))?);
                let proxy = self.proxy.as_ref().expect("a plan that needs the proxy starts it");
                match is_send {
                    true => proxy.send(shared, call, (peer, id), &fifos).await?,
                    false => proxy.receive(shared, (peer, id), &fifos),
                }
                (Place::Proxied(fifos, start), id.shape.ctas)
            }
            (_, Route::P2p(theirs)) => {
                let [own, other] = [shared.peers().rank, peer].map(|it| comm.routes.member(it));
                let near = comm.arena() + comm.layout.region_offset(traffic, own, other);
                let far = theirs + comm.layout.region_offset(traffic, other, own);
                (Place::Regions(if is_send { [near, far] } else { [far, near] }), regions)
            }
            _ => {
                let bytes = (regions * comm.layout.region(traffic).bytes()) as usize;
                let memory =
                    shared.connector(call).shared_fifos(peer, is_send, traffic, bytes).await?;
                let start = self.pin(comm, PinnedMemory::of(comm.gpu(), Arc::new(memory))?);
                (Place::Regions([start; 2]), regions)
            }
        };
        let states = self.take_states(comm, fifos)?;
        self.open.insert((peer, is_send, memory), (place, states));
        Ok(())
    }

    /// Returns the kernel's view of a FIFO, without the counts of its messages.
    ///
    /// # Panics
    /// Before [`Self::connect`].
    pub fn describe(
        &self,
        comm: &DeviceComm,
        shared: &CommShared,
        request: FifoRequest,
    ) -> DevConn {
        let FifoRequest { peer, is_send, traffic, index, division, .. } = request;
        let (place, state) =
            &self.open[&(peer, is_send, route_and_memory(comm, shared, request).1)];
        let conn = DevConn { state: *state, peer, is_send, ..DevConn::default() };
        match (place, division) {
            (Place::Regions(regions), Some(division)) => {
                comm.layout.region(traffic).describe(division, *regions, DevConn { index, ..conn })
            }
            (Place::Proxied(fifos, start), _) => fifos.describe(*start, conn),
            (Place::Regions(_), None) => {
                unreachable!("`route_and_memory` gives such a FIFO to the proxy")
            }
        }
    }

    /// Returns where the GPU finds the memory.
    fn pin(&mut self, comm: &DeviceComm, memory: PinnedMemory) -> u64 {
        let start = memory.on_gpu(memory.at::<u8>(0));
        self.pinned_bytes += memory.bytes();
        lock(&comm.resources.fifo_memory).push(memory);
        start
    }

    fn take_states(&mut self, comm: &DeviceComm, count: u32) -> Result<u64> {
        if self.free_states.1 < count {
            let more = comm.gpu().allocate((u64::from(CONN_STATES) * STATE_BYTES) as usize)?;
            comm.gpu()
                .despite_capture(|| more.fill(0, more.bytes(), &comm.resources.side_stream))?;
            self.free_states = (more.as_ptr() as u64, CONN_STATES);
            lock(&comm.resources.more_states).push(more);
        }
        let (address, room) = self.free_states;
        self.free_states = (address + u64::from(count) * STATE_BYTES, room - count);
        Ok(address)
    }
}

fn route_and_memory(
    comm: &DeviceComm,
    shared: &CommShared,
    request: FifoRequest,
) -> (Route, Memory) {
    let FifoRequest { peer, traffic, index, division, net, .. } = request;
    match comm.routes.to(shared.peers(), peer) {
        route @ (Route::P2p(_) | Route::Shm) if division.is_some() => {
            (route, Memory::Regions(traffic))
        }
        _ => (Route::Net, Memory::Proxied(NetFifoId { traffic, index, shape: net })),
    }
}
