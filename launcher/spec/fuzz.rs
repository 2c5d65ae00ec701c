//! Nothing that a user types or saves makes a parser panic, hang or take much memory.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;

use rcx_fuzz::{fuzz, fuzz_text};

use super::{Timeout, expand, hostlist};
use crate::cli;

/// Reads the command line of `rcx run`, and starts nothing.
fn accepts(arguments: impl IntoIterator<Item = OsString>, rcx: &mut clap::Command) -> bool {
    let words = ["rcx".into(), "run".into()].into_iter().chain(arguments);
    expand(words, rcx).is_ok_and(|words| rcx.try_get_matches_from_mut(words).is_ok())
}

#[test]
fn host_lists() {
    let examples = [
        include_str!("../../configs/hosts.txt"),
        "a slots=2 max_slots=4 port=2222 user=me\r\nb:4 # rack 1\r\n\"c\",8\r\n",
        "n[01-03,7]:2,r[0-1]b[0-3]",
        "ssh://me@[fd00::1]:22\nfe80::1%eth0 2\n[::1]:4\n",
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz(1500, &examples, |bytes| {
        fs::write(&file, bytes).unwrap();
        hostlist::from_file(file.path()).is_ok()
    });
}

#[test]
fn job_files() {
    let examples = [
        include_str!("../../configs/local.yaml"),
        include_str!("../../configs/pytorch.yaml"),
        "x-all: &all {A: 1, B: no}\nenv: {<<: *all, C: 010}\nhosts: [a:2, 'b[1-3]']\ntag: true\n\
         ports: 5000-5100\nshow_ranks: 0-3,7\nstall_timeout: 2m\ncommand: |\n  ./train --rate 3.10\n",
        "---\nranks: 4\nhosts:\n  - a slots=2\nenv:\n  - A=1\ncommand:\n  - train.py\n  - \"a b\"\n",
    ];
    let (file, mut rcx) = (tempfile::NamedTempFile::with_suffix(".yaml").unwrap(), cli::command());
    fuzz(1000, &examples, |bytes| {
        fs::write(&file, bytes).unwrap();
        accepts([file.path().into()], &mut rcx)
    });
}

#[test]
fn command_lines_in_every_launchers_spelling() {
    let examples = [
        "-n4 --hosts=a:2,b:2 -x A=1 --timeout 1h30m --ports 5000-5100 --show-ranks 0-3,7 ./train",
        "-np 2 -H a,b --map-by ppr:2:node --bind-to core ./one : -np 2 ./two",
        "-ppn 2 -genv A 1 -wdir there ./train",
        "--nproc_per_node=8 --nnodes 1 --max-restarts 3 -m package.train --rate 1",
    ];
    let mut rcx = cli::command();
    fuzz(1500, &examples, |bytes| {
        let words = bytes.split(|&it| it == b' ').take(100);
        accepts(words.map(|it| OsString::from_vec(it.into())), &mut rcx)
    });
}

#[test]
fn time_limits_and_slurms_task_counts() {
    fuzz_text(3000, &["1h30m", "0.5", "500ms", "off", "2(x3),1"], |text| {
        text.parse::<Timeout>().map(|it| it.to_string()).is_ok()
            | super::allocation::task_counts(text).is_ok()
    });
}
