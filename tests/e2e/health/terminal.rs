//! A pseudo-terminal with an emulator at its far end.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{Termios, tcgetattr};
use nix::unistd::{Pid, setsid};
use vt100::{Parser, Screen};

use crate::support::wait_until;

pub struct Terminal {
    master: File,
    emulator: Arc<Mutex<Parser>>,
    child: Child,
    modes: Termios,
}

impl Terminal {
    /// The command becomes a session's leader, with this as its controlling terminal.
    pub fn start(mut command: Command, rows: u16, columns: u16) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname_r(&master).unwrap();
        let slave =
            || File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name);
        command.stdin(slave().unwrap()).stdout(slave().unwrap()).stderr(slave().unwrap());
        let take_terminal = || {
            setsid()?;
            // SAFETY: the request takes one integer.
            nix::errno::Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
            Ok(())
        };
        // SAFETY: it makes only system calls.
        unsafe { command.pre_exec(take_terminal) };
        let master = File::from(OwnedFd::from(master));
        set_size(&master, rows, columns);
        let modes = tcgetattr(&master).unwrap();
        let emulator = Arc::new(Mutex::new(Parser::new(rows, columns, 0)));
        let (mut output, fed) = (master.try_clone().unwrap(), Arc::clone(&emulator));
        let child = command.env("TERM", "xterm-256color").spawn().unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 1 << 16];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                fed.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { master, emulator, child, modes }
    }

    pub fn screen(&self) -> Screen {
        self.emulator.lock().unwrap().screen().clone()
    }

    /// Waits until the screen shows all of `parts` at once, and returns its text.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) -> String {
        let mut text = String::new();
        wait_until(&format!("the screen shows {parts:?}"), || {
            text = self.screen().contents();
            parts.iter().all(|part| text.contains(part))
        });
        text
    }

    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(rows, columns);
        set_size(&self.master, rows, columns);
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits until the first screen, the cursor and the modes are back.
    #[track_caller]
    pub fn is_restored(&self) {
        wait_until("the terminal is as it was", || {
            let screen = self.screen();
            let has_modes = tcgetattr(&self.master).as_ref() == Ok(&self.modes);
            has_modes && !screen.alternate_screen() && !screen.hide_cursor()
        });
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) {
        wait_until("the command has ended", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        self.is_restored();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the screen\n{}", self.screen().contents());
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn set_size(master: &File, rows: u16, columns: u16) {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, and the request only reads the structure.
    assert_eq!(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
}
