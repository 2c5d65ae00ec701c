//! A relay on a host. It starts as an agent, and its standard streams are its link to the head. `ps`
//! shows it as `job-relay`.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver, UnboundedSender};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;

use super::{ChannelId, FromRelay, PIECE, Target, ToRelay, WRITE_SIZE};
use crate::base::error::Error;
use crate::protocol::frame::{self, Decoder};
use crate::protocol::resume::Chunk;
use crate::remote::{Connection, Connector, block_on, connect};
use crate::spec::{Host, RemoteOptions};

/// How many messages may wait for the link. Beyond that, channels take turns.
const MOST_WAITING: usize = 64;
/// How long the head's last frames may take to reach the agents.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the head's bytes go. The head bounds what it sends without an acknowledgement.
#[derive(Default)]
pub(super) struct Channels {
    inputs: HashMap<ChannelId, UnboundedSender<Chunk>>,
    kept: VecDeque<Chunk>,
    /// The number of the first of `kept`.
    forgotten: u64,
}

/// `input` is the head's connection, after `ConnRequest::Relay`.
pub fn main(mut input: File) -> io::Result<()> {
    // The name lacks "rcx", as that of the head's own relay does.
    let _ = nix::sys::prctl::set_name(c"job-relay");
    let options: RemoteOptions = frame::read(&mut input)?;
    let streams = [input.into(), io::stdout().as_fd().try_clone_to_owned()?];
    block_on(async { serve(streams, &options).await.map_err(Error::launch) })
        .map_err(io::Error::other)
}

async fn serve([input, output]: [OwnedFd; 2], options: &RemoteOptions) -> io::Result<()> {
    for stream in [&input, &output] {
        fcntl(stream, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // As for an agent: a larger pipe is only faster.
        let _ = fcntl(stream, FcntlArg::F_SETPIPE_SZ(1 << 20));
    }
    // Some SSH servers give sockets in place of pipes, and those are read and written alike.
    let mut input = pipe::Receiver::from_owned_fd_unchecked(input)?;
    let (to_head, messages) = mpsc::channel(MOST_WAITING);
    spawn_local(write(pipe::Sender::from_owned_fd_unchecked(output)?, messages));

    let connector = Connector::new(options).without_prompts();
    // Every agent's heartbeats pass here, so after a lease in silence no agent needs this relay.
    let lease = connector.timeout.map(|_| connector.longest_lease());
    let patient = Connector { timeout: lease, ..connector.clone() };
    let (mut channels, mut tasks) = (Channels::default(), JoinSet::new());
    let mut decoder = Decoder::default();
    while let Ok(Ok(length @ 1..)) = patient.with_timeout(input.read(decoder.space())).await {
        decoder.filled(length);
        while let Some(message) = decoder.message()? {
            match message {
                ToRelay::Open(id, target) => {
                    let (input, to_head) = (channels.open(id), to_head.clone());
                    tasks.spawn_local(serve_channel(
                        id,
                        *target,
                        connector.clone(),
                        input,
                        to_head,
                    ));
                }
                other => channels.handle(other),
            }
        }
        while tasks.try_join_next().is_some() {}
    }
    drop(channels);
    let _ = timeout(LAST_WRITE_TIMEOUT, tasks.join_all()).await;
    Ok(())
}

impl Channels {
    pub(super) fn open(&mut self, id: ChannelId) -> UnboundedReceiver<Chunk> {
        let (input, queue) = mpsc::unbounded_channel();
        self.inputs.insert(id, input);
        queue
    }

    /// Takes any message but `Open`.
    pub(super) fn handle(&mut self, message: ToRelay) {
        match message {
            ToRelay::Open(..) => {}
            ToRelay::Data(id, bytes) => self.send(id, Arc::new(bytes.into_vec())),
            ToRelay::Keep(bytes) => self.kept.push_back(Arc::new(bytes.into_vec())),
            ToRelay::Kept(id, number) => {
                self.send(id, Arc::clone(&self.kept[(number - self.forgotten) as usize]))
            }
            ToRelay::Forget => {
                self.kept.pop_front();
                self.forgotten += 1;
            }
            ToRelay::Close(id) => _ = self.inputs.remove(&id),
        }
    }

    fn send(&self, id: ChannelId, bytes: Chunk) {
        self.inputs.get(&id).map(|input| input.send(bytes));
    }
}

/// Gathers the waiting messages of all channels into each write.
async fn write(mut output: pipe::Sender, mut messages: Receiver<FromRelay>) -> io::Result<()> {
    let mut bytes = Vec::new();
    while let Some(message) = messages.recv().await {
        frame::encode(&message, &mut bytes);
        if messages.is_empty() || bytes.len() >= WRITE_SIZE {
            output.write_all(&bytes).await?;
            bytes.clear();
        }
    }
    Ok(())
}

async fn serve_channel(
    id: ChannelId,
    target: Target,
    connector: Connector,
    mut input: UnboundedReceiver<Chunk>,
    to_head: Sender<FromRelay>,
) {
    let (host, login) = match target {
        Target::Own => (Host::this_machine(), None),
        Target::Other(host, login) => (host, Some(Arc::new(login))),
    };
    let connector = Connector { login, ..connector };
    let connection = tokio::select! {
        connection = Box::pin(connect(&host, &connector)) => connection.ok(),
        // Before `Opened`, the head can only close the channel.
        _ = input.recv() => None,
    };
    let last_words = match connection {
        Some(connection) => carry(id, connection, input, &to_head).await,
        // The head tries itself, and says why if it fails too.
        None => String::new(),
    };
    let _ = to_head.send(FromRelay::Ended(id, last_words)).await;
}

/// Passes bytes both ways until either side closes. Returns the end of the agent's stderr.
async fn carry(
    id: ChannelId,
    Connection { mut reader, mut writer, process }: Connection,
    mut input: UnboundedReceiver<Chunk>,
    to_head: &Sender<FromRelay>,
) -> String {
    let up = async move {
        let _ = to_head.send(FromRelay::Opened(id)).await;
        let mut bytes = vec![0; PIECE];
        while let Ok(length @ 1..) = reader.read(&mut bytes).await {
            if to_head.send(FromRelay::Data(id, ByteBuf::from(&bytes[..length]))).await.is_err() {
                // The head has gone, and its last frames may still be on their way down.
                pending::<()>().await;
            }
        }
    };
    let down = async move {
        // After a failed write the reader reports the end, once it has the agent's last messages.
        let mut is_open = true;
        while let Some(bytes) = input.recv().await {
            is_open = is_open && writer.write_all(&bytes).await.is_ok();
        }
    };
    tokio::select! {
        () = up => {}
        () = down => {}
    }
    process.stderr_tail().await
}
