//! The ranks' stacks as last read: equal ones grouped, and the odd ones first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use super::JobState;
use crate::protocol::{Motion, Stack, StackReport, Unanswered, Worker};

static NO_ANSWER: LazyLock<Stack> = LazyLock::new(|| Stack::unreadable("the host did not answer"));

/// The answers to the latest request for stacks.
#[derive(Clone, Default)]
pub struct Stacks {
    /// The ranks that were running when it was made.
    pub(super) ranks: Vec<u32>,
    pub(super) by_host: BTreeMap<usize, StackReport>,
    /// Set while the readings show a hang: the ranks, if any, that the others seem to wait for.
    pub hang: Option<Vec<u32>>,
}

/// Ranks whose main threads have the same frames.
pub struct StackGroup<'a> {
    pub ranks: Vec<u32>,
    /// That of the first rank.
    pub stack: &'a Stack,
    /// Each with the ranks that have it. Those in the program's own code come first, then the rare.
    pub workers: Vec<(&'a Worker, Vec<u32>)>,
}

/// A connection to another of the job's hosts, whose packets get no answer.
pub struct DeadLink<'a> {
    pub connection: &'a Unanswered,
    pub peer_host: usize,
}

impl Stacks {
    fn each(&self) -> impl Iterator<Item = (u32, &Stack, Motion)> {
        let stacks = self.by_host.values().flat_map(|report| &report.stacks);
        stacks.flat_map(|(stack, ranks)| ranks.iter().map(move |it| (it.0, stack, it.1)))
    }

    pub(super) fn motions(&self) -> HashMap<u32, Motion> {
        self.each().map(|(rank, _, motion)| (rank, motion)).collect()
    }
}

impl StackGroup<'_> {
    /// Whether the ranks wait for others, and would go on if those did.
    pub fn is_waiting(&self) -> bool {
        self.stack.waits_in.is_some() && !self.stack.is_stopped
    }

    /// Whether they wait in MPI or in PyTorch's collectives, where no compiler or GPU is awaited.
    pub(super) fn waits_for_ranks(&self) -> bool {
        let entry = self.stack.native.first().map(|it| &it.function);
        let mut calls = self.stack.waits_in.iter().chain(entry);
        self.is_waiting() && calls.any(|it| it.starts_with("MPI_") || it.starts_with("c10d::"))
    }
}

impl JobState {
    /// Stopped ranks come first, then those that do not wait for others, the smaller groups first.
    pub fn stack_groups(&self) -> Vec<StackGroup<'_>> {
        let Stacks { ranks, by_host, .. } = &self.stacks;
        let is_silent = |&&rank: &&u32| !by_host.contains_key(&self.ranks[rank as usize].host);
        let silent = ranks.iter().filter(is_silent).map(|&rank| (rank, &*NO_ANSWER));
        let read = self.stacks.each().map(|(rank, stack, _)| (rank, stack));
        let by_rank: BTreeMap<u32, &Stack> = read.chain(silent).collect();
        let mut equal: HashMap<_, Vec<u32>> = HashMap::new();
        for (&rank, Stack { frames, waits_in, is_stopped, problem, .. }) in &by_rank {
            equal.entry((frames, waits_in, is_stopped, problem)).or_default().push(rank);
        }
        let group = |ranks: Vec<u32>| {
            let mut workers: BTreeMap<&Worker, Vec<u32>> = BTreeMap::new();
            for rank in &ranks {
                by_rank[rank]
                    .workers
                    .iter()
                    .for_each(|it| workers.entry(it).or_default().push(*rank));
            }
            let mut workers = Vec::from_iter(workers);
            workers.sort_by_key(|(worker, ranks)| {
                (!worker.frames.iter().any(|it| it.in_program), ranks.len(), worker.is_thread)
            });
            StackGroup { stack: by_rank[&ranks[0]], ranks, workers }
        };
        let mut groups: Vec<StackGroup<'_>> = equal.into_values().map(group).collect();
        groups
            .sort_by_key(|it| (!it.stack.is_stopped, it.is_waiting(), it.ranks.len(), it.ranks[0]));
        groups
    }

    /// One for each pair of hosts. A connection to anything outside the job does not count.
    pub fn dead_links(&self) -> Vec<DeadLink<'_>> {
        let reports = &self.stacks.by_host;
        let mut pairs = BTreeSet::new();
        let mut links = Vec::new();
        for (&host, report) in reports {
            for connection in &report.unanswered {
                let has_it =
                    |report: &StackReport| report.addresses.contains(&connection.peer.ip());
                let peer = reports.iter().find(|(_, it)| has_it(it)).filter(|_| !has_it(report));
                if let Some((&peer_host, _)) = peer
                    && pairs.insert((host.min(peer_host), host.max(peer_host)))
                {
                    links.push(DeadLink { connection, peer_host });
                }
            }
        }
        links
    }
}
