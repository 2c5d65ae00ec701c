//! Runs a command under a time limit, and lets a test wait for what it prints.

use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// Only a hang should reach this, however busy the machine is.
const LIMIT: Duration = Duration::from_secs(120);

/// Polls `condition`, for events that cannot be waited on directly.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(within_limit(condition), "gave up waiting until {what}");
}

fn within_limit(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > LIMIT {
            return false;
        }
        thread::sleep((start.elapsed() / 10).min(Duration::from_millis(20)));
    }
    true
}

pub trait Run {
    /// Starts the command in a process group of its own, capturing stdout and stderr.
    fn start_with(&mut self, stdin: impl Into<Stdio>) -> Running;

    fn start(&mut self) -> Running {
        self.start_with(Stdio::null())
    }

    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Run for Command {
    fn start_with(&mut self, stdin: impl Into<Stdio>) -> Running {
        self.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let stdout = Capture::new(child.stdout.take().unwrap());
        let stderr = Capture::new(child.stderr.take().unwrap());
        Running { child, stdout, stderr }
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let filled = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 1 << 16];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                filled.lock().unwrap().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

/// A started command. Dropping it kills its process group.
pub struct Running {
    pub child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until `text` has appeared `times` times, on stdout and stderr together.
    #[track_caller]
    pub fn wait_for(&self, text: &str, times: usize) {
        let seen = || (self.stdout() + &self.stderr()).matches(text).count() >= times;
        within_limit(|| self.is_silent() || seen());
        assert!(seen(), "{text:?} did not appear {times} times\n{}", self.transcript());
    }

    /// Waits for the exit, and for whatever inherited the output to close it.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let ended = within_limit(|| self.is_silent() && self.child.try_wait().unwrap().is_some());
        assert!(ended, "the command did not end\n{}", self.transcript());
        let status = self.child.wait().unwrap();
        Finished {
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
            stdout_bytes: self.stdout.bytes.lock().unwrap().clone(),
        }
    }

    fn is_silent(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }

    fn transcript(&self) -> String {
        transcript(&self.stdout(), &self.stderr())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

pub struct Finished {
    /// The exit code, or 128 + the signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
}

impl Finished {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit code\n{}", transcript(&self.stdout, &self.stderr));
        self
    }

    /// Asserts that stderr contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let found = self.stderr.contains(text);
        assert!(found, "stderr lacks {text:?}\n{}", transcript(&self.stdout, &self.stderr));
        self
    }

    /// The lines of stdout, sorted, since ranks print in any order.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

fn transcript(stdout: &str, stderr: &str) -> String {
    let end =
        |text: &str| text[text.ceil_char_boundary(text.len().saturating_sub(8000))..].to_owned();
    format!("--- stdout\n{}\n--- stderr\n{}", end(stdout), end(stderr))
}
