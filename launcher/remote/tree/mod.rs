//! The launch tree. Above a few dozen hosts, the head logs in to one host of each group and starts a
//! relay there, which logs in to the rest of its group and passes their bytes on.
//!
//! ```text
//! head --- link --- relay --- login --- agent      a link has a channel for each agent
//! ```
//!
//! Numbering and acknowledgements stay between the head and each agent. So a lost relay is only a
//! broken connection for each of its hosts, and they are resumed like any other.

mod groups;
mod heartbeats;
mod link;
mod server;
mod uplink;

use std::io;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::AsyncWriteExt;

pub use self::groups::{Tree, is_used};
pub use self::heartbeats::Gathering;
use self::link::ChannelWriter;
pub use self::server::main;
use super::Writer;
use super::ssh::Login;
use crate::protocol::resume::Outbox;
use crate::spec::Host;

/// The most bytes of one channel in one message, so that channels take short turns.
const PIECE: usize = 64 << 10;
/// Waiting messages are gathered into writes of about this size.
const WRITE_SIZE: usize = 64 << 10;

type ChannelId = u32;

/// These follow `ConnRequest::Relay` and a frame of `RemoteOptions`.
#[derive(Serialize, Deserialize)]
enum ToRelay {
    /// Starts an agent. `Opened` or `Ended` answers it.
    Open(ChannelId, Box<Target>),
    Data(Delivery, ByteBuf),
    /// Bytes that several agents may be sent. Such pieces are numbered from 0.
    Keep(ByteBuf),
    /// Like `Data`, with the number of a kept piece.
    Kept(Delivery, u64),
    /// Drops the oldest kept piece.
    Forget,
    /// Closes the agent's streams after the data that came before.
    Close(ChannelId),
    /// Whether the relay is to pass the following heartbeats on to this agent.
    Renew(ChannelId, bool),
    Heartbeat {
        hears_peer: bool,
    },
}

/// Who gets a piece.
#[derive(Serialize, Deserialize)]
struct Delivery {
    channels: Vec<ChannelId>,
    /// The piece ends with a frame, so the relay may put a heartbeat after it.
    ends_frame: bool,
}

#[derive(Serialize, Deserialize)]
enum FromRelay {
    Opened(ChannelId),
    Data(ChannelId, ByteBuf),
    /// A channel's last message, with the end of its stderr.
    Ended(ChannelId, String),
    Heartbeat {
        hears_peer: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
enum Target {
    /// The relay's own host, which needs no login.
    Own,
    Other(Host, Box<Login>),
}

/// Where the head writes to an agent.
pub enum Sink {
    Direct(Writer),
    Relayed(ChannelWriter),
}

impl Sink {
    /// `None` without a relay.
    pub fn gathering(&self) -> Option<Gathering> {
        match self {
            Self::Direct(_) => None,
            Self::Relayed(channel) => Some(channel.gathering()),
        }
    }

    /// Writes some of what `outbox` has unwritten, and returns how much. It is cancel-safe.
    pub async fn write(&mut self, outbox: &mut Outbox) -> io::Result<usize> {
        match self {
            Self::Direct(writer) => writer.write(outbox.unwritten()).await,
            Self::Relayed(channel) => match outbox.unwritten_chunk() {
                Some((chunk, start)) => channel.write(chunk, *start).await,
                None => Ok(0),
            },
        }
    }
}
