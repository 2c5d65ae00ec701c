//! The agent's local socket. Ranks fetch the unique ID and their recorder page here, and a second
//! agent uses it to check that this one is alive.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;
use rcx_runtime::pm::Hello;

use crate::base::os;
use crate::protocol::AgentId;

const PROBE: [u8; Hello::BYTES] = *b"head is here";
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RankSocket {
    name: String,
    listener: UnixListener,
    /// Clients that have connected but not yet sent their hello.
    waiting: Vec<(UnixStream, Pid)>,
    was_probed: bool,
}

pub struct RankClient {
    pub rank: u32,
    pub pid: Pid,
    pub socket: UnixStream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeResult {
    Alive,
    /// The socket is open, but the agent did not reply. It may only be stopped.
    NoAnswer,
    Gone,
}

pub fn probe_agent(agent_id: AgentId) -> ProbeResult {
    let ask = || {
        let mut socket =
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(agent_id.socket())?)?;
        // Anyone can take an abstract name once its owner has gone.
        os::own_peer(&socket).ok_or(io::ErrorKind::ConnectionRefused)?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
        socket.write_all(&PROBE).and_then(|()| socket.read_exact(&mut [0]))
    };
    match ask().map_err(|error| error.kind()) {
        Ok(()) => ProbeResult::Alive,
        Err(io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset) => ProbeResult::Gone,
        Err(_) => ProbeResult::NoAnswer,
    }
}

impl RankSocket {
    pub fn open(agent_id: AgentId) -> io::Result<Self> {
        let name = agent_id.socket();
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener, waiting: Vec::new(), was_probed: false })
    }

    /// Whether anyone has probed since this was last asked.
    pub fn take_was_probed(&mut self) -> bool {
        std::mem::take(&mut self.was_probed)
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
        // Bounded, so that a stream of connections cannot hold up the agent.
        for socket in self.listener.incoming().map_while(Result::ok).take(64) {
            if let (Some(pid), Ok(())) = (os::own_peer(&socket), socket.set_nonblocking(true)) {
                self.waiting.push((socket, pid));
            }
        }
        let mut clients = Vec::new();
        for (mut socket, pid) in std::mem::take(&mut self.waiting) {
            // A rank sends its hello in one write, and a Unix socket does not split one so small.
            let mut bytes = [0; Hello::BYTES];
            match socket.read(&mut bytes) {
                Ok(Hello::BYTES) if bytes == PROBE => {
                    self.was_probed = true;
                    let _ = socket.write(&[1]);
                }
                Ok(Hello::BYTES) => {
                    clients.extend(Hello::decode(&bytes).map(|Hello { rank }| RankClient {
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
        clients
    }
}
