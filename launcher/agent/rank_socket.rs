//! The agent's local socket. Ranks fetch the unique ID and their recorder page here, and their
//! debuggers ask for input.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;
use rcx_runtime::pm::Hello;

use crate::base::os;
use crate::protocol::AgentId;

/// What a debugger sends in place of a [`Hello`], followed by its rank in four bytes.
const DEBUGGER: &[u8; 8] = b"rcxdebug";

pub struct RankSocket {
    name: String,
    listener: UnixListener,
    /// Clients that have connected but not yet sent their hello.
    waiting: Vec<(UnixStream, Pid)>,
}

pub struct RankClient {
    pub rank: u32,
    pub pid: Pid,
    pub socket: UnixStream,
    pub is_debugger: bool,
}

impl RankSocket {
    pub fn open(agent_id: AgentId) -> io::Result<Self> {
        let name = agent_id.socket();
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener, waiting: Vec::new() })
    }

    /// The same socket, less the clients that have connected so far.
    pub fn without_clients(&self) -> io::Result<Self> {
        os::waiting_connections(&self.listener).for_each(drop);
        Ok(Self {
            name: self.name.clone(),
            listener: self.listener.try_clone()?,
            waiting: Vec::new(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.waiting.iter().map(|(socket, _)| socket.as_fd());
        sockets.chain([self.listener.as_fd()]).map(|it| PollFd::new(it, PollFlags::POLLIN))
    }

    /// Returns the ranks that have sent their hello. Other users' connections and invalid hellos
    /// are dropped.
    pub fn clients(&mut self) -> Vec<RankClient> {
        for socket in os::waiting_connections(&self.listener) {
            if let (Some(pid), Ok(())) = (os::own_peer(&socket), socket.set_nonblocking(true)) {
                self.waiting.push((socket, pid));
            }
        }
        let mut clients = Vec::new();
        for (mut socket, pid) in std::mem::take(&mut self.waiting) {
            // A rank sends its hello in one write, and a Unix socket does not split one so small.
            let mut bytes = [0; Hello::BYTES];
            match socket.read(&mut bytes) {
                Ok(Hello::BYTES) => {
                    let debugger = bytes.strip_prefix(DEBUGGER).and_then(|it| it.try_into().ok());
                    let is_debugger = debugger.is_some();
                    let rank = debugger.map(u32::from_le_bytes);
                    let rank = rank.or_else(|| Some(Hello::decode(&bytes)?.rank));
                    clients.extend(rank.map(|rank| RankClient { rank, pid, socket, is_debugger }));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.waiting.push((socket, pid))
                }
                _ => {}
            }
        }
        clients
    }
}
