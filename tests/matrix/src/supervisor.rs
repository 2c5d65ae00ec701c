//! Runs one job in processes of its own, since the library reads its settings from the environment,
//! and checks what they report.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::call::Collective;
use crate::job::{Job, Memory};
use crate::nccl::{UniqueId, ncclGetUniqueId};
use crate::options::Options;
use crate::report::Report;
use crate::step::{Step, pool_bytes};

/// The digests of inexact results, by step, call and rank.
type Digests = BTreeMap<(usize, usize, usize), u64>;

pub struct Failure {
    /// This is `None` if the failure came before the first step, or belongs to none.
    pub step: Option<usize>,
    pub description: String,
}

/// What one run's processes did.
#[derive(Default)]
struct Outcome {
    digests: Digests,
    /// The step and the description of each fault, the earliest first.
    faults: Vec<(Option<usize>, String)>,
    log: Vec<String>,
}

pub struct Supervisor<'a> {
    pub options: &'a Options,
    pub number: usize,
    pub job: &'a Job,
    pub steps: &'a [Step],
}

impl Supervisor<'_> {
    /// Returns a [`Failure`] if the library is wrong, and an error if the test itself could not
    /// run.
    pub fn run_and_check(&self) -> Result<Option<Failure>> {
        self.ensure_room()?;
        let first = self.run(false)?;
        if let Some(failure) = first.failure() {
            return Ok(Some(failure));
        }
        if let Some(name) = &self.options.expect
            && !first.log.iter().any(|line| line.contains(name) && !line.contains("warning"))
        {
            let description = format!("the log does not name {name:?}:\n{}", first.log.join("\n"));
            return Ok(Some(Failure { step: None, description }));
        }
        if first.digests.is_empty() {
            return Ok(None);
        }
        let second = self.run(true)?;
        Ok(second.failure().or_else(|| self.compare(&first.digests, &second.digests)))
    }

    fn compare(&self, first: &Digests, second: &Digests) -> Option<Failure> {
        first.iter().find_map(|(&(step, call, rank), digest)| {
            let made = &self.steps.iter().find(|it| it.number == step)?.calls[call];
            let must_agree =
                made.collective == Collective::AllReduce && self.options.algo_dir.is_none();
            let other = if must_agree && first.get(&(step, call, 0)) != Some(digest) {
                "rank 0's"
            } else if second.get(&(step, call, rank)) != Some(digest) {
                "those of a second run"
            } else {
                return None;
            };
            let description = format!("rank {rank}, call {call}: the bits differ from {other}");
            Some(Failure { step: Some(step), description })
        })
    }

    /// Fails if the job would not fit in memory, since the kernel would then kill an arbitrary
    /// process.
    fn ensure_room(&self) -> Result<()> {
        let needed = pool_bytes(self.steps, 0) * self.job.ranks;
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let mut words = meminfo.split_whitespace().skip_while(|it| *it != "MemAvailable:");
        let kibibytes = words.nth(1).and_then(|it| it.parse::<usize>().ok());
        ensure!(
            self.options.memory == Memory::Device || kibibytes.is_none_or(|it| needed >> 10 < it),
            "job {} needs {} GiB, more than is free; narrow --ranks, --type or --grouping",
            self.number,
            needed >> 30
        );
        Ok(())
    }

    fn run(&self, second_run: bool) -> Result<Outcome> {
        let mut ids = Vec::new();
        for _ in 0..self.job.communicators {
            let mut id = UniqueId([0; 128]);
            ncclGetUniqueId(&mut id).finished()?;
            ids.extend(id.0);
        }
        let (sender, ends) = mpsc::channel();
        let mut inputs = Vec::new();
        for (process, ranks) in self.job.processes().into_iter().enumerate() {
            let mut child = self.spawn(process, self.job.host(ranks[0]), second_run)?;
            let mut input = child.stdin.take().expect("it is piped");
            // A process that is already gone is reported by the thread below.
            let _ = input.write_all(&ids);
            inputs.push(input);
            let (sender, verbose) = (sender.clone(), self.options.verbose);
            thread::spawn(move || sender.send(follow(child, &format!("ranks {ranks:?}"), verbose)));
        }
        drop(sender);
        let mut all = Outcome::default();
        for (succeeded, outcome) in ends {
            // Closing the others' stdin makes them fail too, so only the first failure counts.
            if !succeeded && !inputs.is_empty() && outcome.faults.is_empty() {
                all.faults.push((None, "a process gave up without a word".into()));
            }
            if !succeeded {
                inputs.clear();
            }
            all.digests.extend(outcome.digests);
            all.faults.extend(outcome.faults);
            all.log.extend(outcome.log);
        }
        Ok(all)
    }

    fn spawn(&self, process: usize, host: usize, second_run: bool) -> Result<Child> {
        let mut command = Command::new("sh");
        let script = format!("exec {} \"$@\"", self.options.on_host);
        command.args(["-c", &script, "sh"]).arg(env::current_exe()?).env("HOST", host.to_string());
        command.args(env::args_os().skip(1)).args(second_run.then_some("--second-run"));
        command.arg(format!("--only-job={}", self.number)).arg(format!("--process={process}"));
        command.env("RCX_HOST_ID", format!("host{host}"));
        if self.options.expect.is_some() {
            command.env("RCX_DEBUG", "info");
        }
        match self.job.algorithm.as_str() {
            "auto" => command.env_remove("RCX_ALGO"),
            algorithm => command.env("RCX_ALGO", algorithm),
        };
        command.envs(self.options.algo_dir.iter().map(|it| ("RCX_ALGO_DIR", it)));
        command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot start a rank")
    }
}

/// Reads a process's reports until it exits, and returns whether it succeeded.
fn follow(mut child: Child, name: &str, verbose: bool) -> (bool, Outcome) {
    let mut outcome = Outcome::default();
    let mut current = None;
    let lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
    for line in lines.map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        match Report::parse(&line) {
            Some(Report::Step(step)) => current = Some(step),
            Some(Report::Digest { step, call, rank, digest }) => {
                outcome.digests.insert((step, call, rank), digest);
            }
            Some(Report::Fault(fault)) => {
                outcome.faults.push((current, format!("{name}: {fault}")))
            }
            None => {
                if verbose {
                    println!("  {line}");
                }
                outcome.log.push(line.into_owned());
            }
        }
    }
    let status = child.wait().expect("it is our child");
    if !matches!(status.code(), Some(0 | 1)) {
        outcome.faults.push((current, format!("{name}: ended with {status}")));
    }
    (status.success(), outcome)
}

impl Outcome {
    fn failure(&self) -> Option<Failure> {
        // The earliest step is the cause: ranks that ran ahead fail later, because they lose that
        // peer.
        let step = self.faults.iter().map(|(step, _)| *step).min()?;
        let faults = self.faults.iter().map(|(step, fault)| match step {
            Some(step) => format!("in step {step}, {fault}"),
            None => fault.clone(),
        });
        let log = self.log[self.log.len().saturating_sub(20)..].iter().cloned();
        Some(Failure { step, description: faults.chain(log).collect::<Vec<_>>().join("\n") })
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn bits_that_differ_between_ranks_or_runs_are_failures() {
        let options = Options::parse_from(["rcx-matrix", "--collective=allreduce", "--ranks=2"]);
        let job = &Job::all(&options)[0];
        let steps = &Step::all(&options, job);
        let supervisor = Supervisor { options: &options, number: 0, job, steps };
        let verdict = |first: [u64; 2], second: [u64; 2]| {
            let digests = |[a, b]: [u64; 2]| Digests::from([((0, 0, 0), a), ((0, 0, 1), b)]);
            supervisor.compare(&digests(first), &digests(second)).map(|it| it.description)
        };
        assert_eq!(verdict([7, 7], [7, 7]), None);
        assert!(verdict([7, 8], [7, 8]).unwrap().ends_with("differ from rank 0's"));
        assert!(verdict([7, 7], [8, 8]).unwrap().ends_with("of a second run"));
    }
}
