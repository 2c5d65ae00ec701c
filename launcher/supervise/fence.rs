//! Completes MPI fences across the agents' PMI servers, and notices when a rank's exit or abort
//! keeps an MPI job from finishing. The supervisor drives it.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::base::error::code;
use crate::protocol::mpi::{Fence, ToCoordinator};

pub enum FenceAction {
    /// Send the completed fence to these hosts.
    Release(Vec<usize>, Fence),
    Fail(MpiFailure),
    /// All ranks have exited, and none called `MPI_Init` although the program links MPI.
    WarnUnused,
}

/// What a rank did that keeps an MPI job from ever finishing.
#[derive(Clone, Debug, PartialEq)]
pub struct MpiFailure {
    pub rank: u32,
    pub kind: MpiFailureKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MpiFailureKind {
    /// With the code that it gave to `MPI_Abort`.
    Aborted(i32),
    ExitedWithoutInit,
    ExitedWithoutFinalize,
}

impl MpiFailure {
    /// The job's exit code, which is never 0, even after `MPI_Abort(0)`.
    pub fn code(&self) -> u8 {
        match self.kind {
            MpiFailureKind::Aborted(given) if given as u8 != 0 => given as u8,
            _ => code::ENDED,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MpiState {
    Uninitialized,
    Initialized,
    Finalized,
}

pub struct FenceCoordinator {
    host_of_rank: Vec<usize>,
    states: Vec<MpiState>,
    fences: HashMap<Vec<u32>, PendingFence>,
    running: usize,
    is_expected: bool,
    any_initialized: bool,
    /// The first rank that exited without `MPI_Finalize`.
    unfinalized_rank: Option<u32>,
    /// Once a rank has failed, nothing more is reported here: the supervisor has the better
    /// explanation.
    has_failure: bool,
}

/// The fences of one set of ranks. They complete in the order in which each host enters them.
struct PendingFence {
    arrivals: HashMap<usize, VecDeque<Vec<u8>>>,
    absent: usize,
}

impl FenceCoordinator {
    pub fn new(host_of_rank: Vec<usize>) -> Self {
        Self {
            states: vec![MpiState::Uninitialized; host_of_rank.len()],
            running: host_of_rank.len(),
            host_of_rank,
            fences: HashMap::new(),
            is_expected: false,
            any_initialized: false,
            unfinalized_rank: None,
            has_failure: false,
        }
    }

    pub fn handle(&mut self, host: usize, message: ToCoordinator) -> Option<FenceAction> {
        match message {
            ToCoordinator::Expected => self.is_expected = true,
            ToCoordinator::Initialized(rank) => {
                self.states[rank as usize] = MpiState::Initialized;
                self.any_initialized = true;
            }
            ToCoordinator::Finalized(rank) => self.states[rank as usize] = MpiState::Finalized,
            ToCoordinator::Aborted(rank, given) => {
                self.has_failure = true;
                let kind = MpiFailureKind::Aborted(given);
                return Some(FenceAction::Fail(MpiFailure { rank, kind }));
            }
            ToCoordinator::Fence(fence) => return self.arrive(host, fence),
        }
        self.exited_without_finalize()
    }

    /// `ended_well` is false for a rank that failed or was told to stop.
    pub fn exited(&mut self, rank: u32, ended_well: bool) -> Option<FenceAction> {
        self.running -= 1;
        self.has_failure |= !ended_well;
        if self.states[rank as usize] != MpiState::Finalized {
            self.unfinalized_rank.get_or_insert(rank);
        }
        let is_silent = self.is_expected && !self.any_initialized && self.states.len() > 1;
        if self.running == 0 && is_silent && !self.has_failure {
            return Some(FenceAction::WarnUnused);
        }
        self.exited_without_finalize()
    }

    fn exited_without_finalize(&mut self) -> Option<FenceAction> {
        let rank = self
            .unfinalized_rank
            .filter(|_| self.any_initialized && self.running > 0 && !self.has_failure)?;
        self.has_failure = true;
        let kind = match self.states[rank as usize] {
            MpiState::Initialized => MpiFailureKind::ExitedWithoutFinalize,
            _ => MpiFailureKind::ExitedWithoutInit,
        };
        Some(FenceAction::Fail(MpiFailure { rank, kind }))
    }

    fn arrive(&mut self, host: usize, Fence { members, data }: Fence) -> Option<FenceAction> {
        let fence = self.fences.entry(members.clone()).or_insert_with(|| {
            let hosts: BTreeSet<&usize> = if members.is_empty() {
                self.host_of_rank.iter().collect()
            } else {
                members.iter().filter_map(|&rank| self.host_of_rank.get(rank as usize)).collect()
            };
            let absent = hosts.len();
            PendingFence {
                arrivals: hosts.into_iter().map(|&it| (it, VecDeque::new())).collect(),
                absent,
            }
        });
        let queue = fence.arrivals.get_mut(&host)?;
        fence.absent -= usize::from(queue.is_empty());
        queue.push_back(data);
        if fence.absent > 0 {
            return None;
        }
        let data = fence.arrivals.values_mut().filter_map(VecDeque::pop_front).flatten().collect();
        fence.absent = fence.arrivals.values().filter(|queue| queue.is_empty()).count();
        Some(FenceAction::Release(
            fence.arrivals.keys().copied().collect(),
            Fence { members, data },
        ))
    }
}
