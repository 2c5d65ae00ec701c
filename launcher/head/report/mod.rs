//! Renders the supervisor's `Cause` for the user: the cause first, then what became of the other
//! ranks.

mod findings;
mod json;
mod mismatch;
mod names;
mod network;
pub mod stacks;
pub mod stragglers;
mod waits;

use serde::Serialize;

pub use self::findings::finding;
pub use self::json::Record;
use self::names::{agree, placed, process, ranks};
use crate::base::error::code;
use crate::protocol::WaitStatus;
use crate::spec::Timeout;
use crate::supervise::{
    self, Cause, HostFailure, HostState, JobState, Mismatch, MpiFailure, MpiFailureKind, Stall,
};

const MOST_HOSTS: usize = 3;

/// What became of a rank.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum RankOutcome {
    Succeeded,
    Failed,
    /// It failed because a peer had.
    Followed,
    /// rcx told it to stop, and it did.
    Stopped,
    /// It outlasted the grace.
    Killed,
    /// It never started, or its host was lost.
    Unknown,
}

/// The final report, which is empty if there is nothing to tell.
pub fn text(cause: Option<&Cause>, job: &JobState) -> String {
    let mut lines = cause.map(|cause| explain(cause, job)).unwrap_or_default();
    if !lines.is_empty() {
        lines.extend(cause.into_iter().flat_map(|cause| background(cause, job)));
        lines.extend(cause.and_then(|cause| other_ranks(cause, job)));
    }
    lines.extend(stragglers::summary(job));
    // Hosts that cannot run the program all give the same error, so only lost hosts are added.
    let told = if let Some(Cause::Host(host, failure)) = cause {
        Some(host_failure(job, *host, failure))
    } else {
        None
    };
    let failures = job.hosts.iter().enumerate().filter_map(|(host, record)| {
        let failure = record.error.as_ref().filter(|it| it.code() == code::LAUNCH)?;
        let is_cut_short =
            record.state == HostState::Lost && job.size() > 0 && job.host_has_finished(host);
        let note = "\nIts ranks had finished, but the end of their output may be missing.";
        Some(host_failure(job, host, failure) + if is_cut_short { note } else { "" })
    });
    let mut untold = failures.filter(|text| Some(text) != told.as_ref());
    lines.extend(untold.by_ref().take(MOST_HOSTS).map(|text| format!("warning: {text}")));
    if let more @ 1.. = untold.count() {
        lines.push(format!("warning: {more} more hosts were lost"));
    }
    for host in &job.hosts {
        lines.extend(host.stuck.iter().map(|(pid, name)| {
            format!(
                "warning: cannot kill pid {pid} ({name:?}) on {}; check its GPU and file systems",
                host.name
            )
        }));
    }
    lines.join("\n")
}

/// One line on how a rank exited.
fn ending(job: &JobState, rank: u32) -> String {
    let exit = job.exit(rank).expect("only ranks that have exited are blamed");
    if exit.was_terminated {
        return format!("{} raised an exception, and was slow to exit", process(job, rank));
    }
    let memory = if exit.out_of_memory { ", just as the kernel ran out of memory" } else { "" };
    format!("{} {}{memory}", process(job, rank), exit.status)
}

fn explain(cause: &Cause, job: &JobState) -> Vec<String> {
    let with_waits = |limit: String, advice: &str, stall: &Option<Stall>| {
        let advice = if job.stacks.hang.is_some() { "it seemed to hang" } else { advice };
        let headline = format!("{limit}; {advice}");
        let waits = stall.iter().flat_map(|it| waits::describe(it, job));
        let culprits = stall.as_ref().map_or(&[][..], |it| &it.culprits);
        let evidence = [stacks::summary(job, culprits), network::dead_links(job)].concat();
        [headline].into_iter().chain(waits).chain(evidence).collect()
    };
    match cause {
        Cause::Rank(rank) => match job.broken_connection(*rank) {
            Some(ends) => {
                [network::broken_connection(job, ends), vec![ending(job, *rank)]].concat()
            }
            None => {
                [vec![ending(job, *rank)], stderr_tail(job, *rank), lost_peer(job, *rank)].concat()
            }
        },
        Cause::Left { rank, witness } => {
            let left = match job.exit(*rank).filter(|exit| !exit.was_terminated) {
                Some(_) => ending(job, *rank),
                None => {
                    format!("{} closed its communicator or cannot be reached", process(job, *rank))
                }
            };
            let headline = format!("{left} while {} still needed it", placed(job, &[*witness]));
            let error =
                library_error(job, *witness).map(|it| format!("  rank {witness} got: {it}"));
            [headline].into_iter().chain(error).chain(stderr_tail(job, *rank)).collect()
        }
        Cause::Mismatch(Mismatch::Reported(message)) => {
            vec![format!("mismatched calls: {message}")]
        }
        Cause::Mismatch(Mismatch::Found(found)) => {
            vec![format!("mismatched calls: {}", mismatch::describe(found, job))]
        }
        Cause::Mpi(failure) => vec![mpi_failure(job, failure)],
        Cause::Stall(stall) => {
            let mut lines = waits::describe(stall, job);
            let (kind, remedy) = match stall.is_deadlock {
                true => {
                    ("deadlock: ", "Check that the ranks make matching calls, in the same order.")
                }
                false => ("stall: ", waits::remedy(stall, job)),
            };
            lines[0].insert_str(0, kind);
            lines.extend(stacks::summary(job, &stall.culprits));
            lines.extend(waits::network_advice(stall, job).unwrap_or_else(|| vec![remedy.into()]));
            lines
        }
        Cause::Host(host, failure) => vec![host_failure(job, *host, failure)],
        Cause::Setup(error) => vec![error.to_string()],
        Cause::Timeout(limit, stall) => with_waits(
            format!("the job timed out after {}", Timeout(Some(*limit))),
            "raise --timeout if it needs longer",
            stall,
        ),
        Cause::Silence(limit, stall) => with_waits(
            format!("no rank has printed anything for {}", Timeout(Some(*limit))),
            "raise --silence-timeout if that is normal",
            stall,
        ),
        Cause::Interrupt(signal) => vec![format!("the job was stopped by {signal}")],
        Cause::CannotPrint(Some(error)) => vec![format!("cannot write the job's output: {error}")],
        // Like other commands, say nothing about a closed pipe.
        Cause::CannotPrint(None) => Vec::new(),
    }
}

fn host_failure(job: &JobState, host: usize, failure: &HostFailure) -> String {
    match failure {
        HostFailure::Error(error) => error.to_string(),
        HostFailure::NoReply => format!(
            "lost {}: it did not answer while the job was ending\n\
             Its agent ends the ranks there by itself.",
            job.hosts[host].name
        ),
    }
}

fn mpi_failure(job: &JobState, &MpiFailure { rank, kind }: &MpiFailure) -> String {
    let rank = placed(job, &[rank]);
    let call = match kind {
        MpiFailureKind::Aborted(code) => return format!("{rank} aborted MPI with code {code}"),
        MpiFailureKind::ExitedWithoutInit => "MPI_Init",
        MpiFailureKind::ExitedWithoutFinalize => "MPI_Finalize",
    };
    format!(
        "{rank} exited without calling {call}, so the other ranks cannot finish\n\
         Every rank of an MPI job must call it."
    )
}

/// A mismatch or a wait that may have led the blamed rank to fail.
fn background(cause: &Cause, job: &JobState) -> Vec<String> {
    let (Cause::Rank(rank) | Cause::Left { rank, .. }) = cause else { return Vec::new() };
    match supervise::mismatch(job).map(|found| mismatch::describe(&found, job)) {
        Some(message) => vec![format!("before that, calls did not match: {message}")],
        None => waits::last_wait(*rank, job),
    }
}

fn library_error(job: &JobState, rank: u32) -> Option<String> {
    let exit = job.exit(rank)?;
    exit.snapshot
        .failure
        .as_ref()
        .map(|it| it.error.to_string())
        .or(exit.last_words.exception.clone())
}

/// What is known of the real cause, if the blamed rank only lost a peer and no other has failed.
fn lost_peer(job: &JobState, rank: u32) -> Vec<String> {
    if !job.is_follower(rank) {
        return Vec::new();
    }
    let lead = "it lost another rank or gave up waiting for one, but no rank failed of its own";
    let mut lines =
        [vec![lead.into()], stacks::summary(job, &[]), network::dead_links(job)].concat();
    let host = &job.host_of(rank).name;
    let other = job.failures.iter().map(|it| &job.host_of(it.0).name).find(|&it| it != host);
    if let Some(other) = other.filter(|_| lines.len() == 1) {
        lines.push(format!(
            "Check the network between the hosts; {}.",
            network::health(host, other)
        ));
    }
    lines
}

fn stderr_tail(job: &JobState, rank: u32) -> Vec<String> {
    let lines = job.exit(rank).map_or(&[][..], |exit| &exit.last_lines);
    let heading = (!lines.is_empty()).then(|| "  its stderr ended with:".to_owned());
    // A logger's last lines, or a long message, may have pushed it out of those.
    let exception = job.exit(rank).and_then(|exit| exit.last_words.exception.as_ref());
    let raised = exception.filter(|&it| !lines.iter().any(|line| line.ends_with(it)));
    let raised = raised.map(|exception| format!("  it raised {exception}"));
    raised
        .into_iter()
        .chain(heading)
        .chain(lines.iter().map(|line| format!("  | {line}")))
        .collect()
}

fn culprit(cause: &Cause) -> Option<u32> {
    match cause {
        Cause::Rank(rank) | Cause::Left { rank, .. } => Some(*rank),
        Cause::Stall(stall) => stall.culprits.first().copied(),
        _ => None,
    }
}

fn outcome(job: &JobState, rank: u32) -> RankOutcome {
    match job.exit(rank) {
        None => RankOutcome::Unknown,
        Some(exit) if exit.was_terminated && exit.status == WaitStatus::Signal(libc::SIGKILL) => {
            RankOutcome::Killed
        }
        Some(exit) if exit.was_terminated => RankOutcome::Stopped,
        Some(exit) if exit.status.is_success() => RankOutcome::Succeeded,
        Some(_) if job.is_follower(rank) => RankOutcome::Followed,
        Some(exit) if job.blamed_by(rank).is_some() || exit.snapshot.mismatch().is_some() => {
            RankOutcome::Followed
        }
        Some(_) => RankOutcome::Failed,
    }
}

/// One line on the outcomes of all ranks but the blamed one.
fn other_ranks(cause: &Cause, job: &JobState) -> Option<String> {
    let described = match cause {
        Cause::Stall(_) => None,
        Cause::Mpi(failure) => Some(failure.rank),
        _ => culprit(cause),
    };
    let part = |wanted: RankOutcome| {
        let others = (0..job.size()).filter(|&rank| Some(rank) != described);
        let numbers: Vec<u32> = others.filter(|&rank| outcome(job, rank) == wanted).collect();
        let named = (!numbers.is_empty()).then(|| ranks(&numbers))?;
        Some(match wanted {
            RankOutcome::Followed => format!("{named} failed only because of that"),
            RankOutcome::Failed => format!("{named} failed too"),
            RankOutcome::Killed => format!(
                "{named} did not stop in time and {} killed",
                agree(&numbers, "was", "were")
            ),
            _ => format!("rcx stopped {named}"),
        })
    };
    let parts: Vec<String> =
        [RankOutcome::Followed, RankOutcome::Failed, RankOutcome::Stopped, RankOutcome::Killed]
            .into_iter()
            .filter_map(part)
            .collect();
    (!parts.is_empty()).then(|| parts.join("; "))
}
