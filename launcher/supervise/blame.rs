//! Finds the root cause among several failures, for the supervisor.
//!
//! The order of exits is a poor guide, since survivors often exit before the rank that failed. But
//! their recorder pages say which rank they lost, and the end of that chain is the cause. Other
//! libraries leave only an error on stderr, which tells a rank that followed from one that failed.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use rcx_runtime::ErrorKind;

use super::{CallMismatch, HostFailure, JobState, MpiFailure, Stall};
use crate::base::error::{Error, code};
use crate::protocol::{Exit, LastWords, WaitStatus};

/// Failures this close to the first count as simultaneous, since exits may be reported out of
/// order.
const TOGETHER: Duration = Duration::from_secs(1);

/// How a rank of Open MPI exits when it has lost a peer. Only one of a host's ranks prints why, since
/// libpmix leaves out messages that repeat.
const MPI_ERR_UNKNOWN: WaitStatus = WaitStatus::Code(14);

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The rank failed, or had raised an exception and was still exiting when rcx stopped it.
    Rank(u32),
    /// `rank` exited with code 0, or closed its communicator, while `witness` still needed it.
    Left {
        rank: u32,
        witness: u32,
    },
    Mismatch(Mismatch),
    Mpi(MpiFailure),
    Stall(Stall),
    Host(usize, HostFailure),
    /// No rank was started.
    Setup(Error),
    /// The limit, and who was waiting for whom when it was reached.
    Timeout(Duration, Option<Stall>),
    Silence(Duration, Option<Stall>),
    Interrupt(Signal),
    CannotPrint(Option<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mismatch {
    /// rcx's library noticed it, and gave the rank this error message.
    Reported(String),
    /// The head found it in the call histories of ranks under `--runtime watch`.
    Found(CallMismatch),
}

impl Cause {
    pub fn code(&self, job: &JobState) -> u8 {
        match self {
            Self::Rank(rank) => {
                let own = job.exit(*rank).filter(|exit| !exit.was_terminated);
                own.map_or(code::FAILED, |exit| exit.status.code())
            }
            Self::Left { .. } | Self::Mismatch(_) | Self::Stall(_) => code::ENDED,
            Self::Timeout(..) | Self::Silence(..) => code::ENDED,
            Self::Host(_, failure) => failure.code(),
            Self::Mpi(failure) => failure.code(),
            Self::Setup(error) => error.code(),
            Self::Interrupt(signal) => WaitStatus::Signal(*signal as i32).code(),
            Self::CannotPrint(None) => WaitStatus::Signal(libc::SIGPIPE).code(),
            Self::CannotPrint(Some(_)) => code::LAUNCH,
        }
    }

    /// Whether another attempt could go differently.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Host(_, failure) => failure.code() == code::LAUNCH,
            Self::Setup(error) => error.code() == code::LAUNCH,
            Self::Timeout(..) | Self::Interrupt(_) | Self::CannotPrint(_) => false,
            _ => true,
        }
    }
}

/// How strongly a failure points to its own rank, the strongest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// A signal such as SIGSEGV or SIGKILL, or a lost host, which a peer's failure cannot cause.
    Sudden,
    Own,
    Departure,
    /// The rank blames a peer, but nothing is known to be wrong with that peer.
    Unconfirmed,
}

impl JobState {
    /// The rank that this one's library blamed before it exited.
    pub fn blamed_by(&self, rank: u32) -> Option<u32> {
        let failure = self.exit(rank)?.snapshot.failure.as_ref()?;
        failure.culprit.filter(|&culprit| culprit != rank && culprit < self.size())
    }

    /// Whether the rank failed because a library other than rcx's lost a peer, or gave up on one.
    pub fn is_follower(&self, rank: u32) -> bool {
        self.exit(rank).is_some_and(|exit| {
            (exit.last_words.lost_peer
                || exit.status == MPI_ERR_UNKNOWN && self.has_lost_peer_near(rank))
                && exit.snapshot.failure.is_none()
                && evidence(exit) == Evidence::Own
        })
    }

    /// Whether a rank on this one's host has said that it lost a peer.
    fn has_lost_peer_near(&self, rank: u32) -> bool {
        let mut exits =
            self.ranks_on(self.ranks[rank as usize].host).filter_map(|it| self.exit(it));
        exits.any(|it| it.last_words.lost_peer)
    }

    /// Two ranks that each lost the other, if the rank's blame leads to such. Neither can have gone
    /// first, so their connection failed.
    pub fn broken_connection(&self, rank: u32) -> Option<[u32; 2]> {
        let lost = |&rank: &u32| {
            let error = &self.exit(rank)?.snapshot.failure.as_ref()?.error;
            self.blamed_by(rank).filter(|_| error.kind() == ErrorKind::LostPeer)
        };
        let mut chain = std::iter::successors(Some(rank), lost).take(self.size() as usize);
        chain.find_map(|one| lost(&one).filter(|it| lost(it) == Some(one)).map(|it| [one, it]))
    }
}

/// The most likely root cause, or `None` if no rank has failed and no host is lost.
pub fn cause(job: &JobState) -> Option<Cause> {
    let mut seen = BTreeSet::new();
    let first = job.failures.first().map_or(Duration::ZERO, |&(_, at)| at);
    let early = job.failures.iter().take_while(|&&(_, at)| at <= first + TOGETHER);
    let roots = early.filter_map(|&(rank, _)| root(job, rank, &mut seen));
    match roots.min_by(|a, b| a.0.cmp(&b.0)) {
        Some((_, Cause::Rank(rank))) if job.is_follower(rank) => {
            late_culprit(job, rank).or(Some(Cause::Rank(rank)))
        }
        Some((_, cause)) => Some(cause),
        None => (0..job.size())
            .filter(|&rank| !job.has_finished(rank))
            .find_map(|rank| lost_host(job, rank)),
    }
}

/// The rank that `follower` lost, which took longer to exit.
fn late_culprit(job: &JobState, follower: u32) -> Option<Cause> {
    let exits = || (0..job.size()).filter_map(|rank| Some((rank, job.exit(rank)?)));
    let failed = job.failures.iter().map(|&(rank, _)| rank).find(|&rank| !job.is_follower(rank));
    let raised = || exits().find(|(_, exit)| was_exiting(exit)).map(|(rank, _)| rank);
    let left = || {
        let (rank, _) = exits().find(|(_, exit)| exit.status.is_success())?;
        // Otherwise it may just have had less to do, while the others waited for one that hung.
        let have_all_exited = (0..job.size()).all(|rank| job.has_finished(rank));
        have_all_exited.then_some(Cause::Left { rank, witness: follower })
    };
    failed.or_else(raised).map(Cause::Rank).or_else(left)
}

/// Whether the rank had raised an exception of its own before rcx's signal ended it. One that
/// exits with 1 may have raised because of that signal.
fn was_exiting(exit: &Exit) -> bool {
    let LastWords { exception, lost_peer } = &exit.last_words;
    exit.was_terminated && exit.status.code() > 128 && exception.is_some() && !lost_peer
}

/// Whether ranks have failed, and all of them only because of a rank that has not.
pub fn only_followers(job: &JobState) -> bool {
    // From the end, where one that is no follower is, since it ends the wait for it.
    !job.failures.is_empty() && job.failures.iter().rev().all(|&(rank, _)| job.is_follower(rank))
}

/// Whether another rank's failure explains why `aborter` ended the MPI job.
pub fn explains_abort(job: &JobState, aborter: u32) -> bool {
    let may_follow = job.has_lost_peer_near(aborter);
    job.failures.iter().any(|&(rank, _)| {
        job.exit(rank).is_some_and(|it| evidence(it) == Evidence::Sudden)
            || may_follow && rank != aborter && !job.is_follower(rank)
    })
}

/// The ranks that failed ranks blame and that are still running.
pub fn suspects(job: &JobState) -> Vec<u32> {
    let blamed = job.failures.iter().filter_map(|&(rank, _)| job.blamed_by(rank));
    let running: BTreeSet<u32> = blamed.filter(|&rank| job.exit(rank).is_none()).collect();
    running.into_iter().collect()
}

/// Follows the chain of blame from `failed`. Returns `None` if it joins a chain that was followed
/// before.
fn root(job: &JobState, failed: u32, seen: &mut BTreeSet<u32>) -> Option<(Evidence, Cause)> {
    let mut chain = BTreeSet::new();
    let (mut rank, mut witness) = (failed, failed);
    while chain.insert(rank) {
        if !seen.insert(rank) {
            return None;
        }
        let exit = job.exit(rank);
        if exit.is_none_or(|exit| exit.was_terminated)
            && let Some(cause) = lost_host(job, rank)
        {
            return Some((Evidence::Sudden, cause));
        }
        let Some(exit) = exit else { break };
        if let Some(message) = exit.snapshot.mismatch() {
            return Some((Evidence::Own, Cause::Mismatch(Mismatch::Reported(message))));
        }
        match job.blamed_by(rank) {
            Some(peer) => (rank, witness) = (peer, rank),
            None if was_exiting(exit) => return Some((Evidence::Own, Cause::Rank(rank))),
            None if exit.was_terminated || exit.status.is_success() => {
                return Some((Evidence::Departure, Cause::Left { rank, witness }));
            }
            None if job.is_follower(rank) => {
                return Some((Evidence::Unconfirmed, Cause::Rank(rank)));
            }
            None => return Some((evidence(exit), Cause::Rank(rank))),
        }
    }
    Some((Evidence::Unconfirmed, Cause::Rank(failed)))
}

fn lost_host(job: &JobState, rank: u32) -> Option<Cause> {
    Some(Cause::Host(job.ranks[rank as usize].host, job.host_of(rank).error.clone()?))
}

fn evidence(exit: &Exit) -> Evidence {
    match exit.status {
        WaitStatus::Code(_) | WaitStatus::Signal(libc::SIGABRT | libc::SIGPIPE) => Evidence::Own,
        WaitStatus::Signal(_) => Evidence::Sudden,
    }
}
