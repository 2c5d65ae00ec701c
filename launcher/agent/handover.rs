//! Gives a new connection from the head to an agent that is already running.
//!
//! Every connection starts an `rcx agent`. One that is told to resume is only a helper: it passes
//! its stdin and stdout to the running agent over a Unix socket, and stays until the agent drops
//! them, since its exit would end the SSH session or Slurm step.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};

use super::results;
use crate::base::os;
use crate::install::scratch;
use crate::protocol::{AgentId, ConnReport, ConnRequest, IoReport, Resume, ToAgent, ToHead, frame};

const REMAINS: &str = "frames";

pub struct HandoverSocket {
    listener: UnixListener,
    /// Helpers that have connected but not yet sent their streams.
    waiting: Vec<UnixStream>,
}

pub struct Handover {
    pub resume: Resume,
    /// From the head, and to it.
    pub streams: [OwnedFd; 2],
    pub helper: OwnedFd,
}

/// What an agent leaves in the cache if its ranks finished and the head never fetched the results.
#[derive(Serialize, Deserialize)]
pub struct Remains {
    pub received: u64,
    /// The offset of `frames`.
    pub start: u64,
    #[serde(with = "serde_bytes")]
    pub frames: Vec<u8>,
}

fn address(agent_id: AgentId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(agent_id.socket() + "-head")
}

pub fn is_listening(agent_id: AgentId) -> bool {
    let socket = address(agent_id).and_then(|it| UnixStream::connect_addr(&it));
    socket.is_ok_and(|socket| os::own_peer(&socket).is_some())
}

impl HandoverSocket {
    pub fn open(agent_id: AgentId) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&address(agent_id)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, waiting: Vec::new() })
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.waiting.iter().map(AsFd::as_fd).chain([self.listener.as_fd()]);
        sockets.map(|it| PollFd::new(it, PollFlags::POLLIN))
    }

    /// Other users' connections are dropped.
    pub fn next(&mut self) -> Option<Handover> {
        let accepted = os::waiting_connections(&self.listener);
        self.waiting.extend(accepted.filter(|socket| os::own_peer(socket).is_some()));
        for index in (0..self.waiting.len()).rev() {
            let received = receive(&self.waiting[index]);
            if !matches!(received, Err(Errno::EAGAIN)) {
                let helper = self.waiting.remove(index).into();
                if let Ok((resume, streams)) = received {
                    return Some(Handover { resume, streams, helper });
                }
            }
        }
        None
    }
}

/// A helper sends everything in one call, and a Unix socket does not split one so small.
fn receive(socket: &UnixStream) -> nix::Result<(Resume, [OwnedFd; 2])> {
    let (mut bytes, mut space) = ([0; 64], nix::cmsg_space!([RawFd; 2]));
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    let Some(ControlMessageOwned::ScmRights(numbers)) = message.cmsgs()?.next() else {
        return Err(Errno::EBADMSG);
    };
    // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
    let streams = numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) });
    let streams = Vec::from_iter(streams).try_into().ok();
    postcard::from_bytes(&bytes).ok().zip(streams).ok_or(Errno::EBADMSG)
}

/// The helper's work for `Resume`.
pub fn resume(resume: Resume, cache: &Path, input: File) -> io::Result<()> {
    let socket = UnixStream::connect_addr(&address(resume.agent)?);
    match socket {
        // Anyone can take an abstract name once its owner has gone.
        Ok(mut socket) if os::own_peer(&socket).is_some() => {
            let bytes = postcard::to_stdvec(&resume).map_err(io::Error::other)?;
            let streams = [ControlMessage::ScmRights(&[libc::STDIN_FILENO, libc::STDOUT_FILENO])];
            let bytes = [IoSlice::new(&bytes)];
            sendmsg::<()>(socket.as_raw_fd(), &bytes, &streams, MsgFlags::empty(), None)?;
            socket.read_to_end(&mut Vec::new()).map(drop)
        }
        Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error),
        _ => match Remains::load(resume.agent, cache) {
            Some(remains) => remains.deliver(resume, cache, input),
            None => kill(resume.agent, cache),
        },
    }
}

/// The helper's work for `Kill`, and for an agent that has died.
pub fn kill(agent_id: AgentId, cache: &Path) -> io::Result<()> {
    // Without an answer the head tries again, and in the end waits out the lease.
    if !agent_id.is_from_here() {
        return Ok(());
    }
    if let Some(note) = agent_id.clean_up(cache) {
        answer(IoReport::Note(note), &[])?;
    }
    answer(ConnReport::Gone, &[])
}

fn answer(report: impl Into<ToHead>, frames: &[u8]) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(&report.into(), &mut bytes);
    io::stdout().write_all(&[&bytes, frames].concat()).and_then(|()| io::stdout().flush())
}

impl Remains {
    pub fn store(&self, agent_id: AgentId, cache: &Path) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        scratch::append(&results::directory(agent_id, cache), REMAINS.as_ref(), &bytes)
    }

    fn load(agent_id: AgentId, cache: &Path) -> Option<Self> {
        postcard::from_bytes(&fs::read(results::directory(agent_id, cache).join(REMAINS)).ok()?)
            .ok()
    }

    /// Answers as the agent would have, and removes the file once the head has everything.
    fn deliver(&self, resume: Resume, cache: &Path, mut input: File) -> io::Result<()> {
        let unsent = &self.frames[(resume.received - self.start) as usize..];
        answer(ConnReport::Resumed(self.received), unsent)?;
        while frame::read::<ToAgent>(&mut input)? != ConnRequest::Close.into() {}
        results::clear(resume.agent, cache);
        Ok(())
    }
}
