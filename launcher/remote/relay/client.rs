//! The head's side of the relay: starts it, passes requests and notices, and asks its questions.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{Arc, LazyLock};

use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use super::{FromRelay, Open, Question, ToRelay};
use crate::base::error::Error;
use crate::base::{full_screen, log};
use crate::protocol::WaitStatus;
use crate::protocol::frame::{self, Decoder};
use crate::remote::Connector;
use crate::remote::pool::{AgentEvent, Frames, Notice, Request};
use crate::remote::ssh::{Passphrases, Terminal};
use crate::spec::{Host, RemoteOptions};

/// Keeps a frame far below its limit when thousands of hosts are sent thousands of files.
const MOST_IN_BATCH: usize = 1 << 17;

/// Kept here, since each attempt at a job has a new relay.
static PASSPHRASES: LazyLock<Mutex<Passphrases>> = LazyLock::new(Mutex::default);

/// Runs a relay for `hosts` until it exits. If it fails, they are all lost.
pub async fn start(
    hosts: Vec<(usize, Host)>,
    options: RemoteOptions,
    requests: UnboundedReceiver<(usize, Request)>,
    notices: UnboundedSender<Notice>,
) {
    let lease = Connector::new(&options).longest_lease();
    let open = Open { hosts, options, passphrases: PASSPHRASES.lock().await.clone() };
    let failure = match run(&open, requests, &notices).await {
        Ok(status) if status.is_success() => return,
        Ok(status) => format!("{status}\nSee whether this machine ran out of memory."),
        Err(error) => format!("cannot run: {error}\nCheck `ulimit -u` and `ulimit -n` here."),
    };
    for (host, name) in open.hosts {
        let error = Error::launch(format!("lost {name}: rcx's relay on this machine {failure}"));
        let _ = notices.send(Notice { host, event: AgentEvent::Lost(error), lease: Some(lease) });
    }
}

async fn run(
    open: &Open,
    requests: UnboundedReceiver<(usize, Request)>,
    notices: &UnboundedSender<Notice>,
) -> io::Result<WaitStatus> {
    let (ours, theirs) = UnixStream::pair()?;
    // This link still works after an upgrade has replaced the file.
    let mut relay = Command::new("/proc/self/exe")
        .arg0("rcx")
        .arg("relay")
        .process_group(0)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    ours.set_nonblocking(true)?;
    let mut socket = tokio::net::UnixStream::from_std(ours)?;
    let ((reader, writer), (answers, answered)) = (socket.split(), mpsc::unbounded_channel());
    let writing = async {
        // The reader sees the relay's end too, after its last notices.
        let _ = write(writer, open, requests, answered).await;
        std::future::pending().await
    };
    tokio::select! {
        _ = read(reader, notices, answers) => {}
        () = writing => {}
    }
    drop(socket);
    Ok(relay.wait().await?.into())
}

async fn write(
    mut writer: WriteHalf<'_>,
    open: &Open,
    mut requests: UnboundedReceiver<(usize, Request)>,
    mut answers: UnboundedReceiver<Option<String>>,
) -> io::Result<()> {
    let (mut bytes, mut queued) = (Vec::new(), Vec::new());
    frame::encode(open, &mut bytes);
    loop {
        writer.write_all(&std::mem::take(&mut bytes)).await?;
        let message = tokio::select! {
            1.. = requests.recv_many(&mut queued, MOST_IN_BATCH) => batch(std::mem::take(&mut queued)),
            Some(answer) = answers.recv() => ToRelay::Answer(answer),
            else => return Ok(()),
        };
        frame::encode(&message, &mut bytes);
    }
}

fn batch(queued: Vec<(usize, Request)>) -> ToRelay {
    // `distinct` keeps each chunk alive, so no two have the same address.
    let (mut indices, mut distinct) = (HashMap::new(), Vec::new());
    let mut index = |Frames(chunk)| {
        *indices.entry(Arc::as_ptr(&chunk)).or_insert_with(|| {
            distinct.push(chunk);
            distinct.len() - 1
        })
    };
    let requests = queued.into_iter().map(|(host, it)| (host, it.map(&mut index))).collect();
    let frames = distinct.into_iter().map(|it| ByteBuf::from(Arc::unwrap_or_clone(it))).collect();
    ToRelay::Requests { frames, requests }
}

async fn read(
    mut reader: ReadHalf<'_>,
    notices: &UnboundedSender<Notice>,
    answers: UnboundedSender<Option<String>>,
) -> io::Result<()> {
    let (mut decoder, mut prompts, mut asides) = (Decoder::default(), JoinSet::new(), Vec::new());
    while let length @ 1.. = reader.read(decoder.space()).await? {
        decoder.filled(length);
        while let Some(message) = decoder.message()? {
            match message {
                FromRelay::Notice(notice) => _ = notices.send(notice),
                FromRelay::Say(text) => log::say(text),
                FromRelay::Ask(question) => {
                    if matches!(question, Question::StepAside) {
                        asides.push(full_screen::step_aside());
                    }
                    let answers = answers.clone();
                    prompts.spawn_local(async move { answers.send(ask(question).await) });
                }
                FromRelay::Return => asides.clear(),
            }
        }
    }
    Ok(())
}

pub(super) async fn ask(question: Question) -> Option<String> {
    let _aside = full_screen::step_aside();
    match question {
        Question::Text(text) => Some(Terminal::open()?.ask(&text).await),
        Question::Passphrase(file) => {
            let is_again = PASSPHRASES.lock().await.contains_key(&file);
            let again = if is_again { "that was wrong; " } else { "" };
            let text = format!("{again}passphrase for {}:", file.display());
            let answer = Terminal::open()?.ask_secret(&text).await;
            PASSPHRASES.lock().await.entry(file).or_default().push(answer.clone());
            Some(answer)
        }
        Question::StepAside => None,
    }
}
