//! Moves messages between a connection's device memory and its staging memory, while its route does
//! not reach the GPU. An adapter that is connected to itself does so if one still works, and
//! otherwise the GPU's driver. No method waits for a copy.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::Sge;
use super::device::Rail;
use super::gpu_path::GpuPath;
use super::queue_pair::QueuePair;
use super::{Adapters, TARGET_ACCESS};
use crate::transport::driver_copies::DriverCopy;
use crate::transport::gpu_memory::{Direction, GpuMemory};

const TIME_TO_LOOP_BACK: Duration = Duration::from_secs(5);

/// One end's copies, which run one at a time and in order.
pub(super) struct StagedCopies {
    adapters: &'static Adapters,
    /// That of the end's own registrations of the device memory.
    access: u32,
    /// Each with the number of its message.
    queue: VecDeque<(u64, Range<usize>, Direction)>,
    loop_back: Option<LoopBack>,
    /// How many of the route's adapters have been tried for that.
    tried: usize,
    by_driver: Option<DriverCopy>,
}

struct LoopBack {
    pair: QueuePair,
    /// When the running copy began, and how many of its completions are missing.
    running: Option<(Instant, u32)>,
}

impl StagedCopies {
    pub fn new(adapters: &'static Adapters, access: u32) -> Self {
        Self {
            adapters,
            access,
            queue: VecDeque::new(),
            loop_back: None,
            tried: 0,
            by_driver: None,
        }
    }

    /// # Safety
    /// The range lies in the memory. Nothing else uses it at the target until the copy has ended.
    pub unsafe fn push(&mut self, message: u64, range: Range<usize>, direction: Direction) {
        self.queue.push_back((message, range, direction));
    }

    /// Returns the first message whose copy has not ended.
    pub fn oldest(&self) -> Option<u64> {
        self.queue.front().map(|it| it.0)
    }

    /// Gives the adapters that have failed another chance, since one may have returned.
    pub fn note_new_route(&mut self) {
        self.tried = 0;
    }

    pub fn advance(&mut self, memory: &Arc<GpuMemory>) -> Result<(), String> {
        while let Some((_, range, direction)) = self.queue.front().cloned() {
            if let Some(copy) = &mut self.by_driver {
                if !copy.has_ended()? {
                    break;
                }
                self.by_driver = None;
                self.queue.pop_front();
            } else if let Some(loop_back) = &mut self.loop_back {
                match loop_back.copy(&range, direction) {
                    Ok(false) => break,
                    Ok(true) => drop(self.queue.pop_front()),
                    Err(_) => self.loop_back = None,
                }
            } else if let Some(&adapter) = memory.route.adapters.get(self.tried) {
                let rail = &self.adapters.rails[adapter];
                self.loop_back = LoopBack::open(rail, memory, self.access, self.adapters).ok();
                self.tried += 1;
            } else {
                // SAFETY: the caller of `push` has promised the same.
                self.by_driver = Some(unsafe { DriverCopy::start(memory, range, direction) }?);
            }
        }
        Ok(())
    }
}

impl LoopBack {
    fn open(
        rail: &Arc<Rail>,
        memory: &Arc<GpuMemory>,
        access: u32,
        adapters: &Adapters,
    ) -> Result<Self, String> {
        let mut pair = QueuePair::to_itself(rail, &adapters.config)?;
        if GpuPath::of(&mut pair, memory, access, adapters)?.is_staged {
            return Err("it cannot register the GPU's memory".into());
        }
        pair.register(memory.staging()?, TARGET_ACCESS, &adapters.config)?;
        Ok(Self { pair, running: None })
    }

    /// Works on a copy. Repeat it, unchanged, until it returns true.
    fn copy(&mut self, range: &Range<usize>, direction: Direction) -> Result<bool, String> {
        let Self { pair, running } = self;
        let (started, missing) = match running {
            Some(running) => running,
            None => {
                let on_gpu = &pair.gpu.as_ref().expect("`open` has made it").region;
                let on_host = pair.data.as_ref().expect("`open` has registered it");
                let (from, to) = if direction == Direction::ToGpu {
                    (on_host, on_gpu)
                } else {
                    (on_gpu, on_host)
                };
                let (source, mut target) = (from.local(range), to.remote());
                target.remote_addr += range.start as u64;
                let empty = Sge { length: 0, ..source };
                pair.write(source, target, None, None)?;
                // This completes at both ends, and only the receive shows that the data is there.
                pair.write(empty, target, Some(0), Some(0))?;
                running.insert((Instant::now(), 2))
            }
        };
        while *missing > 0 && pair.poll()?.is_some() {
            *missing -= 1;
            if *missing == 0 && direction == Direction::ToGpu {
                pair.gpu.as_mut().expect("`open` has made it").start_flush(range)?;
            }
        }
        if *missing == 0 && pair.gpu.as_mut().expect("`open` has made it").has_flushed()? {
            *running = None;
            return Ok(true);
        }
        match started.elapsed() < TIME_TO_LOOP_BACK {
            true => Ok(false),
            false => Err(super::NO_ANSWER.into()),
        }
    }
}
