//! Renders a job's end as `report.json`. Later versions may add keys; changing or dropping one
//! raises `version`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::{RankOutcome, culprit, explain, outcome};
use crate::protocol::WaitStatus;
use crate::registry::StackOverview;
use crate::registry::StragglerCost;
use crate::supervise::{Cause, JobState};

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Record {
    version: u32,
    attempt: u32,
    exit_code: u8,
    seconds: f64,
    cause: Option<CauseRecord>,
    stragglers: Vec<StragglerCost>,
    ranks: Vec<RankRecord>,
    stacks: Vec<StackOverview>,
}

#[derive(Serialize)]
struct CauseRecord {
    kind: &'static str,
    rank: Option<u32>,
    host: Option<String>,
    message: String,
}

#[derive(Serialize)]
struct RankRecord {
    rank: u32,
    host: String,
    pid: Option<i32>,
    outcome: RankOutcome,
    exit_code: Option<u8>,
    signal: Option<i32>,
    out_of_memory: bool,
    last_stderr_lines: Vec<String>,
    exception: Option<String>,
}

impl Record {
    pub fn new(cause: Option<&Cause>, job: &JobState, attempt: u32, elapsed: Duration) -> Self {
        Self {
            version: VERSION,
            attempt,
            exit_code: cause.map_or(0, |cause| cause.code(job)),
            seconds: elapsed.as_millis() as f64 / 1000.0,
            cause: cause.map(|cause| describe(cause, job)),
            stragglers: super::stragglers::costs(job),
            ranks: (0..job.size()).map(|rank| describe_rank(job, rank)).collect(),
            stacks: super::stacks::records(job),
        }
    }

    /// Whether the file is a report, and not something that a program wrote under that name.
    pub fn is_in(file: &Path) -> bool {
        let start = format!("{{\n  \"version\": {VERSION},\n  \"attempt\": ");
        let mut found = vec![0; start.len()];
        file.is_file()
            && File::open(file).and_then(|mut it| it.read_exact(&mut found)).is_ok()
            && found == start.as_bytes()
    }

    /// Replaces the file atomically.
    pub fn write(&self, file: &Path) -> io::Result<()> {
        let draft = file.with_extension("json.part");
        let written = std::fs::write(&draft, serde_json::to_string_pretty(self)? + "\n");
        written
            .and_then(|()| std::fs::rename(&draft, file))
            .inspect_err(|_| _ = std::fs::remove_file(&draft))
    }
}

fn describe(cause: &Cause, job: &JobState) -> CauseRecord {
    let kind = match cause {
        Cause::Rank(_) => "rank_failed",
        Cause::Left { .. } => "rank_left",
        Cause::Mismatch(_) => "mismatch",
        Cause::Stall(stall) if stall.is_deadlock => "deadlock",
        Cause::Stall(_) => "stall",
        Cause::Host(..) => "host",
        Cause::Setup(_) | Cause::Mpi(_) => "setup",
        Cause::Timeout(..) => "timeout",
        Cause::Silence(..) => "silence",
        Cause::Interrupt(_) => "signal",
        Cause::CannotPrint(_) => "output",
    };
    let rank = culprit(cause);
    let host = match cause {
        Cause::Host(host, _) => Some(&job.hosts[*host]),
        _ => rank.map(|rank| job.host_of(rank)),
    };
    CauseRecord {
        kind,
        rank,
        host: host.map(|it| it.name.clone()),
        message: explain(cause, job).join("\n"),
    }
}

fn describe_rank(job: &JobState, rank: u32) -> RankRecord {
    let exit = job.exit(rank);
    let status = exit.map(|exit| exit.status);
    RankRecord {
        rank,
        host: job.host_of(rank).name.clone(),
        pid: job.ranks[rank as usize].pid,
        outcome: outcome(job, rank),
        exit_code: status.map(WaitStatus::code),
        signal: if let Some(WaitStatus::Signal(signal)) = status { Some(signal) } else { None },
        out_of_memory: exit.is_some_and(|exit| exit.out_of_memory),
        last_stderr_lines: exit.map(|exit| exit.last_lines.clone()).unwrap_or_default(),
        exception: exit.and_then(|exit| exit.last_words.exception.clone()),
    }
}
