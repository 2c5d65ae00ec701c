//! Standard input that is a pipe: looks at its bytes without taking them, and keeps those that it
//! has taken for a restart.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};

use indicatif::HumanBytes;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, tee};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{CHUNK, FIRST_CHUNK, read_at};
use crate::base::os;

const SPOOL_LIMIT: u64 = 1 << 30;

pub struct Pipe {
    /// It stays in blocking mode, since other processes share it.
    input: AsyncFd<File>,
    /// `tee` can copy only into another pipe.
    copy: (PipeReader, PipeWriter),
    spool: Spool,
}

enum Spool {
    NotNeeded,
    /// Its file is made at the first write.
    Kept {
        file: Option<File>,
        room: u64,
    },
    /// Why it was given up.
    Lost(String),
}

impl Pipe {
    pub fn new(input: File, may_restart: bool) -> io::Result<Self> {
        let spool = if may_restart {
            Spool::Kept { file: None, room: SPOOL_LIMIT }
        } else {
            Spool::NotNeeded
        };
        // SAFETY: a `File` owns its descriptor, and closes it only when dropped.
        Ok(Self { input: unsafe { AsyncFd::register(input) }?, copy: io::pipe()?, spool })
    }

    /// Waits for bytes, and returns them. They stay in the pipe.
    pub async fn peek(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
        let copy = |input: &File| Ok(tee(input, &self.copy.1, most, flags)?);
        let mut bytes = vec![0; self.input.async_io(Interest::READABLE, copy).await?];
        self.copy.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Takes bytes that [`Self::peek`] has returned.
    pub fn consume(&mut self, length: usize) -> io::Result<()> {
        let mut input = self.input.get_ref();
        // Another reader of the pipe may have taken them, and then a read would block.
        let mut bytes = vec![0; length.min(os::bytes_in_pipe(input))];
        input.read_exact(&mut bytes)?;
        if length == FIRST_CHUNK {
            // A chunk is at most what the pipe holds. Larger ones are only faster.
            let larger = || FcntlArg::F_SETPIPE_SZ(CHUNK as i32);
            let _ = fcntl(input, larger()).and(fcntl(&self.copy.1, larger()));
        }
        self.spool.keep(&bytes);
        Ok(())
    }

    pub fn can_replay(&self) -> Result<(), String> {
        if let Spool::Lost(why) = &self.spool { Err(why.clone()) } else { Ok(()) }
    }

    /// Returns bytes that an earlier attempt consumed.
    pub fn replay(&self, offset: u64, most: usize) -> io::Result<Vec<u8>> {
        match &self.spool {
            Spool::Kept { file: Some(file), .. } => read_at(file, offset, most),
            _ => Err(io::Error::other("its start was not kept")),
        }
    }
}

impl Spool {
    fn keep(&mut self, bytes: &[u8]) {
        let Self::Kept { file, room } = self else { return };
        let Some(left) = room.checked_sub(bytes.len() as u64) else {
            *self = Self::Lost(format!("rcx keeps at most {}", HumanBytes(SPOOL_LIMIT)));
            return;
        };
        *room = left;
        let opened = file.take().map_or_else(tempfile::tempfile, Ok);
        if let Err(error) = opened.and_then(|it| file.insert(it).write_all(bytes)) {
            let place = std::env::temp_dir();
            *self =
                Self::Lost(format!("cannot write in {}: {}", place.display(), os::reason(&error)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spool_is_given_up_at_its_limit() {
        let mut spool = Spool::Kept { file: None, room: 5 };
        spool.keep(b"12345");
        assert!(
            matches!(&spool, Spool::Kept { file: Some(it), .. } if read_at(it, 0, 9).unwrap() == b"12345")
        );
        spool.keep(b"6");
        assert!(matches!(spool, Spool::Lost(why) if why.contains("at most")));
    }
}
