//! Sends many files as a few large messages, and receives them as drafts that nobody else sees.

use std::collections::VecDeque;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use sha2::{Digest as _, Sha256};

use super::{at, changed, finish};
use crate::protocol::files::{Digest, Kind, Piece};
use crate::protocol::stage::Stamp;

const BATCH: u64 = 256 << 10;
/// What each piece counts for besides its bytes, so that a batch of empty files ends too.
const PIECE_COST: u64 = 512;
/// A large draft is flushed after this many bytes, so that no one flush takes long.
const MOST_UNFLUSHED: u64 = 64 << 20;

/// How many batches may be under way to or from each of `hosts` hosts. Many hosts together fill the
/// link with few each, and no more than fit in an agent's pipe spare sshd its slow buffering.
pub fn window(hosts: usize) -> usize {
    (32 / hosts.max(1)).clamp(4, 32)
}

/// A file as it was when it was listed.
#[derive(Clone)]
pub struct Original {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub digest: Digest,
    /// A file that holds its bytes from this offset on, whatever has happened to it since.
    pub kept: Option<(Arc<File>, u64)>,
}

#[derive(Default)]
pub struct Outgoing {
    queue: VecDeque<Original>,
    /// The first in the queue, once it is open.
    reading: Option<Reading>,
}

struct Reading {
    file: Arc<File>,
    done: u64,
    stamp: Stamp,
    /// Only if the stamp is not the listed one, which leaves the bytes to be checked.
    hash: Option<Sha256>,
}

impl Outgoing {
    pub fn extend(&mut self, files: impl IntoIterator<Item = Original>) {
        self.queue.extend(files);
    }

    /// Empty once all has been sent.
    pub fn batch(&mut self) -> Vec<Piece> {
        let (mut pieces, mut room) = (Vec::new(), BATCH);
        while let Some(original) = self.queue.front().filter(|_| room > 0) {
            let piece = read(original, &mut self.reading, room).unwrap_or_else(|error| Piece {
                bytes: Vec::new(),
                end: Some(Err(at(&original.path)(error).to_string())),
            });
            if piece.end.is_some() {
                self.queue.pop_front();
                self.reading = None;
            }
            room = room.saturating_sub(piece.bytes.len() as u64 + PIECE_COST);
            pieces.push(piece);
        }
        pieces
    }
}

fn read(original: &Original, reading: &mut Option<Reading>, most: u64) -> io::Result<Piece> {
    let reading = match (reading, &original.kept) {
        (Some(reading), _) => reading,
        (none, Some((file, _))) => {
            none.insert(Reading { file: file.clone(), done: 0, stamp: original.stamp, hash: None })
        }
        (none, None) => {
            let file = Arc::new(File::open(&original.path)?);
            let stamp = Stamp::of(&file.metadata()?);
            let hash = (stamp != original.stamp).then(Sha256::new);
            none.insert(Reading { file, done: 0, stamp, hash })
        }
    };
    let size = original.stamp.size;
    let mut bytes = vec![0; most.min(size - reading.done) as usize];
    let offset = original.kept.as_ref().map_or(0, |&(_, start)| start) + reading.done;
    match reading.file.read_exact_at(&mut bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(changed()),
        result => result?,
    }
    reading.done += bytes.len() as u64;
    reading.hash.iter_mut().for_each(|hash| hash.update(&bytes));
    if reading.done < size {
        return Ok(Piece { bytes, end: None });
    }
    let is_unchanged = match reading.hash.take() {
        Some(hash) => reading.stamp.size == size && finish(hash) == original.digest,
        None => original.kept.is_some() || Stamp::of(&reading.file.metadata()?) == reading.stamp,
    };
    if is_unchanged { Ok(Piece { bytes, end: Some(Ok(())) }) } else { Err(changed()) }
}

/// Writes a piece to a draft. After the last, the draft has the original's mode and time.
pub fn write(mut draft: &File, piece: &Piece, kind: &Kind) -> io::Result<()> {
    draft.write_all(&piece.bytes)?;
    if kind.size() > Some(MOST_UNFLUSHED)
        && draft.stream_position()? % MOST_UNFLUSHED < piece.bytes.len() as u64
    {
        draft.sync_data()?;
    }
    match (&piece.end, kind) {
        (Some(Err(reason)), _) => Err(io::Error::other(reason.clone())),
        (Some(Ok(())), &Kind::File { mode, modified: (seconds, nanoseconds), .. }) => {
            draft.set_permissions(Permissions::from_mode(mode & 0o777))?;
            draft
                .set_modified(UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32))
        }
        _ => Ok(()),
    }
}

/// Unlike dropping the file, this returns the write errors that NFS reports only now.
pub fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// Makes sure that a fetched draft is whole before it is delivered. A flush for each small file would
/// be slow, so a new one gets none: the host still has it, and no earlier result is at stake.
pub fn settle(draft: &File, kind: &Kind, replaces: bool) -> io::Result<()> {
    if replaces || kind.size() > Some(BATCH) { draft.sync_all() } else { close(draft.try_clone()?) }
}
