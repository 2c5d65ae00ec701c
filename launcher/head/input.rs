//! Reads rcx's standard input for rank 0, no faster than that takes it.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc;

const CHUNK: usize = 128 << 10;
/// How often a job in the background looks whether it has been given the terminal.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

pub struct Input {
    /// Until reading starts, which waits for rank 0: SSH may first have to ask for a passphrase.
    sender: Option<mpsc::Sender<Vec<u8>>>,
    chunks: mpsc::Receiver<Vec<u8>>,
}

impl Input {
    pub fn new(is_forwarded: bool) -> Self {
        let (sender, chunks) = mpsc::channel(1);
        Self { sender: is_forwarded.then_some(sender), chunks }
    }

    /// Empty at the end of the input.
    pub async fn next(&mut self) -> Vec<u8> {
        if let Some(sender) = self.sender.take() {
            thread::spawn(move || read(&sender));
        }
        self.chunks.recv().await.unwrap_or_default()
    }
}

fn read(chunks: &mpsc::Sender<Vec<u8>>) {
    // Reading the terminal from the background now fails, rather than stopping a job that may never
    // want any input.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let stdin = io::stdin();
    let mut buffer = vec![0; CHUNK];
    loop {
        match nix::unistd::read(&stdin, &mut buffer) {
            Ok(length @ 1..) if chunks.blocking_send(buffer[..length].to_vec()).is_ok() => {}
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
