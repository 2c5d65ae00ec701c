//! What the supervisor knows of each host and rank. The report and `rcx status` read it too.

use std::collections::BTreeMap;
use std::time::Duration;

use rcx_runtime::recorder::Snapshot;

use super::{RankPace, Stacks, Stall, Straggler};
use crate::base::error::{Error, code};
use crate::protocol::{Exit, RankStatus};
use crate::spec::Timeout;

#[derive(Clone)]
pub struct JobState {
    pub hosts: Vec<HostRecord>,
    pub ranks: Vec<RankRecord>,
    /// The ranks that failed before rcx told them to stop, in the order of their exits.
    pub failures: Vec<(u32, Duration)>,
    /// The grace that the ranks were given when they were told to stop.
    pub grace: Timeout,
    /// What the latest query found, once the job is over.
    pub last_stall: Option<Stall>,
    pub stacks: Stacks,
    /// By rank.
    pub stragglers: BTreeMap<u32, Straggler>,
    running: usize,
    /// The number of hosts in each state.
    counts: [usize; 4],
}

#[derive(Clone)]
pub struct HostRecord {
    pub name: String,
    pub state: HostState,
    pub error: Option<HostFailure>,
    /// Pids and names of processes that KILL did not end.
    pub stuck: Vec<(i32, String)>,
    /// One of them is another user's, so it is not merely slow to die.
    pub has_survivor: bool,
    /// Its agent is done, and can serve another attempt.
    pub is_idle: bool,
    running: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    Active,
    /// Its processes have exited, but some of their output is still to come.
    CleanupDone,
    Done,
    Lost,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HostFailure {
    /// The agent, or the connection to it, failed with this error.
    Error(Error),
    /// The host did not confirm the teardown in time.
    NoReply,
}

impl HostFailure {
    pub fn code(&self) -> u8 {
        match self {
            Self::Error(error) => error.code(),
            Self::NoReply => code::LAUNCH,
        }
    }
}

#[derive(Clone, Default)]
pub struct RankRecord {
    pub host: usize,
    pub pid: Option<i32>,
    pub exit: Option<Exit>,
    /// From the latest query that found it running.
    pub status: Option<RankStatus>,
    /// `None` until one of its calls has been seen to end.
    pub pace: Option<RankPace>,
}

/// A rank's last state before rcx told it to stop.
#[derive(Clone, Copy)]
pub enum RankState<'a> {
    Running(&'a RankStatus),
    Ended(&'a Exit),
    /// Its host is lost.
    Lost,
    Unknown,
}

impl<'a> RankState<'a> {
    pub fn snapshot(self) -> Option<&'a Snapshot> {
        match self {
            Self::Running(status) => Some(&status.snapshot),
            Self::Ended(exit) => Some(&exit.snapshot),
            Self::Lost | Self::Unknown => None,
        }
    }
}

impl JobState {
    pub fn new(names: Vec<String>, host_of_rank: impl IntoIterator<Item = usize>) -> Self {
        let ranks: Vec<RankRecord> = host_of_rank
            .into_iter()
            .map(|host| RankRecord { host, ..RankRecord::default() })
            .collect();
        let host = |name| HostRecord {
            name,
            state: HostState::Done,
            error: None,
            stuck: Vec::new(),
            has_survivor: false,
            is_idle: false,
            running: 0,
        };
        let hosts: Vec<HostRecord> = names.into_iter().map(host).collect();
        let mut counts = [0; 4];
        counts[HostState::Done as usize] = hosts.len();
        let running = ranks.len();
        let mut job = Self {
            hosts,
            ranks,
            failures: Vec::new(),
            grace: Timeout(None),
            last_stall: None,
            stragglers: BTreeMap::new(),
            stacks: Stacks::default(),
            running,
            counts,
        };
        for rank in 0..running {
            let host = job.ranks[rank].host;
            job.set_state(host, HostState::Active);
            job.hosts[host].running += 1;
        }
        job
    }

    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// How many ranks have yet to exit, on hosts that are not lost.
    pub fn running(&self) -> usize {
        self.running
    }

    pub fn count(&self, state: HostState) -> usize {
        self.counts[state as usize]
    }

    pub fn is_connected(&self, host: usize) -> bool {
        matches!(self.hosts[host].state, HostState::Active | HostState::CleanupDone)
    }

    pub fn active_hosts(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|&host| self.hosts[host].state == HostState::Active)
    }

    pub fn host_of(&self, rank: u32) -> &HostRecord {
        &self.hosts[self.ranks[rank as usize].host]
    }

    pub fn exit(&self, rank: u32) -> Option<&Exit> {
        self.ranks.get(rank as usize)?.exit.as_ref()
    }

    /// Whether the rank exited before rcx told it to stop.
    pub fn has_finished(&self, rank: u32) -> bool {
        self.exit(rank).is_some_and(|exit| !exit.was_terminated)
    }

    pub fn ranks_on(&self, host: usize) -> impl Iterator<Item = u32> {
        (0..self.size()).filter(move |&rank| self.ranks[rank as usize].host == host)
    }

    pub fn host_has_finished(&self, host: usize) -> bool {
        self.hosts[host].running == 0 && self.ranks_on(host).all(|rank| self.has_finished(rank))
    }

    pub fn rank_state(&self, rank: u32) -> RankState<'_> {
        match &self.ranks[rank as usize] {
            RankRecord { exit: Some(exit), .. } if !exit.was_terminated => RankState::Ended(exit),
            _ if self.host_of(rank).state == HostState::Lost => RankState::Lost,
            RankRecord { status: Some(status), .. } => RankState::Running(status),
            _ => RankState::Unknown,
        }
    }

    /// The last status of a rank that is running.
    pub fn status(&self, rank: u32) -> Option<&RankStatus> {
        if let RankState::Running(status) = self.rank_state(rank) { Some(status) } else { None }
    }

    pub(super) fn set_state(&mut self, host: usize, state: HostState) {
        let host = &mut self.hosts[host];
        self.counts[host.state as usize] -= 1;
        self.counts[state as usize] += 1;
        host.state = state;
        if state != HostState::Active {
            self.running -= std::mem::take(&mut host.running);
        }
    }

    pub(super) fn started(&mut self, rank: u32, pid: i32) {
        self.ranks[rank as usize].pid = Some(pid);
    }

    /// Records an exit, and returns whether it is a failure.
    pub(super) fn exited(&mut self, rank: u32, exit: Exit, now: Duration) -> bool {
        let is_failure = !exit.was_terminated && !exit.status.is_success();
        if is_failure {
            self.failures.push((rank, now));
        }
        let rank = &mut self.ranks[rank as usize];
        rank.exit = Some(exit);
        if self.hosts[rank.host].state == HostState::Active {
            self.hosts[rank.host].running -= 1;
            self.running -= 1;
        }
        is_failure
    }

    pub(super) fn update_statuses(&mut self, statuses: Vec<(u32, RankStatus)>) {
        for (rank, status) in statuses {
            self.ranks[rank as usize].status = Some(status);
        }
    }

    /// Stops waiting for the hosts that have not ended their processes.
    pub(super) fn give_up(&mut self) {
        for host in self.active_hosts().collect::<Vec<usize>>() {
            self.set_state(host, HostState::Lost);
            self.hosts[host].error.get_or_insert(HostFailure::NoReply);
        }
    }
}
