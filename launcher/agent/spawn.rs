//! Starts one rank.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::program::Invocation;
use crate::protocol::{Changes, RankStart};

/// The child leads a process group of its own. Whoever calls this reaps it.
pub fn rank(
    program: &Invocation,
    shared: &Changes,
    start: &RankStart,
    streams: [Stdio; 3],
) -> io::Result<Pid> {
    let mut command = Command::new(&program.executable);
    command.arg0(&program.arguments[0]).args(&program.arguments[1..]);
    for (name, value) in [shared, &program.environment, &start.environment].into_iter().flatten() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let [stdin, stdout, stderr] = streams;
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let cpus = cpu_set(&start.cpus);
    let agent = Pid::this().as_raw() as libc::c_ulong;
    // SAFETY: the closure makes only system calls, which are safe between fork and exec, and
    // PR_SET_PTRACER takes one integer.
    unsafe {
        command.pre_exec(move || {
            // Lets the agent's debugger take a stack where only ancestors may attach.
            libc::prctl(libc::PR_SET_PTRACER, agent);
            if let Some(cpus) = &cpus {
                // This fails only for a described topology, none of whose CPUs this host has.
                let _ = sched_setaffinity(Pid::from_raw(0), cpus);
            }
            Ok(())
        })
    };
    child(&mut command)
}

/// Starts any child of the agent.
pub fn child(command: &mut Command) -> io::Result<Pid> {
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // The last resort, for when the agent and its guardian are killed together.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        })
    };
    // A group but no session: the scheduler may treat each session as a unit, and then a rank that
    // yields would not yield to its peers.
    Ok(Pid::from_raw(command.process_group(0).spawn()?.id() as i32))
}

fn cpu_set(cpus: &[u32]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    let fits = cpus.iter().all(|&cpu| set.set(cpu as usize).is_ok());
    (fits && !cpus.is_empty()).then_some(set)
}
