//! The agent's part in a health check. Each order runs on a thread, so the agent never blocks.

mod allreduce;
mod child;
mod exercise;
mod host;
mod inventory;
mod limit;
mod pattern;
mod stress;
mod wire;

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use nix::poll::{PollFd, PollFlags};
use rcx_runtime::{ProbeListener, Rendezvous, UniqueId};

pub use self::child::main as child_main;
use crate::base::error::{Error, Result};
use crate::base::system;
use crate::protocol::IdBytes;
use crate::protocol::orders::{Answer, Briefing, Order};

/// For work that takes a moment on a sound host, however busy.
const PATIENCE: Duration = Duration::from_secs(60);

/// It costs nothing until the first order.
#[derive(Default)]
pub struct Examiner(Option<(Arc<Desk>, PipeReader)>);

/// What the orders' threads share.
struct Desk {
    briefing: OnceLock<Briefing>,
    door: Mutex<Option<ProbeListener>>,
    rendezvous: Mutex<Option<Rendezvous>>,
    answers: Mutex<Vec<Answer>>,
    /// Holds one byte while there are answers.
    bell: PipeWriter,
}

impl Examiner {
    pub fn hear(&mut self, order: Order) -> Result<()> {
        self.start(order).map_err(|error| {
            let reason = system::reason(&error);
            Error::launch(format!(
                "cannot start a check: {reason}\nRaise the limits on processes and open files there."
            ))
        })
    }

    fn start(&mut self, order: Order) -> io::Result<()> {
        let (desk, _) = match &self.0 {
            Some(open) => open,
            None => self.0.insert(Desk::open()?),
        };
        let desk = Arc::clone(desk);
        thread::Builder::new().spawn(move || desk.post(desk.carry_out(order))).map(drop)
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.0.as_ref().map(|(_, bell)| PollFd::new(bell.as_fd(), PollFlags::POLLIN))
    }

    pub fn answers(&mut self) -> Vec<Answer> {
        let Some((desk, bell)) = &mut self.0 else { return Vec::new() };
        let mut answers = lock(&desk.answers);
        if !answers.is_empty() {
            let _ = bell.read(&mut [0]);
        }
        mem::take(&mut answers)
    }
}

impl Desk {
    fn open() -> io::Result<(Arc<Self>, PipeReader)> {
        let (heard, bell) = io::pipe()?;
        let (briefing, door, rendezvous, answers) = Default::default();
        Ok((Arc::new(Self { briefing, door, rendezvous, answers, bell }), heard))
    }

    fn post(&self, answer: Answer) {
        let mut answers = lock(&self.answers);
        if answers.is_empty() {
            let _ = (&self.bell).write(&[0]);
        }
        answers.push(answer);
    }

    fn carry_out(self: &Arc<Self>, order: Order) -> Answer {
        let briefing = match &order {
            Order::Begin(briefing) => self.briefing.get_or_init(|| *briefing.clone()),
            _ => self.briefing.wait(),
        };
        match order {
            Order::Begin(briefing) => {
                let desk = Arc::clone(self);
                in_time("reading its state", move || desk.begin(&briefing))
            }
            Order::Clock => Answer::Clock(SystemTime::now()),
            Order::Stress => {
                let is_deep = briefing.is_deep;
                in_time("the compute test", move || Answer::Stressed(stress::run(is_deep)))
            }
            Order::ListGpus => Answer::Gpus(inventory::take(briefing)),
            Order::Exercise { gpu, shown } => {
                Answer::Exercised(gpu, exercise::run(briefing, shown))
            }
            Order::Contact(call) => Answer::Contacted(call.peer, wire::contact(&call)),
            Order::Time { call, window, enough } => {
                Answer::Timed(call.peer, wire::time(&call, window, enough))
            }
            Order::Meet => {
                // A narrow --ports may leave no room for both.
                lock(&self.door).take();
                let opened = Rendezvous::open(&briefing.network).map_err(|it| it.to_string());
                Answer::Meeting(opened.map(|it| id_bytes(lock(&self.rendezvous).insert(it).id())))
            }
            Order::Reduce { id, rank, size } => {
                lock(&self.door).take();
                Answer::Reduced(allreduce::run(briefing, id, rank, size))
            }
        }
    }

    fn begin(&self, briefing: &Briefing) -> Answer {
        let facts = host::facts(briefing);
        let opened =
            ProbeListener::open(&briefing.network, wire::admit).map_err(|it| it.to_string());
        Answer::Begun(Box::new(facts), opened.map(|it| id_bytes(lock(&self.door).insert(it).id())))
    }
}

fn in_time(what: &str, work: impl FnOnce() -> Answer + Send + 'static) -> Answer {
    limit::start(work).wait(limit::after(Some(PATIENCE))).unwrap_or_else(|| {
        Answer::Stuck(format!(
            "{what} did not finish\nLook in its kernel log (dmesg), or restart it."
        ))
    })
}

fn id_bytes(id: UniqueId) -> IdBytes {
    IdBytes::new(*id.as_bytes())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
