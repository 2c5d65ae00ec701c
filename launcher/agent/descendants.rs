//! Finds, signals and reaps every process below this one. The agent and its reaper both use it.
//!
//! Both are subreapers, so whatever a rank starts stays their descendant, even if it changes its
//! session or its parent dies.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

/// A process that survives SIGKILL for this long is stuck in the kernel, and is left behind.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(4);

/// What /proc said of a process.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    /// As `ps` shows it.
    pub state: char,
    /// Minor and major page faults.
    pub faults: u64,
    /// Its processor time outside the kernel.
    pub user_ticks: u64,
    pub system_ticks: u64,
    pub parent: Pid,
    /// It has exited with an error or been killed, though the kernel may still be closing its files.
    pub has_failed: bool,
    /// The start time. With the pid, it identifies a process even after the pid has been reused.
    born: u64,
}

impl Process {
    pub fn read(pid: Pid) -> Option<Self> {
        Self::from_stat(format!("/proc/{pid}/stat").as_ref())
    }

    /// Reads a process's or a thread's `stat` file.
    pub fn from_stat(file: &Path) -> Option<Self> {
        let stat = fs::read(file).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let is_exiting = fields.get(6)?.parse::<u32>().ok()? & libc::PF_EXITING as u32 != 0;
        Some(Self {
            pid: Pid::from_raw(pid.parse().ok()?),
            state: rest.chars().next()?,
            name: name.to_owned(),
            faults: fields.get(7)?.parse::<u64>().ok()? + fields.get(9)?.parse::<u64>().ok()?,
            user_ticks: fields.get(11)?.parse().ok()?,
            system_ticks: fields.get(12)?.parse().ok()?,
            parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
            has_failed: is_exiting && fields.get(49).is_some_and(|status| status.trim() != "0"),
            born: fields.get(19)?.parse().ok()?,
        })
    }

    pub fn age(&self) -> Option<Duration> {
        // /proc counts in hundredths of a second since the boot.
        let now = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
        Some(now.saturating_sub(Duration::from_millis(self.born * 10)))
    }

    /// Does nothing if the pid now belongs to another process.
    pub fn signal(&self, signal: Signal) {
        // SAFETY: `pidfd_open` takes no pointers.
        let opened = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) });
        // SAFETY: the descriptor is new, so nothing else owns it.
        let handle = opened.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor as i32) });
        if Self::read(self.pid).is_none_or(|now| now.born != self.born) {
            return;
        }
        let sent = handle.and_then(|handle| {
            let (descriptor, no_info) = (handle.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
            // SAFETY: `handle` keeps the descriptor open, and the call accepts a null `siginfo`.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_pidfd_send_signal, descriptor, signal, no_info, 0)
            })
        });
        // Old kernels and some containers have no pidfd.
        if sent.is_err_and(|error| error != Errno::ESRCH) {
            let _ = kill(self.pid, signal);
        }
    }
}

/// Processes by their parent.
pub struct Tree(HashMap<Pid, Vec<Process>>);

impl Tree {
    /// This process's descendants. The cost does not depend on what else the host runs.
    pub fn read() -> Self {
        // A kernel without CONFIG_PROC_CHILDREN lacks this file.
        if !Path::new("/proc/thread-self/children").exists() {
            return Self::of_host();
        }
        let (mut tree, mut unread) = (HashMap::new(), vec![Pid::this()]);
        while let Some(parent) = unread.pop() {
            let children = children(parent);
            unread.extend(children.iter().map(|it| it.pid));
            tree.insert(parent, children);
        }
        Self(tree)
    }

    pub fn of_host() -> Self {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
        for process in pids.map(Pid::from_raw).filter_map(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
        Self(children)
    }

    /// Removes the descendants of `ancestor` from the tree and returns them, parents first.
    pub fn take_below(&mut self, ancestor: Pid) -> Vec<Process> {
        let mut found = self.0.remove(&ancestor).unwrap_or_default();
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(self.0.remove(&process.pid).unwrap_or_default());
            next += 1;
        }
        found
    }

    /// The chosen processes and their descendants.
    pub fn take_families(mut self, is_chosen: impl Fn(Pid) -> bool) -> Vec<Process> {
        let all = self.0.values_mut();
        let mut found: Vec<Process> =
            all.flat_map(|siblings| siblings.extract_if(.., |it| is_chosen(it.pid))).collect();
        for index in 0..found.len() {
            found.extend(self.take_below(found[index].pid));
        }
        found
    }
}

/// The kernel lists a child under the thread that started it.
fn children(parent: Pid) -> Vec<Process> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    // A child is listed twice if its thread has just exited.
    let pids: BTreeSet<i32> = lists.split_whitespace().filter_map(|it| it.parse().ok()).collect();
    let found = pids.into_iter().map(Pid::from_raw).filter_map(Process::read);
    // Since the lists were read, a pid may have gone to someone else's process.
    found.filter(|it| it.parent == parent).collect()
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Process> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Process::from_stat(&entry.path().join("stat")))
}

pub fn all() -> Vec<Process> {
    Tree::read().take_below(Pid::this())
}

/// For a signal that each process may get only once. One reading misses a process whose parent exits
/// meanwhile, so this joins two.
pub fn all_read_twice() -> impl Iterator<Item = Process> {
    let mut seen = BTreeSet::new();
    [all(), all()].into_iter().flatten().filter(move |it| seen.insert((it.pid, it.born)))
}

pub fn signal_all(signal: Signal) {
    all().iter().for_each(|process| process.signal(signal));
}

pub fn suspend_all() {
    // The second pass catches what was forked during the first.
    (0..2).for_each(|_| signal_all(Signal::SIGSTOP));
}

pub enum Reaped {
    /// A child has ended, with this wait status.
    Child(Pid, i32),
    StillRunning,
    NoChildren,
}

/// Reaps one child. nix's `waitpid` would lose one that died of a real-time signal.
pub fn reap(flags: i32) -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is valid for writes during the call.
    match Errno::result(unsafe { libc::waitpid(-1, &mut status, flags | libc::__WALL) }) {
        Ok(0) | Err(Errno::EINTR) => Reaped::StillRunning,
        // A thread of this process has stopped it with ptrace, to read its stack.
        Ok(_) if libc::WIFSTOPPED(status) => reap(flags),
        Ok(pid) => Reaped::Child(Pid::from_raw(pid), status),
        Err(_) => Reaped::NoChildren,
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    fn the_tree_has_the_descendants_of_every_thread_and_no_other_process() {
        let mut shell = Command::new("sh");
        // The inner shell leaves its session, and both stay until their input ends.
        shell.args(["-c", "setsid sh -c 'echo $$; read it'; true"]);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let inner = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let mut tree = std::thread::spawn(Tree::read).join().unwrap();
        let found: Vec<i32> =
            tree.take_below(Pid::this()).iter().map(|it| it.pid.as_raw()).collect();
        assert!(found.contains(&(child.id() as i32)) && found.contains(&inner.parse().unwrap()));
        assert_eq!(tree.0.values().flatten().count(), 0);
        child.wait().unwrap();
    }

    #[test]
    fn a_failure_shows_before_the_process_is_reaped() {
        for (script, has_failed) in
            [("exit 7", true), ("kill -KILL $$", true), ("exit 0", false), ("kill -STOP $$", false)]
        {
            let mut shell = Command::new("sh");
            let mut child = shell.args(["-c", script]).stdin(Stdio::null()).spawn().unwrap();
            let pid = Pid::from_raw(child.id() as i32);
            let until = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(pid), until).unwrap();
            let process = Process::read(pid).unwrap();
            child.kill().unwrap();
            child.wait().unwrap();
            assert_eq!(process.has_failed, has_failed, "{script}");
        }
    }
}
