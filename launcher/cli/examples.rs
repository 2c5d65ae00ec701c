//! The examples that end each command's help and its part of the manual page.

use clap::Command;

/// A subcommand, what its example does, and the example.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("run", "Four ranks on this machine", "rcx run -n 4 ./train"),
    ("run", "A script for torchrun, on two hosts", "rcx run --hosts gpu1:8,gpu2:8 train.py"),
    (
        "run",
        "Start again after a failure, and keep each rank's output",
        "rcx run --hosts 'gpu[1-4]' --restarts 3 --log-dir logs ./train",
    ),
    ("run", "Leave it in the background", "rcx run --detach --name long -n 8 ./train"),
    ("run", "See where the ranks would go", "rcx run --dry-run --hosts gpu1:2,gpu2:2 ./train"),
    ("health", "Watch the checks on a screen", "rcx health --hosts 'gpu[1-16]'"),
    (
        "health",
        "Keep the hosts that work",
        "rcx health --hosts gpu1,gpu2 --once --write-hosts good",
    ),
    ("topo", "This machine", "rcx topo"),
    ("topo", "Two hosts, for a script", "rcx topo --hosts gpu1,gpu2 --json"),
    ("tune", "For later jobs of this shape", "rcx tune -n 16 --hosts gpu1,gpu2"),
    ("tune", "Only allreduce, into a directory to share", "rcx tune allreduce -n 8 --out tuned"),
    ("status", "List your jobs", "rcx status"),
    ("status", "Find the rank that the others wait for", "rcx status long"),
    ("logs", "Follow a job until it ends", "rcx logs --follow long"),
    ("logs", "The last lines of one rank", "rcx logs long --ranks 3 --tail 20"),
    ("attach", "Answer the debugger that rank 2 has stopped in", "rcx attach long --rank 2"),
    ("wait", "Get the exit code, for a script", "rcx wait long"),
    ("stop", "Give the ranks their grace", "rcx stop long"),
    ("stop", "End it at once", "rcx stop --kill long"),
    ("algo", "Prove your MSCCL files", "rcx algo check algorithms/"),
    ("algo", "Write a ring for eight ranks", "rcx algo gen ring allreduce -n 8 -o ring.xml"),
    ("algo", "Draw it", "rcx algo show ring.xml --svg ring.svg"),
    ("bench", "Allreduce between two ranks", "rcx bench -n 2"),
    ("bench", "Allgather across hosts", "rcx bench allgather --hosts gpu1,gpu2 -b 1M -e 1G"),
    ("cc", "Build a program", "rcx cc -O2 train.c -o train -lm"),
    ("cc", "Print the folder for CMAKE_PREFIX_PATH", "rcx cc --prefix"),
    ("completions", "Print the script for bash to source", "rcx completions bash"),
    ("manual", "Print the page, for man -l - to show", "rcx manual"),
];

/// The purpose and the command line of each example of a subcommand.
pub fn of(subcommand: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    EXAMPLES.iter().filter(move |it| it.0 == subcommand).map(|&(_, purpose, line)| (purpose, line))
}

pub fn attach(rcx: Command) -> Command {
    let with_examples = |command: Command| {
        let shown =
            of(command.get_name()).map(|(purpose, line)| format!("\n  # {purpose}\n  {line}"));
        let shown: String = shown.collect();
        let earlier = command.get_after_help().map_or(String::new(), |it| format!("{it}\n\n"));
        command.after_help(format!("{earlier}Examples:{shown}"))
    };
    rcx.mut_subcommands(with_examples)
        .after_help("Start with `rcx run -n 4 PROGRAM`. `rcx COMMAND --help` has examples.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli;

    #[test]
    fn every_command_has_examples_and_accepts_them() {
        for command in cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            let name = command.get_name();
            assert!(of(name).next().is_some(), "{name} has no example");
            for (_, line) in of(name) {
                let words = shlex::split(line).unwrap().into_iter().map(Into::into);
                let words = crate::spec::expand(words, &cli::command()).unwrap();
                let matches = cli::command().try_get_matches_from(words);
                assert_eq!(matches.expect(line).subcommand_name(), Some(name));
            }
        }
    }
}
