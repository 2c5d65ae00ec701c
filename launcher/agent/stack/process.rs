//! Reads one process's stack, from its Python frames and its native ones.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::{fs, io};

use nix::unistd::Pid;
use proc_maps::MapRange;

use super::binary::Binaries;
use super::caution::Caution;
use super::native::{self, Call};
use super::python::{self, Interpreters, Thread};
use super::{calls, registers};
use crate::base::os;
use crate::protocol::{Frame, Stack, Worker};

/// Keeps what it has parsed, since a host's ranks have the same binaries.
#[derive(Default)]
pub struct Reader {
    binaries: Binaries,
    interpreters: Interpreters,
}

pub struct Reading {
    pub stack: Stack,
    /// A hash of the main thread's place and variables. It is `None` if they could not be read, or
    /// the thread computes where no change would show.
    pub fingerprint: Option<u64>,
    /// The fingerprint covers all of the thread's own state, so a loop's next turn changes it.
    pub is_exact: bool,
}

impl Reader {
    pub fn read(&mut self, pid: Pid, caution: &mut Caution) -> Reading {
        self.try_read(pid, caution).unwrap_or_else(|error| Reading {
            stack: Stack::unreadable(explain(pid, &error)),
            fingerprint: None,
            is_exact: false,
        })
    }

    /// The main thread's frames alone.
    pub fn frames(&mut self, pid: Pid, caution: &mut Caution) -> Vec<Frame> {
        let maps = proc_maps::get_process_maps(pid.as_raw()).unwrap_or_default();
        match self.interpreters.threads(pid, &maps, &mut self.binaries) {
            Some(Ok(threads)) => threads.into_iter().next().map(|it| it.frames).unwrap_or_default(),
            _ => self.native(pid, &maps, caution).map(|it| it.stack.frames).unwrap_or_default(),
        }
    }

    fn try_read(&mut self, pid: Pid, caution: &mut Caution) -> io::Result<Reading> {
        let maps = proc_maps::get_process_maps(pid.as_raw())?;
        match self.interpreters.threads(pid, &maps, &mut self.binaries) {
            Some(Ok(threads)) if threads.first().is_some_and(|it| !it.frames.is_empty()) => {
                Ok(self.python(pid, &maps, threads, caution))
            }
            Some(Err(why)) => {
                let mut reading = self.native(pid, &maps, caution)?;
                reading.stack.problem = Some(format!("its Python frames cannot be read: {why}"));
                // Python's variables are not on the native stack.
                reading.is_exact = false;
                Ok(reading)
            }
            _ => self.native(pid, &maps, caution),
        }
    }

    fn python(
        &mut self,
        pid: Pid,
        maps: &[MapRange],
        mut threads: Vec<Thread>,
        caution: &mut Caution,
    ) -> Reading {
        let Thread { frames, variables } = threads.remove(0);
        let is_running = registers::switches(pid).is_none();
        let sample = native::sample(pid, maps, &mut self.binaries, false, caution);
        let interpreter = python::interpreter(maps);
        let is_outside = |call: &&Call| Some(call.binary.path.as_path()) != interpreter;
        let inner = sample.iter().flat_map(|it| &it.calls).take_while(is_outside);
        // From the outside in, and no further than needed: a framework has so many symbols that
        // each name takes a while to find.
        let (mut native, mut entry) = (Vec::new(), None);
        for frame in inner.collect::<Vec<&Call>>().iter().rev().flat_map(|it| it.frames(false)) {
            native.insert(0, frame);
            entry = calls::native_entry(&native[..1]).map(|_| calls::name(&native[0]));
            if entry.is_some() {
                break;
            }
        }
        let waits_in = calls::python_call(&frames).or(entry);
        let own: Vec<&Frame> = frames.iter().filter(|it| it.in_program).collect();
        let fingerprint = match &waits_in {
            // The library's own frames change while it polls.
            Some(call) => Some(hash((own, variables, call))),
            None if is_running && (sample.is_err() || !native.is_empty()) => None,
            None => Some(hash((&frames, variables))),
        };
        let others = threads.into_iter().filter(|it| Frame::own(&it.frames).is_some());
        let workers = others.map(|it| Worker { is_thread: true, frames: it.frames }).collect();
        let stack = Stack { frames, native, waits_in, workers, ..Stack::default() };
        Reading { stack, fingerprint, is_exact: false }
    }

    fn native(
        &mut self,
        pid: Pid,
        maps: &[MapRange],
        caution: &mut Caution,
    ) -> io::Result<Reading> {
        let sample = native::sample(pid, maps, &mut self.binaries, true, caution)?;
        let program = fs::read_link(format!("/proc/{pid}/exe"))?;
        let is_program = |call: &Call| {
            call.binary.path == program && python::interpreter(maps) != Some(&program)
        };
        let mut frames: Vec<(Frame, &Call)> = Vec::new();
        for call in &sample.calls {
            frames.extend(call.frames(is_program(call)).into_iter().map(|frame| (frame, call)));
        }
        // What calls `main` says nothing about the program.
        let main = frames.iter().rposition(|(frame, _)| frame.function == "main");
        frames.truncate(main.map_or(frames.len(), |index| index + 1));
        let (mut frames, mut calls): (Vec<Frame>, Vec<&Call>) = frames.into_iter().unzip();
        // A rank that spins in a library is at another of its frames each time.
        let entry = calls::native_entry(&frames);
        frames.drain(..entry.unwrap_or(0));
        calls.drain(..entry.unwrap_or(0));
        let mut waits_in = None;
        if let Some(frame) = frames.first_mut().filter(|_| entry.is_some()) {
            frame.function = calls::name(frame);
            (frame.in_program, frame.line) = (false, None);
            waits_in = Some(frame.function.clone());
        }
        let own = frames.iter().position(|it| it.in_program);
        let caller = entry.map(|_| 1).or(own).and_then(|index| calls.get(index));
        let fingerprint = caller.map(|call| hash(sample.state_of(call)));
        let problem = frames.is_empty().then(|| "its binaries cannot be opened".into());
        let stack = Stack { frames, waits_in, problem, ..Stack::default() };
        Ok(Reading { stack, fingerprint, is_exact: true })
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn explain(pid: Pid, error: &io::Error) -> String {
    let scope = os::keyed_number("/proc/sys/kernel/yama/ptrace_scope", "").unwrap_or(0);
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::ESRCH) => "it has exited".into(),
        Some(libc::EPERM | libc::EACCES) => match registers::tracer(pid) {
            _ if scope > 1 => {
                format!(
                    "its host forbids that with kernel.yama.ptrace_scope = {scope}; 1 allows it"
                )
            }
            Some(debugger) => format!("a debugger (pid {debugger}) is attached to it"),
            None => "it is another user's or not dumpable, or its container forbids ptrace".into(),
        },
        _ => os::reason(error),
    }
}
