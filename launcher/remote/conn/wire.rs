//! One connection to an agent, of the several that it may have in turn.

use std::future::pending;
use std::io;

use tokio::io::AsyncReadExt;

use crate::protocol::frame::Decoder;
use crate::protocol::resume::Outbox;
use crate::remote::tree::{Gathering, Sink};
use crate::remote::{Connection, Reader, RemoteProcess};

pub struct Wire {
    pub reader: Reader,
    /// `None` after a failed write. The reader reports the end, after the agent's last messages.
    pub writer: Option<Sink>,
    pub process: RemoteProcess,
    pub decoder: Decoder,
    /// `Resume` has not been answered yet.
    pub is_resuming: bool,
    /// Set if the connection leads through a relay that may gather its heartbeats.
    pub gathering: Option<Gathering>,
}

impl Wire {
    pub fn new(
        Connection { reader, writer, process }: Connection<Sink>,
        is_resuming: bool,
    ) -> Self {
        let (gathering, decoder) = (writer.gathering(), Decoder::default());
        Self { reader, writer: Some(writer), process, decoder, is_resuming, gathering }
    }
}

pub enum Transfer {
    Read(io::Result<usize>),
    Wrote(io::Result<usize>),
    /// The link to the relay has fallen silent or recovered.
    LinkChanged,
}

/// One read or one write, whichever is possible first. It is cancel-safe.
pub async fn transfer(wire: &mut Option<Wire>, outbox: &mut Outbox) -> Transfer {
    let Some(Wire { reader, writer, decoder, gathering, .. }) = wire else {
        return pending().await;
    };
    let write = async {
        match writer.as_mut().filter(|_| outbox.has_unwritten()) {
            Some(writer) => writer.write(outbox).await,
            None => pending().await,
        }
    };
    let link_change = async {
        match gathering {
            Some(gathering) => gathering.link_changed().await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = link_change => Transfer::LinkChanged,
        result = reader.read(decoder.space()) => Transfer::Read(result),
        result = write => Transfer::Wrote(result),
    }
}
