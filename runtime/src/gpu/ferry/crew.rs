//! The ferry's thread: it waits for a launch to name its job, and carries that out.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::layout::Status;

use super::dock::Dock;
use super::job::{Crossing, Job};
use super::pieces::Pieces;
use super::slices;
use crate::base::os::lock;
use crate::base::wait::{self, BoxFuture, Doorbell};
use crate::control::CallCtx;
use crate::control::CommShared;
use crate::cpu::CpuExecutor;
use crate::transport::Connection;
use crate::{Error, ErrorKind, Operation, Result};

/// While a launch may start at any moment, naps grow with the time since the last one.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);
const IDLE_TIME_PER_NAP: u32 = 64;

/// What the thread shares with the communicator.
pub(super) struct Shared {
    /// Rings for a new job, and to stop.
    pub doorbell: Doorbell,
    pub should_stop: AtomicBool,
    /// The thread holds it during a job.
    pub crew: Mutex<Crew>,
}

pub(super) struct Crew {
    pub all: CpuExecutor,
    pub rail: Option<CpuExecutor>,
    pub uneven: Pieces,
    pub messages: Pieces,
}

/// Returns once it is told to stop, or the communicator has failed.
pub(super) fn serve(
    shared: &Arc<Shared>,
    station: &CommShared,
    dock: &Dock,
    status: &Status,
    new_jobs: &Receiver<Job>,
) {
    let mut jobs: HashMap<u64, Job> = HashMap::new();
    while let Some(number) = wait::block_on(next_launch(shared, station, dock, new_jobs, &mut jobs))
    {
        let mut crew = lock(&shared.crew);
        let mut work = pin!(async {
            let unknown = || Error::new(ErrorKind::Internal, "a launch named an unknown job");
            crew.run(dock, station, status, jobs.get(&number).ok_or_else(unknown)?).await?;
            dock.end_launch().await;
            jobs.remove(&number).filter(|it| it.is_captured).map(|it| jobs.insert(number, it));
            Ok(())
        });
        let until_stopped = poll_fn(|context| {
            if shared.should_stop.load(Ordering::Acquire) {
                station.abort();
            }
            // A call on host memory may be listening to the station's bell too, and take a ring.
            wait::wake_at(Instant::now() + LONGEST_NAP);
            work.as_mut().poll(context)
        });
        // The failure stays with the communicator, and has released the launch.
        if wait::block_on(station.guard(pin!(until_stopped))).is_err() {
            return;
        }
    }
}

async fn next_launch(
    shared: &Shared,
    station: &CommShared,
    dock: &Dock<'_>,
    new_jobs: &Receiver<Job>,
    jobs: &mut HashMap<u64, Job>,
) -> Option<u64> {
    let mut idle_since = Instant::now();
    poll_fn(|_| {
        if wait::about_to_sleep() {
            shared.doorbell.listen();
        }
        // A job is sent before its launch, so it is here by the time the launch names it.
        let started = dock.take_job();
        for job in new_jobs.try_iter() {
            jobs.insert(job.number, job);
            idle_since = Instant::now();
            wait::note_progress();
        }
        if shared.should_stop.load(Ordering::Acquire) || station.check().is_err() {
            return Poll::Ready(None);
        }
        if started.is_some() {
            return Poll::Ready(started);
        }
        wait::set_spin_policy(station.peers().spin_policy());
        if !jobs.is_empty() {
            let nap = (idle_since.elapsed() / IDLE_TIME_PER_NAP).clamp(SHORTEST_NAP, LONGEST_NAP);
            wait::wake_at(Instant::now() + nap);
        }
        Poll::Pending
    })
    .await
}

impl Crew {
    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        let planned = [&self.all].into_iter().chain(&self.rail).flat_map(CpuExecutor::connections);
        planned.chain(self.uneven.connections.values()).chain(self.messages.connections.values())
    }

    async fn run(
        &mut self,
        dock: &Dock<'_>,
        station: &CommShared,
        status: &Status,
        job: &Job,
    ) -> Result<()> {
        let Self { all, rail, uneven, messages } = self;
        let in_order = async {
            for crossing in &job.crossings {
                match crossing {
                    Crossing::Collective { call, signature, algorithm, is_on_rail } => {
                        let Operation::Collective(details) = &call.operation else { continue };
                        let executor = rail.as_mut().filter(|_| *is_on_rail).unwrap_or(all);
                        slices::run(
                            dock,
                            executor,
                            CallCtx { shared: station, signature },
                            (call, details),
                            algorithm,
                        )
                        .await?;
                    }
                    Crossing::Uneven(pieces) => uneven.exchange(dock, station, pieces).await?,
                    Crossing::Finished(number) => status.finished.store(*number, Ordering::Relaxed),
                }
            }
            Ok(())
        };
        let beside_them = messages.exchange(dock, station, &job.messages);
        wait::try_join([Box::pin(in_order) as BoxFuture<_>, Box::pin(beside_them)]).await
    }
}
