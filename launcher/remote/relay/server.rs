//! The relay's process. Its standard input is a socket to the head.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};

use nix::unistd::{Pid, getpgid, getppid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::{FromRelay, Open, Question, ToRelay};
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::signals::Signals;
use crate::protocol::frame::{self, Decoder};
use crate::remote::conn::Context;
use crate::remote::pool::{self, Frames, Notice, Request};
use crate::remote::tree::Tree;
use crate::remote::{Connector, block_on, ssh};

const WRITE_SIZE: usize = 256 << 10;

static TO_HEAD: OnceLock<UnboundedSender<FromRelay>> = OnceLock::new();
/// Who waits for the head's answer. `ssh` asks one question at a time.
static ASKER: Mutex<Option<oneshot::Sender<Option<String>>>> = Mutex::new(None);

pub fn main() -> Result<ExitCode> {
    // The name lacks "rcx", so that after `pkill -9 rcx` it still tells the agents.
    let _ = nix::sys::prctl::set_name(c"job-relay");
    block_on(async { serve().await.map_err(Error::launch) })?;
    Ok(ExitCode::SUCCESS)
}

async fn serve() -> io::Result<()> {
    // A scheduler signals all of a job's processes. What follows is the head's decision.
    let _signals = Signals::listen()?;
    let mut socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Open { hosts, options, passphrases } = frame::read(&mut socket)?;
    let socket = std::os::unix::net::UnixStream::from(OwnedFd::from(socket));
    socket.set_nonblocking(true)?;
    let (reader, writer) = UnixStream::from_std(socket)?.into_split();

    let (to_head, messages) = mpsc::unbounded_channel();
    TO_HEAD.get_or_init(|| to_head);
    log::redirect(|text| tell(FromRelay::Say(text)));
    ssh::remember(passphrases).await;

    let ((queue, requests), (notices, noticed)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let mut context = Context::new(Connector::new(&options), notices);
    context.tree = Rc::new(Tree::start(&hosts, &options, &context.connector));
    spawn_local(context.clone().watch_for_sleep());
    spawn_local(read(reader, queue));
    let writing = spawn_local(write(writer, noticed, messages, Rc::clone(&context.is_backed_up)));
    pool::serve(hosts, context, requests).await;
    writing.await?
}

async fn read(
    mut reader: OwnedReadHalf,
    queue: UnboundedSender<(usize, Request)>,
) -> io::Result<()> {
    let mut decoder = Decoder::default();
    while let length @ 1.. = reader.read(decoder.space()).await? {
        decoder.filled(length);
        while let Some(message) = decoder.message()? {
            match message {
                ToRelay::Requests { frames, requests } => {
                    let frames: Vec<Frames> = frames.into_iter().map(Frames::from).collect();
                    let mut files = HashMap::new();
                    for (host, mut request) in requests {
                        // Hosts that are sent a file at the same time share its pieces.
                        if let Request::File(file) = &mut request {
                            let pieces = files.entry((file.from.clone(), file.to.clone()));
                            file.pieces = Arc::clone(pieces.or_default());
                        }
                        let _ = queue.send((host, request.map(|index| frames[index].clone())));
                    }
                }
                ToRelay::Answer(answer) => {
                    ASKER.lock().unwrap().take().map(|asker| asker.send(answer));
                }
            }
        }
    }
    Ok(())
}

/// Returns once every agent has ended and the head has all notices.
async fn write(
    mut writer: OwnedWriteHalf,
    mut notices: UnboundedReceiver<Notice>,
    mut messages: UnboundedReceiver<FromRelay>,
    is_backed_up: Rc<Cell<bool>>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    loop {
        let message = tokio::select! {
            biased;
            Some(message) = messages.recv() => message,
            notice = notices.recv() => match notice {
                Some(notice) => FromRelay::Notice(notice),
                None => return Ok(()),
            }
        };
        bytes.clear();
        frame::encode(&message, &mut bytes);
        while bytes.len() < WRITE_SIZE
            && let Ok(notice) = notices.try_recv()
        {
            frame::encode(&FromRelay::Notice(notice), &mut bytes);
        }
        is_backed_up.set(true);
        writer.write_all(&bytes).await?;
        is_backed_up.set(false);
    }
}

fn tell(message: FromRelay) {
    if let Some(head) = TO_HEAD.get() {
        let _ = head.send(message);
    }
}

/// Returns what the user typed, or `None` if the head has no terminal.
pub async fn ask(question: Question) -> Option<String> {
    if TO_HEAD.get().is_none() {
        // The commands for `--head` log in without a relay.
        return Box::pin(super::client::ask(question)).await;
    }
    let (asker, answer) = oneshot::channel();
    *ASKER.lock().unwrap() = Some(asker);
    tell(FromRelay::Ask(question));
    answer.await.ok()?
}

/// While one exists, the head leaves the terminal alone.
pub struct Aside(());

pub async fn step_aside() -> Aside {
    let aside = Aside(());
    ask(Question::StepAside).await;
    aside
}

impl Drop for Aside {
    fn drop(&mut self) {
        tell(FromRelay::Return);
    }
}

/// The head's process group, which a program must join to use the terminal.
pub fn head_group() -> Option<Pid> {
    getpgid(TO_HEAD.get().map(|_| getppid())).ok()
}
