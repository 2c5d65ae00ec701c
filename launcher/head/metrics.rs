//! `--metrics`: the job's state as a file in Prometheus's text format, for node_exporter's textfile
//! collector. A thread of its own writes it, so that a slow disk delays nothing else.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use tempfile::NamedTempFile;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::watch;

use super::Head;
use crate::base::error::{Error, Result};
use crate::base::{os, output_file};
use crate::supervise::{HostState, JobState};

/// How every such file starts.
const HEADING: &str = "# HELP rcx_job_state ";
const BETWEEN_UPDATES: Duration = Duration::from_secs(2);
/// How long the head's exit waits for the last update.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Starting,
    Running,
    Stopping,
    /// With the attempt's exit code.
    Ended(u8),
}

pub struct Metrics {
    /// Holds the latest text, so that a slow writer skips the older ones.
    text: watch::Sender<String>,
    /// Closes when the writer has finished.
    errors: UnboundedReceiver<String>,
    pub next_update: Duration,
}

impl Metrics {
    /// Returns the file to replace, once it is known that this can be done and loses nothing.
    pub fn check(path: &Path) -> Result<PathBuf> {
        let refuse = |why: String| {
            let path = path.display();
            Error::usage(format!("cannot write {path} for --metrics: {why}"))
        };
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(refuse("it is replaced at each update, so name an ordinary file".into()));
        }
        output_file::check("--metrics", path, HEADING)?;
        let file = fs::canonicalize(path).or_else(|_| std::path::absolute(path));
        file.and_then(|file| draft(&file).map(|_| file)).map_err(|it| refuse(os::reason(&it)))
    }

    pub fn start(file: PathBuf) -> Result<Self> {
        let (text, mut texts) = watch::channel(String::new());
        let (report, errors) = mpsc::unbounded_channel();
        let runtime = tokio::runtime::Handle::current();
        let write = move || {
            let mut has_failed = false;
            while runtime.block_on(texts.changed()).is_ok() {
                let text = texts.borrow_and_update().clone();
                if let Err(error) = replace(&file, &text)
                    && !std::mem::replace(&mut has_failed, true)
                {
                    let _ = report.send(format!("cannot update {}: {error}", file.display()));
                }
            }
        };
        thread::Builder::new().name("metrics".into()).spawn(write).map_err(|error| {
            Error::launch(format!("cannot start a thread for --metrics: {error}"))
        })?;
        Ok(Self { text, errors, next_update: Duration::ZERO })
    }

    /// Waits for the last update. Returns a warning if it may be missing.
    pub async fn finish(mut self) -> Option<String> {
        drop(self.text);
        let late = |_| Some("the last update for --metrics is still being written".into());
        tokio::time::timeout(LAST_WRITE_TIMEOUT, self.errors.recv()).await.unwrap_or_else(late)
    }
}

impl Head<'_> {
    pub fn update_metrics(&mut self, state: State, job: &JobState) {
        let (Some(metrics), now) = (&mut self.metrics, self.clock.now()) else { return };
        metrics.next_update = now + BETWEEN_UPDATES;
        metrics.text.send_replace(render(&self.name.to_string(), state, self.attempt, now, job));
        if let Ok(warning) = metrics.errors.try_recv() {
            self.console.warn(warning);
        }
    }
}

/// The collector reads only names that end in `.prom`, and runs as another user.
fn draft(file: &Path) -> io::Result<NamedTempFile> {
    let (mut builder, directory) = (tempfile::Builder::new(), file.parent().unwrap_or(file));
    // Unlike `tempfile_in`, this keeps the draft's name out of its errors.
    builder.prefix(".rcx-metrics").make_in(directory, |path| File::create_new(path))
}

fn replace(file: &Path, text: &str) -> io::Result<()> {
    output_file::check("--metrics", file, HEADING)
        .map_err(|_| io::Error::other("another program has written to it; name a new file"))?;
    let mut draft = draft(file)?;
    draft.write_all(text.as_bytes())?;
    draft.persist(file).map(drop).map_err(|it| it.error)
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!(",{name}=\"{value}\"")
}

fn render(name: &str, state: State, attempt: u32, now: Duration, job: &JobState) -> String {
    let mut text = String::new();
    // Prometheus sets the label `job` itself.
    let mut family = |metric: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if metric.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(text, "# HELP rcx_{metric} {help}\n# TYPE rcx_{metric} {kind}\n");
        for (labels, value) in samples {
            let _ = writeln!(text, "rcx_{metric}{{name=\"{name}\"{labels}}} {value}");
        }
    };
    let one = |value: f64| vec![(String::new(), value)];
    let exit_code = if let State::Ended(code) = state { Some(code) } else { None };
    let states = [
        ("starting", state == State::Starting),
        ("running", state == State::Running),
        ("stopping", state == State::Stopping),
        ("ended", exit_code.is_some()),
    ];
    let states = states.map(|(it, is_so)| (label("state", it), is_so.into()));
    family("job_state", "1 for the state that the attempt is in.", states.into());
    family("job_attempt", "The attempt, counted from 0.", one(attempt.into()));
    family("job_elapsed_seconds", "The time since the launch.", one(now.as_secs_f64()));
    let exit_code = exit_code.map(|it| one(it.into())).unwrap_or_default();
    family("job_exit_code", "The attempt's exit code, once it has ended.", exit_code);
    let may_hang = one((state == State::Running && job.stacks.hang.is_some()).into());
    family("job_may_hang", "1 while the stacks of a silent job look like a hang.", may_hang);
    let time = one((os::unix_nanoseconds() / 1_000_000_000) as f64);
    family("job_update_timestamp_seconds", "When these values were taken.", time);

    // A host may be listed twice.
    let mut hosts = std::collections::BTreeMap::new();
    for host in job.ranks.iter().map(|it| &job.hosts[it.host]) {
        *hosts.entry(label("host", &host.name)).or_insert(true) &= host.state != HostState::Lost;
    }
    let hosts = hosts.into_iter().map(|(labels, is_up)| (labels, is_up.into())).collect();
    family("host_up", "0 for a host that is lost.", hosts);

    let place =
        |rank: u32| label("rank", &rank.to_string()) + &label("host", &job.host_of(rank).name);
    let places: Vec<String> = (0..job.size()).map(place).collect();
    let each = |value: &dyn Fn(u32) -> Option<f64>| {
        (0..).zip(&places).filter_map(|(rank, it)| Some((it.clone(), value(rank)?))).collect()
    };
    let is_running = |rank| job.exit(rank).is_none() && job.host_of(rank).state != HostState::Lost;
    let pace = |rank: u32| job.ranks[rank as usize].pace.as_ref();
    let current_pace = |rank| pace(rank).filter(|_| is_running(rank));
    family("rank_running", "1 until the rank has exited.", each(&|it| Some(is_running(it).into())));
    let calls = each(&|it| Some(pace(it)?.calls as f64));
    family("rank_calls_total", "The collectives and messages that the rank has called.", calls);
    let waited = each(&|it| Some(pace(it)?.waited));
    family("rank_wait_seconds_total", "The time spent in calls that have ended.", waited);
    let shares = each(&|it| Some(current_pace(it)?.waiting_share()));
    family("rank_wait_ratio", "The share of the last minute spent in calls.", shares);
    let idle = each(&|it| Some(current_pace(it)?.idle.as_secs_f64()));
    family("rank_idle_seconds", "The time since a call of the rank last ended.", idle);
    let is_slow =
        |rank| is_running(rank) && job.stragglers.get(&rank).is_some_and(|it| it.is_slow_now);
    family(
        "rank_straggler",
        "1 while the rank slows the job down.",
        each(&|it| Some(is_slow(it).into())),
    );
    let costs = each(&|it| Some(job.stragglers.get(&it)?.cost));
    family("rank_straggler_seconds_total", "The time that the rank has cost the job.", costs);
    text
}
