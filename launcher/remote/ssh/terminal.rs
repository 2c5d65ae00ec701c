//! Prompts the user on /dev/tty, which leaves standard input to rank 0.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Restores the terminal's modes when dropped, also if the prompt is abandoned.
pub struct Terminal {
    file: AsyncFd<File>,
    modes: Termios,
}

impl Terminal {
    /// Whether there is a terminal, with `group` in its foreground.
    pub fn is_held_by(group: Pid) -> bool {
        File::open("/dev/tty").is_ok_and(|file| tcgetpgrp(&file) == Ok(group))
    }

    /// `None` without a terminal, and in the background, where reading it would stop rcx.
    pub fn open() -> Option<Self> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty").ok()?;
        let modes = tcgetattr(&file).ok().filter(|_| tcgetpgrp(&file) == Ok(getpgrp()))?;
        // SAFETY: a `File` owns its descriptor, and closes it only when dropped.
        Some(Self { file: unsafe { AsyncFd::register(file) }.ok()?, modes })
    }

    /// The answer is empty if none could be read.
    pub async fn ask(&self, question: &str) -> String {
        let _ = write!(self.file.get_ref(), "rcx: {question} ");
        let mut line = [0; 4096];
        let read = self.file.async_io(Interest::READABLE, |mut file| file.read(&mut line)).await;
        String::from_utf8_lossy(&line[..read.unwrap_or(0)]).trim_end_matches(['\r', '\n']).into()
    }

    pub async fn ask_secret(self, question: &str) -> String {
        let mut quiet = self.modes.clone();
        quiet.local_flags.remove(LocalFlags::ECHO);
        quiet.local_flags.insert(LocalFlags::ECHONL);
        match tcsetattr(self.file.get_ref(), SetArg::TCSANOW, &quiet) {
            Ok(()) => self.ask(question).await,
            Err(_) => String::new(),
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = tcsetattr(self.file.get_ref(), SetArg::TCSANOW, &self.modes);
    }
}
