//! Renders the supervisor's findings as text, for the console.

use std::time::Duration;

use super::{ending, network, stacks, waits};
use crate::base::format::elapsed;
use crate::protocol::PreloadMode;
use crate::spec::Timeout;
use crate::supervise::{CHECKPOINT_FACTOR, Cause, Finding, JobState, Stall};

pub fn finding(finding: &Finding, job: &JobState) -> String {
    let warning = match finding {
        Finding::Stopping(cause) => return stopping(cause, job),
        Finding::HostSilent { host, timeout } => {
            let (name, timeout) = (&job.hosts[*host].name, Timeout(Some(*timeout)));
            format!("{name} has been silent for {timeout}; trying a new connection")
        }
        Finding::HostLost(error) => format!("{error}\nThe other ranks go on."),
        Finding::RankFailed(rank) => format!("{}; the other ranks go on", ending(job, *rank)),
        Finding::Stall { stall, limit } => stall_warning(stall, job, *limit),
        Finding::Hang { silence } => hang_warning(job, *silence),
        Finding::Stragglers(ranks) => super::stragglers::warning(ranks, job),
        Finding::NoCallsSeen(PreloadMode::Auto | PreloadMode::None) => {
            "--stall-timeout cannot see this job's calls: no rank has used rcx's library so far\n\
             For NCCL or RCCL before 2.26 add --runtime watch, and for Gloo --runtime rcx. \
             With any library, --silence-timeout ends a job that stops printing."
                .into()
        }
        Finding::NoCallsSeen(PreloadMode::Rcx | PreloadMode::Watch) => {
            "--runtime has had no effect so far: no rank has called NCCL or RCCL through rcx\n\
             The program must link that library dynamically, and wrappers must keep LD_PRELOAD."
                .into()
        }
        Finding::MpiUnused => {
            "the program links an MPI library, but no rank started MPI through rcx\n\
             If it uses MPI, each rank ran as a job of its own; start it with that MPI's launcher."
                .into()
        }
    };
    format!("warning: {warning}")
}

fn stopping(cause: &Cause, job: &JobState) -> String {
    let why = match cause {
        Cause::Interrupt(signal) => format!("on {signal}"),
        Cause::Timeout(..) => "at its time limit".into(),
        _ => "after a failure".into(),
    };
    format!("stopping the job {why}; ranks have {} to exit, and Ctrl-C kills them now", job.grace)
}

/// `limit` is `None` if rcx will let the stall last.
fn stall_warning(stall: &Stall, job: &JobState, limit: Option<Duration>) -> String {
    let mut lines = waits::describe(stall, job);
    lines.extend(stacks::summary(job, &stall.culprits));
    lines.extend(waits::network_advice(stall, job).unwrap_or_default());
    let cap = Timeout(limit.map(|it| it * CHECKPOINT_FACTOR));
    lines.push(match Timeout(limit) {
        Timeout(None) => "rcx lets the job go on; --stall-timeout would end it.".into(),
        limit => format!("The job ends if this lasts {limit} (--stall-timeout), or {cap} if an absent rank is moving data."),
    });
    lines.join("\n")
}

fn hang_warning(job: &JobState, silence: Duration) -> String {
    let mut lines = [stacks::summary(job, &[]), network::dead_links(job)].concat();
    lines.push(format!(
        "The job has printed nothing for {} and its stacks do not change, so it may hang. \
         rcx lets it go on; --silence-timeout would end it.",
        elapsed(silence)
    ));
    lines.join("\n")
}
