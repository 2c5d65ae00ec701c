//! A relay on a host. It starts as an agent, and its standard streams are its link to the head. `ps`
//! shows it as `job-relay`.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{self, Sender, UnboundedReceiver, UnboundedSender};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::heartbeats::{Filter, Passed};
use super::uplink::{self, Outgoing};
use super::{ChannelId, Delivery, FromRelay, PIECE, Target, ToRelay};
use crate::base::error::Error;
use crate::protocol::frame::{self, Decoder};
use crate::protocol::resume::{Chunk, Liveness};
use crate::protocol::{ConnRequest, Heartbeat, ToAgent, heartbeat_interval};
use crate::remote::{Connection, Connector, block_on, connect};
use crate::spec::{Host, RemoteOptions};

/// How many messages may wait for the link. Beyond that, channels take turns.
const MOST_WAITING: usize = 64;
/// An agent's answer waits for the others' for the heartbeat interval divided by this.
const WAIT_DIVISOR: u32 = 10;
/// How long the head's last frames may take to reach the agents.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the head's bytes go. The head bounds what it sends without an acknowledgement.
#[derive(Default)]
pub(super) struct Channels {
    inputs: HashMap<ChannelId, UnboundedSender<Input>>,
    kept: VecDeque<Chunk>,
    /// The number of the first of `kept`.
    forgotten: u64,
}

/// What the head has sent for one agent.
pub(super) enum Input {
    Piece { bytes: Chunk, ends_frame: bool },
    Renew(bool),
    Heartbeat { hears_peer: bool },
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
    let output = pipe::Sender::from_owned_fd_unchecked(output)?;
    let interval = heartbeat_interval(options.timeout);
    spawn_local(uplink::write(output, messages, interval / WAIT_DIVISOR));
    let liveness = Rc::new(RefCell::new(Liveness::new(interval)));
    spawn_local(send_heartbeats(Rc::clone(&liveness), to_head.clone(), interval));

    let connector = Connector::new(options).without_prompts();
    // After a lease in silence, no agent needs this relay.
    let lease = connector.timeout.map(|_| connector.longest_lease());
    let patient = Connector { timeout: lease, ..connector.clone() };
    let (mut channels, mut tasks) = (Channels::default(), JoinSet::new());
    let mut decoder = Decoder::default();
    while let Ok(Ok(length @ 1..)) = patient.with_timeout(input.read(decoder.space())).await {
        decoder.filled(length);
        liveness.borrow_mut().received(None);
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

async fn send_heartbeats(
    liveness: Rc<RefCell<Liveness>>,
    to_head: Sender<Outgoing>,
    interval: Duration,
) {
    loop {
        let hears_peer = liveness.borrow().hears_peer();
        let _ = to_head.send(FromRelay::Heartbeat { hears_peer }.into()).await;
        sleep(interval).await;
    }
}

impl Channels {
    pub(super) fn open(&mut self, id: ChannelId) -> UnboundedReceiver<Input> {
        let (input, queue) = mpsc::unbounded_channel();
        self.inputs.insert(id, input);
        queue
    }

    /// Takes any message but `Open`.
    pub(super) fn handle(&mut self, message: ToRelay) {
        match message {
            ToRelay::Open(..) => {}
            ToRelay::Data(to, bytes) => self.deliver(to, &Arc::new(bytes.into_vec())),
            ToRelay::Keep(bytes) => self.kept.push_back(Arc::new(bytes.into_vec())),
            ToRelay::Kept(to, number) => {
                self.deliver(to, &self.kept[(number - self.forgotten) as usize])
            }
            ToRelay::Forget => {
                self.kept.pop_front();
                self.forgotten += 1;
            }
            ToRelay::Close(id) => _ = self.inputs.remove(&id),
            ToRelay::Renew(id, renews) => self.send(id, Input::Renew(renews)),
            ToRelay::Heartbeat { hears_peer } => {
                self.inputs.keys().for_each(|&id| self.send(id, Input::Heartbeat { hears_peer }))
            }
        }
    }

    fn deliver(&self, Delivery { channels, ends_frame }: Delivery, bytes: &Chunk) {
        for id in channels {
            self.send(id, Input::Piece { bytes: Arc::clone(bytes), ends_frame });
        }
    }

    fn send(&self, id: ChannelId, input: Input) {
        self.inputs.get(&id).map(|queue| queue.send(input));
    }
}

async fn serve_channel(
    id: ChannelId,
    target: Target,
    connector: Connector,
    mut input: UnboundedReceiver<Input>,
    to_head: Sender<Outgoing>,
) {
    let (host, login) = match target {
        Target::Own => (Host::this_machine(), None),
        Target::Other(host, login) => (host, Some(Arc::from(login))),
    };
    let connector = Connector { login, ..connector };
    let connection = tokio::select! {
        connection = Box::pin(connect(&host, &connector)) => connection.ok(),
        // Before `Opened`, the head sends no piece.
        () = async { while input.recv().await.is_some() {} } => None,
    };
    let interval = heartbeat_interval(connector.timeout);
    let last_words = match connection {
        Some(connection) => carry(id, connection, input, &to_head, interval).await,
        // The head tries itself, and says why if it fails too.
        None => String::new(),
    };
    let _ = to_head.send(FromRelay::Ended(id, last_words).into()).await;
}

/// Passes bytes both ways until either side closes. Returns the end of the agent's stderr.
async fn carry(
    id: ChannelId,
    Connection { mut reader, mut writer, process }: Connection,
    mut input: UnboundedReceiver<Input>,
    to_head: &Sender<Outgoing>,
    interval: Duration,
) -> String {
    let is_gathering = &Cell::new(false);
    let up = async move {
        let _ = to_head.send(FromRelay::Opened(id).into()).await;
        let mut filter = Filter::new(interval);
        loop {
            // A short pause, so that a silence is noticed soon after a heartbeat is overdue.
            let passed = match timeout(interval / 2, reader.read(filter.space())).await {
                Ok(Ok(length @ 1..)) => filter.filled(length),
                Ok(_) => return,
                Err(_) => Ok(filter.check_silence()),
            };
            let Ok(Passed { bytes, urgency }) = passed else { return };
            is_gathering.set(filter.is_gathering());
            for piece in bytes.chunks(PIECE) {
                let message = FromRelay::Data(id, ByteBuf::from(piece));
                if to_head.send(Outgoing { message, urgency }).await.is_err() {
                    // The head has gone, and its last frames may still be on their way down.
                    pending::<()>().await;
                }
            }
        }
    };
    let down = async move {
        let (mut is_open, mut renews, mut is_between_frames) = (true, false, true);
        while let Some(input) = input.recv().await {
            let bytes = match input {
                Input::Piece { bytes, ends_frame } => {
                    is_between_frames = ends_frame;
                    Some(bytes)
                }
                // The head sends no more heartbeats of its own, and the link's next may be far off.
                Input::Renew(wanted) => {
                    renews = wanted;
                    (renews && is_between_frames).then(|| heartbeat(true))
                }
                Input::Heartbeat { hears_peer } => {
                    (renews && is_between_frames && is_gathering.get())
                        .then(|| heartbeat(hears_peer))
                }
            };
            // After a failed write the reader reports the end, once it has the agent's last messages.
            if let Some(bytes) = bytes.filter(|_| is_open) {
                is_open = writer.write_all(&bytes).await.is_ok();
            }
        }
    };
    tokio::select! {
        () = up => {}
        () = down => {}
    }
    process.stderr_tail().await
}

/// It acknowledges nothing, since only the head can.
fn heartbeat(hears_peer: bool) -> Chunk {
    let (heartbeat, mut bytes) = (Heartbeat { received: 0, hears_peer }, Vec::new());
    frame::encode(&ToAgent::Conn(ConnRequest::Heartbeat(heartbeat)), &mut bytes);
    Arc::new(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;
    use crate::protocol::{ConnReport, ToHead};
    use crate::remote::{RemoteProcess, StderrBuffer};

    /// Returns how many heartbeats a relay adds to `inputs` for an agent that is on time.
    async fn renewals(inputs: Vec<Input>) -> usize {
        let ((mut from_agent, reader), (writer, mut to_agent)) = (duplex(4096), duplex(4096));
        let process = RemoteProcess::new(StderrBuffer::default(), async { None });
        let connection =
            Connection { reader: Box::new(reader), writer: Box::new(writer) as _, process };
        let ((queue, input), (to_head, mut at_head)) =
            (mpsc::unbounded_channel(), mpsc::channel(8));
        let head = async move {
            let (on_time, mut bytes) = (Heartbeat { received: 0, hears_peer: true }, Vec::new());
            frame::encode(&ToHead::Conn(ConnReport::Heartbeat(on_time)), &mut bytes);
            from_agent.write_all(&bytes).await.unwrap();
            while !matches!(
                at_head.recv().await,
                Some(Outgoing { message: FromRelay::Data(..), .. })
            ) {}
            inputs.into_iter().for_each(|it| queue.send(it).unwrap());
            drop(queue);
            to_agent.read_to_end(&mut Vec::new()).await.unwrap() / heartbeat(true).len()
        };
        tokio::join!(head, carry(0, connection, input, &to_head, Duration::from_secs(3600))).0
    }

    #[tokio::test]
    async fn a_lease_is_renewed_only_by_the_heads_heartbeats_and_while_it_asks_for_that() {
        let beat = || Input::Heartbeat { hears_peer: true };
        let piece = |ends_frame| Input::Piece { bytes: Chunk::default(), ends_frame };
        let (start, stop) = (|| Input::Renew(true), Input::Renew(false));
        assert_eq!(renewals(vec![beat(), beat()]).await, 0);
        assert_eq!(renewals(vec![start(), beat(), beat()]).await, 3);
        assert_eq!(renewals(vec![start(), stop, beat(), beat()]).await, 1);
        assert_eq!(renewals(vec![start(), piece(false), beat(), piece(true), beat()]).await, 2);
    }
}
