//! Checks a matrix of collectives against a plain reference, through the C ABI. The first process
//! supervises, and starts copies of itself as the ranks. See docs/contributing.md.

mod call;
mod check;
mod element;
mod graph;
mod job;
mod layout;
mod memory;
mod nccl;
mod options;
mod process;
mod rank;
mod reference;
mod report;
mod sampler;
mod step;
mod supervisor;
mod thread_ranks;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use job::Job;
use options::Options;
use step::Step;
use supervisor::{Failure, Supervisor};

fn main() -> ExitCode {
    let options = Options::parse();
    let jobs = Job::all(&options);
    let passed = match options.only_job.zip(options.process) {
        Some((job, process)) => process::run(&options, &jobs[job], process).map(|()| true),
        None => run_jobs(&options, &jobs),
    };
    match passed {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("rcx-matrix: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run_jobs(options: &Options, jobs: &[Job]) -> Result<bool> {
    let (mut passed, mut failed, mut calls) = (0, 0, 0);
    for (number, job) in jobs.iter().enumerate() {
        if options.only_job.is_some_and(|only| only != number) {
            continue;
        }
        if options.verbose {
            println!("job {number}: {job}");
        }
        let steps = Step::all(options, job);
        let supervisor = Supervisor { options, number, job, steps: &steps };
        if let Some(failure) = supervisor.run_and_check()? {
            print_failure(&supervisor, &failure)?;
            failed += 1;
            if !options.keep_going {
                break;
            }
        } else {
            passed += 1;
            calls += steps.iter().map(|step| step.calls.len()).sum::<usize>();
        }
    }
    ensure!(calls + failed > 0, "these flags leave no call to make");
    println!("{passed} jobs passed, with {calls} calls; {failed} failed");
    Ok(failed == 0)
}

fn print_failure(supervisor: &Supervisor, failure: &Failure) -> Result<()> {
    let Supervisor { number, job, steps, .. } = supervisor;
    println!("FAILED job {number}: {job}");
    let arguments: Vec<String> = env::args().collect();
    let command = shlex::try_join(arguments.iter().map(String::as_str)).context("odd arguments")?;
    let mut again = format!("{command} --only-job {number}");
    if let Some(step) = steps.iter().find(|step| Some(step.number) == failure.step) {
        println!("{step}");
        again += &format!(" --only-step {}", step.number);
    }
    println!("{}\nagain: {again}\n", failure.description);
    Ok(())
}
