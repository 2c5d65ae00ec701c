//! One connection to an agent, of the several that it may have in turn.

use std::future::pending;
use std::io;

use tokio::io::AsyncReadExt;

use crate::protocol::frame::Decoder;
use crate::protocol::resume::Outbox;
use crate::remote::tree::Sink;
use crate::remote::{Connection, Reader, RemoteProcess};

pub struct Wire {
    pub reader: Reader,
    /// `None` after a failed write. The reader reports the end, after the agent's last messages.
    pub writer: Option<Sink>,
    pub process: RemoteProcess,
    pub decoder: Decoder,
    /// `Resume` has not been answered yet.
    pub is_resuming: bool,
}

impl Wire {
    pub fn new(
        Connection { reader, writer, process }: Connection<Sink>,
        is_resuming: bool,
    ) -> Self {
        Self { reader, writer: Some(writer), process, decoder: Decoder::default(), is_resuming }
    }
}

pub enum Transfer {
    Read(io::Result<usize>),
    Wrote(io::Result<usize>),
}

/// One read or one write, whichever is possible first. It is cancel-safe.
pub async fn transfer(wire: &mut Option<Wire>, outbox: &mut Outbox) -> Transfer {
    let Some(Wire { reader, writer, decoder, .. }) = wire else { return pending().await };
    let write = async {
        match writer.as_mut().filter(|_| outbox.has_unwritten()) {
            Some(writer) => writer.write(outbox).await,
            None => pending().await,
        }
    };
    tokio::select! {
        result = reader.read(decoder.space()) => Transfer::Read(result),
        result = write => Transfer::Wrote(result),
    }
}
