//! The library through its C ABI, without the launcher.

mod api;
mod config_files;
mod faults;
mod network;
mod newest_nccl;
mod own_files;
mod profilers;
mod resources;

use std::process::Command;

use crate::support::{Finished, program, without_settings};

/// `tests/programs/library.c`, with its ranks dealt among `hosts` pretended hosts.
fn scenario(ranks: u32, hosts: u32, arguments: &[&str]) -> Command {
    let mut command = without_settings(program("library"));
    command.args(arguments).env("RANKS", ranks.to_string()).env("HOSTS", hosts.to_string());
    command
}

/// Asserts that ranks 0 to `ranks - 1` each reported `code`, with all of `texts` in its message.
#[track_caller]
fn assert_all_report(finished: &Finished, ranks: u32, code: i32, texts: &[&str]) {
    let lines = finished.sorted_lines();
    assert_eq!(lines.len(), ranks as usize, "{lines:#?}");
    for (rank, line) in lines.iter().enumerate() {
        assert!(line.starts_with(&format!("{rank}: {code} ")), "{lines:#?}");
        for text in texts {
            assert!(line.contains(text) && finished.stderr.contains(text), "{text:?}: {lines:#?}");
        }
    }
}
