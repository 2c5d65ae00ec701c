//! Every rank's peer info, in the form in which it is sent and kept. A large table is shared memory,
//! which is passed on within a host, so that host's ranks hold it once.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;

use super::ControlSocket;
use crate::base::os::SharedMemory;

/// Up to this many ranks, each gets a copy of the table straight from the root, since anything else
/// costs more than it saves.
pub(crate) const MOST_SERVED: usize = 64;
const WORD: usize = 4;

/// Little-endian words, and then the entries. Word `r` is the offset of rank `r`'s entry, and the
/// last word is the table's length.
pub(crate) enum Table {
    Own(Vec<u8>),
    /// Nothing writes to it after it was filled.
    Shared(SharedMemory, OwnedFd),
}

/// The first message of a transfer: the length of the shared memory whose descriptor follows, or
/// `None` if the bytes do.
type SharedLength = Option<usize>;

impl Table {
    pub(super) fn new(entries: &[&[u8]]) -> Self {
        let mut offset = WORD * (entries.len() + 1);
        let mut bytes = Vec::from((offset as u32).to_le_bytes());
        for entry in entries {
            offset += entry.len();
            bytes.extend((offset as u32).to_le_bytes());
        }
        entries.iter().for_each(|entry| bytes.extend_from_slice(entry));
        Self::Own(bytes).shared()
    }

    /// Where the process may have no shared memory of this size, it keeps its own copy.
    fn shared(self) -> Self {
        let bytes = self.bytes();
        let created =
            (self.len() > MOST_SERVED).then(|| SharedMemory::create(c"rcx-peers", bytes.len()));
        let Some(Ok((memory, file))) = created else { return self };
        // SAFETY: the mapping is new and has this length, and nothing else can use it yet.
        unsafe { memory.at::<u8>(0).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Self::Shared(memory, file)
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            // SAFETY: the mapping lives as long as `self`, and no process writes to it any more.
            Self::Shared(memory, _) => unsafe {
                std::slice::from_raw_parts(memory.at(0), memory.bytes())
            },
        }
    }

    fn offset(&self, index: usize) -> usize {
        u32::from_le_bytes(self.bytes().as_chunks::<WORD>().0[index]) as usize
    }

    pub(crate) fn len(&self) -> usize {
        self.offset(0) / WORD - 1
    }

    pub(crate) fn entry(&self, rank: usize) -> &[u8] {
        assert!(rank < self.len(), "there is no rank {rank}");
        &self.bytes()[self.offset(rank)..self.offset(rank + 1)]
    }

    fn is_valid(&self) -> bool {
        let length = self.bytes().len();
        length >= WORD
            && (WORD..=length).contains(&self.offset(0))
            && (0..=self.len()).map(|index| self.offset(index)).is_sorted()
            && self.offset(self.len()) == length
    }

    pub(crate) async fn send(&self, socket: &ControlSocket) -> io::Result<()> {
        match self {
            Self::Shared(memory, file) if socket.peer_address().is_none() => {
                socket.send(&SharedLength::Some(memory.bytes())).await?;
                socket.send_file(file.as_fd()).await
            }
            _ => {
                socket.send(&SharedLength::None).await?;
                socket.send_bytes(self.bytes()).await
            }
        }
    }

    pub(crate) async fn receive(socket: &ControlSocket) -> io::Result<Self> {
        let table = match socket.receive::<SharedLength>().await? {
            None => Self::Own(socket.receive_bytes().await?),
            Some(length) => {
                let file = socket.receive_file().await?;
                Self::Shared(SharedMemory::map(&file, length).map_err(io::Error::other)?, file)
            }
        };
        match table {
            _ if !table.is_valid() => Err(Errno::EPROTO.into()),
            Self::Own(_) => Ok(table.shared()),
            Self::Shared(..) => Ok(table),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_table_is_refused_or_can_be_read_whole() {
        let table = Table::new(&[b"one", b"", b"three"]);
        assert_eq!([0, 1, 2].map(|rank| table.entry(rank)), [&b"one"[..], b"", b"three"]);
        rcx_fuzz::fuzz(3000, &[table.bytes()], |bytes| {
            let table = Table::Own(bytes.into());
            let read = || (0..table.len()).map(|rank| table.entry(rank).len()).sum::<usize>();
            table.is_valid() && read() < bytes.len()
        });
    }
}
