//! A communicator's engine. It takes validated calls from a group, numbers them, chooses their
//! algorithms, and hands them to the CPU or the GPU executor.

use std::collections::HashMap;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use rcx_algorithms::{Algorithm, Collective, FileAlgorithm, Memory};
use rcx_kernels::DataType;

use super::Prepared;
use super::algo_cache::{AlgoCache, request};
use super::mailbox::Mailbox;
use crate::base::wait::{self, BoxFuture};
use crate::control::{CallCtx, CommShared, PendingPeer};
use crate::cpu::{CpuExecutor, P2p};
use crate::gpu::{Allgather, GpuExecutor};
use crate::recorder::Step;
use crate::transport::Connection;
use crate::types::call::{Call, CollectiveCall, Operation, Stream};
use crate::types::channel::ChannelId;
use crate::types::scheduled::Scheduled;
use crate::{Error, Result, Signature};

pub(super) struct Engine {
    pub(super) host: CpuEngine,
    /// The GPU side, or the error that every call on device memory returns.
    pub(super) device: Result<GpuEngine>,
    host_messages: P2p,
    last_collective: Signature,
    /// The number of messages so far, keyed by peer and direction (true for sends).
    message_counts: HashMap<(u32, bool), u64>,
}

pub(super) struct CpuEngine {
    executor: CpuExecutor,
    pub(super) algo_cache: AlgoCache,
    uneven: P2p,
}

pub(super) struct GpuEngine {
    pub(super) executor: GpuExecutor,
    pub(super) algo_cache: AlgoCache,
}

impl Engine {
    pub(super) fn new(executor: CpuExecutor, algo_cache: AlgoCache) -> Self {
        Self {
            host: CpuEngine { executor, algo_cache, uneven: P2p::new(ChannelId::AllToAllV) },
            device: Err(Error::usage(
                "a call on device memory needs a GPU on every rank; select one before making the \
                 communicator",
            )),
            host_messages: P2p::new(ChannelId::P2p),
            last_collective: Signature::default(),
            message_counts: HashMap::new(),
        }
    }

    pub(super) fn algo_cache(&mut self, memory: Memory) -> Result<&mut AlgoCache> {
        match (memory, &mut self.device) {
            (Memory::Host, _) => Ok(&mut self.host.algo_cache),
            (Memory::Device, Ok(device)) => Ok(&mut device.algo_cache),
            (Memory::Device, Err(error)) => Err(error.clone()),
        }
    }

    /// Makes sure that no adapter uses the host buffers of a call that has failed.
    pub(super) fn withdraw(&mut self) {
        self.host.executor.withdraw();
        self.host.uneven.withdraw();
        self.host_messages.withdraw();
    }

    /// Numbers a small collective on host memory, and tries to run it without a future. Returns
    /// whether it has ended, or `None` if it is not small, in which case nothing has happened.
    ///
    /// # Safety
    /// As for [`Self::run`]. After false, [`Self::run_host_collective`] follows with the same call.
    #[inline]
    pub(super) unsafe fn try_at_once(
        &mut self,
        shared: &CommShared,
        call: &Call,
        collective: &CollectiveCall,
    ) -> Option<bool> {
        let CpuEngine { executor, algo_cache, .. } = &mut self.host;
        if call.count == 0 || !executor.is_small(call, algo_cache.choose(request(call, collective)))
        {
            return None;
        }
        let choice = algo_cache.forced_fingerprint();
        self.enter_collective(shared, call, Memory::Host, choice);
        let ctx = CallCtx { shared, signature: &self.last_collective };
        // SAFETY: the call is validated, not empty and small, and its buffers are reserved for it.
        let has_ended = unsafe { self.host.executor.try_at_once(ctx, call, collective) };
        if has_ended {
            shared.recorder.finished(ctx.signature.number());
        }
        Some(has_ended)
    }

    /// Like [`Self::run`] for a single collective on host memory, which needs no allocation.
    /// `has_begun` says that [`Self::try_at_once`] has numbered it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub(super) async unsafe fn run_host_collective(
        &mut self,
        shared: &CommShared,
        prepared: &Prepared,
        has_begun: bool,
    ) -> Result<()> {
        let scheduled = match has_begun {
            true => Scheduled {
                call: &prepared.call,
                signature: self.last_collective,
                algorithm: Some(Algorithm::OneShot),
            },
            false => self.schedule(shared, prepared)?,
        };
        // SAFETY: the call is validated. Its buffers stay valid until this future ends, and until
        // then nothing else writes to them or reads the output.
        unsafe { self.host.run(shared, &scheduled) }.await
    }

    /// Allocates what the calls will need on the GPU, without numbering them.
    pub(super) async fn prepare_gpu(
        &mut self,
        shared: &CommShared,
        calls: &[Prepared],
    ) -> Result<()> {
        let Ok(GpuEngine { executor, algo_cache }) = &mut self.device else { return Ok(()) };
        let on_device = || calls.iter().filter(|it| it.memory == Memory::Device);
        for prepared in on_device() {
            let (call, algorithm) = (&prepared.call, choose(algo_cache, prepared));
            executor
                .prepare(&Scheduled { call, signature: Signature::default(), algorithm }, shared)
                .await?;
        }
        executor.reserve_scratch(on_device().map(|it| &it.call))
    }

    /// Runs this communicator's part of a group.
    ///
    /// # Safety
    /// The calls are validated. Their buffers stay valid, and nothing else writes to them or reads
    /// the outputs, until the future ends or, on a GPU, until their streams have run the calls.
    /// Unless it succeeds, [`Self::withdraw`] follows before the host buffers are given back.
    pub(super) async unsafe fn run(
        &mut self,
        shared: &CommShared,
        calls: &[Prepared],
    ) -> Result<()> {
        let (mut on_device, mut collectives, mut messages) = (Vec::new(), Vec::new(), Vec::new());
        for prepared in calls {
            let scheduled = self.schedule(shared, prepared)?;
            match prepared.memory {
                Memory::Device => on_device.push(scheduled),
                Memory::Host if scheduled.signature.is_message() => messages.push(scheduled),
                Memory::Host => collectives.push(scheduled),
            }
        }
        if let Some(device) = self.device.as_mut().ok().filter(|_| !on_device.is_empty()) {
            device.executor.trace_entry(&on_device);
            for scheduled in &on_device {
                device.executor.prepare(scheduled, shared).await?;
            }
            // SAFETY: the calls are validated, and their device buffers stay valid until their
            // streams have run them.
            unsafe { device.executor.enqueue(&on_device, shared) }?;
        }
        if collectives.is_empty() && messages.is_empty() {
            return Ok(());
        }
        let in_order = async {
            for scheduled in &collectives {
                // SAFETY: the call is validated, and its host buffers are valid and reserved for it
                // until the future of `run` ends. This future is joined before that.
                unsafe { self.host.run(shared, scheduled) }.await?;
            }
            Ok(())
        };
        let beside_them = async {
            let calls = messages.iter().map(|it| (it.call, it.signature));
            // SAFETY: these are validated sends and receives, whose host buffers are valid and
            // reserved for them until the future of `run` ends. This future is joined first.
            unsafe { self.host_messages.messages(shared, calls) }.await?;
            shared.recorder.finished_messages(messages.len());
            Ok(())
        };
        wait::try_join::<Error>([Box::pin(in_order) as BoxFuture<_>, Box::pin(beside_them)]).await
    }

    /// Allgathers `own` for a split, which counts as a collective. Returns that collective's number
    /// and every rank's bytes.
    pub(super) async fn gather_for_split(
        &mut self,
        shared: &CommShared,
        own: &[u8],
    ) -> Result<(u64, Vec<u8>)> {
        let signature = Signature::of_split(&self.last_collective);
        self.enter(shared, signature);
        let all = BootstrapColl { host: &mut self.host, shared, signature }.all_gather(own).await?;
        shared.recorder.finished(signature.number());
        Ok((signature.number(), all))
    }

    pub(super) async fn finalize(&mut self, shared: &CommShared, mailbox: &Mailbox) -> Result<()> {
        if let Ok(device) = &mut self.device {
            device.executor.drain().await?;
        }
        self.finalize_on_host(shared, mailbox).await
    }

    /// The part of [`Self::finalize`] that makes no call to the GPU's driver.
    pub(super) async fn finalize_on_host(
        &mut self,
        shared: &CommShared,
        mailbox: &Mailbox,
    ) -> Result<()> {
        shared.finalize_check(&self.message_counts).await?;
        let connections = || {
            self.host
                .executor
                .connections()
                .iter()
                .chain(self.host.uneven.connections())
                .chain(self.host_messages.connections())
        };
        poll_fn(|_| {
            let proxied = || self.device.as_ref().ok()?.executor.unsent_to();
            let on_host = connections().find_map(Connection::unsent_to);
            let Some(peer) = on_host.or_else(|| mailbox.unsent_to()).or_else(proxied) else {
                return Poll::Ready(Ok(()));
            };
            shared.waiting_for(PendingPeer {
                peer,
                call: Some(self.last_collective),
                is_on_socket: true,
            });
            wait::wake_at(Instant::now() + Duration::from_millis(1));
            Poll::Pending
        })
        .await
    }

    #[inline]
    fn schedule<'a>(
        &mut self,
        shared: &CommShared,
        prepared: &'a Prepared,
    ) -> Result<Scheduled<'a>> {
        let Prepared { call, memory, file, .. } = prepared;
        let algo_cache = self.algo_cache(*memory)?;
        let algorithm = choose(algo_cache, prepared);
        // A file or a forced algorithm is each rank's own choice, so its fingerprint goes into the
        // signature, where peers compare it.
        let choice =
            file.as_ref().map(FileAlgorithm::fingerprint).or(algo_cache.forced_fingerprint());
        let on_device = *memory == Memory::Device;
        let signature = match call.operation {
            Operation::Send { peer } | Operation::Receive { peer } => {
                let is_send = matches!(call.operation, Operation::Send { .. });
                let count = self.message_counts.entry((peer, is_send)).or_default();
                *count += 1;
                let signature = Signature::of_message(*count, call, on_device);
                // The GPU executor traces its calls itself.
                if !on_device {
                    let step = if is_send { Step::Sending } else { Step::Receiving };
                    shared.recorder.trace(step(peer, signature));
                }
                signature
            }
            _ => self.enter_collective(shared, call, *memory, choice),
        };
        Ok(Scheduled { call, signature, algorithm })
    }

    #[inline]
    fn enter_collective(
        &mut self,
        shared: &CommShared,
        call: &Call,
        memory: Memory,
        choice: Option<u64>,
    ) -> Signature {
        let signature = Signature::after(&self.last_collective, call, memory == Memory::Device);
        self.enter(shared, signature.with_choice(choice.unwrap_or(0)))
    }

    #[inline]
    fn enter(&mut self, shared: &CommShared, signature: Signature) -> Signature {
        self.last_collective = signature;
        match signature.is_on_device() {
            true => shared.recorder.entered_untraced(&signature),
            false => shared.recorder.entered(&signature),
        }
        signature
    }
}

#[inline]
fn choose(algo_cache: &mut AlgoCache, Prepared { call, file, .. }: &Prepared) -> Option<Algorithm> {
    match (&call.operation, file) {
        _ if call.count == 0 => None,
        (Operation::Collective(it), None) => Some(algo_cache.choose(request(call, it)).clone()),
        (Operation::Collective(it), Some(file)) => Some(Algorithm::File(file.clone()))
            .inspect(|file| algo_cache.announce(&request(call, it), file)),
        _ => None,
    }
}

impl CpuEngine {
    /// # Safety
    /// As for [`Engine::run`].
    #[inline]
    async unsafe fn run(&mut self, shared: &CommShared, scheduled: &Scheduled<'_>) -> Result<()> {
        let Scheduled { call, signature, algorithm } = scheduled;
        let ctx = CallCtx { shared, signature };
        // SAFETY: the call is validated, and only a collective that is not empty has an algorithm.
        // Its host buffers are valid and reserved for it until this future ends.
        unsafe {
            match (&call.operation, algorithm) {
                (Operation::Collective(it), Some(algorithm)) => {
                    self.executor.run(ctx, call, it, algorithm).await?
                }
                (Operation::AllToAllV(pieces), _) => {
                    Box::pin(self.uneven.all_to_all_v(ctx, call, pieces)).await?
                }
                _ => {}
            }
        }
        shared.recorder.finished(signature.number());
        Ok(())
    }
}

/// Runs the library's own collectives, in init and in a split, on the CPU executor.
pub(crate) struct BootstrapColl<'a> {
    host: &'a mut CpuEngine,
    shared: &'a CommShared,
    signature: Signature,
}

impl<'a> BootstrapColl<'a> {
    pub(super) fn in_init(host: &'a mut CpuEngine, shared: &'a CommShared) -> Self {
        Self { host, shared, signature: Signature::default() }
    }

    pub(crate) async fn barrier(&mut self) -> Result<()> {
        self.run(Collective::AllReduce, &[0], &mut [0]).await
    }

    async fn run(&mut self, collective: Collective, input: &[u8], output: &mut [u8]) -> Result<()> {
        let collective = CollectiveCall::new(collective);
        let call = Call {
            operation: Operation::Collective(collective),
            data_type: DataType::U8,
            input: input.as_ptr(),
            output: output.as_mut_ptr(),
            count: input.len(),
            stream: Stream::NULL,
        };
        let algorithm = self.host.algo_cache.selector.choose(&request(&call, &collective));
        let ctx =
            CallCtx { shared: self.shared, signature: &self.signature.with_count(call.count) };
        // SAFETY: the future borrows both slices, and `barrier` and `all_gather` size them for
        // their collectives.
        unsafe { self.host.executor.run(ctx, &call, &collective, &algorithm) }.await
    }
}

impl Allgather for BootstrapColl<'_> {
    async fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; own.len() * self.shared.peers().size() as usize];
        self.run(Collective::AllGather, own, &mut all).await?;
        Ok(all)
    }
}
