//! `report.json`. Later versions add keys; one that changes or drops a key has a new `version`.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::{Fate, culprit, explain, fate};
use crate::protocol::Status;
use crate::supervise::{Cause, Roster};

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Record {
    version: u32,
    attempt: u32,
    exit_code: u8,
    seconds: f64,
    cause: Option<CauseRecord>,
    ranks: Vec<RankRecord>,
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
    outcome: Fate,
    exit_code: Option<u8>,
    signal: Option<i32>,
    out_of_memory: bool,
    last_stderr_lines: Vec<String>,
}

impl Record {
    pub fn new(cause: Option<&Cause>, roster: &Roster, attempt: u32, elapsed: Duration) -> Self {
        Self {
            version: VERSION,
            attempt,
            exit_code: cause.map_or(0, |cause| cause.code(roster)),
            seconds: elapsed.as_millis() as f64 / 1000.0,
            cause: cause.map(|cause| describe(cause, roster)),
            ranks: (0..roster.size()).map(|rank| describe_rank(roster, rank)).collect(),
        }
    }

    /// A reader never sees half a file.
    pub fn write(&self, file: &Path) -> io::Result<()> {
        let draft = file.with_extension("json.part");
        let written = std::fs::write(&draft, serde_json::to_string_pretty(self)? + "\n");
        written
            .and_then(|()| std::fs::rename(&draft, file))
            .inspect_err(|_| _ = std::fs::remove_file(&draft))
    }
}

fn describe(cause: &Cause, roster: &Roster) -> CauseRecord {
    let kind = match cause {
        Cause::Rank(_) => "rank_failed",
        Cause::Left { .. } => "rank_left",
        Cause::Mismatch(_) => "mismatch",
        Cause::Stall(stall) if stall.is_deadlock => "deadlock",
        Cause::Stall(_) => "stall",
        Cause::Host(..) => "host",
        Cause::Setup(_) => "setup",
        Cause::Timeout(..) => "timeout",
        Cause::Silence(..) => "silence",
        Cause::Interrupt(_) => "signal",
        Cause::CannotPrint(_) => "output",
    };
    let rank = culprit(cause);
    let host = match cause {
        Cause::Host(host, _) => Some(&roster.hosts[*host]),
        _ => rank.map(|rank| roster.host_of(rank)),
    };
    CauseRecord {
        kind,
        rank,
        host: host.map(|it| it.name.clone()),
        message: explain(cause, roster).join("\n"),
    }
}

fn describe_rank(roster: &Roster, rank: u32) -> RankRecord {
    let exit = roster.exit(rank);
    let status = exit.map(|exit| exit.status);
    RankRecord {
        rank,
        host: roster.host_of(rank).name.clone(),
        pid: roster.ranks[rank as usize].pid,
        outcome: fate(roster, rank),
        exit_code: status.map(Status::code),
        signal: if let Some(Status::Signal(signal)) = status { Some(signal) } else { None },
        out_of_memory: exit.is_some_and(|exit| exit.out_of_memory),
        last_stderr_lines: exit.map(|exit| exit.last_lines.clone()).unwrap_or_default(),
    }
}
