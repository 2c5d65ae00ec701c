//! A PMI-1 client, on the connection that MPICH's mpiexec gives each rank.
//!
//! The program's MPI may use the same connection before and after. Every request here has one
//! answer, which is read to its end and no further. PMI's finalize closes the connection for both
//! users, so it is sent only when the process exits.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::Duration;

use nix::sys::socket::{UnixAddr, getpeername, getsockopt, sockopt};

use super::timed_socket::{Deadline, TimedSocket};
use crate::{Error, ErrorKind, Result};

const KEY: &str = "rcx-id";
const LONGEST_LINE: usize = 4096;
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(10);

/// The connection and its owner's PID, which is needed because a forked child runs the exit hook
/// too.
static IN_USE: OnceLock<(u32, OwnedFd)> = OnceLock::new();

// This runs after all `atexit` handlers, from one of which MPICH sends its own finalize.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = finalize_at_exit;

pub(super) struct Connection(TimedSocket);

impl Connection {
    pub(super) fn borrow(descriptor: RawFd, deadline: Deadline) -> Result<Self> {
        let socket = copy_if_from_launcher(descriptor).ok_or_else(|| {
            Error::usage(format!(
                "descriptor {descriptor}, which PMI_FD names, does not lead to mpiexec; call \
                 rcxCommInitWorld once before MPI_Finalize, let wrappers pass the descriptor on, \
                 or unset PMI_SIZE to run alone"
            ))
        })?;
        Ok(Self(TimedSocket { socket, deadline }))
    }

    /// Returns the value that rank 0 passes.
    pub(super) fn broadcast(self, text: Option<String>) -> Result<String> {
        let text = self.exchange(text).map_err(|cause| match cause.kind() {
            io::ErrorKind::TimedOut => self.0.deadline.missed("them at mpiexec's barrier"),
            _ => {
                let message = format!(
                    "mpiexec's PMI connection failed: {cause}; it serves one program a rank, and \
                     only until MPI_Finalize"
                );
                Error::new(ErrorKind::System, message)
            }
        })?;
        IN_USE.get_or_init(|| (std::process::id(), self.0.socket));
        Ok(text)
    }

    fn exchange(&self, text: Option<String>) -> io::Result<String> {
        self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let space = field(&self.ask("get_my_kvsname", "my_kvsname")?, "kvsname")?.to_owned();
        if let Some(text) = text {
            self.ask(&format!("put kvsname={space} key={KEY} value={text}"), "put_result")?;
        }
        self.ask("barrier_in", "barrier_out")?;
        let answer = self.ask(&format!("get kvsname={space} key={KEY}"), "get_result")?;
        field(&answer, "value").map(str::to_owned)
    }

    fn ask(&self, request: &str, expected: &str) -> io::Result<String> {
        self.0.send(format!("cmd={request}\n").as_bytes())?;
        let mut line = String::new();
        while !line.ends_with('\n') && line.len() < LONGEST_LINE {
            line.extend(self.0.receive::<1>()?.map(char::from));
        }
        let name = field(&line, "cmd")?;
        match field(&line, "rc").unwrap_or("0") {
            "0" if name == expected => Ok(line),
            code => Err(io::Error::other(format!("it sent {name} (rc={code}) for {expected}"))),
        }
    }
}

fn field<'a>(line: &'a str, name: &str) -> io::Result<&'a str> {
    let value = line.split_whitespace().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| io::Error::other(format!("an answer has no {name}")))
}

/// Duplicates the descriptor if it still leads to the launcher. Once closed, its number may have
/// been reused by the program. The launcher's socket is one of a pair that another process created.
fn copy_if_from_launcher(descriptor: RawFd) -> Option<OwnedFd> {
    // SAFETY: `fcntl` fails on a number that is not open, and otherwise returns a new descriptor
    // that nothing else owns.
    let copy = unsafe {
        let copy = libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))?
    };
    let is_pair = getpeername::<UnixAddr>(descriptor).ok()?.is_unnamed()
        && nix::sys::socket::getsockname::<UnixAddr>(descriptor).ok()?.is_unnamed();
    let maker = getsockopt(&copy, sockopt::PeerCredentials).ok()?.pid();
    (is_pair && maker != std::process::id() as i32).then_some(copy)
}

/// Sends PMI's finalize. mpiexec kills the job when a rank that has used PMI exits without it.
extern "C" fn finalize_at_exit() {
    let Some((owner, socket)) = IN_USE.get() else { return };
    if let (true, Ok(socket)) = (*owner == std::process::id(), socket.try_clone()) {
        let deadline = Deadline::after(Some(FINALIZE_TIMEOUT));
        // This fails harmlessly if the program's MPI has finalized already.
        let _ = Connection(TimedSocket { socket, deadline }).ask("finalize", "finalize_ack");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_answer_makes_the_client_panic_or_hang() {
        let answers = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=job\ncmd=barrier_out\n\
                       cmd=get_result rc=0 value=00ff\n";
        rcx_fuzz::fuzz(500, &[answers], |bytes| {
            let (socket, _launcher) = TimedSocket::answering(bytes);
            Connection(socket)
                .exchange(None)
                .map(|it| crate::bootstrap::pm::from_hex(it.as_bytes()))
                .is_ok()
        });
    }
}
