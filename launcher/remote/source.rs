//! What the head has queued for one agent, as chunks of frames. Files are read on another thread,
//! and no faster than the agent acknowledges them.

use std::ffi::OsString;
use std::fs::File;
use std::future::pending;
use std::io::{self, Read};
use std::path::Path;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinHandle, spawn_blocking};

use super::pool::{Frames, Request};
use crate::base::error::{Error, Result};
use crate::protocol::SetupRequest;
use crate::protocol::resume::Chunk;

const FILE_CHUNK: u64 = 256 << 10;
/// How many bytes of files may be unacknowledged, for all hosts together.
const FILE_WINDOW: u64 = 256 << 20;

pub struct Source {
    requests: UnboundedReceiver<Request>,
    window: u64,
    upload: Option<Upload>,
}

struct Upload {
    from: OsString,
    to: OsString,
    /// `None` before the first read, and during one.
    file: Option<File>,
    reading: Option<JoinHandle<io::Result<Piece>>>,
}

/// The file, handed back by the thread that read it, and what it read.
type Piece = (File, Vec<u8>);

impl Source {
    pub fn new(requests: UnboundedReceiver<Request>, hosts: usize) -> Self {
        let window = (FILE_WINDOW / hosts as u64).clamp(FILE_CHUNK, 64 * FILE_CHUNK);
        Self { requests, window, upload: None }
    }

    /// `backlog` is how many bytes the agent has yet to acknowledge. It is cancel-safe.
    pub async fn next(&mut self, backlog: u64) -> Result<Chunk> {
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => match self.requests.recv().await {
                Some(Request::Frames(frames)) => return Ok(frames.into_chunk()),
                Some(Request::File { from, to }) => {
                    none.insert(Upload { from, to, file: None, reading: None })
                }
                Some(Request::Close) | None => pending().await,
            },
        };
        if backlog > self.window {
            return pending().await;
        }
        let bytes = upload.read().await.map_err(|error| {
            Error::launch(format!("cannot read {}: {error}", Path::new(&upload.from).display()))
        })?;
        let path = upload.to.clone();
        if bytes.len() < FILE_CHUNK as usize {
            self.upload = None;
        }
        Ok(Frames::new([SetupRequest::File { path, bytes }]).into_chunk())
    }
}

impl Upload {
    async fn read(&mut self) -> io::Result<Vec<u8>> {
        let reading = self.reading.get_or_insert_with(|| {
            let (file, path) = (self.file.take(), self.from.clone());
            spawn_blocking(move || {
                let (file, mut bytes) = (file.map_or_else(|| File::open(path), Ok)?, Vec::new());
                (&file).take(FILE_CHUNK).read_to_end(&mut bytes)?;
                Ok((file, bytes))
            })
        });
        let (file, bytes) = reading.await??;
        (self.file, self.reading) = (Some(file), None);
        Ok(bytes)
    }
}
