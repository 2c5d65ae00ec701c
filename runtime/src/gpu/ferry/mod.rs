//! Calls on device memory for ranks whose kernels cannot reach each other, as on several hosts.
//!
//! A launch names a job to a thread, and copies between the GPU and pinned memory as the thread
//! commands (`kernels/device/ferry.h`). The thread does the exchange with the host's algorithms.

mod crew;
mod dock;
mod job;
mod pieces;
mod slices;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::batches::Item;
use super::open::Opened;
use super::page::HostPage;
use crate::Result;
use crate::base::os::{lock, spawn_thread};
use crate::base::wait::Doorbell;
use crate::control::CommShared;
use crate::cpu::{CpuExecutor, Scope};
use crate::transport::{
    Connection, FERRY_CHANNELS, FERRY_MESSAGE_CHANNEL, FERRY_UNEVEN_CHANNEL, RAIL_CHANNELS,
};
use crew::{Crew, Shared};
use dock::{Dock, Sizes};
use job::Job;
use pieces::Pieces;

pub(super) struct Ferry {
    shared: Arc<Shared>,
    jobs: Sender<Job>,
    last_job: u64,
    /// Where the GPU finds the dock.
    dock: u64,
    ranks: u32,
    pub has_direct_paths: bool,
    thread: Option<JoinHandle<()>>,
}

impl Ferry {
    /// All ranks call it together.
    pub async fn open(opened: &Opened, station: &Arc<CommShared>) -> Result<Self> {
        let peers = station.peers();
        let all =
            CpuExecutor::open(station, Scope { first_channel: FERRY_CHANNELS, rail: None }).await?;
        let rail = if opened.team.len() > 1 {
            let rail = peers.nodes.hosts().iter().map(|it| it[opened.rank as usize]).collect();
            Some(
                CpuExecutor::open(
                    station,
                    Scope { first_channel: RAIL_CHANNELS, rail: Some(rail) },
                )
                .await?,
            )
        } else {
            None
        };
        let has_direct_paths = all.has_direct_paths();
        let (uneven, messages) =
            (Pieces::new(FERRY_UNEVEN_CHANNEL), Pieces::new(FERRY_MESSAGE_CHANNEL));
        let crew = Mutex::new(Crew { all, rail, uneven, messages });
        let shared = Arc::new(Shared {
            doorbell: Doorbell::new()?,
            should_stop: AtomicBool::new(false),
            crew,
        });

        let sizes = Sizes::new(&opened.geometry, peers.size());
        let page = HostPage::new(opened.gpu(), sizes.page_bytes())?;
        let dock = page.on_gpu(page.at::<u8>(0));
        opened.resources.dock.get_or_init(|| page);
        let (jobs, new_jobs) = mpsc::channel();
        let (theirs, station, resources) =
            (Arc::clone(&shared), Arc::clone(station), opened.resources.clone());
        let thread = spawn_thread("rcx/ferry", move || {
            let page = resources.dock.get().expect("it was just set");
            let dock = Dock::new(page, sizes, station.peers().spin_policy());
            crew::serve(&theirs, &station, &dock, resources.status(), &new_jobs);
        })?;
        Ok(Self {
            shared,
            jobs,
            last_job: 0,
            dock,
            ranks: peers.size(),
            has_direct_paths,
            thread: Some(thread),
        })
    }

    /// As [`Connection::unsent_to`], once all launches have ended.
    pub fn unsent_to(&self) -> Option<u32> {
        lock(&self.shared.crew).connections().find_map(Connection::unsent_to)
    }

    /// Returns the launch for the job.
    fn submit(&mut self, job: Job) -> Item {
        self.last_job += 1;
        // The thread ends only with the communicator, whose launches then end by themselves.
        let _ = self.jobs.send(Job { number: self.last_job, ..job });
        self.shared.doorbell.notify();
        Item::Ferry { dock: self.dock, job: self.last_job }
    }
}

impl Drop for Ferry {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Ordering::Release);
        self.shared.doorbell.notify();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
