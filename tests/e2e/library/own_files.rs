//! MSCCL files that the program or a plug-in chooses.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{REPOSITORY, Run, program, rcx, scratch, without_settings};

/// Rank 0's first chunk becomes rank 1's last, whose other chunks stay as they are.
const SHIFT: &str = r#"<algo name="shift" coll="custom" proto="Simple" nchannels="1" nchunksperloop="3" ngpus="2" inplace="0" outofplace="1">
<gpu id="0" i_chunks="3" o_chunks="3" s_chunks="0"><tb id="0" send="1" recv="-1" chan="0">
<step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/></tb></gpu>
<gpu id="1" i_chunks="3" o_chunks="3" s_chunks="0"><tb id="0" send="-1" recv="0" chan="0">
<step s="0" type="r" srcbuf="i" srcoff="0" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/></tb></gpu>
</algo>"#;

/// `tests/programs/own_files.c`, in a folder with a few files.
fn own_files(folder: &Path) -> Command {
    fs::write(folder.join("shift.xml"), SHIFT).unwrap();
    for (name, collective, ranks) in
        [("ring", "allreduce", "2"), ("tree", "allreduce", "2"), ("pairwise", "allreduce", "3")]
    {
        let file = folder.join(format!("{name}.xml"));
        if !file.exists() {
            rcx()
                .args(["algo", "gen", name, collective, "-n", ranks, "-o"])
                .arg(file)
                .finish()
                .success();
        }
    }
    let mut command = without_settings(program("own_files"));
    command.current_dir(folder).env("RCX_DEBUG", "info");
    command
}

#[test]
fn a_loaded_file_runs_at_any_count_and_averages_once() {
    let folder = scratch();
    let finished = own_files(folder.path()).args(["3", "4", "ring.xml"]).finish().success();
    assert_eq!(
        finished.says("uses MSCCL file ring.xml").stdout,
        "5000000 5000002 5000004\n".repeat(2)
    );
}

#[test]
fn a_custom_file_moves_whole_chunks_however_many_passes_they_take() {
    let folder = scratch();
    for chunk in [2, 100_001] {
        let finished = own_files(folder.path())
            .args([&(3 * chunk).to_string(), "0", "shift.xml"])
            .finish()
            .success();
        let numbers: Vec<i32> =
            finished.stdout.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let expected: Vec<i32> =
            std::iter::repeat_n(-1, 5 * chunk).chain((0..chunk as i32).map(|it| 2 * it)).collect();
        assert!(numbers == expected, "chunks of {chunk}");
    }
}

#[test]
fn a_file_that_does_not_suit_the_call_is_refused() {
    let folder = scratch();
    let cases: [(&[&str], _); 5] = [
        (&["4", "0", "shift.xml"], "the count must be a multiple of 3"),
        (&["3", "4", "shift.xml"], "takes only sum, prod, min and max"),
        (&["6", "0", "pairwise.xml"], "it is for 3 ranks, not 2"),
        (&["6", "0", "absent.xml"], "absent.xml"),
        (&["6", "0", "ring.xml", "tree.xml"], "its algorithm did not match"),
    ];
    for (arguments, message) in cases {
        own_files(folder.path()).args(arguments).finish().exits(1).says(message);
    }
}

#[test]
fn a_named_plug_in_chooses_or_declines() {
    let folder = scratch();
    let plug_in = folder.path().join("libmsccl-scheduler.so");
    let source = Path::new(REPOSITORY).join("tests/programs/own_files.c");
    let flags = ["cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-DPLUG_IN", "-o"];
    rcx().args(flags).args([&plug_in, &source]).finish().success();
    let run = |count: &str, file: &str| {
        let mut command = own_files(folder.path());
        command.args([count, "2"]).env("MSCCL_SCHEDULER", &plug_in).env("FILE_FOR_PLUG_IN", file);
        command
    };

    let asked = |rank| format!("asked: function 2, count 6, op 2, rank {rank} of 2\n");
    let moved = "-1 -1 -1 -1 -1 -1\n-1 -1 -1 -1 0 2\n";
    let finished = run("6", "shift.xml").finish().success();
    assert_eq!(finished.stdout, format!("init\n{}{}{moved}teardown\n", asked(0), asked(1)));
    run("6", "tree.xml").finish().success().says("uses MSCCL file tree.xml");
    run("2", "tree.xml").finish().success().says("uses one-shot");

    let largest = "10000000\n10000000\n";
    assert_eq!(run("1", "").env("RCCL_MSCCL_ENABLE", "0").finish().success().stdout, largest);
    let mut unnamed = run("1", "");
    unnamed.env_remove("MSCCL_SCHEDULER").env("LD_LIBRARY_PATH", folder.path());
    assert_eq!(unnamed.finish().success().stdout, largest);
    run("1", "")
        .env("MSCCL_SCHEDULER", "/no/such.so")
        .finish()
        .exits(1)
        .says("MSCCL_SCHEDULER: /no/such.so");
}
