//! Reads stdout or stderr of all this host's ranks and sends it to the head, no faster than the
//! head grants credit.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::conn::HeadConn;
use super::last_words::Tail;
use crate::protocol::{IoReport, LastWords, OutputStream, credit_cost};

/// A pipe's usual capacity.
const READ_SIZE: usize = 64 << 10;
const LEAST_READ: usize = 4 << 10;
/// How much is read from each rank without credit at teardown. It exceeds what the pipes and
/// buffers of a few filters can hold.
const READ_AHEAD: usize = 512 << 10;
/// A chunk may exceed the credit by this many bytes, which avoids sending a tiny remainder.
const OVERDRAFT: usize = 256;

pub struct Capture {
    stream: OutputStream,
    /// An epoll set of `sources`, so that the agent's loop can stop polling all of them when the
    /// credit runs out.
    ready: Epoll,
    sources: BTreeMap<u32, Source>,
    /// Read but not yet sent. Empty bytes stand for the end of a source.
    backlog: VecDeque<(u32, Vec<u8>)>,
    /// The end of what each rank wrote, for stderr only.
    tails: BTreeMap<u32, Tail>,
    credit: i64,
    /// How much more may be read into the backlog without credit.
    allowance: usize,
    buffer: Vec<u8>,
}

struct Source {
    file: OwnedFd,
    bytes_read: u64,
}

impl Capture {
    pub fn new(stream: OutputStream) -> io::Result<Self> {
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let (sources, backlog, tails) = Default::default();
        Ok(Self {
            stream,
            ready,
            sources,
            backlog,
            tails,
            credit: 0,
            allowance: 0,
            buffer: vec![0; READ_SIZE],
        })
    }

    pub fn add(&mut self, rank: u32, file: OwnedFd) -> io::Result<()> {
        self.ready.add(&file, EpollEvent::new(EpollFlags::EPOLLIN, rank.into()))?;
        self.sources.insert(rank, Source { file, bytes_read: 0 });
        Ok(())
    }

    pub fn grant(&mut self, credit: u64) {
        self.credit = self.credit.saturating_add_unsigned(credit);
    }

    /// Lets a filter that a rank left behind, such as a `tee`, finish however slow the reader is.
    pub fn read_ahead(&mut self) {
        self.allowance = READ_AHEAD * self.sources.len();
    }

    fn room(&self) -> usize {
        (self.credit.max(0) as usize).max(self.allowance)
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        (self.room() > 0).then(|| PollFd::new(self.ready.0.as_fd(), PollFlags::POLLIN))
    }

    pub fn bytes_read(&self, rank: u32) -> u64 {
        self.sources.get(&rank).map_or(0, |source| source.bytes_read)
    }

    /// Whether the rank has output that is not being read, for lack of credit.
    pub fn holds_up(&self, rank: u32) -> bool {
        let has_data = |source: &Source| {
            poll(&mut [PollFd::new(source.file.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
        };
        self.credit <= 0 && self.sources.get(&rank).is_some_and(has_data)
    }

    /// Reads from the sources that are ready, and sends as much as the credit allows.
    pub fn pump(&mut self, head: &mut HeadConn) {
        self.send_backlog(head);
        // Ask for no more events than the credit covers. epoll rotates only the sources that it
        // returns, so one that was returned and then skipped could starve.
        let mut events = [EpollEvent::empty(); 16];
        let wanted = self.room().div_ceil(READ_SIZE).min(events.len());
        if wanted == 0 {
            return;
        }
        let count = self.ready.wait(&mut events[..wanted], EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            let length = self.read(event.data() as u32);
            if self.credit <= 0 {
                self.allowance = self.allowance.saturating_sub(length);
            }
            self.send_backlog(head);
        }
    }

    /// Sends what is left once every writer has exited. Returns whether everything has been sent.
    pub fn drain(&mut self, head: &mut HeadConn) -> bool {
        self.send_backlog(head);
        while let Some(&rank) = self.sources.keys().next().filter(|_| self.credit > 0) {
            if self.read(rank) == 0 {
                self.close(rank);
            }
            self.send_backlog(head);
        }
        self.sources.is_empty() && self.backlog.is_empty()
    }

    /// Returns the last lines of a rank that has exited and what they say, without waiting for credit.
    pub fn last_words(&mut self, rank: u32) -> (Vec<String>, LastWords) {
        // The rank's children may still be writing, so the reading is bounded.
        let mut total = 0;
        while let length @ 1.. = self.read(rank) {
            total += length;
            if total > READ_SIZE {
                break;
            }
        }
        self.tails.remove(&rank).unwrap_or_default().read()
    }

    /// Moves one chunk to the backlog, and returns its length.
    fn read(&mut self, rank: u32) -> usize {
        let wanted = self.room().clamp(LEAST_READ, READ_SIZE);
        let Some(source) = self.sources.get_mut(&rank) else { return 0 };
        let bytes = match nix::unistd::read(&source.file, &mut self.buffer[..wanted]) {
            Ok(length @ 1..) => &self.buffer[..length],
            Err(Errno::EAGAIN) => return 0,
            // A pty reports its end as EIO.
            Ok(0) | Err(_) => {
                self.close(rank);
                return 0;
            }
        };
        source.bytes_read += bytes.len() as u64;
        let (length, bytes) = (bytes.len(), bytes.to_vec());
        self.push(rank, bytes);
        length
    }

    /// Adds text as if the rank had written it, unless its stream has ended.
    pub fn insert(&mut self, rank: u32, text: Vec<u8>) {
        self.read(rank);
        if !text.is_empty() && self.sources.contains_key(&rank) {
            self.push(rank, text);
        }
    }

    fn push(&mut self, rank: u32, bytes: Vec<u8>) {
        if self.stream == OutputStream::Stderr {
            self.tails.entry(rank).or_default().push(&bytes);
        }
        self.backlog.push_back((rank, bytes));
    }

    fn close(&mut self, rank: u32) {
        if let Some(source) = self.sources.remove(&rank) {
            let _ = self.ready.delete(source.file);
            self.backlog.push_back((rank, Vec::new()));
        }
    }

    fn send_backlog(&mut self, head: &mut HeadConn) {
        while self.credit > 0
            && let Some((rank, mut bytes)) = self.backlog.pop_front()
        {
            // Split the chunk: with thousands of hosts, whole chunks beyond the credit would fill
            // the head's memory.
            if bytes.len() > self.credit as usize + OVERDRAFT {
                self.backlog.push_front((rank, bytes.split_off(self.credit as usize)));
            }
            self.credit -= credit_cost(&bytes) as i64;
            head.send(IoReport::Output { rank, stream: self.stream, bytes });
        }
    }
}
