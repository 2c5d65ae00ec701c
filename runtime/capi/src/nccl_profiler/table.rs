//! The communicators that the plug-in observes, and the handles by which the library names them
//! and their events. Locks are only tried: an event that meets a taken one is dropped.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, RwLock, mpsc};
use std::time::Duration;

use rcx_runtime::raw::log;
use rcx_runtime::raw::recording::{self, Mapping, Recorder};

use super::calls::{Announced, Calls, Identity};
use super::kernels::Kernels;

/// As many as the recorder page has room for. Further communicators go unobserved.
const SLOTS: usize = 256;
/// How long the first init waits for the agent, which is on the same host.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);

static TABLE: [RwLock<Option<Box<Observed>>>; SLOTS] = [const { RwLock::new(None) }; SLOTS];
static OPENED: AtomicU8 = AtomicU8::new(0);

/// This rank's page, if `rcx run` started the process.
static PAGE: LazyLock<Option<&'static Mapping>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("rcx/attach".into());
    thread.spawn(move || _ = sender.send(recording::page())).ok()?;
    let note = |error: &_| log::info(format_args!("NCCL's calls go unobserved: {error}"));
    receiver.recv_timeout(ATTACH_TIMEOUT).ok()?.inspect_err(note).ok()?
});

struct Observed {
    /// Tells this communicator from the slot's earlier ones.
    generation: u8,
    recorder: Recorder,
    calls: Mutex<Calls>,
    kernels: Mutex<Kernels>,
}

/// A context or an event. From the lowest byte up: its kind, the slot, the generation, and then
/// a value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(u64);

const CONTEXT: u8 = 1;
const GROUP: u8 = 2;
/// Its value is the collective's number, or 0 for a message.
const CALL: u8 = 3;
/// Its value is the ID that [`Kernels`] gave it.
const KERNEL: u8 = 4;

impl Handle {
    pub(super) const NULL: Self = Self(0);

    fn kind(self) -> u8 {
        self.0 as u8
    }

    fn slot(self) -> &'static RwLock<Option<Box<Observed>>> {
        &TABLE[usize::from((self.0 >> 8) as u8)]
    }

    fn names(self, observed: &Observed) -> bool {
        self.kind() != 0 && observed.generation == (self.0 >> 16) as u8
    }

    fn value(self) -> u64 {
        self.0 >> 24
    }

    /// Returns another handle of the same communicator.
    fn child(self, kind: u8, value: u64) -> Self {
        Self(self.0 & 0xff_ff00 | u64::from(kind) | value << 24)
    }

    fn with<T>(self, work: impl FnOnce(&Observed) -> Option<T>) -> Option<T> {
        work(self.slot().try_read().ok()?.as_deref().filter(|it| self.names(it))?)
    }
}

/// Returns the context for a new communicator.
pub(super) fn open(identity: Option<Identity>, has_kernel_events: bool) -> Option<Handle> {
    let page = (*PAGE)?;
    // A slot in use is only read-locked here, which does not disturb its events.
    let mut free = (0..SLOTS).filter(|&it| TABLE[it].try_read().is_ok_and(|it| it.is_none()));
    let (index, mut slot) =
        free.find_map(|it| Some((it, TABLE[it].try_write().ok().filter(|it| it.is_none())?)))?;
    let (generation, recorder) = (OPENED.fetch_add(1, Relaxed), Recorder::new(Some(page)));
    let calls = Calls::new(&recorder, identity, has_kernel_events).into();
    let kernels = Kernels::new().into();
    *slot = Some(Box::new(Observed { generation, recorder, calls, kernels }));
    Some(Handle(u64::from(CONTEXT) | (index as u64) << 8 | u64::from(generation) << 16))
}

pub(super) fn close(context: Handle) -> Option<()> {
    let observed = context.slot().try_write().ok()?.take_if(|it| context.names(it))?;
    // The program has aborted a kernel, so it knows of the trouble and may recover.
    if !observed.kernels.try_lock().is_ok_and(|it| it.are_idle()) {
        observed.recorder.abandoned();
    }
    Some(())
}

pub(super) fn start_group(context: Handle) -> Option<Handle> {
    context.with(|_| Some(context.child(GROUP, 0)))
}

pub(super) fn announce(
    context: Handle,
    identity: Option<Identity>,
    call: Announced,
) -> Option<Handle> {
    context.with(|Observed { recorder, calls, .. }| {
        let lost = |_: &_| recorder.call_history().note_lost_call();
        let number = calls.try_lock().inspect_err(lost).ok()?.record(recorder, identity, &call);
        Some(context.child(CALL, number))
    })
}

pub(super) fn start_kernel(context: Handle, call: Handle, ticks: u64) -> Option<Handle> {
    context.with(|Observed { recorder, kernels, .. }| {
        let is_ours = call.kind() == CALL && call.child(CONTEXT, 0).0 == context.0;
        let number = is_ours.then(|| call.value())?;
        Some(context.child(KERNEL, kernels.try_lock().ok()?.start(recorder, number, ticks)?))
    })
}

/// Ends an event. A kernel's is ended twice, first with the GPU's time.
pub(super) fn stop(event: Handle, ticks: Option<u64>) -> Option<()> {
    match event.kind() {
        GROUP => event.with(|it| it.calls.try_lock().ok().map(|mut c| c.end_group(&it.recorder))),
        KERNEL => {
            event.with(|it| it.kernels.try_lock().ok()?.stop(&it.recorder, event.value(), ticks))
        }
        _ => None,
    }
}
