//! Copies the job's output to each `rcx attach`. A client that reads too slowly misses some, since
//! it must not hold up the job.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::base::log;
use crate::protocol::frame;
use crate::registry::attach::ToClient;

/// How many bytes a client may be behind.
const QUEUE_LIMIT: usize = 16 << 20;
/// How long the end of the job waits for its clients to read the last output.
const TIME_TO_READ: Duration = Duration::from_secs(2);

/// Sends messages to one client, in order and without blocking.
#[derive(Clone)]
pub struct ClientSender {
    frames: Sender<Option<Vec<u8>>>,
    queued: Arc<AtomicUsize>,
}

impl ClientSender {
    /// Returns whether the client is still there.
    pub fn send(&self, message: &ToClient) -> bool {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes);
        self.queued.fetch_add(bytes.len(), Relaxed);
        self.frames.send(Some(bytes)).is_ok()
    }
}

struct Viewer {
    sender: ClientSender,
    is_behind: bool,
    /// It disconnects when the thread that writes to the client ends.
    ended: Receiver<()>,
}

#[derive(Default)]
pub struct Viewers(Vec<Viewer>);

impl Viewers {
    pub fn add(&mut self, mut socket: UnixStream) -> ClientSender {
        let ((frames, queue), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let sender = ClientSender { frames, queued: Arc::default() };
        let queued = Arc::clone(&sender.queued);
        thread::spawn(move || {
            let _running = running;
            while let Ok(Some(bytes)) = queue.recv()
                && socket.write_all(&bytes).is_ok()
            {
                queued.fetch_sub(bytes.len(), Relaxed);
            }
        });
        self.0.push(Viewer { sender: sender.clone(), is_behind: false, ended });
        sender
    }

    /// `message` is called only if there is a client.
    pub fn send(&mut self, message: impl FnOnce() -> ToClient) {
        let Some(message) = (!self.0.is_empty()).then(message) else { return };
        self.0.retain_mut(|viewer| {
            let limit = if viewer.is_behind { QUEUE_LIMIT / 2 } else { QUEUE_LIMIT };
            let is_behind = viewer.sender.queued.load(Relaxed) > limit;
            let was_behind = std::mem::replace(&mut viewer.is_behind, is_behind);
            if is_behind && !was_behind {
                let note = "warning: some output is left out here, since it was read too slowly";
                viewer.sender.send(&ToClient::Message(log::format(note)));
            }
            is_behind && matches!(message, ToClient::Output { .. }) || viewer.sender.send(&message)
        });
    }

    /// Blocks until the clients have been sent everything, for at most [`TIME_TO_READ`].
    pub fn close(&mut self) {
        let limit = Instant::now() + TIME_TO_READ;
        for viewer in self.0.drain(..) {
            let _ = viewer.sender.frames.send(None);
            let _ = viewer.ended.recv_timeout(limit.saturating_duration_since(Instant::now()));
        }
    }
}
