//! Simulates jobs against the supervisor, on a fake clock. The snapshots are the reports that users
//! read; `INSTA_UPDATE=always cargo test` rewrites them.

mod deadlocks;
mod endings;
mod hangs;
mod stalls;
mod stragglers;
mod watched;

use rcx_runtime::Signature;
use rcx_runtime::recorder::{Awaited, CommunicatorState, Failure, Phase, Snapshot};
use serde_json::json;

use super::*;
use crate::head::report;
use crate::protocol::{
    Activity, LastWords, Motion, RankStatus, RanksSummary, Stack, StackReport, WaitStatus,
};

const TERMINATED: WaitStatus = WaitStatus::Signal(libc::SIGTERM);
const KILLED: WaitStatus = WaitStatus::Signal(libc::SIGKILL);

type StackOf = fn(u32) -> Option<(Stack, Motion)>;

struct Simulation {
    supervisor: Supervisor,
    now: Duration,
    per_host: u32,
    actions: Vec<Action>,
    /// What agents answer when asked for a rank's stack. With `None` they do not answer.
    stacks: Option<StackOf>,
    /// When the query began that `wait` has yet to answer.
    last_query: Option<Duration>,
}

impl Simulation {
    /// Two hosts of two ranks.
    fn new() -> Self {
        Self::with(Policy::default(), 4, 2)
    }

    fn with(policy: Policy, ranks: u32, per_host: u32) -> Self {
        let names = (1..=ranks / per_host).map(|host| format!("host{host}")).collect();
        let job = JobState::new(names, (0..ranks).map(|rank| (rank / per_host) as usize));
        let supervisor = Supervisor::new(policy, job, Duration::ZERO);
        let mut sim = Self {
            supervisor,
            now: Duration::ZERO,
            per_host,
            actions: Vec::new(),
            stacks: Some(|_| None),
            last_query: None,
        };
        (0..ranks)
            .for_each(|rank| sim.emit(rank, RunReport::Started { rank, pid: 100 + rank as i32 }));
        sim
    }

    fn feed(&mut self, event: Event) {
        let actions = self.supervisor.handle(self.now, event);
        let wants_stacks =
            actions.iter().any(|it| matches!(it, Action::Broadcast(RunRequest::Stacks(_))));
        if actions.contains(&Action::Broadcast(RunRequest::QueryRanks(self.now))) {
            self.last_query = Some(self.now);
        }
        self.actions.extend(actions);
        let Some(stack_of) = self.stacks.filter(|_| wants_stacks) else { return };
        for first in (0..self.supervisor.job.size()).step_by(self.per_host as usize) {
            let entry = |rank| stack_of(rank).map(|(stack, motion)| (stack, vec![(rank, motion)]));
            let stacks = (first..first + self.per_host).filter_map(entry).collect();
            let report = StackReport { asked: self.now, stacks, ..StackReport::default() };
            self.emit(first, RunReport::Stacks(Box::new(report)));
        }
    }

    /// A message from the host of `rank`.
    fn emit(&mut self, rank: u32, message: RunReport) {
        self.feed(Event::Report((rank / self.per_host) as usize, message));
    }

    fn pass(&mut self, seconds: f64) {
        self.pass_with(seconds, |_| ());
    }

    fn pass_with(&mut self, seconds: f64, after_tick: impl Fn(&mut Self)) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while let Some(deadline) = self.supervisor.deadline().filter(|&it| it <= end) {
            self.now = deadline.max(self.now);
            self.feed(Event::Tick);
            after_tick(self);
        }
        self.now = end;
    }

    fn exit(&mut self, rank: u32, exit: Exit) {
        self.emit(rank, RunReport::Exited(rank, Box::new(exit)));
    }

    /// Lets `seconds` pass, in which the ranks' pages do not change, and answers any query.
    fn wait(&mut self, seconds: f64, status: impl Fn(u32) -> RankStatus) {
        let answer_query = |sim: &mut Self| {
            if sim.last_query.take_if(|at| *at == sim.now).is_some() {
                sim.answer(&status);
            }
        };
        self.pass_with(seconds, answer_query);
        self.emit(
            0,
            RunReport::Summary(RanksSummary {
                uses_library: true,
                longest_wait: self.now,
                ..RanksSummary::default()
            }),
        );
        answer_query(self);
    }

    fn answer(&mut self, status: impl Fn(u32) -> RankStatus) {
        for first in (0..self.supervisor.job.size()).step_by(self.per_host as usize) {
            let running =
                (first..first + self.per_host).filter(|&it| self.supervisor.job.exit(it).is_none());
            let statuses = running
                .map(|rank| (rank, RankStatus { unchanged: self.now, ..status(rank) }))
                .collect();
            self.emit(first, RunReport::RankStatuses(self.now, statuses));
        }
    }

    /// The grace and the spared ranks of each order to stop.
    fn stops(&self) -> Vec<(u64, Vec<u32>)> {
        let stop = |action: &Action| match action {
            Action::Broadcast(RunRequest::Stop { grace, spared }) => {
                Some((grace.as_secs(), spared.clone()))
            }
            _ => None,
        };
        self.actions.iter().filter_map(stop).collect()
    }

    fn warnings(&self) -> Vec<String> {
        let warning = |action: &Action| {
            let Action::Report(finding) = action else { return None };
            report::finding(finding, self.supervisor.job())
                .strip_prefix("warning: ")
                .map(Into::into)
        };
        self.actions.iter().filter_map(warning).collect()
    }

    /// Lets the remaining ranks obey the order to stop. Returns the exit code and the report.
    fn end(mut self) -> (u8, String) {
        assert!(!self.stops().is_empty(), "the job has not been told to stop");
        for rank in 0..self.supervisor.job.size() {
            if self.supervisor.job.exit(rank).is_none() {
                self.exit(rank, Exit { was_terminated: true, ..ended(TERMINATED) });
            }
        }
        (0..self.supervisor.job.hosts.len())
            .for_each(|host| self.feed(Event::Report(host, RunReport::Done)));
        assert!(self.supervisor.is_over());
        let (cause, job) = self.supervisor.finish();
        (cause.as_ref().map_or(0, |it| it.code(&job)), report::text(cause.as_ref(), &job))
    }

    #[track_caller]
    fn ends_as(self, code: u8, snapshot: &str) {
        let (found, text) = self.end();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(snapshot, text);
        });
        assert_eq!(found, code);
    }
}

fn ended(status: WaitStatus) -> Exit {
    Exit {
        status,
        was_terminated: false,
        out_of_memory: false,
        last_lines: Vec::new(),
        last_words: LastWords::default(),
        snapshot: Snapshot::default(),
    }
}

/// An exit with code 1 after an error of the library.
fn failed(kind: &str, message: &str, culprit: Option<u32>) -> Exit {
    let error =
        serde_json::from_value(json!({"kind": kind, "message": message, "culprit": null})).unwrap();
    let snapshot =
        Snapshot { communicators: Vec::new(), failure: Some(Failure { error, culprit }) };
    Exit { snapshot, ..ended(WaitStatus::Code(1)) }
}

fn lost(peer: u32) -> Exit {
    failed("LostPeer", &format!("lost rank {peer}"), Some(peer))
}

/// An allreduce of 1024 elements.
fn call(number: u64) -> Signature {
    serde_json::from_value(json!([number, 1024, 0])).unwrap()
}

/// A rank of a communicator of `size` that has entered one call and finished another.
fn at(size: u32, entered: u64, finished: u64) -> RankStatus {
    let state = CommunicatorState {
        id: 1,
        rank: 0,
        size,
        phase: if entered == 0 { Phase::Joining } else { Phase::Ready },
        has_failed: false,
        entered: (entered > 0).then(|| call(entered)),
        finished,
        current: (finished < entered).then(|| call(finished + 1)),
        stream: None,
        messages: 0,
        awaited: Vec::new(),
        history: None,
    };
    RankStatus {
        snapshot: Snapshot { communicators: vec![state], failure: None },
        ..RankStatus::default()
    }
}

fn awaiting(mut status: RankStatus, peer: u32) -> RankStatus {
    let state = &mut status.snapshot.communicators[0];
    state.awaited.push(Awaited { peer, job_rank: Some(peer), call: state.current });
    status
}
