//! The resource limits that rcx inherits: it names one that is in its way, and passes raised ones
//! on to the hosts.

use std::{fs, panic, process};

use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::{RLIM_INFINITY, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{self, Mode};

use super::error::{Error, Result, code};
use super::log;

/// Below these limits, in KiB, rcx would crash before it could say why.
const LEAST: [(Resource, &str, u64); 3] =
    [(RLIMIT_STACK, "-s", 512), (RLIMIT_DATA, "-d", 8 << 10), (RLIMIT_AS, "-v", 112 << 10)];

/// The limit on file locks is left out, since agents tag their processes with it.
#[rustfmt::skip]
const PASSED_ON: [Resource; 12] = [
    RLIMIT_AS, RLIMIT_CORE, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE,
    RLIMIT_NOFILE, RLIMIT_NPROC, RLIMIT_RTPRIO, RLIMIT_SIGPENDING, RLIMIT_STACK,
];

/// The C library's text for `EAGAIN`.
const NO_THREAD: &str = "Resource temporarily unavailable";
/// The errors that limits cause, with their remedies.
const REMEDIES: [(&str, &str); 4] = [
    (NO_THREAD, "Raise the limit on processes (ulimit -u), or on memory (ulimit -v, -d)."),
    ("File too large", "Raise the limit on the size of files (ulimit -f)."),
    ("Too many open files", "Raise the limit on open files (ulimit -Hn)."),
    ("Cannot allocate memory", "Free some memory, or raise its limit (ulimit -v, -d)."),
];

/// Makes limits show as errors and not as crashes. Call it before any thread starts.
pub fn guard() -> Result<()> {
    // Blocked and not ignored, which ranks would inherit. A write past the limit then fails as on a
    // full disk, and only the hard limit on processor time ends rcx.
    let _ = SigSet::from_iter([Signal::SIGXFSZ, Signal::SIGXCPU]).thread_block();
    // The standard library and tokio both panic if they cannot start a thread.
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let text = info.payload_as_str().unwrap_or_default();
        if text.contains("spawn") && text.contains(NO_THREAD) {
            log::say(Error::launch(format!("cannot start a thread: {NO_THREAD}")));
            process::exit(code::LAUNCH.into());
        }
        report_panic(info);
    }));
    if getrlimit(RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY) {
        // glibc would reserve 64 MiB of the address space for each thread's heap.
        //
        // SAFETY: this takes no pointers, and no other thread is allocating yet.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
    for (resource, flag, least) in LEAST {
        let found = getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft) >> 10;
        if found < least {
            return Err(Error::launch(format!(
                "ulimit {flag} is {found}, and rcx needs {least}\n\
                 Raise it, and set the ranks' limit in a script that they run."
            )));
        }
    }
    Ok(())
}

/// Adds the remedy to a message that quotes an error which a limit causes.
pub fn with_remedy(message: String) -> String {
    match REMEDIES.iter().find(|(error, _)| message.contains(error)) {
        Some((_, remedy)) if !message.contains("ulimit") => format!("{message}\n{remedy}"),
        _ => message,
    }
}

/// This process's soft limits, for [`raise_to`] on another host.
pub fn soft() -> Vec<u64> {
    PASSED_ON.map(|resource| getrlimit(resource).map_or(0, |(soft, _)| soft)).into()
}

/// Raises the soft limits as far as the hard ones allow, and lowers none.
pub fn raise_to(wanted: &[u64]) {
    for (resource, &wanted) in PASSED_ON.into_iter().zip(wanted) {
        if let Ok((soft, hard)) = getrlimit(resource) {
            let _ = setrlimit(resource, soft.max(wanted.min(hard)), hard);
        }
    }
}

/// This process's umask. The system call could read it only by changing it.
pub fn umask() -> u32 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|it| u32::from_str_radix(it.trim(), 8).ok()).unwrap_or(0)
}

/// Makes new files at least as private as `mask` does.
pub fn add_to_umask(mask: u32) {
    let mask = Mode::from_bits_truncate(mask);
    stat::umask(stat::umask(mask) | mask);
}
