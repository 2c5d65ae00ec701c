//! Runs one rcx command on another host, for `--head`: this machine's side of `protocol::command`.

use std::ffi::OsString;
use std::future::pending;
use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::{Connection, Connector, Reader, Writer, connect};
use crate::base::error::{Error, Result, code};
use crate::base::os;
use crate::protocol::command::{CommandReport, CommandRequest};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::{ConnRequest, OutputStream, ToAgent, WindowSize};
use crate::spec::Host;

/// Well above the interval of the heartbeats, whatever the host timeout is.
const LEAST_SILENCE: Duration = Duration::from_secs(10);

/// A connection on which one command can run.
pub struct RemoteCommand {
    host: String,
    connection: Connection,
    connector: Connector,
}

impl RemoteCommand {
    pub async fn open(host: &Host, connector: &Connector) -> Result<Self> {
        let connection = Box::pin(connect(host, connector)).await?;
        let timeout = connector.timeout.map(|it| it.max(LEAST_SILENCE));
        let connector = Connector { timeout, ..connector.clone() };
        Ok(Self { host: host.to_string(), connection, connector })
    }

    /// Prints what the command prints, and returns its exit code.
    pub async fn run(
        self,
        arguments: Vec<OsString>,
        input: impl Read + Send + 'static,
    ) -> Result<u8> {
        let size = console::Term::stdout().size_checked();
        let window = size.map(|(rows, columns)| WindowSize { rows, columns });
        let print = |stream, bytes: &[u8]| match stream {
            OutputStream::Stdout => io::stdout().write_all(bytes).and(io::stdout().flush()),
            OutputStream::Stderr => io::stderr().write_all(bytes),
        };
        let request =
            CommandRequest { arguments, window, merges_streams: os::streams_are_merged() };
        self.exchange(request, input, print).await
    }

    /// Returns the command's stdout. If it fails, its stderr is the error.
    pub async fn output(self, arguments: &[&str], input: Vec<u8>) -> Result<Vec<u8>> {
        let (host, mut streams) = (self.host.clone(), [Vec::new(), Vec::new()]);
        let arguments = arguments.iter().map(OsString::from).collect();
        let request = CommandRequest { arguments, window: None, merges_streams: false };
        let keep = |stream, bytes: &[u8]| Write::write_all(&mut streams[stream as usize], bytes);
        let code = self.exchange(request, io::Cursor::new(input), keep).await?;
        let [stdout, stderr] = streams;
        if code == 0 && !stdout.is_empty() {
            return Ok(stdout);
        }
        let said = String::from_utf8_lossy(&stderr).replace("rcx: ", "");
        Err(Error::new(code.max(code::FAILED), format!("on {host}: {}", said.trim_end())))
    }

    /// For a hidden command that reads one frame and prints one.
    pub async fn call<T: DeserializeOwned>(
        self,
        name: &str,
        question: impl Serialize,
    ) -> Result<T> {
        let mut input = Vec::new();
        frame::encode(&question, &mut input);
        frame::read(&mut &*self.output(&[name], input).await?).map_err(Error::launch)
    }

    async fn exchange(
        self,
        request: CommandRequest,
        input: impl Read + Send + 'static,
        print: impl FnMut(OutputStream, &[u8]) -> io::Result<()>,
    ) -> Result<u8> {
        let Connection { reader, writer, process } = self.connection;
        let ended = tokio::select! {
            ended = receive(reader, &self.connector, print) => ended,
            error = send(writer, request, input) => Err(format!("cannot read the input: {error}")),
        };
        process.close().await;
        ended.map_err(|why| Error::launch(format!("lost the connection to {}: {why}", self.host)))
    }
}

/// Returns only if the input cannot be read. The receiver reports a broken connection.
async fn send(
    mut writer: Writer,
    request: CommandRequest,
    mut input: impl Read + Send + 'static,
) -> io::Error {
    let (queue, mut chunks) = mpsc::channel(4);
    thread::spawn(move || {
        loop {
            let mut bytes = vec![0; 64 << 10];
            let read = input.read(&mut bytes).map(|length| bytes[..length].to_vec());
            let is_last = !read.as_ref().is_ok_and(|it| !it.is_empty());
            if queue.blocking_send(read).is_err() || is_last {
                return;
            }
        }
    });
    let mut bytes = Vec::new();
    frame::encode(&ToAgent::Conn(ConnRequest::Command(request)), &mut bytes);
    while writer.write_all(&std::mem::take(&mut bytes)).await.is_ok() {
        match chunks.recv().await {
            Some(Ok(chunk)) => frame::encode(&Bytes::new(&chunk), &mut bytes),
            Some(Err(error)) => return error,
            None => break,
        }
    }
    pending().await
}

async fn receive(
    mut reader: Reader,
    connector: &Connector,
    mut print: impl FnMut(OutputStream, &[u8]) -> io::Result<()>,
) -> std::result::Result<u8, String> {
    let mut decoder = Decoder::default();
    loop {
        match connector.with_timeout(reader.read(decoder.space())).await {
            Ok(Ok(0)) => return Err("it closed".into()),
            Ok(Ok(length)) => decoder.filled(length),
            Ok(Err(error)) => return Err(os::reason(&error)),
            Err(_) => return Err("it fell silent".into()),
        }
        while let Some(report) = decoder.message().map_err(|error| error.to_string())? {
            match report {
                // The reader has left, as `head` does, or the disk is full.
                CommandReport::Output(stream, bytes) if print(stream, &bytes).is_err() => {
                    return Ok(code::FAILED);
                }
                CommandReport::Output(..) | CommandReport::Heartbeat => {}
                CommandReport::Exited(code) => return Ok(code),
            }
        }
    }
}

/// A hidden command's side of [`RemoteCommand::call`].
pub fn question<T: DeserializeOwned>() -> Result<T> {
    frame::read(&mut io::stdin()).map_err(|error| Error::launch(format!("no request: {error}")))
}

pub fn answer(answer: &impl Serialize) -> Result<()> {
    let mut bytes = Vec::new();
    frame::encode(answer, &mut bytes);
    io::stdout().write_all(&bytes).and(io::stdout().flush()).map_err(Error::launch)
}
