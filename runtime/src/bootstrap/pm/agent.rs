//! Both sides of the exchange in which a rank gets the unique ID and its recorder page from its
//! agent.
//!
//! It uses a socket, because wrappers close inherited descriptors and loggers record environments.
//! The rank connects and sends a [`Hello`]; the agent checks the caller's user and calls
//! [`answer_attach`].

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::socket::{MsgFlags, getsockopt, send, sockopt};

use crate::base::os::passing;
use crate::base::settings::{self, AGENT_VARIABLE};
use crate::recorder::{Mapping, Page};
use crate::{Error, ErrorKind, Result, UniqueId};

/// The last byte is a version. Raise it with any change to this exchange or to the page's layout.
const MAGIC: [u8; 8] = *b"rcxrank3";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The caller's rank in the job.
    pub rank: u32,
}

impl Hello {
    pub const BYTES: usize = 12;

    /// Returns `None` if the caller is not a rank, or has another version of the library.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        Some(Self { rank: u32::from_le_bytes(bytes.strip_prefix(&MAGIC)?.try_into().ok()?) })
    }
}

/// Answers a [`Hello`]. The answer fits in an empty socket buffer, so the socket may be
/// non-blocking.
pub fn answer_attach(socket: BorrowedFd<'_>, id: &UniqueId, page: &Page) -> io::Result<()> {
    passing::send(socket, page.file())?;
    match send(socket.as_raw_fd(), id.as_bytes(), MsgFlags::MSG_NOSIGNAL)? {
        UniqueId::BYTES => Ok(()),
        _ => Err(io::ErrorKind::WriteZero.into()),
    }
}

pub(crate) struct AttachReply {
    pub(crate) rank: u32,
    pub(crate) id: UniqueId,
    pub(crate) page: Mapping,
}

/// Returns the agent's answer, or `None` unless `rcx run` started this process. The agent is asked
/// once.
pub(crate) fn attach() -> Result<Option<&'static AttachReply>> {
    static REPLY: OnceLock<Result<Option<AttachReply>>> = OnceLock::new();
    let reply = REPLY.get_or_init(|| {
        let Some(name) = settings::text(&[AGENT_VARIABLE]) else { return Ok(None) };
        let rank = settings::parsed("RCX_RANK", "the rank's number", |it| it.parse().ok())?;
        let rank =
            rank.ok_or_else(|| Error::usage("RCX_RANK is not set; pass on rcx's variables"))?;
        ask(&name, rank).map(Some).map_err(|cause| {
            // The agent has this process's limits, and hangs up if they leave no room for a page.
            if let Err(error) = Page::create() {
                return error;
            }
            // It also maps the pages of all its ranks.
            let is_limited = getrlimit(Resource::RLIMIT_AS).is_ok_and(|it| it.0 != RLIM_INFINITY);
            let limit = if is_limited { "raise ulimit -v, or " } else { "" };
            let message = format!(
                "rank {rank} got no answer from its rcx agent: {cause}; {limit}run it as the same user, \
                 in the same network namespace and with the librcx.so that rcx provides, or unset \
                 {AGENT_VARIABLE} if it is no rank"
            );
            Error::new(ErrorKind::System, message)
        })
    });
    reply.as_ref().map(Option::as_ref).map_err(Error::clone)
}

fn ask(name: &str, rank: u32) -> io::Result<AttachReply> {
    let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    // The user is checked because anyone can bind an abstract name once its owner has exited.
    if getsockopt(&socket, sockopt::PeerCredentials)?.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.write_all(&[&MAGIC[..], &rank.to_le_bytes()].concat())?;
    let file = loop {
        match passing::receive(socket.as_fd()) {
            Err(Errno::EINTR) => {}
            result => break result?,
        }
    };
    let mut id = [0; UniqueId::BYTES];
    socket.read_exact(&mut id)?;
    let page = Mapping::open(file).map_err(io::Error::other)?;
    Ok(AttachReply { rank, id: UniqueId::from_bytes(id), page })
}
