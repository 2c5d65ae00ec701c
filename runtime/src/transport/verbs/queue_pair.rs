//! A reliable-connected queue pair on one rail, with its own completion queue. The sending and the
//! receiving end each use one as their route.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr};

use serde::{Deserialize, Serialize};

use super::abi::{self, AhAttr, GlobalRoute, QpAttr, Remote, Sge};
use super::config::Config;
use super::device::{PORT_IS_DOWN, Rail, Region, failure};
use super::gid::Gid;
use super::gpu_path::GpuPath;
use crate::base::os::{SharedMemory, random_number};
use crate::transport::net::NetMemory;

/// The messages that may be on their way at once.
pub(super) const WINDOW: u64 = 32;
/// A message may take two work requests.
const SEND_QUEUE: u32 = 2 * WINDOW as u32;
/// One more receive than the peer can consume, so that closing always flushes one.
const RECEIVE_QUEUE: u32 = WINDOW as u32 + 1;
const RECEIVE_ID: u64 = u64::MAX;
/// The part of the control memory that probes write. It fills a packet of any MTU.
pub(super) const PROBE: Range<usize> = 4096..8192;
/// A RoCE adapter looks up its peer's Ethernet address, which can time out on a busy network.
const ADDRESS_LOOKUPS: u32 = 3;
const TIME_TO_FLUSH: Duration = Duration::from_secs(1);

/// Where the receiver wants a message. It writes these to a table at the start of the sender's
/// control memory, and its count of posted receives goes in the immediate data.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub address: u64,
    pub key: u32,
    pub room: u32,
}

/// What the other end needs to connect.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Address {
    pub gid: Gid,
    lid: u16,
    needs_global_header: bool,
    mtu: u32,
    number: u32,
    first_packet: u32,
    control: Remote,
}

pub(super) enum Event {
    /// The write with this ID has arrived.
    Written(u64),
    /// The peer has written, with this immediate data.
    Received(u32),
}

pub(super) struct QueuePair {
    handle: *mut abi::Qp,
    completions: *mut c_void,
    pub rail: Arc<Rail>,
    pub address: Address,
    pub control: Arc<Region>,
    /// The connection's memory, once it has some.
    pub data: Option<Arc<Region>>,
    pub gpu: GpuPath,
    peer_control: Remote,
    pub work_requests: u64,
    /// Receives complete in order, so none succeeds after the first that has failed.
    has_failed_receive: Cell<bool>,
}

// SAFETY: libibverbs lets any thread use a queue pair and a completion queue.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(rail: &Arc<Rail>, config: &Config) -> Result<Self, String> {
        let (device, (port, gid)) = (&rail.device, rail.query(config)?);
        let (memory, _) =
            SharedMemory::create(c"rcx-verbs", PROBE.end).map_err(|it| it.to_string())?;
        let control = device
            .register(&Arc::new(memory), abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE)?;
        let address = Address {
            gid,
            lid: port.lid,
            needs_global_header: u32::from(port.link_layer) == abi::LINK_LAYER_ETHERNET
                || u32::from(port.flags) & abi::QPF_GRH_REQUIRED != 0,
            mtu: port.active_mtu,
            number: 0,
            // A random PSN rejects late packets for an earlier queue pair with the same number.
            first_packet: random_number().map_err(|it| it.to_string())? as u32 >> 8,
            control: control.remote(),
        };
        let (null, entries) = (ptr::null_mut(), (SEND_QUEUE + RECEIVE_QUEUE) as i32);
        // SAFETY: the context is never closed, and the two pointer arguments may be null.
        let completions =
            unsafe { (device.verbs.create_cq)(device.context, entries, null, null, 0) };
        if completions.is_null() {
            return Err(failure("make a completion queue"));
        }
        let cap = abi::QpCap {
            max_send_wr: SEND_QUEUE,
            max_recv_wr: RECEIVE_QUEUE,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut wanted = abi::QpInitAttr {
            send_cq: completions,
            recv_cq: completions,
            cap,
            qp_type: abi::QPT_RC,
            ..Default::default()
        };
        // SAFETY: the protection domain and the completion queue are alive, and of one context.
        let handle = unsafe { (device.verbs.create_qp)(device.domain, &mut wanted) };
        let mut this = Self {
            handle,
            completions,
            rail: Arc::clone(rail),
            address,
            control,
            data: None,
            gpu: GpuPath::default(),
            peer_control: Remote::default(),
            work_requests: 0,
            has_failed_receive: Cell::new(false),
        };
        // SAFETY: the pointer is null or a new queue pair.
        this.address.number =
            unsafe { handle.as_ref() }.ok_or_else(|| failure("make a queue pair"))?.qp_num;
        let init = QpAttr {
            qp_state: abi::QPS_INIT,
            pkey_index: config.pkey_index,
            port_num: rail.port.number,
            qp_access_flags: abi::ACCESS_REMOTE_WRITE | abi::ACCESS_REMOTE_READ,
            ..QpAttr::default()
        };
        this.modify(init, abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS).map_err(
            |cause| format!("it cannot set up a queue pair: {cause}; check NCCL_IB_PKEY"),
        )?;
        (0..RECEIVE_QUEUE).try_for_each(|_| this.post_receive())?;
        Ok(this)
    }

    /// Returns a queue pair that is connected to itself.
    pub fn to_itself(rail: &Arc<Rail>, config: &Config) -> Result<Self, String> {
        let mut pair = Self::new(rail, config)?;
        let own = pair.address;
        pair.connect(&own, config.traffic_classes[1], config).map(|()| pair)
    }

    pub fn connect(
        &mut self,
        peer: &Address,
        traffic_class: u8,
        config: &Config,
    ) -> Result<(), String> {
        self.peer_control = peer.control;
        let (own, port_num) = (self.address, self.rail.port.number);
        let to_receive = || {
            let ah_attr =
                AhAttr { sl: config.service_level, port_num, ..own.route_to(peer, traffic_class) };
            let attributes = QpAttr {
                qp_state: abi::QPS_RTR,
                path_mtu: own.mtu.min(peer.mtu),
                dest_qp_num: peer.number,
                rq_psn: peer.first_packet,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 12,
                ah_attr,
                ..QpAttr::default()
            };
            let fields = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN;
            self.modify(attributes, fields | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER)
        };
        let mut outcome = to_receive();
        for _ in 1..ADDRESS_LOOKUPS {
            if outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::TimedOut) {
                outcome = to_receive();
            }
        }
        let to_send = QpAttr {
            qp_state: abi::QPS_RTS,
            timeout: config.timeout,
            retry_cnt: config.retries,
            rnr_retry: 7,
            sq_psn: own.first_packet,
            max_rd_atomic: 1,
            ..QpAttr::default()
        };
        let fields = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY | abi::QP_SQ_PSN;
        outcome.and_then(|()| self.modify(to_send, fields | abi::QP_MAX_QP_RD_ATOMIC)).map_err(|cause| {
            format!("it finds no way to the other: {cause}; check both addresses and their routes, and NCCL_IB_GID_INDEX")
        })
    }

    fn modify(&self, mut attributes: QpAttr, fields: u32) -> io::Result<()> {
        let modify = self.rail.device.verbs.modify_qp;
        // SAFETY: the queue pair lives, and the call only reads the attributes.
        match unsafe { modify(self.handle, &mut attributes, fields | abi::QP_STATE) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    pub fn register(
        &mut self,
        memory: &Arc<SharedMemory>,
        access: u32,
        config: &Config,
    ) -> Result<(), String> {
        // Only completions tell that data is there, so its order does not matter.
        let ordering = if config.has_relaxed_ordering { abi::ACCESS_RELAXED_ORDERING } else { 0 };
        self.data = Some(self.rail.device.register(memory, access | ordering)?);
        Ok(())
    }

    /// Returns the registration of the connection's memory, which the first call makes.
    pub fn own_region(
        &mut self,
        memory: Option<&NetMemory>,
        access: u32,
        config: &Config,
    ) -> Result<&Region, String> {
        if self.data.is_none() {
            self.register(&memory.expect("a request lies in it").mapping, access, config)?;
        }
        Ok(self.data.as_ref().expect("it is registered"))
    }

    /// Returns the table's entry for the message with this number.
    pub fn target(&self, number: u64) -> *mut Target {
        (self.control.start as *mut Target).wrapping_add((number % WINDOW) as usize)
    }

    /// Writes the entries of these messages to the sender, which may then send them.
    pub fn write_credit(&mut self, numbers: Range<u64>) -> Result<(), String> {
        let first = numbers.start % WINDOW;
        let end = first + (numbers.end - numbers.start);
        let [first, end] = if end <= WINDOW { [first, end] } else { [0, WINDOW] }
            .map(|it| it as usize * size_of::<Target>());
        self.write_control(first..end, Some(numbers.end as u32))
    }

    /// Writes a part of the control memory to the same place in the peer's.
    pub fn write_control(
        &mut self,
        range: Range<usize>,
        immediate: Option<u32>,
    ) -> Result<(), String> {
        let remote_addr = self.peer_control.remote_addr + range.start as u64;
        let target = Remote { remote_addr, ..self.peer_control };
        self.write(self.control.local(&range), target, immediate, Some(range.len() as u64))
    }

    /// Only a write with an ID gives an event. `source` lies in one of this queue pair's regions.
    pub fn write(
        &mut self,
        mut source: Sge,
        target: Remote,
        immediate: Option<u32>,
        id: Option<u64>,
    ) -> Result<(), String> {
        let mut request = abi::SendWr {
            wr_id: id.unwrap_or(0),
            // To some adapters, an element of length 0 means 2 GiB.
            num_sge: i32::from(source.length > 0),
            sg_list: &raw mut source,
            opcode: if immediate.is_some() {
                abi::WR_RDMA_WRITE_WITH_IMM
            } else {
                abi::WR_RDMA_WRITE
            },
            send_flags: if id.is_some() { abi::SEND_SIGNALED } else { 0 },
            imm_data: immediate.unwrap_or(0).to_be(),
            wr: target,
            ..abi::SendWr::default()
        };
        self.work_requests += 1;
        // SAFETY: the call copies the request, and the regions outlive the queue pair.
        posted(unsafe {
            (self.operations().post_send)(self.handle, &mut request, &mut ptr::null_mut())
        })
    }

    /// Reads one of the peer's bytes and discards it. That gives an [`Event::Written`].
    pub fn read_byte(&mut self, source: Remote) -> Result<(), String> {
        let mut target = self.control.local(&(PROBE.start..PROBE.start + 1));
        let mut request = abi::SendWr {
            num_sge: 1,
            sg_list: &raw mut target,
            opcode: abi::WR_RDMA_READ,
            send_flags: abi::SEND_SIGNALED,
            wr: source,
            ..abi::SendWr::default()
        };
        // SAFETY: the call copies the request, and the control memory outlives the queue pair.
        posted(unsafe {
            (self.operations().post_send)(self.handle, &mut request, &mut ptr::null_mut())
        })
    }

    fn post_receive(&self) -> Result<(), String> {
        let mut request = abi::RecvWr { wr_id: RECEIVE_ID, ..abi::RecvWr::default() };
        // SAFETY: the call copies the request, which names no memory.
        posted(unsafe {
            (self.operations().post_recv)(self.handle, &mut request, &mut ptr::null_mut())
        })
    }

    /// Returns the next event. The first error ends the queue pair's use; later ones only follow
    /// from it.
    pub fn poll(&self) -> Result<Option<Event>, String> {
        let Some(mut completion) = self.next_completion()? else { return Ok(None) };
        // Receives may be flushed before the write that caused the flush is reported.
        while completion.status == abi::WC_WR_FLUSH_ERR
            && completion.wr_id == RECEIVE_ID
            && let Some(next) = self.next_failure()
        {
            completion = next;
        }
        match completion.status {
            abi::WC_SUCCESS if completion.wr_id == RECEIVE_ID => {
                // If this fails the queue pair is broken, and the next completion says how.
                let _ = self.post_receive();
                Ok(Some(Event::Received(u32::from_be(completion.imm_data))))
            }
            abi::WC_SUCCESS => Ok(Some(Event::Written(completion.wr_id))),
            abi::WC_RETRY_EXC_ERR => Err(super::NO_ANSWER.into()),
            abi::WC_WR_FLUSH_ERR if self.rail.attributes().is_err() => Err(PORT_IS_DOWN.into()),
            abi::WC_WR_FLUSH_ERR => Err(super::NO_ANSWER.into()),
            status => {
                // SAFETY: the function returns a static string for any number.
                let text =
                    unsafe { CStr::from_ptr((self.rail.device.verbs.wc_status_str)(status)) };
                let (text, vendor) = (text.to_string_lossy(), completion.vendor_err);
                Err(format!("it reports \"{text}\" (status {status}, vendor's code {vendor:#x})"))
            }
        }
    }

    fn next_failure(&self) -> Option<abi::Wc> {
        let mut completions = std::iter::from_fn(|| self.next_completion().ok()?);
        completions.find(|it| it.status != abi::WC_SUCCESS)
    }

    fn next_completion(&self) -> Result<Option<abi::Wc>, String> {
        let mut completion = abi::Wc::default();
        // SAFETY: the queue lives, and the call fills one completion at most.
        match unsafe { (self.operations().poll_cq)(self.completions, 1, &mut completion) } {
            0 => Ok(None),
            1 => {
                if completion.wr_id == RECEIVE_ID && completion.status != abi::WC_SUCCESS {
                    self.has_failed_receive.set(true);
                }
                Ok(Some(completion))
            }
            _ => Err("its completion queue has failed".into()),
        }
    }

    /// Stops the peer's writes for good. Returns the immediate data of all that had arrived.
    pub fn close(self) -> Vec<u32> {
        let is_stopped =
            self.modify(QpAttr { qp_state: abi::QPS_ERR, ..QpAttr::default() }, 0).is_ok();
        let (start, mut arrivals) = (Instant::now(), Vec::new());
        while !self.has_failed_receive.get() {
            match self.next_completion() {
                Ok(Some(it)) if it.wr_id == RECEIVE_ID && it.status == abi::WC_SUCCESS => {
                    arrivals.push(u32::from_be(it.imm_data))
                }
                Ok(Some(_)) => {}
                Ok(None) if is_stopped && start.elapsed() < TIME_TO_FLUSH => {
                    std::thread::yield_now()
                }
                _ => break,
            }
        }
        arrivals
    }

    fn operations(&self) -> &abi::ContextOps {
        // SAFETY: the context is never closed, and its table does not change.
        unsafe { &(*self.rail.device.context).ops }
    }
}

fn posted(code: i32) -> Result<(), String> {
    match code {
        0 => Ok(()),
        _ => Err(format!("it takes no work request: {}", io::Error::from_raw_os_error(code.abs()))),
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let verbs = self.rail.device.verbs;
        // SAFETY: this value owns both, and destroys the completion queue after its only queue
        // pair.
        unsafe {
            if !self.handle.is_null() {
                (verbs.destroy_qp)(self.handle);
            }
            (verbs.destroy_cq)(self.completions);
        }
    }
}

impl Address {
    /// Within an InfiniBand subnet the LID is enough.
    fn route_to(&self, peer: &Self, traffic_class: u8) -> AhAttr {
        let is_global = self.needs_global_header
            || peer.needs_global_header
            || !self.gid.shares_subnet_with(&peer.gid);
        let grh = GlobalRoute {
            dgid: peer.gid.value.octets(),
            sgid_index: self.gid.index,
            hop_limit: 255,
            traffic_class,
            ..GlobalRoute::default()
        };
        AhAttr { grh, dlid: peer.lid, is_global: is_global.into(), ..AhAttr::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infiniband_has_a_global_header_only_between_subnets_or_on_demand() {
        let address = |gid: &str, lid, needs_global_header| Address {
            gid: Gid { index: 0, value: gid.parse().unwrap() },
            lid,
            needs_global_header,
            mtu: 5,
            number: 1,
            first_packet: 0,
            control: Remote::default(),
        };
        let own = address("fe80::1", 3, false);
        for (gid, demands, is_global) in
            [("fe80::2", false, 0), ("fe80::2", true, 1), ("fe80:0:0:1::2", false, 1)]
        {
            let route = own.route_to(&address(gid, 9, demands), 0);
            assert_eq!((route.dlid, route.is_global), (9, is_global), "{gid}");
        }
    }
}
