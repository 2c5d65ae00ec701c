//! Copies a main thread's registers and stack memory, disturbing it as little as possible.
//!
//! For a thread that is blocked, /proc gives the stack pointer and the program counter. All other
//! registers need a stop through ptrace, which lasts only for the copy.

use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use nix::errno::Errno;
use nix::unistd::Pid;
use proc_maps::MapRange;
use remoteprocess::ProcessMemory;

use super::caution::Caution;
use crate::agent::descendants::Process;
use crate::base::os;

const MOST_STACK: u64 = 1 << 20;
/// A function may keep values this far below the stack pointer.
const RED_ZONE: u64 = 128;
const TIME_TO_STOP: Duration = Duration::from_secs(1);
const TIME_TO_SLEEP_AGAIN: Duration = Duration::from_millis(50);

/// The system calls that the kernel resumes after a stop, unnoticed. Others fail with EINTR, as
/// `epoll_wait` does, or return early, as a long `write` to a pipe does.
const RESUMED: &[i64] = &[
    libc::SYS_futex,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_restart_syscall,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_rt_sigsuspend,
    libc::SYS_wait4,
    libc::SYS_waitid,
    libc::SYS_flock,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_pause,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
];

/// The processor's registers, by their DWARF numbers.
#[cfg(target_arch = "x86_64")]
pub mod cpu {
    pub const STACK_POINTER: usize = 7;
    pub const RETURN_ADDRESS: usize = 16;
    /// Those that a call preserves.
    pub const PRESERVED: &[usize] = &[3, 6, 12, 13, 14, 15];

    /// The general registers, and the program counter.
    pub(super) fn numbered(r: &libc::user_regs_struct) -> (Vec<u64>, u64) {
        let low = [r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp];
        ([low, [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15]].concat(), r.rip)
    }
}

#[cfg(target_arch = "aarch64")]
pub mod cpu {
    pub const STACK_POINTER: usize = 31;
    pub const RETURN_ADDRESS: usize = 30;
    pub const PRESERVED: &[usize] = &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29];

    pub(super) fn numbered(r: &libc::user_regs_struct) -> (Vec<u64>, u64) {
        ([&r.regs[..], &[r.sp]].concat(), r.pc)
    }
}

/// By DWARF number. `None` where the value is not known.
pub type Registers = [Option<u64>; 32];

/// A thread at one moment.
pub struct Snapshot {
    pub program_counter: u64,
    pub registers: Registers,
    /// The address of `stack`'s first byte.
    start: u64,
    stack: Vec<u8>,
}

impl Snapshot {
    fn new(pid: Pid, maps: &[MapRange], registers: Registers, at: u64) -> io::Result<Self> {
        let pointer = registers[cpu::STACK_POINTER].unwrap_or(0);
        let bounds = |it: &MapRange| (it.start() as u64, (it.start() + it.size()) as u64);
        let (low, high) = (maps.iter().map(bounds).find(|it| (it.0..it.1).contains(&pointer)))
            .ok_or_else(|| io::Error::other("its stack is not in its memory map"))?;
        let start = low.max(pointer.saturating_sub(RED_ZONE));
        let stack = copy(pid, start as usize, (high - start).min(MOST_STACK) as usize)?;
        Ok(Self { program_counter: at, registers, start, stack })
    }

    /// The stack's bytes from `address` up, which hold the callers' frames.
    pub fn above(&self, address: u64) -> &[u8] {
        let offset = address.checked_sub(self.start);
        offset.and_then(|it| self.stack.get(it as usize..)).unwrap_or_default()
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.above(address).first_chunk().copied().map(u64::from_ne_bytes)
    }
}

pub fn copy(pid: Pid, address: usize, length: usize) -> io::Result<Vec<u8>> {
    let process = remoteprocess::Process { pid: pid.as_raw() };
    process.copy(address, length).map_err(|error| match error {
        remoteprocess::Error::IOError(error) => error,
        other => io::Error::other(other.to_string()),
    })
}

/// A thread that is not running, as /proc shows it.
pub struct Blocked {
    /// The system call's number, or -1 outside one.
    call: i64,
    stack_pointer: u64,
    program_counter: u64,
}

impl Blocked {
    /// Fails where Yama forbids inspection. [`Self::read`] would take such a thread for a running one.
    pub fn check_access(pid: Pid) -> io::Result<()> {
        let error = fs::read(format!("/proc/{pid}/syscall")).err();
        error.filter(|it| it.kind() == io::ErrorKind::PermissionDenied).map_or(Ok(()), Err)
    }

    pub fn read(pid: Pid) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
        let words: Vec<&str> = text.split_whitespace().collect();
        let [call, .., stack_pointer, program_counter] = words[..] else { return None };
        let address = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        Some(Self {
            call: call.parse().ok()?,
            stack_pointer: address(stack_pointer)?,
            program_counter: address(program_counter)?,
        })
    }

    /// Whether the program cannot notice a stop.
    pub fn may_stop(&self, pid: Pid) -> bool {
        Process::read(pid)
            .is_some_and(|it| it.state == 'T' || it.state == 'S' && RESUMED.contains(&self.call))
    }

    pub fn snapshot(&self, pid: Pid, maps: &[MapRange]) -> io::Result<Snapshot> {
        let mut registers = Registers::default();
        registers[cpu::STACK_POINTER] = Some(self.stack_pointer);
        Snapshot::new(pid, maps, registers, self.program_counter)
    }
}

pub fn waits_for_child(pid: Pid) -> bool {
    Blocked::read(pid).is_some_and(|it| [libc::SYS_wait4, libc::SYS_waitid].contains(&it.call))
}

/// How often a blocked main thread has left the processor, or `None` while it runs. A thread whose
/// count has not changed has not run.
pub fn switches(pid: Pid) -> Option<u64> {
    Blocked::read(pid)?;
    os::keyed_number(format!("/proc/{pid}/status"), "voluntary_ctxt_switches:")
}

/// The thread that is attached to the process with ptrace.
pub fn tracer(pid: Pid) -> Option<u64> {
    os::keyed_number(format!("/proc/{pid}/status"), "TracerPid:").filter(|&it| it != 0)
}

/// Whether a signal or a debugger holds the process, as opposed to this agent for a moment.
pub fn is_stopped_by_another(process: &Process) -> bool {
    let is_foreign = |thread: u64| {
        // Asked again, since one of our threads may have just detached and exited.
        fs::metadata(format!("/proc/self/task/{thread}")).is_err()
            && tracer(process.pid) == Some(thread)
    };
    process.state == 'T' || process.state == 't' && tracer(process.pid).is_some_and(is_foreign)
}

/// Gives a thread that polls the time to reach its next sleep.
pub fn wait_until_blocked(pid: Pid) -> Option<Blocked> {
    poll(TIME_TO_SLEEP_AGAIN, || Blocked::read(pid))
}

/// Stops the thread for the copy, if `caution` allows that.
pub fn stopped_snapshot(
    pid: Pid,
    maps: &[MapRange],
    caution: &mut Caution,
) -> io::Result<Snapshot> {
    let was_blocked = Blocked::read(pid).is_some();
    // When a thread exits, the kernel releases what it traces. So with a thread of its own no
    // error, panic or late stop can leave the rank stopped.
    let snapshot = thread::scope(|scope| {
        let tracer = thread::Builder::new().spawn_scoped(scope, || trace(pid, maps, caution))?;
        tracer.join().unwrap_or_else(|_| Err(io::Error::other("its memory could not be parsed")))
    });
    // So that the caller's next `switches` includes those of this stop.
    if was_blocked {
        wait_until_blocked(pid);
    }
    snapshot
}

fn trace(pid: Pid, maps: &[MapRange], caution: &mut Caution) -> io::Result<Snapshot> {
    let order = |request, value: usize| {
        // SAFETY: the requests that this is used for take a number and no pointer.
        Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), 0_usize, value) })
    };
    // Asked late, since the thread may have gone on to another call, but before attaching, since a
    // signal that comes after that is lost unless it is passed on below.
    if !caution.allows_stop(pid) {
        return Err(io::Error::other("it keeps making system calls, which a stop could cut short"));
    }
    // Unlike PTRACE_ATTACH, these send no SIGSTOP that could stay pending.
    order(libc::PTRACE_SEIZE, 0)?;
    order(libc::PTRACE_INTERRUPT, 0)?;
    // The agent's loop takes all results of `waitpid`, so this asks until the thread has stopped.
    let stop = poll(TIME_TO_STOP, || {
        // SAFETY: `siginfo_t` is plain data, for which zeros are valid.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        // SAFETY: the kernel writes one `siginfo_t` to `info`.
        let result =
            unsafe { libc::ptrace(libc::PTRACE_GETSIGINFO, pid.as_raw(), 0_usize, &raw mut info) };
        (result == 0).then_some(info)
    });
    let stop = stop.ok_or_else(|| io::Error::other("it is busy in the kernel"))?;
    let snapshot = read_registers(pid).and_then(|(values, program_counter)| {
        let registers = std::array::from_fn(|number| values.get(number).copied());
        Snapshot::new(pid, maps, registers, program_counter)
    });
    caution.note_stop(pid);
    // A signal may have stopped the thread first, and it must still get that.
    let signal = if stop.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { stop.si_signo };
    order(libc::PTRACE_DETACH, signal as usize)?;
    snapshot
}

fn read_registers(pid: Pid) -> io::Result<(Vec<u64>, u64)> {
    // SAFETY: the struct holds only integers, for which zeros are valid.
    let mut registers: libc::user_regs_struct = unsafe { mem::zeroed() };
    let mut buffer =
        libc::iovec { iov_base: (&raw mut registers).cast(), iov_len: size_of_val(&registers) };
    let (request, set) = (libc::PTRACE_GETREGSET, libc::NT_PRSTATUS as usize);
    // SAFETY: the kernel writes at most `iov_len` bytes to `registers`, which outlives the call.
    Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), set, &raw mut buffer) })?;
    Ok(cpu::numbered(&registers))
}

fn poll<T>(limit: Duration, mut ready: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match ready() {
            None if start.elapsed() < limit => {
                thread::sleep(Duration::from_micros(20) + start.elapsed() / 4)
            }
            result => return result,
        }
    }
}
