//! A [`NetTransport`] over an NCCL net plug-in, which is how rcx reaches EFA and Slingshot.

mod end;
mod library;
mod logger;
mod registrations;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rcx_kernels::gpu::Gpu;

use super::gpu_memory::{GpuMapping, GpuMemory};
use super::monitor::Monitor;
use super::net::{NetComm, NetHandle, NetTransport, SocketBroker, poll_often};
use super::rails::{Rails, Registered, crosses_rails, socket_pair};
use crate::base::os::{forks, host_name, lock, random_number};
use crate::base::wait::{self, BoxFuture};
use crate::topology::{BusId, NicChoice};
use crate::{Error, ErrorKind, Result};
use end::End;
use library::{Handle, Nic, Object, Plugin};

/// A plug-in takes one small step of a connection in each call, and may need thousands.
const CALLS_IN_A_ROW: usize = 64;

type Started = (Plugin, Vec<Nic>);

/// One rank's use of the process's plug-in.
pub(crate) struct PluginTransport {
    plugin: Plugin,
    nics: &'static [Nic],
    choice: NicChoice,
    /// Listeners and senders each take the nearest devices in turns.
    turns: [AtomicUsize; 2],
    listeners: Mutex<HashMap<u64, Listener>>,
    crosses_rails: bool,
}

struct Listener(Plugin, Object, u32);

// SAFETY: a plug-in's listener is not tied to a thread, and only this value holds it.
unsafe impl Send for Listener {}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.2 == forks() {
            // SAFETY: this value owns the listener, so nothing uses it after the drop.
            unsafe { self.0.close_listener(self.1) };
        }
    }
}

fn failed(problem: String) -> Error {
    Error::new(ErrorKind::System, format!("{problem}, on {}", host_name()))
}

/// Returns the first plug-in that starts. It runs until the process ends.
fn started(gpu: Option<Gpu>) -> Result<&'static Started> {
    static STARTED: Mutex<Option<Result<&'static Started>>> = Mutex::new(None);
    let start = || {
        let mut problem = None;
        for found in Plugin::found() {
            let start = |mut it: Plugin| {
                it.gpu = gpu;
                it.start().map_err(|cause| format!("{} does not start: {cause}", it.name()))
            };
            match found.clone().and_then(start) {
                Ok(started) => {
                    Monitor::shared()?.stop_at_exit();
                    return Ok(&*Box::leak(Box::new(started)));
                }
                Err(cause) => _ = problem.get_or_insert(cause),
            }
        }
        let problem = problem.unwrap_or(
            "put libnccl-net.so on LD_LIBRARY_PATH, or name one in NCCL_NET_PLUGIN".into(),
        );
        Err(Error::new(
            ErrorKind::System,
            format!("{} has no net plug-in that works: {problem}", host_name()),
        ))
    };
    lock(&STARTED).get_or_insert_with(start).clone()
}

async fn when_connected(
    mut attempt: impl FnMut() -> std::result::Result<Object, String>,
) -> Result<Object> {
    let is_final = |outcome: &std::result::Result<Object, String>| {
        !outcome.as_ref().is_ok_and(|it| it.is_null())
    };
    poll_often(|| (0..CALLS_IN_A_ROW).map(|_| attempt()).find(is_final)).await.map_err(failed)
}

impl PluginTransport {
    /// Whether a plug-in is installed or named. It loads it, but does not start it.
    pub(crate) fn is_present() -> bool {
        !Plugin::found().is_empty()
    }

    pub(crate) fn open(gpu: Option<Gpu>, bus_id: Option<BusId>, rank: u32) -> Result<Self> {
        let &(mut plugin, ref nics) = started(gpu)?;
        plugin.gpu = gpu;
        let choice = NicChoice::on_this_host(
            bus_id,
            nics.iter().map(|it| (it.bus_id, Some(it.megabits_per_second))),
        );
        let turns = [(); 2].map(|()| AtomicUsize::new(rank as usize));
        let (listeners, crosses_rails) = (Mutex::default(), crosses_rails()?);
        Ok(Self { plugin, nics, choice, turns, listeners, crosses_rails })
    }

    fn next_device(&self, is_send: bool) -> usize {
        let nearest = self.choice.nearest();
        nearest[self.turns[usize::from(is_send)].fetch_add(1, Ordering::Relaxed) % nearest.len()]
    }
}

impl Rails for PluginTransport {
    fn choice(&self) -> &NicChoice {
        &self.choice
    }

    fn adapter_name(&self, adapter: usize) -> &str {
        &self.nics[adapter].name
    }

    fn takes(&self, adapter: usize, mapping: GpuMapping) -> bool {
        match mapping {
            GpuMapping::DmaBuf => self.nics[adapter].takes_dma_buf,
            GpuMapping::PeerMemory => self.nics[adapter].takes_gpu_addresses,
        }
    }

    fn forces_flush(&self, adapter: usize) -> bool {
        self.nics[adapter].forces_flush
    }

    fn fails_over(&self) -> bool {
        false
    }

    /// A plug-in registers memory only with a connection, so this takes one from the adapter to
    /// itself. Plug-ins cache registrations, so later connections share it.
    fn register_gpu<'a>(
        &'a self,
        adapter: usize,
        memory: &'a Arc<GpuMemory>,
        is_send: bool,
    ) -> BoxFuture<'a, std::result::Result<Registered, String>> {
        Box::pin(async move {
            let mut ends = self.loop_back(adapter).await.map_err(|it| it.to_string())?;
            ends[usize::from(!is_send)].register_gpu(memory).map_err(|it| it.to_string())?;
            Ok(Box::new(ends) as Registered)
        })
    }

    fn summary(&self) -> NetHandle {
        NetHandle::new(&self.choice.nearest())
    }

    /// The receiver chooses the rail, unless all rails meet.
    fn adapters_for(&self, peer: &NetHandle, is_send: bool) -> Result<Vec<usize>> {
        if is_send && !self.crosses_rails {
            peer.read()
        } else {
            Ok(self.choice.nearest().to_vec())
        }
    }

    fn loop_back(&self, adapter: usize) -> BoxFuture<'_, Result<[Box<dyn NetComm>; 2]>> {
        Box::pin(async move {
            let (listener, mut handle) = self.plugin.listen(adapter).map_err(failed)?;
            let (listener, mut ends) = (Listener(self.plugin, listener, forks()), [None, None]);
            let mut attempt = |is_send| match is_send {
                true => self.plugin.connect(adapter, &mut handle),
                // SAFETY: the listener is open, and is not asked again once it has given a
                // connection.
                false => unsafe { self.plugin.accept(listener.1) },
            };
            // Each end needs the other's steps, so they take turns.
            let attempt = RefCell::new(&mut attempt);
            let sides = [true, false].into_iter().zip(socket_pair()?).zip(&mut ends);
            wait::try_join(sides.map(async |((is_send, socket), end)| {
                let comm = when_connected(|| attempt.borrow_mut()(is_send)).await?;
                let made =
                    Monitor::shared()?.watch(End::new(self.plugin, comm, is_send, socket))?;
                *end = Some(Box::new(made) as Box<dyn NetComm>);
                Ok::<_, Error>(())
            }))
            .await?;
            Ok(ends.map(|it| it.expect("both have connected")))
        })
    }
}

impl NetTransport for PluginTransport {
    fn name(&self) -> String {
        let mut nearest =
            Vec::from_iter(self.choice.nearest().iter().map(|&it| &*self.nics[it].name));
        nearest.dedup();
        format!(
            "the plug-in {} (v{}) on {}",
            self.plugin.name(),
            self.plugin.version,
            nearest.join(" and ")
        )
    }

    fn stripes(&self) -> usize {
        self.choice.nearest().len()
    }

    fn rails(&self) -> Option<&dyn Rails> {
        Some(self)
    }

    fn listen(&self) -> Result<NetHandle> {
        let (number, device) = (random_number()?, self.next_device(false));
        let (listener, handle) = self.plugin.listen(device).map_err(failed)?;
        lock(&self.listeners).insert(number, Listener(self.plugin, listener, forks()));
        Ok(NetHandle::new(&(number, device, handle)))
    }

    fn connect<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let (number, theirs, mut handle): (u64, usize, Handle) = handle.read()?;
            let socket = sockets.connect(peer, number).await?;
            // Devices with the same index share a rail, and rails may not be connected to each
            // other. So the receiver's index is better than a nearer device.
            let follows = theirs < self.nics.len() && !self.crosses_rails;
            let device = if follows { theirs } else { self.next_device(true) };
            let comm = when_connected(|| self.plugin.connect(device, &mut handle)).await?;
            Ok(Box::new(Monitor::shared()?.watch(End::new(self.plugin, comm, true, socket))?) as _)
        })
    }

    fn accept<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let number = handle.read()?;
            let listener =
                lock(&self.listeners).remove(&number).expect("a handle is accepted once");
            let socket = sockets.accept(peer, number).await?;
            // SAFETY: the listener is open, and is not asked again once it has given a connection.
            let comm = when_connected(|| unsafe { self.plugin.accept(listener.1) }).await?;
            Ok(Box::new(Monitor::shared()?.watch(End::new(self.plugin, comm, false, socket))?) as _)
        })
    }
}
