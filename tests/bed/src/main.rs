//! The test bed: the matrix of collectives against a plain reference. See docs/test-bed.md.

mod arena;
mod call;
mod check;
mod chooser;
mod crew;
mod element;
mod graph;
mod memory;
mod nccl;
mod options;
mod process;
mod rank;
mod reference;
mod report;
mod step;
mod supervisor;
mod world;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::Options;
use step::Step;
use supervisor::{Failure, Supervisor};
use world::World;

fn main() -> ExitCode {
    let options = Options::parse();
    let worlds = World::all(&options);
    let passed = match options.only_world.zip(options.process) {
        Some((world, process)) => process::run(&options, &worlds[world], process).map(|()| true),
        None => run_worlds(&options, &worlds),
    };
    match passed {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("rcx-bed: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run_worlds(options: &Options, worlds: &[World]) -> Result<bool> {
    let (mut passed, mut failed, mut calls) = (0, 0, 0);
    for (number, world) in worlds.iter().enumerate() {
        if options.only_world.is_some_and(|only| only != number) {
            continue;
        }
        if options.verbose {
            println!("world {number}: {world}");
        }
        let steps = Step::all(options, world);
        let supervisor = Supervisor { options, number, world, steps: &steps };
        if let Some(failure) = supervisor.judge()? {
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
    println!("{passed} worlds passed, with {calls} calls; {failed} failed");
    Ok(failed == 0)
}

fn print_failure(supervisor: &Supervisor, failure: &Failure) -> Result<()> {
    let Supervisor { number, world, steps, .. } = supervisor;
    println!("FAILED world {number}: {world}");
    let arguments: Vec<String> = env::args().collect();
    let command = shlex::try_join(arguments.iter().map(String::as_str)).context("odd arguments")?;
    let mut again = format!("{command} --only-world {number}");
    if let Some(step) = steps.iter().find(|step| Some(step.number) == failure.step) {
        println!("{step}");
        again += &format!(" --only-step {}", step.number);
    }
    println!("{}\nagain: {again}\n", failure.account);
    Ok(())
}
