//! The form in which the binary travels: pieces that are compressed with LZ4, and then sealed with
//! ChaCha20-Poly1305 under the launch's key. The head makes it once, and hosts pass it on unchanged.

use std::io::{self, Read};

use chacha20poly1305::aead::AeadInOut;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce, Tag};
use lz4_flex::block;

use crate::Secret;

const PIECE: usize = 128 << 10;
const LENGTH: usize = 4;
const TAG: usize = 16;

/// Each piece is a little-endian length, and then that many bytes: the tag and the ciphertext.
#[derive(Default)]
pub struct Archive(Vec<Vec<u8>>);

/// Since it is the piece's index, pieces cannot be reordered or repeated.
fn nonce(index: usize) -> Nonce {
    let mut nonce = Nonce::default();
    nonce[..8].copy_from_slice(&(index as u64).to_le_bytes());
    nonce
}

impl Archive {
    /// `key` must never seal other contents.
    pub fn seal(plain: &[u8], key: &Secret) -> Self {
        let cipher = ChaCha20Poly1305::new(key.into());
        let seal = |(index, plain): (usize, &[u8])| {
            let mut body = block::compress(plain);
            let tag = cipher.encrypt_inout_detached(&nonce(index), &[], (&mut *body).into());
            let length = ((TAG + body.len()) as u32).to_le_bytes();
            [&length[..], &tag.expect("a piece is far below the cipher's limit"), &body].concat()
        };
        Self(plain.chunks(PIECE).enumerate().map(seal).collect())
    }

    /// What to send, in this order.
    pub fn pieces(&self) -> &[Vec<u8>] {
        &self.0
    }

    /// Reads the archive of a file of `size` bytes, and gives `take` each piece of that file, or
    /// `None` for one that was changed or sealed under another key. The result is empty unless
    /// `keeps` is set, since fresh memory costs a host more than decrypting does.
    pub(crate) fn open(
        mut source: impl Read,
        size: u64,
        key: &Secret,
        keeps: bool,
        mut take: impl FnMut(Option<&[u8]>),
    ) -> io::Result<Self> {
        let (cipher, mut kept) = (ChaCha20Poly1305::new(key.into()), Vec::new());
        let mut sealed = vec![0; LENGTH + TAG + block::get_maximum_output_size(PIECE)];
        let mut plain = vec![0; PIECE];
        for index in 0..size.div_ceil(PIECE as u64) as usize {
            let mut header = [0; LENGTH];
            source.read_exact(&mut header)?;
            let length = u32::from_le_bytes(header) as usize;
            let piece = sealed.get_mut(..LENGTH + length).filter(|_| length >= TAG);
            let piece = piece.ok_or(io::ErrorKind::InvalidData)?;
            piece[..LENGTH].copy_from_slice(&header);
            source.read_exact(&mut piece[LENGTH..])?;
            if keeps {
                kept.push(piece.to_vec());
            }
            let (tag, body) = piece[LENGTH..].split_at_mut(TAG);
            let mut open = || {
                let tag = Tag::try_from(&*tag).ok()?;
                cipher
                    .decrypt_inout_detached(&nonce(index), &[], (&mut *body).into(), &tag)
                    .ok()?;
                block::decompress_into(body, &mut plain).ok()
            };
            let length = open();
            take(length.map(|it| &plain[..it]));
        }
        Ok(Self(kept))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Secret = [1; 32];

    fn opened(wire: &[u8], size: usize, key: &Secret) -> Option<Vec<u8>> {
        let mut pieces = Vec::new();
        let take = |piece: Option<&[u8]>| pieces.push(piece.map(Vec::from));
        Archive::open(wire, size as u64, key, false, take).ok()?;
        Some(pieces.into_iter().collect::<Option<Vec<_>>>()?.concat())
    }

    #[test]
    fn only_the_unchanged_archive_opens_and_only_with_its_key() {
        let plain = b"not for the wire ".repeat(PIECE / 7);
        let archive = Archive::seal(&plain, &KEY);
        let (wire, size) = (archive.pieces().concat(), plain.len());
        assert!(wire.len() < size / 10 && !wire.windows(7).any(|it| it == b"not for"));
        assert_eq!(opened(&wire, size, &KEY), Some(plain));
        assert_eq!(opened(&wire, size, &[2; 32]), None);
        assert_eq!(opened(&wire[..wire.len() - 1], size, &KEY), None);
        for at in 0..wire.len() {
            let mut changed = wire.clone();
            changed[at] ^= 0x80;
            assert_eq!(opened(&changed, size, &KEY), None, "byte {at}");
        }
        let swapped = [1, 0, 2].map(|index| archive.pieces()[index].as_slice()).concat();
        assert_eq!(opened(&swapped, size, &KEY), None);
    }
}
