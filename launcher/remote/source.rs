//! What the head has queued for one agent, as chunks of frames. Files are read on another thread,
//! and no faster than the agent acknowledges them.

use std::ffi::OsString;
use std::fs::File;
use std::future::pending;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::{Deserialize, Serialize};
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

/// A file that is read piece by piece as it is sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileToSend {
    pub from: OsString,
    pub to: OsString,
    /// Hosts that share these get the same chunks, which a relay is then sent only once.
    #[serde(skip)]
    pub pieces: Arc<Mutex<Vec<ReadPiece>>>,
}

/// A piece that has been read. It lasts while a connection holds its chunk.
#[derive(Clone, Default)]
pub struct ReadPiece {
    chunk: Weak<Vec<u8>>,
    is_last: bool,
}

struct Upload {
    source: FileToSend,
    next_piece: usize,
    /// `None` before the first read, and during one.
    file: Option<File>,
    /// The thread hands the file back.
    reading: Option<JoinHandle<(Option<File>, io::Result<Piece>)>>,
}

/// A frame of the file, and whether it is the last.
type Piece = (Chunk, bool);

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
                Some(Request::File(source)) => {
                    none.insert(Upload { source, next_piece: 0, file: None, reading: None })
                }
                Some(Request::Close) | None => pending().await,
            },
        };
        if backlog > self.window {
            return pending().await;
        }
        let (chunk, is_last) = upload.read().await.map_err(|error| {
            let from = Path::new(&upload.source.from).display();
            Error::launch(format!("cannot read {from}: {error}"))
        })?;
        if is_last {
            self.upload = None;
        }
        Ok(chunk)
    }
}

impl Upload {
    async fn read(&mut self) -> io::Result<Piece> {
        let reading = self.reading.get_or_insert_with(|| {
            let (source, index, mut file) =
                (self.source.clone(), self.next_piece, self.file.take());
            spawn_blocking(move || {
                let piece = source.piece(index, &mut file);
                (file, piece)
            })
        });
        let (file, piece) = reading.await?;
        (self.file, self.reading, self.next_piece) = (file, None, self.next_piece + 1);
        piece
    }
}

impl FileToSend {
    /// Blocks. It opens `file` if it has to read.
    fn piece(&self, index: usize, file: &mut Option<File>) -> io::Result<Piece> {
        // The lock is held during the read, so that hosts which ask together get one chunk.
        let mut pieces = self.pieces.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(read) = pieces.get(index)
            && let Some(chunk) = read.chunk.upgrade()
        {
            return Ok((chunk, read.is_last));
        }
        let file = match file {
            Some(file) => file,
            none => none.insert(File::open(&self.from)?),
        };
        file.seek(SeekFrom::Start(index as u64 * FILE_CHUNK))?;
        let mut bytes = Vec::new();
        file.take(FILE_CHUNK).read_to_end(&mut bytes)?;
        let is_last = bytes.len() < FILE_CHUNK as usize;
        let chunk = Frames::new([SetupRequest::File { path: self.to.clone(), bytes }]).into_chunk();
        if pieces.len() == index {
            pieces.push(ReadPiece::default());
        }
        pieces[index] = ReadPiece { chunk: Arc::downgrade(&chunk), is_last };
        Ok((chunk, is_last))
    }
}
