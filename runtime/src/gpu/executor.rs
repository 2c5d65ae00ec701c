//! The GPU executor's entry point. A communicator gives it its part of a group, which it turns into
//! kernel launches, nearly always one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rcx_algorithms::{Algorithm, Preferences, Protocol, RdmaSpeed};
use rcx_kernels::gpu::StreamRef;

use super::conns::Conns;
use super::gpudirect::GpuDirect;
use super::launch_order::LaunchOrder;
use super::launches::{self, Footprint, Item};
use super::plans::{PlanKey, Plans};
use super::setup::{self, Allgather, DeviceComm, SetupError};
use super::status::StatusReader;
use super::stream_order::StreamOrder;
use super::timing::Timer;
use super::{Gpu, abort, freeing, memory, p2p, work, zero_copy};
use crate::base::os::lock;
use crate::base::{log, wait};
use crate::control::{CommShared, KernelStatus};
use crate::types::channel::Traffic;
use crate::types::scheduled::Scheduled;
use crate::{Call, CollectiveCall, Error, ErrorKind, Operation, Result, Signature, Stream};

const POLL: Duration = Duration::from_micros(200);

/// Dropping it stops its kernels, and returns once none touches the program's memory.
pub(crate) struct GpuExecutor {
    // Dropped before the memory that its connections use.
    conns: Conns,
    comm: DeviceComm,
    plans: Plans,
    order: StreamOrder,
    status: Arc<StatusReader>,
    preferences: Preferences,
    timer: Option<Timer>,
}

impl GpuExecutor {
    /// Sets up the executor. All ranks call it together, at init. The inner error is the same on
    /// all of them, and leaves the communicator usable for host memory.
    pub(crate) async fn open(
        gpu: &Gpu,
        shared: &CommShared,
        ranks: &mut impl Allgather,
        max_ctas: Option<u32>,
        rdma: Option<RdmaSpeed>,
        preferences: Preferences,
    ) -> Result<Result<Self>> {
        let comm = match setup::open(gpu, shared, ranks, max_ctas, rdma).await {
            Ok(comm) => comm,
            Err(SetupError::Unavailable(reason)) => {
                return Ok(Err(Error::new(ErrorKind::Device, reason)));
            }
            Err(SetupError::Broken(error)) => return Err(error),
        };
        let (peers, gpudirect) =
            (shared.peers(), GpuDirect::open(gpu.device, shared, ranks).await?);
        let proxy =
            comm.routes.uses_network(peers).then(|| comm.start_proxy(shared)).transpose()?;
        if peers.rank == 0 {
            log::info(&comm);
        }
        if peers.size() > 1 && log::is_verbose() {
            let network = proxy.iter().map(|it| it.describe());
            let network = Vec::from_iter(network.chain(gpudirect.iter().map(GpuDirect::describe)));
            log::line(format_args!(
                "the GPU of {} reaches {}",
                peers.name(peers.rank),
                comm.routes.describe(peers, &network.join(", "))
            ));
        }
        let status = StatusReader::new(&comm);
        shared.attach_kernels(Arc::clone(&status) as Arc<dyn KernelStatus>);
        let conns = Conns::new(&comm, proxy, gpudirect);
        let order = StreamOrder::new(comm.gpu(), LaunchOrder::new(&comm, peers)?)?;
        let timer = (shared.recorder.tracer().zip(comm.resources.timings.as_ref()))
            .map(|(tracer, timings)| Timer::start(tracer, timings))
            .transpose()?;
        Ok(Ok(Self { conns, comm, plans: Plans::default(), order, status, preferences, timer }))
    }

    pub(crate) fn has_direct_paths(&self) -> bool {
        self.comm.has_direct_paths
    }

    /// Whether every rank has peer access to every other on its host.
    pub(crate) fn has_peer_access(&self) -> bool {
        self.comm.routes.has_peer_access
    }

    /// The largest block that one-shot serves through pinned memory, or 0.
    pub(crate) fn pinned_one_shot_bytes(&self) -> u64 {
        self.comm.pinned_arenas.as_ref().map_or(0, |it| it.largest_block)
    }

    /// Closes the proxy's receiving ends when the process exits. Its kernels may never consume what
    /// arrives, and a peer that exits too would wait for that.
    pub(crate) fn stop_receiving(&self) {
        self.conns.proxy.as_ref().inspect(|it| it.stop_receiving());
    }

    /// Traces the calls that have ended, before the process exits.
    pub(crate) fn flush_trace(&self) {
        self.timer.as_ref().inspect(|it| it.collect());
    }

    /// Puts the calls into the trace before they are prepared, since that may wait for a peer.
    pub(crate) fn trace_entry(&self, calls: &[Scheduled]) {
        self.timer.as_ref().inspect(|it| it.entered(calls));
    }

    pub(crate) fn gpu_bytes(&self) -> usize {
        self.comm.resources.gpu_bytes() + self.conns.gpu_bytes()
    }

    /// Returns a peer that has had no room for all that was sent to it, after [`Self::drain`].
    pub(crate) fn unsent_to(&self) -> Option<u32> {
        self.conns.proxy.as_ref()?.unsent_to()
    }

    /// Makes the plan, the connections and the scratch that the call needs, unless they exist.
    pub(crate) async fn prepare(
        &mut self,
        scheduled: &Scheduled<'_>,
        shared: &CommShared,
    ) -> Result<()> {
        let (Self { comm, conns, plans, .. }, Scheduled { call, signature, algorithm }) =
            (self, scheduled);
        let waits_in = Some(*signature).filter(|it| it.number() > 0);
        let Operation::Collective(details) = &call.operation else {
            return p2p::prepare(comm, conns, shared, call, *signature).await;
        };
        let Some(key) = algorithm.as_ref().and_then(|it| PlanKey::new(comm, call, details, it))
        else {
            zero_copy::share_buffers(comm, call, details, shared).await;
            return Ok(());
        };
        let plan = match plans.get(&key) {
            Some(plan) => plan,
            None => Box::pin(plans.add(key, comm, conns, shared, waits_in)).await?,
        };
        plan.shape_work(&mut work::describe(comm, call, details, *signature), comm)
    }

    /// Allocates the scratch that [`Self::enqueue`] would for these calls' messages. A thread that
    /// drives several ranks must not allocate once the kernel of one is waiting for the next.
    pub(crate) fn reserve_scratch<'a>(&self, calls: impl Iterator<Item = &'a Call>) -> Result<()> {
        let mut messages = 0;
        for call in calls {
            let mut transfers = p2p::transfers(&self.comm, call, Signature::default());
            messages += transfers.len();
            if matches!(call.operation, Operation::AllToAllV(_)) {
                self.save_input(&mut transfers)?;
            }
        }
        Ok(launches::reserve_spill(&self.comm, messages)?)
    }

    /// Enqueues calls that were [prepared](Self::prepare), in order.
    ///
    /// # Safety
    /// The calls are validated, and their buffers and streams stay valid until they have run.
    pub(crate) unsafe fn enqueue(
        &mut self,
        calls: &[Scheduled],
        shared: &CommShared,
    ) -> Result<()> {
        let gpu = self.comm.gpu();
        let _entered = gpu.enter()?;
        let mut streams: Vec<Stream> = Vec::new();
        for Scheduled { call, .. } in calls.iter().filter(|it| !it.is_empty()) {
            if !streams.contains(&call.stream) {
                streams.push(call.stream);
            }
        }
        // SAFETY: the streams stay valid until their calls have run.
        let streams: Vec<_> =
            streams.iter().map(|it| unsafe { StreamRef::from_raw(gpu, it.0) }).collect();
        let Some((&stream, others)) = streams.split_first() else { return Ok(()) };
        let capture = stream.capture()?;
        for other in others {
            if other.capture()? != capture {
                return Err(Error::usage(
                    "a group's streams must all be in the same graph capture, or in none",
                ));
            }
        }
        if capture.is_some() && self.comm.shares_process {
            self.comm.resources.may_replay_with_neighbours.store(true, Ordering::Relaxed);
        }
        memory::end_freed();
        self.comm.resources.withdraw_registrations();
        let items = self.items(calls, shared, capture.is_some())?;

        let _launching = freeing::hold_off(self.comm.shares_process);
        let Self { comm, order, plans, timer, .. } = self;
        let mut timed = timer.as_ref().map(Timer::next_group).unwrap_or_default();
        let enqueue = || {
            for item in &items {
                if let Item::Work { stored: Some(index), .. } = item {
                    // SAFETY: the plan store is freed only after the launch that follows this
                    // upload.
                    unsafe { plans.stored[*index].upload(stream, capture.is_some()) }?;
                }
            }
            // SAFETY: the items were made for this communicator, from calls whose buffers stay
            // valid until they have run.
            unsafe { launches::enqueue(comm, &items, stream, &mut timed) }
        };
        let is_launching = &comm.resources.launches.counts.is_launching;
        is_launching.store(true, Ordering::Release);
        self.conns.proxy.as_ref().inspect(|proxy| proxy.wake());
        let enqueued = order.around(&comm.resources, (stream, capture), others, enqueue);
        is_launching.store(false, Ordering::Release);
        timer.as_ref().inspect(|it| it.launched(timed, calls, capture.is_some()));
        enqueued?;
        if let Some(stream) = stream.identity().filter(|_| capture.is_none()) {
            let collectives =
                calls.iter().filter(|it| !it.is_empty() && !it.signature.is_message());
            collectives.for_each(|it| shared.recorder.enqueued(it.signature.number(), stream));
        }
        Ok(())
    }

    /// Returns the collectives in order, then the sends and receives, which run alongside them.
    fn items(
        &self,
        calls: &[Scheduled],
        shared: &CommShared,
        is_captured: bool,
    ) -> Result<Vec<Item>> {
        let Self { comm, conns, .. } = self;
        let (mut items, mut beside) = (Vec::new(), Vec::new());
        for scheduled in calls.iter().filter(|it| !it.is_empty()) {
            let Scheduled { call, signature, .. } = scheduled;
            let mut transfers = p2p::transfers(comm, call, *signature);
            match &call.operation {
                Operation::Collective(details) => {
                    items.push(self.collective(scheduled, details, is_captured)?)
                }
                Operation::AllToAllV(_) => {
                    items.extend(self.save_input(&mut transfers)?);
                    let args = p2p::queue_up(
                        comm,
                        conns,
                        shared,
                        Traffic::Collectives,
                        transfers,
                        is_captured,
                    )?;
                    items.push(Item::Alone(args, Some(signature.number())));
                }
                Operation::Send { .. } | Operation::Receive { .. } => beside.append(&mut transfers),
            }
        }
        if !beside.is_empty() {
            items.push(Item::Messages(p2p::queue_up(
                comm,
                conns,
                shared,
                Traffic::P2p,
                beside,
                is_captured,
            )?));
        }
        Ok(items)
    }

    fn collective(
        &self,
        scheduled: &Scheduled,
        details: &CollectiveCall,
        is_captured: bool,
    ) -> Result<Item> {
        let (Scheduled { call, signature, algorithm }, comm) = (scheduled, &self.comm);
        let (collective, is_root) = (details.collective, comm.rank == details.root);
        let mut work = work::describe(comm, call, details, *signature);
        let footprint = work::footprint(&work, collective, comm.layout.ranks);
        if let Some(key) = algorithm.as_ref().and_then(|it| PlanKey::new(comm, call, details, it)) {
            let plan = self.plans.get(&key).expect("the call was prepared");
            plan.shape_work(&mut work, comm)?;
            // A custom plan may reach past the buffers that its count describes.
            let footprint = if plan.is_custom { Footprint::EVERYTHING } else { footprint };
            work.poison *= u8::from(!plan.is_custom);
            return Ok(Item::Work { work, stored: Some(plan.stored), footprint });
        }
        match algorithm {
            Some(Algorithm::TwoShot) => {
                let allows_ll = self.preferences.allows_protocol(collective, Protocol::LL);
                work::shape_two_shot(
                    &mut work,
                    collective.has_output(is_root),
                    allows_ll,
                    &comm.layout,
                )
            }
            _ => work::shape_one_shot(&mut work, collective, is_root, &comm.layout),
        }
        zero_copy::use_if_registered(comm, &mut work, details, &footprint, is_captured);
        Ok(Item::Work { work, stored: None, footprint })
    }

    /// In an in-place alltoallv, a piece could arrive before the one at its address has been sent.
    /// So the pieces are sent from a copy, which the returned item makes.
    fn save_input(&self, transfers: &mut [p2p::Transfer]) -> Result<Option<Item>> {
        let from = p2p::extent(transfers, true);
        let footprint =
            Footprint { reads: [from.clone(), 0..0, 0..0], writes: p2p::extent(transfers, false) };
        if !footprint.overwrites_input() {
            return Ok(None);
        }
        let bytes = (from.end - from.start) as usize;
        let to = lock(&self.comm.resources.saved_input).room(self.comm.gpu(), bytes)?.start;
        for send in transfers.iter_mut().filter(|it| it.is_send && it.message.bytes > 0) {
            send.message.data = send.message.data - from.start + to;
        }
        Ok(Some(Item::Alone(p2p::copy(&self.comm, from, to), None)))
    }

    /// Waits until all that was enqueued has finished.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        let resources = &self.comm.resources;
        while !resources.launches.is_finished(resources.status())? {
            wait::sleep(POLL).await;
        }
        if resources.was_drained.swap(true, Ordering::Relaxed) || self.comm.rank != 0 {
            return Ok(());
        }
        let call = resources.status().last_zero_copy.load(Ordering::Relaxed);
        if call > 0 {
            log::info(format_args!("call {call} was the last to take the zero-copy path"));
        }
        log::info(format_args!(
            "rank 0 has {} plans, connections to {} peers, {} KiB of GPU memory and {} KiB of pinned memory",
            self.plans.stored.len(),
            self.conns.peer_count(),
            self.gpu_bytes() >> 10,
            self.conns.pinned_bytes >> 10,
        ));
        Ok(())
    }
}

impl Drop for GpuExecutor {
    fn drop(&mut self) {
        self.status.release();
        abort::stop_kernels(&self.comm.resources);
        self.status.detach();
    }
}
