//! What the head and an agent each keep, so that a new connection resumes where the old one broke.
//!
//! A frame's number is its offset in bytes among all numbered frames in its direction. The sender
//! keeps it until a heartbeat acknowledges it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Heartbeat, frame};

/// After this many bytes, an acknowledgement does not wait for the heartbeat interval.
pub const PROMPT_ACK: u64 = 128 << 10;

/// One or more whole frames.
pub type Chunk = Arc<Vec<u8>>;

#[derive(Default)]
pub struct Outbox {
    unacknowledged: VecDeque<Chunk>,
    /// The offsets at which `unacknowledged` starts and ends.
    start: u64,
    end: u64,
    /// What this connection has yet to carry, each chunk with the index of its next byte.
    queue: VecDeque<(Chunk, usize)>,
    /// Unnumbered frames. They go out as soon as `writing` is finished.
    urgent: Vec<u8>,
    writing: Option<(Chunk, usize)>,
    /// Numbered frames wait until the peer has said where to resume.
    is_paused: bool,
}

impl Outbox {
    pub fn push(&mut self, chunk: Chunk) {
        if chunk.is_empty() {
            return;
        }
        self.end += chunk.len() as u64;
        if !self.is_paused {
            self.queue.push_back((Arc::clone(&chunk), 0));
        }
        self.unacknowledged.push_back(chunk);
    }

    pub fn push_unnumbered(&mut self, message: &impl Serialize) {
        frame::encode(message, &mut self.urgent);
    }

    /// The next bytes to write. Report how many were taken with [`Self::wrote`].
    pub fn unwritten(&mut self) -> &[u8] {
        self.unwritten_chunk().map_or(&[], |(chunk, next)| &chunk[*next..])
    }

    /// [`Self::unwritten`], as a chunk and an index into it.
    pub fn unwritten_chunk(&mut self) -> Option<&(Chunk, usize)> {
        if self.writing.is_none() {
            self.writing = match self.urgent.is_empty() {
                true => self.queue.pop_front(),
                false => Some((Arc::new(mem::take(&mut self.urgent)), 0)),
            };
        }
        self.writing.as_ref()
    }

    pub fn wrote(&mut self, length: usize) {
        self.writing.take_if(|(chunk, next)| {
            *next += length;
            *next == chunk.len()
        });
    }

    pub fn has_unwritten(&self) -> bool {
        self.writing.is_some() || !self.urgent.is_empty() || !self.queue.is_empty()
    }

    /// How many bytes are kept for the peer.
    pub fn backlog(&self) -> u64 {
        self.end - self.start
    }

    /// The offsets up to which frames have been acknowledged, and pushed.
    pub fn offsets(&self) -> (u64, u64) {
        (self.start, self.end)
    }

    pub fn acknowledge(&mut self, offset: u64) {
        while let Some(chunk) =
            self.unacknowledged.pop_front_if(|chunk| self.start + chunk.len() as u64 <= offset)
        {
            self.start += chunk.len() as u64;
        }
    }

    /// Writes no further numbered frames after the chunk that is under way.
    pub fn pause(&mut self) {
        self.queue.clear();
        self.is_paused = true;
    }

    /// Forgets what the old connection was writing, and pauses.
    pub fn disconnect(&mut self) {
        (self.writing, self.urgent) = Default::default();
        self.pause();
    }

    /// Queues all that follows `offset` again.
    pub fn resume(&mut self, offset: u64) {
        self.acknowledge(offset);
        let mut skip = offset.saturating_sub(self.start) as usize;
        let chunks = self.unacknowledged.iter();
        self.queue = chunks.map(|chunk| (Arc::clone(chunk), mem::take(&mut skip))).collect();
        self.is_paused = false;
    }

    /// The unacknowledged frames, and the offset of the first.
    pub fn to_bytes(&self) -> (u64, Vec<u8>) {
        (self.start, self.unacknowledged.iter().flat_map(|chunk| chunk.iter()).copied().collect())
    }
}

/// Sends heartbeats, and measures for how long the connection has not worked in both directions.
pub struct Liveness {
    interval: Duration,
    last_received: Instant,
    is_heard: bool,
    silence: Duration,
    counted: Instant,
    /// When the last heartbeat was queued, and what it acknowledged.
    last_sent: (Instant, u64),
}

impl Liveness {
    /// An agent's lease is renewed for at most this many heartbeat intervals after the head last
    /// heard from it. The head then tells it that it is not heard.
    pub const LAG: u32 = 4;

    pub fn new(interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            interval,
            last_received: now,
            is_heard: true,
            silence: Duration::ZERO,
            counted: now,
            last_sent: (now, 0),
        }
    }

    /// Call this whenever bytes have arrived, with `hears_peer` of the last heartbeat among them.
    /// Returns whether the connection works.
    pub fn received(&mut self, is_heard: Option<bool>) -> bool {
        self.last_received = Instant::now();
        self.is_heard = is_heard.unwrap_or(self.is_heard);
        if self.is_heard {
            (self.silence, self.counted) = (Duration::ZERO, self.last_received);
        }
        self.is_heard
    }

    /// Call this once in each interval or more often. A longer gap counts as two intervals, since
    /// this process was then stopped and could not listen.
    pub fn silence(&mut self) -> Duration {
        let gap = mem::replace(&mut self.counted, Instant::now()).elapsed();
        self.silence += gap.min(2 * self.interval);
        self.silence
    }

    /// [`Self::silence`], if a heartbeat is overdue.
    pub fn late_by(&mut self) -> Option<Duration> {
        Some(self.silence()).filter(|&it| it >= 2 * self.interval)
    }

    /// Takes over a count that a relay has kept.
    pub fn set_silence(&mut self, silence: Duration) {
        (self.silence, self.counted, self.last_received) =
            (silence, Instant::now(), Instant::now());
    }

    pub fn hears_peer(&self) -> bool {
        self.last_received.elapsed() < 2 * self.interval
    }

    /// The offset that the last heartbeat acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.last_sent.1
    }

    /// A heartbeat, if one is due and the last has left the outbox.
    pub fn heartbeat(&mut self, received: u64, outbox: &Outbox) -> Option<Heartbeat> {
        let (sent, acknowledged) = self.last_sent;
        let is_due =
            sent.elapsed() >= self.interval * 3 / 4 || received >= acknowledged + PROMPT_ACK;
        (is_due && outbox.urgent.is_empty() && !outbox.is_paused).then(|| {
            self.last_sent = (Instant::now(), received);
            Heartbeat { received, hears_peer: self.hears_peer() }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::frame::Decoder;

    /// A numbered message, or `None` for an unnumbered one.
    type Message = Option<(u32, String)>;

    #[test]
    fn every_frame_arrives_once_and_in_order_wherever_connections_break() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut outbox, mut decoder) = (Outbox::default(), Decoder::default());
        let (mut sent, mut arrived, mut received, mut breaks) = (0, Vec::new(), 0, 0);
        while sent < 2000 || outbox.has_unwritten() {
            if sent < 2000 && random.u8(..3) == 0 {
                let mut chunk = Vec::new();
                for _ in 0..random.u8(..4) {
                    frame::encode(&Some((sent, "x".repeat(random.usize(..40)))), &mut chunk);
                    sent += 1;
                }
                outbox.push(Arc::new(chunk));
            }
            if random.u8(..5) == 0 {
                outbox.push_unnumbered(&Message::None);
                outbox.acknowledge(random.u64(..=received));
            }
            let bytes = outbox.unwritten();
            let length = bytes.len().min(random.usize(1..60));
            decoder.space()[..length].copy_from_slice(&bytes[..length]);
            decoder.filled(length);
            outbox.wrote(length);
            if random.u8(..20) == 0 {
                outbox.disconnect();
                outbox.resume(received);
                (decoder, breaks) = (Decoder::default(), breaks + 1);
            }
            while let Some((message, length)) = decoder.sized::<Message>().unwrap() {
                received += message.as_ref().map_or(0, |_| length);
                arrived.extend(message.map(|(number, _)| number));
            }
        }
        assert!(breaks > 100 && arrived.into_iter().eq(0..sent));
        outbox.acknowledge(received);
        assert_eq!(outbox.backlog(), 0);
    }

    #[test]
    fn a_peer_that_is_heard_but_does_not_hear_counts_as_silent() {
        let mut liveness = Liveness::new(Duration::from_secs(1));
        liveness.silence = Duration::from_secs(9);
        [Some(false), None].into_iter().for_each(|is_heard| assert!(!liveness.received(is_heard)));
        assert!(liveness.silence >= Duration::from_secs(9));
        liveness.received(Some(true));
        assert_eq!(liveness.silence, Duration::ZERO);
    }
}
