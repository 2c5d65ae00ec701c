//! `rcx run --runtime`, with a program that is linked to libnccl.so.2.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, thread};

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
        cc.arg(format!("-I{REPOSITORY}/runtime/capi/include"));
        cc.arg(format!("{REPOSITORY}/tests/programs/vendor_job.c"));
        // As PyTorch is linked, so that LD_LIBRARY_PATH cannot replace the library.
        cc.args(["-L.", "-l:libnccl.so.2", "-ldl", "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]);
        cc.finish().success();
    }
    folder
});

/// librcx without a soname, and deaf to its agent. All that rcx learns then comes from watching.
pub fn vendors_library() -> Vec<u8> {
    let flags = rcx().args(["cc", "--show"]).finish().success().stdout;
    let folder = flags.split_whitespace().find_map(|flag| flag.strip_prefix("-L")).unwrap();
    let mut bytes = fs::read(Path::new(folder).join("librcx.so")).unwrap();
    for (old, new) in [("librcx.so\0", "libncl.so\0"), ("RCX_AGENT", "RCX_OTHER")] {
        let places: Vec<usize> = memchr::memmem::find_iter(&bytes, old).collect();
        places.into_iter().for_each(|at| bytes[at..][..new.len()].copy_from_slice(new.as_bytes()));
    }
    bytes
}

/// See tests/programs/vendor_job.c.
fn job(flags: &str, mode: &str) -> Finished {
    let (meeting, mut command) = (scratch(), rcx());
    command.args(["run", "-x", "PATH=/nowhere"]).args(flags.split_whitespace());
    command.arg(BUILT.join("job")).arg(mode).arg(meeting.path()).finish()
}

/// The jobs mostly sleep, so they run side by side.
fn for_each<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(|| check(case))));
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
fn a_preloaded_program_that_selects_no_gpu_gets_the_first() {
    let driver = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    let build = Path::new(REPOSITORY).join("tests/gpu/stand-in/build");
    Command::new(build).arg(&driver).finish().success();
    let flags = format!("--runtime rcx -n 1 -x LD_LIBRARY_PATH={}", driver.display());
    assert_eq!(job(&flags, "device").success().stdout, "device 0\n");
}

#[test]
fn calls_that_never_ran_raise_no_alarm() {
    let found = job("--runtime watch -n 4 --stall-timeout 1m", "idle-calls").success();
    assert_eq!(found.stdout, "sum 10\n");
    assert!(!found.stderr.contains("warning"), "{}", found.stderr);
}

#[test]
fn the_rank_that_holds_a_job_up_is_named_with_the_first_call_that_it_missed() {
    let cases = [
        ("rcx -n 2", "hang", "never entered allreduce 2 (100 f32, sum); rank 0 has waited"),
        ("watch -n 3", "hang", "never entered allreduce 2 (100 f32, sum); ranks 0,2 have waited"),
        ("watch -n 2", "init", "never entered init"),
        ("watch -n 2", "split", "never entered split 1"),
        ("watch -n 4", "background", "never entered allreduce 1 (16 f32, sum); rank 3 has waited"),
        ("watch -n 2", "no-send", "does not take part in message 1 (2 f32)"),
    ];
    for_each(cases, |(flags, mode, fault)| {
        let found = job(&format!("--stall-timeout 3s --runtime {flags}"), mode);
        found.exits(124).says("stall: rank 1 on ").says(fault);
    });
}

#[test]
fn a_watched_mismatch_names_the_odd_call_however_it_shows() {
    let (odd, usual) = ("called allreduce 2 (4094 f32, sum)", "called allreduce 2 (4096 f32, sum)");
    let cases = [
        ("mismatch", odd, usual),
        ("old-mismatch", odd, usual),
        ("quiet-mismatch", odd, usual),
        ("long-send", "sent message 1 (3 f32)", "expected message 1 (2 f32)"),
    ];
    for_each(cases, |(mode, odd, usual)| {
        let found = job("--runtime watch -n 3 --stall-timeout 9s", mode).exits(124);
        // The stand-in says its own piece too.
        let report = found.stderr.lines().find(|it| it.contains("mismatched calls")).unwrap();
        let side = report.split(", but ").find(|side| side.contains("rank 1 on ")).unwrap();
        assert!(side.contains(odd) && report.contains(usual), "{report}");
    });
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
