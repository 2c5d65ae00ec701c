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
use crate::base::wait::Bell;
use crate::control::Station;
use crate::cpu::{HostExecutor, Scope};
use crate::transport::{
    FERRY_CHANNELS, FERRY_MESSAGE_CHANNEL, FERRY_UNEVEN_CHANNEL, Link, RAIL_CHANNELS,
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
    pub async fn open(opened: &Opened, station: &Arc<Station>) -> Result<Self> {
        let roster = station.roster();
        let all = HostExecutor::open(station, Scope { first_channel: FERRY_CHANNELS, rail: None })
            .await?;
        let rail = if opened.team.len() > 1 {
            let rail = roster.layout.hosts().iter().map(|it| it[opened.rank as usize]).collect();
            Some(
                HostExecutor::open(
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
        let shared =
            Arc::new(Shared { bell: Bell::new()?, should_stop: AtomicBool::new(false), crew });

        let sizes = Sizes::new(&opened.geometry, roster.size());
        let page = HostPage::new(opened.gpu(), sizes.page_bytes())?;
        let dock = page.on_gpu(page.at::<u8>(0));
        opened.resources.dock.get_or_init(|| page);
        let (jobs, new_jobs) = mpsc::channel();
        let (theirs, station, resources) =
            (Arc::clone(&shared), Arc::clone(station), opened.resources.clone());
        let thread = spawn_thread("rcx/ferry", move || {
            let page = resources.dock.get().expect("it was just set");
            let dock = Dock::new(page, sizes, station.roster().patience());
            crew::serve(&theirs, &station, &dock, resources.status(), &new_jobs);
        })?;
        Ok(Self {
            shared,
            jobs,
            last_job: 0,
            dock,
            ranks: roster.size(),
            has_direct_paths,
            thread: Some(thread),
        })
    }

    /// As [`Link::unsent_to`], once all launches have ended.
    pub fn unsent_to(&self) -> Option<u32> {
        lock(&self.shared.crew).links().find_map(Link::unsent_to)
    }

    /// Returns the launch for the job.
    fn submit(&mut self, job: Job) -> Item {
        self.last_job += 1;
        // The thread ends only with the communicator, whose launches then end by themselves.
        let _ = self.jobs.send(Job { number: self.last_job, ..job });
        self.shared.bell.ring();
        Item::Ferry { dock: self.dock, job: self.last_job }
    }
}

impl Drop for Ferry {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Ordering::Release);
        self.shared.bell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
