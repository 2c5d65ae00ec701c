//! Standard input that is neither a file nor a pipe. A thread reads it, a little ahead of the rank.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc;

const CHUNK: usize = 128 << 10;
/// How often a background job retries reading the terminal.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

pub struct Stream {
    /// Taken when reading starts. That waits until the rank runs, since SSH may first prompt for a
    /// passphrase.
    sender: Option<mpsc::Sender<Vec<u8>>>,
    chunks: mpsc::Receiver<Vec<u8>>,
}

impl Stream {
    pub fn new(is_forwarded: bool) -> Self {
        let (sender, chunks) = mpsc::channel(1);
        Self { sender: is_forwarded.then_some(sender), chunks }
    }

    /// Returns the next chunk, which is empty at the end of the input.
    pub async fn next(&mut self) -> Vec<u8> {
        if let Some(sender) = self.sender.take() {
            thread::spawn(move || read(&sender));
        }
        self.chunks.recv().await.unwrap_or_default()
    }
}

fn read(chunks: &mpsc::Sender<Vec<u8>>) {
    // With SIGTTIN blocked, a read from the background fails with EIO. Otherwise it would stop a
    // job that may never want input.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let stdin = io::stdin();
    let mut buffer = vec![0; CHUNK];
    loop {
        match nix::unistd::read(&stdin, &mut buffer) {
            Ok(length @ 1..) if chunks.blocking_send(buffer[..length].to_vec()).is_ok() => {}
            // Ctrl-D ends one reader's input, and a terminal can be read again after it.
            Ok(0)
                if io::IsTerminal::is_terminal(&stdin)
                    && chunks.blocking_send(Vec::new()).is_ok() => {}
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => {
                _ = poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
            }
            Err(Errno::EIO) if io::IsTerminal::is_terminal(&stdin) => {
                thread::sleep(BACKGROUND_RETRY)
            }
            _ => return,
        }
    }
}
