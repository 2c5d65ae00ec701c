//! One process of a job, which runs its ranks on threads and fails if a step times out.
//!
//! It reads the communicators' IDs from stdin, and aborts when the supervisor closes that.

use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Sender};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;

use crate::graph::Graph;
use crate::job::{Graphs, Job, Memory, Threading};
use crate::memory::Pool;
use crate::nccl::{Comm, UniqueId, ncclCommAbort};
use crate::options::Options;
use crate::report::Report;
use crate::step::{Step, pool_bytes};
use crate::thread_ranks::ThreadRanks;

enum Event {
    Progress,
    Done,
    Fault(String),
    InputClosed,
}

struct Process<'a> {
    options: &'a Options,
    job: &'a Job,
    ids: Vec<UniqueId>,
    /// Threads meet here after allocating and before freeing. On a GPU both wait for running
    /// kernels, which may wait for this thread.
    idle: Barrier,
    in_use: Mutex<Vec<Comm>>,
}

pub fn run(options: &Options, job: &Job, number: usize) -> Result<()> {
    let mut ids = vec![UniqueId([0; 128]); job.communicators];
    ids.iter_mut().try_for_each(|id| io::stdin().read_exact(&mut id.0))?;
    let ranks = &job.processes()[number];
    let threads = ranks.chunks(if job.threading == Threading::OneThread { ranks.len() } else { 1 });
    let mut running = threads.len();
    let process =
        Process { options, job, ids, idle: Barrier::new(running), in_use: Mutex::default() };

    let (sender, events) = mpsc::channel();
    let closing = sender.clone();
    thread::spawn(move || {
        let _ = io::stdin().read(&mut [0]);
        closing.send(Event::InputClosed)
    });
    thread::scope(|scope| {
        for ranks in threads {
            let (process, sender) = (&process, sender.clone());
            scope.spawn(move || match process.drive(ranks, &sender) {
                Ok(()) => sender.send(Event::Done),
                Err(error) => sender.send(Event::Fault(format!("{error:#}"))),
            });
        }
        while running > 0 {
            match events.recv_timeout(Duration::from_secs(options.timeout)) {
                Ok(Event::Progress) => {}
                Ok(Event::Done) => running -= 1,
                Ok(Event::InputClosed) => process.abort_and_exit(None),
                Ok(Event::Fault(fault)) => process.abort_and_exit(Some(fault)),
                Err(_) => process.abort_and_exit(Some(format!("stuck for {} s", options.timeout))),
            }
        }
    });
    Ok(())
}

impl Process<'_> {
    fn drive(&self, ranks: &[usize], events: &Sender<Event>) -> Result<()> {
        let mut steps = Step::all(self.options, self.job);
        steps.retain(|step| !self.options.second_run || step.is_inexact());
        let mut pools = Vec::new();
        for &rank in ranks {
            let bytes = pool_bytes(&steps, rank).max(1);
            pools.push((rank, Pool::new(self.options.memory, self.job.buffers, rank, bytes)?));
        }
        self.idle.wait();
        // This is not dropped after a fault, since that would free memory that calls may still be
        // using.
        let mut own =
            ManuallyDrop::new(ThreadRanks::init(self.job, &self.ids, pools).context("init")?);
        self.in_use.lock().expect("no holder panics").extend(own.communicators());
        let mut captured: Vec<(&Step, Vec<Graph>)> = Vec::new();
        for step in &steps {
            Report::Step(step.number).send();
            let is_captured = self.job.graphs == Graphs::On && step.number % 3 != 2;
            let graphs = own.run(step, is_captured)?;
            // The seed makes all ranks replay the same one of the earlier graphs.
            let pick =
                Rng::with_seed(self.job.seed ^ step.number as u64).usize(..captured.len().max(1));
            if let Some((earlier, graphs)) = captured.get(pick) {
                own.replay(earlier, graphs).with_context(|| format!("a replay of {earlier}"))?;
            }
            captured.extend(graphs.map(|it| (step, it)));
            events.send(Event::Progress)?;
        }
        self.idle.wait();
        self.in_use.lock().expect("no holder panics").clear();
        ManuallyDrop::into_inner(own).finalize().context("after the last step")
    }

    fn abort_and_exit(&self, fault: Option<String>) -> ! {
        if let Some(fault) = fault {
            Report::Fault(fault).send();
        }
        // A process that ends while its kernels spin can leave a shared GPU unusable for a while.
        if self.options.memory == Memory::Device {
            let in_use = self.in_use.lock().expect("no holder panics").clone();
            let (finished, aborted) = mpsc::channel();
            thread::spawn(move || {
                // SAFETY: NCCL lets another thread abort a communicator that is in use.
                in_use.into_iter().for_each(|comm| drop(unsafe { ncclCommAbort(comm) }));
                finished.send(())
            });
            let _ = aborted.recv_timeout(Duration::from_secs(5));
        }
        // SAFETY: `_exit` has no preconditions, and runs no exit handler while other threads are
        // running.
        unsafe { libc::_exit(1) }
    }
}
