//! Copies between a connection's device memory and its staging memory through the GPU's driver.
//! This is the last resort after a fail-over, when no adapter reaches the GPU.
//!
//! A kernel is waiting for the data, and the driver may hold any call back behind the program's
//! work, which in turn waits for that kernel. So a thread of its own makes the calls, through
//! memory that was pinned beforehand, and a copy that does not end fails its connection.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rcx_kernels::gpu::{self, Buffer, Gpu, Stream};

use super::gpu_memory::{Direction, GpuMemory};
use crate::base::log;
use crate::base::os::{SharedMemory, lock, spawn_thread};

/// The largest slot of the built-in algorithms. A larger message takes several copies.
const PINNED_BYTES: usize = 512 << 10;
const TIME_TO_WARN: Duration = Duration::from_secs(3);
/// As long as an adapter tries a silent path by default.
const TIME_TO_COPY: Duration = Duration::from_secs(30);
const STUCK: &str = "the GPU's driver holds back a copy of network data, which rcx has needed since \
                     an RDMA rail failed; repair the rail, or set NCCL_NET_GDR_LEVEL=LOC";

static STUCK_COPIES: AtomicUsize = AtomicUsize::new(0);
/// Freeing pinned memory waits for kernels, so the last reference stays here until [`free_unused`].
static OPEN: Mutex<Vec<Arc<DriverCopies>>> = Mutex::new(Vec::new());

type Job = Box<dyn FnOnce() + Send>;

/// Serves one communicator. Its thread starts with the first copy.
pub(crate) struct DriverCopies {
    stream: Stream,
    pinned: Buffer,
    jobs: OnceLock<crate::Result<mpsc::Sender<Job>>>,
}

/// A copy that has been started.
pub(super) struct DriverCopy {
    outcome: mpsc::Receiver<Result<(), String>>,
    started: Instant,
    is_stuck: bool,
    /// The copy is skipped if this has been dropped before its turn, since the memory may be that of
    /// a call that has failed.
    _is_wanted: Arc<()>,
}

/// Says why calls stall, if a copy in this process is overdue.
pub(crate) fn stuck_copy() -> Option<&'static str> {
    (STUCK_COPIES.load(Relaxed) > 0).then_some(STUCK)
}

pub(super) fn free_unused() {
    let unused = Vec::from_iter(lock(&OPEN).extract_if(.., |it| Arc::strong_count(it) == 1));
    drop(unused);
}

impl DriverCopies {
    pub(crate) fn new(gpu: Gpu) -> gpu::Result<Arc<Self>> {
        let (stream, pinned) = (gpu.stream()?, gpu.allocate_pinned(PINNED_BYTES)?);
        let this = Arc::new(Self { stream, pinned, jobs: OnceLock::new() });
        lock(&OPEN).push(Arc::clone(&this));
        Ok(this)
    }

    fn submit(&self, job: Job) -> Result<(), String> {
        let jobs = self.jobs.get_or_init(|| {
            let (jobs, queue) = mpsc::channel::<Job>();
            spawn_thread("rcx/copies", || queue.into_iter().for_each(|job| job())).map(|_| jobs)
        });
        jobs.as_ref().map_err(|it| it.to_string())?.send(job).map_err(|it| it.to_string())
    }

    /// # Safety
    /// Only the copies' thread calls it. Both sides hold `bytes`, and nothing else uses the target.
    unsafe fn copy(
        &self,
        [on_gpu, on_host]: [*mut u8; 2],
        bytes: usize,
        direction: Direction,
    ) -> gpu::Result<()> {
        let (stream, pinned) = (self.stream.as_ref(), self.pinned.as_ptr());
        for offset in (0..bytes).step_by(PINNED_BYTES) {
            let [on_gpu, on_host] = [on_gpu, on_host].map(|it| it.wrapping_add(offset));
            let count = PINNED_BYTES.min(bytes - offset);
            // SAFETY: all three places hold `count` bytes, and only this thread uses the pinned one.
            unsafe {
                if direction == Direction::ToGpu {
                    pinned.copy_from_nonoverlapping(on_host, count);
                    stream.copy(on_gpu, pinned, count)?;
                    stream.synchronize()?;
                } else {
                    stream.copy(pinned, on_gpu, count)?;
                    stream.synchronize()?;
                    on_host.copy_from_nonoverlapping(pinned, count);
                }
            }
        }
        Ok(())
    }
}

impl DriverCopy {
    /// # Safety
    /// The range lies in the memory, and `staging` is as large. Nothing else uses the target until
    /// the copy has ended.
    pub unsafe fn start(
        memory: &Arc<GpuMemory>,
        range: Range<usize>,
        staging: &Arc<SharedMemory>,
        direction: Direction,
    ) -> Result<Self, String> {
        let (report, outcome) = mpsc::channel();
        let (own, staging, is_wanted) = (Arc::clone(memory), Arc::clone(staging), Arc::new(()));
        let wanted = Arc::downgrade(&is_wanted);
        memory.driver().submit(Box::new(move || {
            if wanted.strong_count() == 0 {
                return;
            }
            let on_gpu = (own.address() as usize + range.start) as *mut u8;
            let (driver, starts) = (own.driver(), [on_gpu, staging.at(0)]);
            // SAFETY: this is the copies' thread, and a call is waiting for these bytes.
            let copy = || unsafe { driver.copy(starts, range.len(), direction) };
            let copied = driver.pinned.gpu().despite_capture(copy);
            // The connection may have closed meanwhile.
            let _ = report.send(copied.map_err(|it| it.to_string()));
        }))?;
        Ok(Self { outcome, started: Instant::now(), is_stuck: false, _is_wanted: is_wanted })
    }

    pub fn has_ended(&mut self) -> Result<bool, String> {
        match self.outcome.try_recv() {
            Ok(outcome) => return outcome.map(|()| true),
            Err(TryRecvError::Disconnected) => return Err("a copy of GPU memory was lost".into()),
            Err(TryRecvError::Empty) => {}
        }
        if self.started.elapsed() >= TIME_TO_COPY {
            return Err(format!("after {TIME_TO_COPY:?}, {STUCK}"));
        }
        if !self.is_stuck && self.started.elapsed() >= TIME_TO_WARN {
            self.is_stuck = true;
            STUCK_COPIES.fetch_add(1, Relaxed);
            log::warn_once(format_args!("{STUCK}"));
        }
        Ok(false)
    }
}

impl Drop for DriverCopy {
    fn drop(&mut self) {
        STUCK_COPIES.fetch_sub(self.is_stuck.into(), Relaxed);
    }
}
