//! Runs calls that may never return, such as a driver query or a `statvfs` on a dead mount. Each
//! gets a thread, which is abandoned at the deadline.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

pub struct Started<T>(Receiver<T>);

pub fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Started<T> {
    let (sender, receiver) = mpsc::channel();
    // If no thread can start, the sender is dropped and `wait` returns `None`.
    let _ = thread::Builder::new().spawn(move || sender.send(work()).is_ok());
    Started(receiver)
}

pub fn after(limit: Option<Duration>) -> Option<Instant> {
    limit.map(|limit| Instant::now() + limit)
}

impl<T> Started<T> {
    /// A result that is already there counts, even after the deadline.
    pub fn wait(self, deadline: Option<Instant>) -> Option<T> {
        match deadline {
            Some(at) => self.0.recv_timeout(at.saturating_duration_since(Instant::now())).ok(),
            None => self.0.recv().ok(),
        }
    }
}
