//! Reads the ranks' call stacks from outside, when the head asks.
//!
//! Threads of the agent do the reading. Under Yama's default only an ancestor may inspect a
//! process, so a helper process could not see behind a wrapper or into a data loader. And a read
//! can block for as long as the rank's driver or file system does, so the agent's loop never makes
//! one.

mod binary;
mod calls;
mod caution;
mod native;
mod process;
mod python;
mod rank;
mod registers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicI32;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use self::process::Reader;
use self::rank::{Family, Position};
pub use self::registers::is_stopped_by_another;
use super::conn::HeadConn;
use super::descendants::{Process, Tree};
use super::unanswered;
use crate::protocol::{
    Motion, Occasion, RunReport, STACK_TIMEOUT, Stack, StackReport, StackRequest,
};

/// How often the agent's loop looks for results while stacks are being read.
const POLL: Duration = Duration::from_millis(10);
/// If no stack has come for this long, a read may be blocked, and one more thread starts.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// How many ranks of one round may be read repeatedly, which takes time.
const MOST_REPEATED: i32 = 8;

/// A running rank: its own process, and the one that uses rcx's library if there is one.
pub struct Target {
    pub rank: u32,
    pub pid: Pid,
    pub client: Option<Pid>,
}

pub struct Stacks {
    round: Option<Round>,
    /// A request for all stacks that came during a periodic round, which may leave some out.
    next: Option<(StackRequest, Vec<Target>)>,
    results: (Sender<Outcome>, Receiver<Outcome>),
    /// The ranks that a thread has yet to finish, also from earlier rounds. A rank whose read
    /// blocks therefore holds one thread at most.
    unfinished: BTreeSet<u32>,
    /// Where each rank was when it was last read.
    positions: HashMap<u32, Position>,
}

/// The answer to a request, while it is collected.
struct Round {
    report: StackReport,
    stacks: BTreeMap<u32, Option<(Stack, Motion)>>,
    queue: Arc<Queue>,
    began: Instant,
    last_result: Instant,
}

struct Queue {
    ranks: Mutex<Vec<(u32, Family, Option<Position>)>>,
    repeats_left: AtomicI32,
    occasion: Occasion,
}

type Outcome = (u32, Stack, Motion, Option<Position>);

impl Default for Stacks {
    fn default() -> Self {
        let (unfinished, positions) = Default::default();
        Self { round: None, next: None, results: mpsc::channel(), unfinished, positions }
    }
}

impl Stacks {
    /// Starts to read these ranks, unless that is under way. The head always gets an answer.
    pub fn request(&mut self, request: StackRequest, targets: impl Iterator<Item = Target>) {
        let StackRequest { asked, occasion } = request;
        if let Some(round) = &mut self.round {
            if round.queue.occasion == Occasion::Periodic && occasion != Occasion::Periodic {
                self.next = Some((request, targets.collect()));
            } else {
                round.report.asked = asked;
            }
            return;
        }
        let mut tree = Tree::read();
        let family = |Target { rank, pid, client }| {
            let processes = Process::read(pid).into_iter().chain(tree.take_below(pid)).collect();
            (rank, Family::new(processes, client, occasion))
        };
        let families: Vec<(u32, Family)> = targets.map(family).collect();
        let pids = families
            .iter()
            .flat_map(|(rank, family)| family.processes.iter().map(|it| (*rank, it.pid)));
        let report = StackReport {
            asked,
            stacks: Vec::new(),
            addresses: unanswered::own_addresses(),
            unanswered: unanswered::connections(pids),
        };
        let stacks = families.iter().map(|(rank, _)| (*rank, None)).collect();
        let fresh = families.into_iter().rev().filter(|(rank, _)| self.unfinished.insert(*rank));
        let ranks = fresh.map(|(rank, family)| (rank, family, self.positions.remove(&rank)));
        let queue = Arc::new(Queue {
            ranks: Mutex::new(ranks.collect()),
            repeats_left: MOST_REPEATED.into(),
            occasion,
        });
        start_thread(&queue, &self.results.0);
        let now = Instant::now();
        self.round = Some(Round { report, stacks, queue, began: now, last_result: now });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.round.as_ref().map(|_| Instant::now() + POLL)
    }

    /// Takes what the threads have read, and answers the head once it is all there or time is up.
    pub fn pump(&mut self, head: &mut HeadConn) {
        for (rank, stack, motion, position) in self.results.1.try_iter() {
            self.unfinished.remove(&rank);
            self.positions.extend(position.map(|it| (rank, it)));
            if let Some(round) = &mut self.round {
                round.stacks.insert(rank, Some((stack, motion)));
                round.last_result = Instant::now();
            }
        }
        let Some(round) = &mut self.round else { return };
        if round.last_result.elapsed() > BLOCKED_AFTER {
            round.last_result = Instant::now();
            start_thread(&round.queue, &self.results.0);
        }
        let is_over = |round: &mut Round| {
            round.stacks.values().all(Option::is_some)
                || round.began.elapsed() > STACK_TIMEOUT - Duration::from_secs(1)
        };
        let Some(Round { mut report, stacks, queue, .. }) = self.round.take_if(is_over) else {
            return;
        };
        let unread: BTreeSet<u32> = std::iter::from_fn(|| queue.pop()).map(|it| it.0).collect();
        self.unfinished.retain(|rank| !unread.contains(rank));
        let mut distinct: HashMap<Stack, Vec<(u32, Motion)>> = HashMap::new();
        for (rank, found) in stacks {
            let why = match unread.contains(&rank) {
                true => "its host is too busy to read it in time",
                false => "reading it takes too long, as when a driver or a file system hangs",
            };
            let (stack, motion) = found.unwrap_or_else(|| (Stack::unreadable(why), Motion::Moved));
            distinct.entry(stack).or_default().push((rank, motion));
        }
        report.stacks = distinct.into_iter().collect();
        head.send(RunReport::Stacks(Box::new(report)));
        if let Some((request, targets)) = self.next.take() {
            self.request(request, targets.into_iter());
        }
    }
}

impl Queue {
    fn pop(&self) -> Option<(u32, Family, Option<Position>)> {
        self.ranks.lock().ok()?.pop()
    }
}

/// If no thread can be started, the ranks stay in the queue, and are reported as not read.
fn start_thread(queue: &Arc<Queue>, results: &Sender<Outcome>) {
    let (queue, results) = (Arc::clone(queue), results.clone());
    let _ = thread::Builder::new().name("stacks".into()).spawn(move || {
        let mut reader = Reader::default();
        while let Some((rank, family, before)) = queue.pop() {
            let read = || rank::read(&mut reader, &family, before, &queue.repeats_left);
            // The libraries parse memory that changes under them, and a panic must not end the job.
            let (stack, motion, position) =
                catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| {
                    (Stack::unreadable("its memory could not be parsed"), Motion::Moved, None)
                });
            let _ = results.send((rank, stack, motion, position));
        }
    });
}
