//! `rcx status`: asks the heads of running jobs for their state, and prints it.

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use crate::base::error::Result;
use crate::base::format::{elapsed, table};
use crate::registry::heads::{self, RemoteHead};
use crate::registry::{self, ControlClient, JobPhase, Name, Overview, RankOverview, detach};

/// What an ended job's status takes from its `report.json`.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Report {
    attempt: Option<u32>,
    cause: Option<serde_json::Value>,
    stragglers: Vec<registry::StragglerCost>,
}

pub fn print(job: Option<&Name>, as_json: bool, with_stacks: bool) -> Result<ExitCode> {
    let mut jobs: Vec<Overview> = match job {
        Some(name) => vec![overview(name, with_stacks).ok_or_else(|| registry::unknown(name))?],
        None => {
            let running = registry::running();
            let others = &detach::all() | &heads::all();
            others
                .difference(&running)
                .chain(&running)
                .filter_map(|name| overview(name, with_stacks))
                .collect()
        }
    };
    jobs.iter_mut().filter(|_| as_json).for_each(|job| job.stacks_text.clear());
    if job.is_none() && !as_json {
        // A list of all jobs has one line for each that has ended.
        jobs.iter_mut().for_each(|it| it.cause = None);
    }
    let text = match (as_json, jobs.is_empty()) {
        (true, _) => serde_json::json!({ "jobs": jobs }).to_string() + "\n",
        (false, true) => "no jobs\n".into(),
        (false, false) => jobs.iter().map(describe).collect(),
    };
    // A closed pipe is not an error.
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(ExitCode::SUCCESS)
}

fn overview(name: &Name, with_stacks: bool) -> Option<Overview> {
    // The job may have ended during the request, so connect again before calling it silent.
    let silent = || ControlClient::open(name).map(|_| Overview::bare(name, JobPhase::Silent));
    let ended = || {
        let report = fs::read(detach::directory(name)?.join(detach::REPORT)).unwrap_or_default();
        let Report { attempt, cause, stragglers } =
            serde_json::from_slice(&report).unwrap_or_default();
        let exit_code = detach::exit_code(name);
        Some(Overview {
            exit_code,
            // A head that was killed leaves the report of an earlier attempt.
            attempt: attempt.filter(|_| exit_code.is_some()),
            cause: cause.filter(|_| exit_code.is_some()),
            stragglers,
            ..Overview::bare(name, JobPhase::Ended)
        })
    };
    let here = ControlClient::open(name).and_then(|it| it.overview(with_stacks)).or_else(silent);
    here.or_else(|| RemoteHead::find(name).map_or_else(ended, RemoteHead::overview))
}

fn describe(job: &Overview) -> String {
    let state = match (job.state, job.exit_code) {
        (JobPhase::Starting, _) => "starting".into(),
        (JobPhase::Running, _) => "running".into(),
        (JobPhase::Stopping, _) => "stopping".into(),
        (JobPhase::Silent, _) => match job.name.parse().ok().as_ref().and_then(RemoteHead::find) {
            Some(head) => format!("is supervised from {}, which does not answer", head.host),
            None => "does not answer; it may be suspended".into(),
        },
        (JobPhase::Ended, Some(code)) => format!("ended with exit code {code}"),
        (JobPhase::Ended, None) => "was killed, or runs on another machine".into(),
    };
    let age = job.seconds.map_or(String::new(), |it| format!(", launched {} ago", seconds(it)));
    if !job.stacks_text.is_empty() {
        return format!("{}: {state}{age}\n{}", job.name, job.stacks_text);
    }
    let attempt = job.attempt.filter(|&it| it > 0).map(|it| format!(", in attempt {it}"));
    let age = attempt.unwrap_or_default() + &age;
    let cause = job.cause.iter().filter_map(|it| it["message"].as_str()).flat_map(str::lines);
    let stragglers = job.stragglers.iter().map(|it| {
        format!(
            "rank {} on {} is or was a straggler, at a cost of {}",
            it.rank,
            it.host,
            seconds(it.seconds)
        )
    });
    let hang = job
        .may_hang
        .then(|| format!("it may hang; `rcx status {} --stacks` shows where", job.name));
    let notes = cause.map(String::from).chain(stragglers).chain(hang);
    let notes: String = notes.map(|it| format!("  {it}\n")).collect();
    let header =
        ["rank", "host", "pid", "process", "idle", "waiting", "call", ""].map(String::from);
    let ranks =
        if job.ranks.is_empty() { String::new() } else { table(header, job.ranks.iter().map(row)) };
    format!("{}: {state}{age}\n{notes}{ranks}", job.name)
}

fn row(rank: &RankOverview) -> [String; 8] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let inside = rank.current_call.as_ref().map(|call| format!("in {call}"));
    [
        rank.rank.to_string(),
        rank.host.clone(),
        or_dash(rank.pid.map(|pid| pid.to_string())),
        rank.process.clone(),
        or_dash(rank.idle_seconds.map(seconds)),
        or_dash(rank.waiting_share.map(|it| format!("{:.0}%", 100.0 * it))),
        or_dash(inside.or_else(|| Some(format!("after {}", rank.last_collective.as_ref()?)))),
        if rank.slowest { "<- slowest".into() } else { String::new() },
    ]
}

fn seconds(seconds: f64) -> String {
    elapsed(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
