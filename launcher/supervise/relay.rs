//! The head's part: completes fences, and notices a job that MPI could never finish.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::base::error::code;
use crate::protocol::mpi::{Fence, ToRelay};

const NEVER_CALLED: &str = "the program links an MPI library, but no rank started MPI through rcx\n\
    If it uses MPI, each rank ran as a job of its own; start it with that MPI's launcher.";

pub enum Step {
    /// Send this fence to these hosts.
    Release(Vec<usize>, Fence),
    /// End the job, because of what this rank did.
    End {
        rank: u32,
        code: u8,
        deed: String,
    },
    Warn(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Outside,
    Joined,
    Left,
}

pub struct Relay {
    host_of_rank: Vec<usize>,
    standings: Vec<Standing>,
    fences: HashMap<Vec<u32>, Gathering>,
    running: usize,
    is_expected: bool,
    any_joined: bool,
    /// The first rank that exited 0 without having left.
    deserter: Option<u32>,
    /// After a failure the supervisor ends the job, and has the better explanation.
    has_failure: bool,
}

/// The fences of one set of ranks. They complete in the order in which each host enters them.
struct Gathering {
    arrivals: HashMap<usize, VecDeque<Vec<u8>>>,
    absent: usize,
}

impl Relay {
    pub fn new(host_of_rank: Vec<usize>) -> Self {
        Self {
            standings: vec![Standing::Outside; host_of_rank.len()],
            running: host_of_rank.len(),
            host_of_rank,
            fences: HashMap::new(),
            is_expected: false,
            any_joined: false,
            deserter: None,
            has_failure: false,
        }
    }

    pub fn hear(&mut self, host: usize, message: ToRelay) -> Option<Step> {
        match message {
            ToRelay::Expected => self.is_expected = true,
            ToRelay::Joined(rank) => {
                self.standings[rank as usize] = Standing::Joined;
                self.any_joined = true;
            }
            ToRelay::Left(rank) => self.standings[rank as usize] = Standing::Left,
            ToRelay::Aborted(rank, given) => {
                self.has_failure = true;
                // An aborted job must not look like a success.
                let code = Some(given as u8).filter(|&it| it != 0).unwrap_or(code::ENDED);
                return Some(Step::End {
                    rank,
                    code,
                    deed: format!("aborted MPI with code {given}"),
                });
            }
            ToRelay::Fence(fence) => return self.arrive(host, fence),
        }
        self.desertion()
    }

    /// `ended_well` is false for a rank that failed or was told to stop.
    pub fn exited(&mut self, rank: u32, ended_well: bool) -> Option<Step> {
        self.running -= 1;
        self.has_failure |= !ended_well;
        if self.standings[rank as usize] != Standing::Left {
            self.deserter.get_or_insert(rank);
        }
        let is_silent = self.is_expected && !self.any_joined && self.standings.len() > 1;
        if self.running == 0 && is_silent && !self.has_failure {
            return Some(Step::Warn(NEVER_CALLED));
        }
        self.desertion()
    }

    fn desertion(&mut self) -> Option<Step> {
        let rank =
            self.deserter.filter(|_| self.any_joined && self.running > 0 && !self.has_failure)?;
        self.has_failure = true;
        let has_joined = self.standings[rank as usize] == Standing::Joined;
        let call = if has_joined { "MPI_Finalize" } else { "MPI_Init" };
        let deed = format!(
            "exited without calling {call}, so the other ranks cannot finish\n\
             Every rank of an MPI job must call it."
        );
        Some(Step::End { rank, code: code::ENDED, deed })
    }

    fn arrive(&mut self, host: usize, Fence { members, data }: Fence) -> Option<Step> {
        let gathering = self.fences.entry(members.clone()).or_insert_with(|| {
            let hosts: BTreeSet<&usize> = if members.is_empty() {
                self.host_of_rank.iter().collect()
            } else {
                members.iter().filter_map(|&rank| self.host_of_rank.get(rank as usize)).collect()
            };
            let absent = hosts.len();
            Gathering {
                arrivals: hosts.into_iter().map(|&it| (it, VecDeque::new())).collect(),
                absent,
            }
        });
        let queue = gathering.arrivals.get_mut(&host)?;
        gathering.absent -= usize::from(queue.is_empty());
        queue.push_back(data);
        if gathering.absent > 0 {
            return None;
        }
        let data =
            gathering.arrivals.values_mut().filter_map(VecDeque::pop_front).flatten().collect();
        gathering.absent = gathering.arrivals.values().filter(|queue| queue.is_empty()).count();
        Some(Step::Release(gathering.arrivals.keys().copied().collect(), Fence { members, data }))
    }
}
