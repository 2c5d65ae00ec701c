//! The Unix socket at which ranks collect the unique ID and their progress page, and at which
//! another agent knocks for a head whose own connection has gone quiet.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;
use rcx_runtime::pm::Hello;

use crate::base::system;
use crate::protocol::Mark;

const KNOCK: [u8; Hello::BYTES] = *b"head is here";
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

pub struct Desk {
    name: String,
    listener: UnixListener,
    /// They have connected, but not said who they are.
    waiting: Vec<(UnixStream, Pid)>,
    was_knocked_at: bool,
}

pub struct Caller {
    pub rank: u32,
    pub pid: Pid,
    pub socket: UnixStream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Here,
    /// It may only be stopped.
    None,
    Gone,
}

pub fn knock(mark: Mark) -> Answer {
    let ask = || {
        let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(mark.socket())?)?;
        // Anyone can take an abstract name once its owner has gone.
        system::own_peer(&socket).ok_or(io::ErrorKind::ConnectionRefused)?;
        socket.set_read_timeout(Some(TIME_TO_ANSWER))?;
        socket.write_all(&KNOCK).and_then(|()| socket.read_exact(&mut [0]))
    };
    match ask().map_err(|error| error.kind()) {
        Ok(()) => Answer::Here,
        Err(io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset) => Answer::Gone,
        Err(_) => Answer::None,
    }
}

impl Desk {
    pub fn open(mark: Mark) -> io::Result<Self> {
        let name = mark.socket();
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener, waiting: Vec::new(), was_knocked_at: false })
    }

    /// Whether anyone has knocked since this was last asked.
    pub fn take_knock(&mut self) -> bool {
        std::mem::take(&mut self.was_knocked_at)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.waiting.iter().map(|(socket, _)| socket.as_fd());
        sockets.chain([self.listener.as_fd()]).map(|it| PollFd::new(it, PollFlags::POLLIN))
    }

    /// Those who are ready for an answer. Other users and strangers are dropped.
    pub fn callers(&mut self) -> Vec<Caller> {
        // Bounded, so that a stream of connections cannot hold up the agent.
        for socket in self.listener.incoming().map_while(Result::ok).take(64) {
            if let (Some(pid), Ok(())) = (system::own_peer(&socket), socket.set_nonblocking(true)) {
                self.waiting.push((socket, pid));
            }
        }
        let mut callers = Vec::new();
        for (mut socket, pid) in std::mem::take(&mut self.waiting) {
            // A rank writes its hello in one piece, and a Unix socket keeps it so.
            let mut bytes = [0; Hello::BYTES];
            match socket.read(&mut bytes) {
                Ok(Hello::BYTES) if bytes == KNOCK => {
                    self.was_knocked_at = true;
                    let _ = socket.write(&[1]);
                }
                Ok(Hello::BYTES) => {
                    callers.extend(Hello::decode(&bytes).map(|Hello { rank }| Caller {
                        rank,
                        pid,
                        socket,
                    }));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.waiting.push((socket, pid))
                }
                _ => {}
            }
        }
        callers
    }
}
