//! The Unix socket at which ranks collect the unique ID and their progress page.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;
use rcx_runtime::launch::Hello;

use crate::system;

pub struct Desk {
    name: String,
    listener: UnixListener,
    /// They have connected, but not said who they are.
    waiting: Vec<(UnixStream, Pid)>,
}

pub struct Caller {
    pub rank: u32,
    pub pid: Pid,
    pub socket: UnixStream,
}

impl Desk {
    pub fn open() -> io::Result<Self> {
        let name = format!("rcx-agent-{:016x}", system::random());
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener, waiting: Vec::new() })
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
