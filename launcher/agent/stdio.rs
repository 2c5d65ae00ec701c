//! Opens what connects a rank's standard stream to the agent: a pipe, or a pty if the user's stream
//! is a terminal.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::{fs, io, mem};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{LocalFlags, OutputFlags, SetArg, tcgetattr, tcsetattr};

use super::conn::make_nonblocking;
use crate::protocol::WindowSize;

pub struct StdioPipe {
    /// Non-blocking.
    pub agent_end: OwnedFd,
    pub rank_end: OwnedFd,
    pub is_terminal: bool,
}

impl StdioPipe {
    pub fn from_rank(window: Option<WindowSize>) -> io::Result<Self> {
        Self::open(window, false)
    }

    pub fn to_rank(window: Option<WindowSize>) -> io::Result<Self> {
        Self::open(window, true)
    }

    fn open(window: Option<WindowSize>, to_rank: bool) -> io::Result<Self> {
        // A host has a limited number of ptys. If none is left, use a pipe.
        let pipe = match window.map(terminal) {
            Some(Ok(pipe)) => pipe,
            _ => {
                let (reader, writer) = io::pipe()?;
                let (mut agent_end, mut rank_end) = (reader.into(), writer.into());
                if to_rank {
                    mem::swap(&mut agent_end, &mut rank_end);
                }
                Self { agent_end, rank_end, is_terminal: false }
            }
        };
        make_nonblocking(&pipe.agent_end)?;
        Ok(pipe)
    }
}

fn terminal(window: WindowSize) -> io::Result<StdioPipe> {
    let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    grantpt(&master)?;
    unlockpt(&master)?;
    let mut options = fs::File::options();
    let slave =
        options.read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&master)?)?;
    // The user's own terminal already echoes, and turns LF into CRLF.
    let mut modes = tcgetattr(&slave)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    modes.local_flags.remove(LocalFlags::ECHO | LocalFlags::ISIG);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    let size =
        libc::winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: `slave` is open, and `TIOCSWINSZ` only reads the `winsize` that it is given.
    unsafe { libc::ioctl(slave.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    Ok(StdioPipe { agent_end: master.into(), rank_end: slave.into(), is_terminal: true })
}
