//! Finds the user's jobs on this machine by name, for `rcx status`, `logs`, `attach`, `wait` and
//! `stop`.
//!
//! A running job's head holds a Unix socket in the abstract namespace, which leaves no file behind
//! however the job ends. A detached job also has a directory for its output.

pub mod attach;
pub mod detach;
pub mod heads;
mod job_end;
pub mod output;
mod overview;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

pub use self::job_end::JobEnd;
pub use self::overview::{
    JobPhase, Overview, RankOverview, StackOverview, StragglerCost, WorkerOverview,
};
use crate::base::error::{Error, Result, code};
use crate::base::os;
use crate::protocol::{STACK_TIMEOUT, frame};

const LONGEST_NAME: usize = 64;
/// A job answers within this time even if some of its hosts do not.
pub const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

/// The one-byte requests on a head's socket. Stopping is not done with a signal, since a job that a
/// script started in the background ignores QUIT.
pub mod request {
    pub const OVERVIEW: u8 = b'?';
    /// An overview that also has the ranks' stacks.
    pub const STACKS: u8 = b'S';
    pub const STOP: u8 = b's';
    pub const KILL: u8 = b'k';
    /// The head answers with its exit code, in one byte.
    pub const WAIT: u8 = b'w';
    pub const ATTACH: u8 = b'a';
}

/// A job's name, which is safe to use in the names of files and sockets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

impl Name {
    /// Like `train-3f09a1`.
    pub fn generate(program: &OsStr) -> Self {
        let stem = Path::new(program).file_stem().unwrap_or_default().to_string_lossy();
        let stem: String = stem.chars().filter(char::is_ascii_alphanumeric).take(24).collect();
        let stem = if stem.is_empty() { "job" } else { &stem };
        Self(format!("{stem}-{:06x}", os::random() >> 40))
    }

    fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(socket_prefix() + &self.0)
    }

    /// Takes the name for as long as the socket is open.
    pub fn claim(&self) -> Result<UnixListener> {
        self.address().and_then(|it| UnixListener::bind_addr(&it)).map_err(|error| {
            match error.kind() {
                io::ErrorKind::AddrInUse => Error::usage(format!(
                    "a job named {self} is running; stop it, or choose another --name"
                )),
                _ => Error::launch(format!("cannot open the job's socket: {error}")),
            }
        })
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if starts_well && text.len() <= LONGEST_NAME && text.chars().all(is_plain) {
            return Ok(Self(text.into()));
        }
        Err(format!("use a letter or digit, and then those or . _ - up to {LONGEST_NAME} in all"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn socket_prefix() -> String {
    format!("rcx-job-{}-", geteuid())
}

pub fn running() -> BTreeSet<Name> {
    let (sockets, prefix) = (fs::read("/proc/net/unix").unwrap_or_default(), socket_prefix());
    let name = |line: &str| line.rsplit_once(" @")?.1.strip_prefix(&prefix)?.parse().ok();
    String::from_utf8_lossy(&sockets).lines().filter_map(name).collect()
}

pub fn unknown(name: &Name) -> Error {
    Error::new(code::FAILED, format!("no job named {name} is known here; `rcx status` lists them"))
}

/// A connection to a running job's head. It ends when the head does.
pub struct ControlClient {
    name: Name,
    socket: UnixStream,
    head: Pid,
}

impl ControlClient {
    pub fn open(name: &Name) -> Option<Self> {
        let socket = UnixStream::connect_addr(&name.address().ok()?).ok()?;
        Some(Self { name: name.clone(), head: os::own_peer(&socket)?, socket })
    }

    /// `None` if the head does not answer, as when it is suspended.
    pub fn overview(mut self, with_stacks: bool) -> Option<Overview> {
        let (request, limit) = match with_stacks {
            true => (request::STACKS, STACK_TIMEOUT),
            false => (request::OVERVIEW, TIME_TO_ANSWER),
        };
        self.socket.set_read_timeout(Some(limit + TIME_TO_ANSWER)).ok()?;
        self.socket.write_all(&[request]).ok()?;
        serde_json::from_reader(io::BufReader::new(self.socket)).ok()
    }

    /// Returns the connection for the messages of [`attach`], or `None` if the head has exited.
    pub fn attach(mut self, rank: Option<u32>) -> Option<UnixStream> {
        let mut request = vec![request::ATTACH];
        frame::encode(&rank, &mut request);
        self.socket.write_all(&request).ok().map(|()| self.socket)
    }

    /// Sends the head [`request::STOP`] or [`request::KILL`], and waits until it has gone.
    pub fn stop(mut self, request: u8) {
        let end = JobEnd::watch(&self.name);
        // This fails only if the head has exited already.
        let is_sent = self.socket.write_all(&[request]).is_ok();
        // Wake a suspended head. The pid is 0 if it is in another pid namespace, and `kill` would
        // take that for our own group.
        if is_sent && self.head.as_raw() > 0 {
            let _ = kill(self.head, Signal::SIGCONT);
        }
        // A head that was killed has no code, and has gone all the same.
        let _ = end.code();
    }
}
