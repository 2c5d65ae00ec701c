//! A PMI-1 server. Each rank inherits a socket, and sends lines like `cmd=get key=K`.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::protocol::mpi::{Fence, MpiLayout, ToCoordinator};

const LONGEST_VALUE: usize = 1024;
/// MPICH up to 4.1 takes the other fields of a line off the longest value, and crashes on a mapping
/// that does not fit in the rest.
const LONGEST_MAPPING: usize = LONGEST_VALUE - 256 - 64 - 30 - 1;
const LONGEST_LINE: usize = 8192;

pub struct Pmi {
    readable: Epoll,
    clients: HashMap<u32, Client>,
    local_size: usize,
    values: HashMap<String, String>,
    /// "key value" lines that were put since the last barrier.
    fresh: String,
    in_barrier: Vec<u32>,
}

struct Client {
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Pmi {
    pub fn new(layout: &MpiLayout, local_size: usize) -> io::Result<Self> {
        // Without the mapping, MPICH compares host names instead.
        let mapping =
            Some(process_mapping(&layout.node_of_rank)).filter(|it| it.len() <= LONGEST_MAPPING);
        Ok(Self {
            readable: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            clients: HashMap::new(),
            local_size,
            values: mapping.map(|it| ("PMI_process_mapping".into(), it)).into_iter().collect(),
            fresh: String::new(),
            in_barrier: Vec::new(),
        })
    }

    /// Returns the rank's end of its socket, which the next child inherits.
    pub fn admit(&mut self, rank: u32) -> io::Result<OwnedFd> {
        let (socket, ranks_end) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        fcntl(&ranks_end, FcntlArg::F_SETFD(FdFlag::empty()))?;
        self.readable.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, rank.into()))?;
        self.clients.insert(rank, Client { socket, unread: Vec::new() });
        Ok(ranks_end.into())
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.readable.0.as_fd()
    }

    pub fn pump(&mut self, layout: &MpiLayout, outbox: &mut Vec<ToCoordinator>) {
        let mut events = [EpollEvent::empty(); 64];
        let ready = self.readable.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for rank in events[..ready].iter().map(|event| event.data() as u32) {
            let Some(lines) = self.clients.get_mut(&rank).and_then(Client::read_lines) else {
                self.clients.remove(&rank);
                continue;
            };
            for line in lines.lines() {
                if let Some(reply) = self.answer(rank, line, layout, outbox) {
                    self.reply(rank, &reply);
                }
            }
        }
    }

    pub fn fenced(&mut self, fence: &Fence) {
        let text = String::from_utf8_lossy(&fence.data);
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        self.values.extend(pairs.map(|(key, value)| (key.into(), value.into())));
        for rank in mem::take(&mut self.in_barrier) {
            self.reply(rank, "barrier_out");
        }
    }

    fn reply(&mut self, rank: u32, reply: &str) {
        // A rank waits for each reply, so the socket has room. An error means that the rank has
        // exited.
        if let Some(client) = self.clients.get_mut(&rank) {
            let _ = client.socket.write_all(format!("cmd={reply}\n").as_bytes());
        }
    }

    fn answer(
        &mut self,
        rank: u32,
        line: &str,
        layout: &MpiLayout,
        outbox: &mut Vec<ToCoordinator>,
    ) -> Option<String> {
        let field =
            |name: &str| line.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        // A request to spawn has many lines, and ends with this one.
        let command = if line == "endcmd" { "spawn" } else { field("cmd")? };
        Some(match command {
            "init" => {
                outbox.push(ToCoordinator::Initialized(rank));
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "get_maxes" => {
                format!("maxes kvsname_max=256 keylen_max=64 vallen_max={LONGEST_VALUE}")
            }
            "get_appnum" => format!("appnum appnum={}", layout.program_of(rank)),
            "get_my_kvsname" => format!("my_kvsname kvsname={}", layout.name()),
            "get_universe_size" => format!("universe_size size={}", layout.size()),
            "put" => {
                let (key, value) = (field("key").unwrap_or(""), field("value").unwrap_or(""));
                self.fresh.extend([key, " ", value, "\n"]);
                self.values.insert(key.into(), value.into());
                "put_result rc=0".into()
            }
            "get" => match field("key").and_then(|key| self.values.get(key)) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=not_found".into(),
            },
            "barrier_in" => {
                self.in_barrier.push(rank);
                if self.in_barrier.len() == self.local_size {
                    let data = mem::take(&mut self.fresh).into();
                    outbox.push(ToCoordinator::Fence(Fence { members: Vec::new(), data }));
                }
                return None;
            }
            "finalize" => {
                outbox.push(ToCoordinator::Finalized(rank));
                "finalize_ack".into()
            }
            "abort" => {
                let code = field("exitcode").and_then(|it| it.parse().ok());
                outbox.push(ToCoordinator::Aborted(rank, code.unwrap_or(1)));
                return None;
            }
            other => {
                format!("{}_result rc=-1 msg=not_supported_by_rcx", other.trim_end_matches("_name"))
            }
        })
    }
}

impl Client {
    /// The whole lines that have arrived, or `None` if the rank has gone or is not speaking PMI.
    fn read_lines(&mut self) -> Option<String> {
        let mut piece = [0; LONGEST_LINE];
        match self.socket.read(&mut piece) {
            Ok(length @ 1..) => self.unread.extend_from_slice(&piece[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return None,
        }
        let end = memchr::memrchr(b'\n', &self.unread).map_or(0, |at| at + 1);
        let lines = String::from_utf8_lossy(self.unread.drain(..end).as_slice()).into_owned();
        (self.unread.len() <= LONGEST_LINE).then_some(lines)
    }
}

/// `PMI_process_mapping`: blocks of (first node, nodes, ranks on each). MPICH repeats a pattern
/// that is shorter than the job.
fn process_mapping(node_of_rank: &[u32]) -> String {
    let mut blocks: Vec<(u32, u32, usize)> = Vec::new();
    for run in node_of_rank.chunk_by(PartialEq::eq) {
        match blocks.last_mut() {
            Some((first, nodes, each)) if *first + *nodes == run[0] && *each == run.len() => {
                *nodes += 1
            }
            _ => blocks.push((run[0], 1, run.len())),
        }
    }
    let period = blocks[0].1 as usize * blocks[0].2;
    if node_of_rank.iter().zip(&node_of_rank[period..]).all(|(earlier, later)| earlier == later) {
        blocks.truncate(1);
    }
    let blocks: String = blocks.iter().map(|(a, b, c)| format!(",({a},{b},{c})")).collect();
    format!("(vector{blocks})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_request_makes_the_server_panic_or_hang() {
        let session = "cmd=init pmi_version=1\ncmd=get_appnum\ncmd=put key=a value=1\ncmd=barrier_in\n\
                       cmd=get key=a\nmcmd=spawn\nendcmd\ncmd=abort exitcode=3\ncmd=finalize\n";
        let layout =
            MpiLayout { node_of_rank: vec![0], program_starts: vec![0], ..MpiLayout::default() };
        rcx_fuzz::fuzz(1000, &[session], |bytes| {
            let (mut server, mut outbox) = (Pmi::new(&layout, 1).unwrap(), Vec::new());
            let mut rank = UnixStream::from(server.admit(0).unwrap());
            rank.write_all(bytes).and_then(|()| rank.shutdown(std::net::Shutdown::Write)).unwrap();
            while !server.clients.is_empty() {
                server.pump(&layout, &mut outbox);
            }
            server.fenced(&Fence { members: Vec::new(), data: bytes.into() });
            outbox.contains(&ToCoordinator::Initialized(0))
        });
    }

    #[test]
    fn a_mapping_that_would_crash_older_mpich_is_left_out() {
        let is_served = |hosts: u32| {
            let node_of_rank = (0..hosts).flat_map(|it| vec![it; 1 + it as usize % 2]).collect();
            let layout = MpiLayout { node_of_rank, ..MpiLayout::default() };
            let length = process_mapping(&layout.node_of_rank).len();
            (length, Pmi::new(&layout, 1).unwrap().values.contains_key("PMI_process_mapping"))
        };
        assert_eq!([75, 76].map(is_served), [(673, true), (682, false)]);
    }

    #[test]
    fn the_mapping_is_as_short_as_the_placement_allows() {
        assert_eq!(process_mapping(&[0, 0, 1, 1]), "(vector,(0,2,2))");
        assert_eq!(process_mapping(&[0, 0, 0, 0, 1, 1]), "(vector,(0,1,4),(1,1,2))");
        assert_eq!(process_mapping(&[0, 1, 0, 1, 0]), "(vector,(0,2,1))");
        assert_eq!(process_mapping(&[0, 1, 2, 1]), "(vector,(0,3,1),(1,1,1))");
    }
}
