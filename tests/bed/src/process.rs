//! One process of a world: its threads, and the watch over them.
//!
//! It reads the communicators' IDs from its input, and gives up when that input closes.

use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Sender};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;

use crate::crew::Crew;
use crate::graph::Graph;
use crate::memory::Pool;
use crate::nccl::{Comm, UniqueId, ncclCommAbort};
use crate::options::Options;
use crate::report::Report;
use crate::step::{Step, pool_bytes};
use crate::world::{Driver, Graphs, Memory, World};

enum Event {
    Progress,
    Done,
    Fault(String),
    Dismissed,
}

struct Process<'a> {
    options: &'a Options,
    world: &'a World,
    ids: Vec<UniqueId>,
    /// On a GPU, allocating and freeing wait for running kernels, which may wait for this thread.
    idle: Barrier,
    in_use: Mutex<Vec<Comm>>,
}

pub fn run(options: &Options, world: &World, number: usize) -> Result<()> {
    let mut ids = vec![UniqueId([0; 128]); world.communicators];
    ids.iter_mut().try_for_each(|id| io::stdin().read_exact(&mut id.0))?;
    let ranks = &world.processes()[number];
    let crews = ranks.chunks(if world.driver == Driver::OneThread { ranks.len() } else { 1 });
    let mut running = crews.len();
    let process =
        Process { options, world, ids, idle: Barrier::new(running), in_use: Mutex::default() };

    let (sender, events) = mpsc::channel();
    let dismissal = sender.clone();
    thread::spawn(move || {
        let _ = io::stdin().read(&mut [0]);
        dismissal.send(Event::Dismissed)
    });
    thread::scope(|scope| {
        for crew in crews {
            let (process, sender) = (&process, sender.clone());
            scope.spawn(move || match process.drive(crew, &sender) {
                Ok(()) => sender.send(Event::Done),
                Err(error) => sender.send(Event::Fault(format!("{error:#}"))),
            });
        }
        while running > 0 {
            match events.recv_timeout(Duration::from_secs(options.timeout)) {
                Ok(Event::Progress) => {}
                Ok(Event::Done) => running -= 1,
                Ok(Event::Dismissed) => process.give_up(None),
                Ok(Event::Fault(fault)) => process.give_up(Some(fault)),
                Err(_) => process.give_up(Some(format!("stuck for {} s", options.timeout))),
            }
        }
    });
    Ok(())
}

impl Process<'_> {
    fn drive(&self, ranks: &[usize], events: &Sender<Event>) -> Result<()> {
        let mut steps = Step::all(self.options, self.world);
        steps.retain(|step| !self.options.second_run || step.is_inexact());
        let mut pools = Vec::new();
        for &rank in ranks {
            let bytes = pool_bytes(&steps, rank).max(1);
            pools.push((rank, Pool::new(self.options.memory, self.world.buffers, rank, bytes)?));
        }
        self.idle.wait();
        // After a fault, dropping it would free memory that calls may still be using.
        let mut crew = ManuallyDrop::new(Crew::join(self.world, &self.ids, pools).context("init")?);
        self.in_use.lock().expect("no holder panics").extend(crew.communicators());
        let mut captured: Vec<(&Step, Vec<Graph>)> = Vec::new();
        for step in &steps {
            Report::Step(step.number).send();
            let is_captured = self.world.graphs == Graphs::On && step.number % 3 != 2;
            let graphs = crew.run(step, is_captured)?;
            // Any of the earlier graphs, and the same one on all ranks.
            let pick =
                Rng::with_seed(self.world.seed ^ step.number as u64).usize(..captured.len().max(1));
            if let Some((earlier, graphs)) = captured.get(pick) {
                crew.replay(earlier, graphs).with_context(|| format!("a replay of {earlier}"))?;
            }
            captured.extend(graphs.map(|it| (step, it)));
            events.send(Event::Progress)?;
        }
        self.idle.wait();
        self.in_use.lock().expect("no holder panics").clear();
        ManuallyDrop::into_inner(crew).leave().context("after the last step")
    }

    fn give_up(&self, fault: Option<String>) -> ! {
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
        // SAFETY: it has no preconditions, and runs no exit handler under the other threads' feet.
        unsafe { libc::_exit(1) }
    }
}
