//! `rcx run --runtime`, with a program that is linked to libnccl.so.2.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Finished, REPOSITORY, Run, rcx, scratch};

/// Holds the program, both as `job` and as a module, and the stand-in for the vendor's library.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("vendor");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libnccl.so.2"), vendors_library()).unwrap();
    fs::copy(folder.join("libnccl.so.2"), folder.join("libncl.so")).unwrap();
    for output in [&["-o", "job"][..], &["-o", "job.so", "-shared"]] {
        let mut cc = Command::new("cc");
        cc.current_dir(&folder).args(["-Wall", "-Wextra", "-Werror", "-fPIC"]).args(output);
        cc.arg(format!("-I{REPOSITORY}/runtime/include"));
        cc.arg(format!("{REPOSITORY}/tests/programs/vendor_job.c"));
        // As PyTorch is linked, so that LD_LIBRARY_PATH cannot replace the library.
        cc.args(["-L.", "-l:libnccl.so.2", "-ldl", "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]);
        cc.finish().success();
    }
    folder
});

/// librcx without a soname, and deaf to its agent. All that rcx learns then comes from watching.
fn vendors_library() -> Vec<u8> {
    let flags = rcx().args(["cc", "--show"]).finish().success().stdout;
    let folder = flags.split_whitespace().find_map(|flag| flag.strip_prefix("-L")).unwrap();
    let mut bytes = fs::read(Path::new(folder).join("librcx.so")).unwrap();
    for (old, new) in [("librcx.so\0", "libncl.so\0"), ("RCX_AGENT", "RCX_OTHER")] {
        let places: Vec<usize> = memchr::memmem::find_iter(&bytes, old).collect();
        places.into_iter().for_each(|at| bytes[at..][..new.len()].copy_from_slice(new.as_bytes()));
    }
    bytes
}

/// See tests/programs/vendor_job.c. With no debugger on its path, a stall ends without a stack.
fn job(flags: &str, mode: &str) -> Finished {
    let (meeting, mut command) = (scratch(), rcx());
    command.args(["run", "-x", "PATH=/nowhere"]).args(flags.split_whitespace());
    command.arg(BUILT.join("job")).arg(mode).arg(meeting.path()).finish()
}

fn stall(ranks: u32, mode: &str) -> Finished {
    job(&format!("--runtime watch -n {ranks} --stall-timeout 1s"), mode).exits(124)
}

#[test]
fn runtime_rcx_replaces_the_library_whether_it_is_linked_or_opened() {
    let found = job("--runtime rcx -n 3", "libraries").success();
    assert_eq!(found.stdout, "linked librcx.so\nnccl librcx.so\nrccl librcx.so\nsum 6\n");
    for runtime in ["auto", "watch"] {
        let found = job(&format!("--runtime {runtime} -n 1"), "libraries").success();
        assert!(found.stdout.starts_with("linked libncl.so\n"), "{}", found.stdout);
    }
}

#[test]
fn the_users_own_preloads_stay_and_a_job_without_calls_gets_a_warning() {
    let mut command = rcx();
    command.args(["run", "-n", "1", "--runtime", "watch", "-x", "LD_PRELOAD=libm.so.6"]);
    let job = command.args(["printenv", "LD_PRELOAD"]).finish().success().says("had no effect");
    assert!(job.stdout.ends_with("/librcx-watch.so:libm.so.6\n"), "{}", job.stdout);
}

#[test]
fn a_straggler_is_named_under_runtime_rcx_and_unseen_without_any() {
    job("--runtime rcx -n 3 --stall-timeout 1s", "hang").exits(124).says("stall: rank 1 on ");
    let found = job("--runtime auto -n 2 --stall-timeout 1s", "none").success();
    found.says("add --runtime watch");
}

#[test]
fn calls_that_never_ran_raise_no_alarm() {
    let found = job("--runtime watch -n 4 --stall-timeout 1m", "idle-calls").success();
    assert_eq!(found.stdout, "sum 10\n");
    assert!(!found.stderr.contains("warning"), "{}", found.stderr);
}

#[test]
fn a_watched_straggler_is_named_with_the_first_call_that_it_missed() {
    stall(3, "hang")
        .says("stall: rank 1 on ")
        .says("never entered allreduce 2 (100 f32, sum); ranks 0,2 have waited");
}

#[test]
fn watched_waits_are_found_in_init_and_splits() {
    stall(2, "init").says("stall: rank 1 on ").says("never entered init");
    stall(2, "split").says("stall: rank 1 on ").says("never entered split 1");
}

#[test]
fn watched_waits_are_found_in_subgroups_and_messages() {
    stall(4, "background").says("never entered allreduce 1 (16 f32, sum); rank 3 has waited");
    stall(2, "no-send").says("stall: rank 1 on ").says("does not take part in message 1 (2 f32)");
}

#[test]
fn a_watched_mismatch_names_the_odd_rank_however_it_shows() {
    for mode in ["mismatch", "old-mismatch", "quiet-mismatch"] {
        let found = job("--runtime watch -n 3 --stall-timeout 5s", mode)
            .exits(124)
            .says("rcx: mismatched calls: ");
        // The stand-in says its own piece too.
        let report = found.stderr.lines().find(|it| it.contains("mismatched calls")).unwrap();
        let odd = report.split(", but ").find(|side| side.contains("rank 1 on ")).unwrap();
        assert!(odd.contains("called allreduce 2 (4094 f32, sum)"), "{report}");
        assert!(report.contains("called allreduce 2 (4096 f32, sum)"), "{report}");
    }
}

#[test]
fn a_watched_message_of_the_wrong_length_is_named() {
    job("--runtime watch -n 2 --stall-timeout 5s", "long-send")
        .exits(124)
        .says("sent message 1 (3 f32), but rank 0 on ");
}

#[test]
fn a_rank_that_its_own_watchdog_ends_is_not_left_as_the_only_suspect() {
    job("--runtime watch -n 2 --stall-timeout 9s", "watchdog")
        .exits(128 + libc::SIGALRM)
        .says("it was waiting at the time: rank 1 on ");
}

#[test]
fn a_library_that_python_has_loaded_privately_is_watched_too() {
    let script = "import ctypes, sys
words = [word.encode() for word in sys.argv[1:]]
sys.exit(ctypes.CDLL(sys.argv[1]).main(3, (ctypes.c_char_p * 3)(*words)))";
    let (meeting, mut command) = (scratch(), rcx());
    command.args(["run", "--runtime", "watch", "-n", "2", "/usr/bin/python3", "-c", script]);
    command.arg(BUILT.join("job.so")).arg("quiet-mismatch").arg(meeting.path());
    command.finish().exits(124).says("rcx: mismatched calls: rank 0 on ");
}
