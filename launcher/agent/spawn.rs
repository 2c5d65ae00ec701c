//! Spawns ranks for the agent.
//!
//! `std::process::Command` forks when it has work to do before the exec, and copying the agent's
//! page tables is a large part of starting a rank. So the child shares the agent's memory until its
//! exec, as with `posix_spawn`.

use std::cell::RefCell;
use std::convert::Infallible;
use std::ffi::{CString, OsString, c_char};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sched::{CloneFlags, CpuSet, clone, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, setpgid};

use super::program::Invocation;
use super::rank_env::RankEnv;
use super::slots::Slots;

const CHILD_STACK: usize = 64 << 10;
const SHELL: &str = "/bin/sh";
const ITSELF: Pid = Pid::from_raw(0);

/// For stdin, stdout and stderr. `None` is /dev/null.
pub type Streams = [Option<OwnedFd>; 3];

/// Spawns a rank, bound to `cpus` unless that is empty. The caller must reap it.
pub fn rank(
    program: &Invocation,
    env: &RankEnv,
    cpus: &[u32],
    streams: Streams,
) -> io::Result<Pid> {
    thread_local!(static SLOTS: RefCell<Option<Slots>> = const { RefCell::new(None) });

    SLOTS.with_borrow_mut(|slots| {
        let slots = match slots {
            Some(slots) => slots,
            none => none.insert(Slots::open()?),
        };
        let streams = streams.iter().map(|it| it.as_ref().map(AsRawFd::as_raw_fd)).zip(0..);
        let mut files = streams.chain(env.pmi_socket.map(|it| (Some(it), it)));
        let filled = files.try_for_each(|(file, number)| slots.put(file, number));
        let child = filled.and_then(|()| Child::new(program, env, slots, cpu_set(cpus)));
        let started = child.and_then(|child| start(program, child));
        slots.clear().and(started)
    })
}

fn start(program: &Invocation, mut child: Child<'_>) -> io::Result<Pid> {
    match child.start() {
        // As a shell does, run a text file that has no `#!` line with sh.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) && program.is_text() => {
            let script = [SHELL.into(), program.executable.clone().into()];
            child.executable = c_string(SHELL.into())?;
            child.arguments =
                Strings::new(script.into_iter().chain(program.arguments[1..].iter().cloned()))?;
            child.start()
        }
        started => started,
    }
}

fn cpu_set(cpus: &[u32]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    let fits = cpus.iter().all(|&cpu| set.set(cpu as usize).is_ok());
    (fits && !cpus.is_empty()).then_some(set)
}

/// All that the child needs, made beforehand since it must not allocate.
struct Child<'a> {
    executable: CString,
    arguments: Strings,
    environment: Strings,
    slots: &'a Slots,
    cpus: Option<CpuSet>,
}

/// A C array of C strings, which ends with a null pointer.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new(texts: impl Iterator<Item = OsString>) -> io::Result<Self> {
        let owners: Vec<CString> = texts.map(c_string).collect::<io::Result<_>>()?;
        let pointers = owners.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        Ok(Self { pointers, _owners: owners })
    }
}

fn c_string(text: OsString) -> io::Result<CString> {
    Ok(CString::new(text.into_encoded_bytes())?)
}

impl<'a> Child<'a> {
    fn new(
        program: &Invocation,
        env: &RankEnv,
        slots: &'a Slots,
        cpus: Option<CpuSet>,
    ) -> io::Result<Self> {
        let settings = env.iter().map(|(name, value)| [name.as_os_str(), value].join("=".as_ref()));
        Ok(Self {
            executable: c_string(program.executable.clone().into())?,
            arguments: Strings::new(program.arguments.iter().cloned())?,
            environment: Strings::new(settings)?,
            slots,
            cpus,
        })
    }

    fn start(&self) -> io::Result<Pid> {
        let mut failure = None;
        let child = Box::new(|| {
            failure = self.exec().err();
            1
        });
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | self.slots.clone_flags();
        // SAFETY: `CLONE_VFORK` suspends this thread until the child has called exec or exited.
        // Meanwhile the child makes only system calls, on its own stack, and the agent has no
        // signal handler that could run in it.
        let pid = unsafe { clone(child, &mut [0; CHILD_STACK], flags, Some(libc::SIGCHLD)) }?;
        failure.map_or(Ok(pid), |error| Err(error.into()))
    }

    fn exec(&self) -> nix::Result<Infallible> {
        // A new process group but no new session: with autogroups the kernel schedules each session
        // as a unit, and a rank's `sched_yield` would not yield to its peers.
        setpgid(ITSELF, ITSELF)?;
        // Ends the rank even if the agent and its reaper are killed together.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        self.slots.take_in_child()?;
        if let Some(cpus) = &self.cpus {
            // This fails only with --topology, if the host has none of the described CPUs.
            let _ = sched_setaffinity(ITSELF, cpus);
        }
        // Rust ignores SIGPIPE, and the rank would inherit that.
        //
        // SAFETY: the default action installs no handler.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        SigSet::empty().thread_set_mask()?;
        let (arguments, environment) = (&self.arguments.pointers, &self.environment.pointers);
        // SAFETY: the strings end in NUL and both arrays in a null pointer, and `self` keeps them
        // alive.
        unsafe { libc::execve(self.executable.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
        Err(Errno::last())
    }
}
