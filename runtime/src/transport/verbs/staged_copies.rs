//! Moves messages between device memory and staging memory, while a connection's route does
//! not reach the GPU. An adapter that is connected to itself does so if one still works, and
//! otherwise the GPU's driver. No method waits for a copy.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::abi::Sge;
use super::device::{Rail, Region};
use super::gpu_path::ordering;
use super::queue_pair::QueuePair;
use super::request::{Place, Request};
use super::{Adapters, TARGET_ACCESS};
use crate::base::os::{SharedMemory, lock};
use crate::transport::driver_copies::DriverCopy;
use crate::transport::gpu_memory::{Direction, GpuMemory};

const TIME_TO_LOOP_BACK: Duration = Duration::from_secs(5);
/// So that messages of many sizes share it.
const LEAST_STAGING: usize = 128 << 10;

/// Host memory for one message at a time.
pub(super) struct Staging {
    pub memory: Arc<SharedMemory>,
    regions: Mutex<Vec<Arc<Region>>>,
}

impl Staging {
    pub fn region(&self, rail: &Rail, adapters: &Adapters) -> Result<Arc<Region>, String> {
        let access = TARGET_ACCESS | ordering(&adapters.config);
        let (region, mut kept) = (rail.device.register(&self.memory, access)?, lock(&self.regions));
        if !kept.iter().any(|it| Arc::ptr_eq(it, &region)) {
            kept.push(Arc::clone(&region));
        }
        Ok(region)
    }
}

struct StagedCopy {
    message: u64,
    memory: Arc<GpuMemory>,
    range: Range<usize>,
    staging: Arc<Staging>,
    direction: Direction,
}

/// One end's copies, which run one at a time and in order.
pub(super) struct StagedCopies {
    adapters: &'static Adapters,
    /// That of the end's own registrations of the device memory.
    access: u32,
    /// It is dropped before the memory that it may be using.
    loop_back: Option<LoopBack>,
    queue: VecDeque<StagedCopy>,
    /// All of the end's staging memory. What nothing else refers to is free.
    stagings: Vec<Arc<Staging>>,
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
            stagings: Vec::new(),
            loop_back: None,
            tried: 0,
            by_driver: None,
        }
    }

    /// Gives a request in device memory its staging memory, unless it has some.
    pub fn stage(&mut self, request: &mut Request) -> Result<(), String> {
        let Place::Gpu(_, staging @ None) = &mut request.place else { return Ok(()) };
        let bytes = request.range.len().next_power_of_two().max(LEAST_STAGING);
        let is_free = |it: &&Arc<Staging>| Arc::strong_count(it) == 1 && it.memory.bytes() >= bytes;
        *staging = self.stagings.iter().find(is_free).cloned();
        if staging.is_none() {
            let memory =
                SharedMemory::create(c"rcx-staging", bytes).map_err(|it| it.to_string())?;
            let new = Arc::new(Staging { memory: Arc::new(memory.0), regions: Mutex::default() });
            self.stagings.push(Arc::clone(staging.insert(new)));
        }
        Ok(())
    }

    /// Queues a copy of a request's first `bytes`, if it has staging memory.
    ///
    /// # Safety
    /// The request has so many bytes. Nothing else uses the target until the copy has ended.
    pub unsafe fn push(
        &mut self,
        message: u64,
        request: &Request,
        bytes: usize,
        direction: Direction,
    ) {
        if let Place::Gpu(memory, Some(staging)) = &request.place
            && bytes > 0
        {
            let (memory, staging) = (Arc::clone(memory), Arc::clone(staging));
            let range = request.range.start..request.range.start + bytes;
            self.queue.push_back(StagedCopy { message, memory, range, staging, direction });
        }
    }

    /// Returns the first message whose copy has not ended. After a change of routes, that copy may
    /// be queued behind a later message's.
    pub fn oldest(&self) -> Option<u64> {
        self.queue.iter().map(|it| it.message).min()
    }

    /// Gives the adapters that have failed another chance, since one may have returned.
    pub fn note_new_route(&mut self) {
        self.tried = 0;
    }

    pub fn advance(&mut self) -> Result<(), String> {
        while let Some(next @ StagedCopy { memory, range, staging, .. }) = self.queue.front() {
            if let Some(copy) = &mut self.by_driver {
                if !copy.has_ended()? {
                    break;
                }
                self.by_driver = None;
                self.queue.pop_front();
            } else if let Some(loop_back) = &mut self.loop_back {
                match loop_back.copy(next, self.access, self.adapters) {
                    Ok(false) => break,
                    Ok(true) => drop(self.queue.pop_front()),
                    Err(_) => self.loop_back = None,
                }
            } else if let Some(&adapter) = memory.route.adapters.get(self.tried) {
                let Adapters { rails, config, .. } = self.adapters;
                let pair = QueuePair::to_itself(&rails[adapter], config);
                self.loop_back = pair.ok().map(|pair| LoopBack { pair, running: None });
                self.tried += 1;
            } else {
                // SAFETY: the caller of `push` has promised the same.
                let copy = unsafe {
                    DriverCopy::start(memory, range.clone(), &staging.memory, next.direction)
                };
                self.by_driver = Some(copy?);
            }
        }
        Ok(())
    }
}

impl LoopBack {
    /// Works on a copy. Repeat it, unchanged, until it returns true.
    fn copy(
        &mut self,
        copy: &StagedCopy,
        access: u32,
        adapters: &Adapters,
    ) -> Result<bool, String> {
        let (Self { pair, running }, StagedCopy { memory, range, direction, .. }) = (self, copy);
        let (started, missing) = match running {
            Some(running) => running,
            None => {
                let on_gpu = pair.reach(memory, access, adapters)?;
                let on_gpu = on_gpu.ok_or("it cannot register the GPU's memory")?;
                let on_host = copy.staging.region(&pair.rail, adapters)?;
                let (source, target) = match direction {
                    Direction::ToGpu => (on_host.local(&(0..range.len())), on_gpu.at(range.start)),
                    Direction::ToHost => (on_gpu.local(range), on_host.remote()),
                };
                let empty = Sge { length: 0, ..source };
                pair.write(source, target, None, None)?;
                // This completes at both ends, and only the receive shows that the data is there.
                pair.write(empty, target, Some(0), Some(0))?;
                running.insert((Instant::now(), 2))
            }
        };
        while *missing > 0 && pair.poll()?.is_some() {
            *missing -= 1;
            if *missing == 0 && *direction == Direction::ToGpu {
                pair.gpu.start_flush((memory, range.start), &adapters.config)?;
            }
        }
        if *missing == 0 && pair.gpu.has_flushed()? {
            *running = None;
            return Ok(true);
        }
        match started.elapsed() < TIME_TO_LOOP_BACK {
            true => Ok(false),
            false => Err(super::NO_ANSWER.into()),
        }
    }
}
