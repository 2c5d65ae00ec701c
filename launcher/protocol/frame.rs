//! Framing for the head's and the agents' streams: a four-byte little-endian length, then one
//! postcard message.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = 4;
/// Far above any real message, so that stray text on the stream is an error and not an endless
/// wait.
const MAX_LENGTH: usize = 512 << 20;
const LEAST_READ: usize = 1 << 10;
const READ_SIZE: usize = 64 << 10;

/// Appends `message` to `buffer` as one frame.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; HEADER]);
    postcard::to_io(message, &mut *buffer).expect("messages hold only plain data");
    let length = (buffer.len() - start - HEADER) as u32;
    buffer[start..start + HEADER].copy_from_slice(&length.to_le_bytes());
}

/// Reads one frame from a blocking stream, and not a byte more.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; body_length(header)?];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|_| garbled())
}

/// The message in a frame that [`Decoder::frame`] has returned.
pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    postcard::from_bytes(&frame[HEADER..]).map_err(|_| garbled())
}

fn body_length(header: [u8; HEADER]) -> io::Result<usize> {
    Some(u32::from_le_bytes(header) as usize).filter(|&it| it <= MAX_LENGTH).ok_or_else(garbled)
}

fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "garbled data arrived")
}

/// Turns a stream of bytes, cut anywhere, back into messages.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// How much to read next. It grows only on a busy connection, since the head may have
    /// thousands.
    read_size: usize,
}

impl Decoder {
    /// Returns a buffer to read into. Report how much was used with [`Self::filled`].
    pub fn space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let wanted = self.end + self.read_size.max(LEAST_READ);
        if self.end == 0 && self.buffer.len() > 2 * wanted {
            // Free the memory that a burst took.
            self.buffer = Vec::new();
        }
        if self.buffer.len() < wanted {
            self.buffer.resize(wanted, 0);
        }
        &mut self.buffer[self.end..]
    }

    pub fn filled(&mut self, length: usize) {
        self.end += length;
        self.read_size = (self.read_size - self.read_size / 8).max(2 * length).min(READ_SIZE);
    }

    /// The next message, if all of it has arrived.
    pub fn message<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        Ok(self.sized()?.map(|(message, _)| message))
    }

    /// Like [`Self::message`], with the length of the frame.
    pub fn sized<T: DeserializeOwned>(&mut self) -> io::Result<Option<(T, u64)>> {
        self.frame()?.map(|frame| Ok((decode(frame)?, frame.len() as u64))).transpose()
    }

    /// The next frame as it was sent, if all of it has arrived.
    pub fn frame(&mut self) -> io::Result<Option<&[u8]>> {
        let unread = &self.buffer[self.start..self.end];
        let Some(header) = unread.first_chunk() else { return Ok(None) };
        let frame = unread.get(..HEADER + body_length(*header)?);
        self.start += frame.map_or(0, <[u8]>::len);
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(decoder: &mut Decoder, bytes: &[u8]) {
        decoder.space()[..bytes.len()].copy_from_slice(bytes);
        decoder.filled(bytes.len());
    }

    #[test]
    fn messages_survive_being_cut_anywhere() {
        let sent = [String::new(), "one".to_owned(), "x".repeat(20_000)];
        let mut stream = Vec::new();
        sent.iter().for_each(|message| encode(message, &mut stream));
        for size in [1, 3, 4, LEAST_READ] {
            let (mut decoder, mut received) = (Decoder::default(), Vec::<String>::new());
            for piece in stream.chunks(size) {
                feed(&mut decoder, piece);
                received.extend(std::iter::from_fn(|| decoder.message().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn stray_text_is_an_error_rather_than_a_long_wait() {
        let mut decoder = Decoder::default();
        feed(&mut decoder, b"Welcome to the cluster\n");
        assert!(decoder.message::<String>().is_err());
    }
}
