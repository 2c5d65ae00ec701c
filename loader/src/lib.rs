//! The loader: a small program that a host without rcx gets first. It takes the compressed binary
//! from the head or from another host's loader, checks it, installs it, and serves it to others.
//!
//! The head decides everything, through [`Order`]s on the loader's standard input. Every host is
//! sent the loader, so it has few dependencies and no async runtime.

mod archive;
mod install;
mod message;
mod peer;

use std::env;
use std::io::{self, BufRead, Read, Write};
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};

pub use self::archive::Archive;
use self::install::{Failure, Target};
pub use self::message::{Order, Reply, Secret};
pub use self::peer::PEER_TIMEOUT;

/// The exit code on which deploy.sh tries its next place.
const NO_ROOM: u8 = 3;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// The arguments are the binary's path, its size and the start of its SHA-256 in hex.
pub fn main() -> ExitCode {
    let served = match Target::new(env::args_os().skip(1)) {
        Some(target) => serve(&target),
        None => Err(io::Error::other("only rcx itself can start this program")),
    };
    served.unwrap_or_else(|error| {
        eprintln!("rcx's loader: {error}");
        ExitCode::FAILURE
    })
}

fn serve(target: &Target) -> io::Result<ExitCode> {
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten().filter(|it| it.is_oper_up());
    let addresses = interfaces.map(|it| (it.name.clone(), it.ip())).collect();
    tell(&Reply::Hello { cache: target.cache_id(), addresses });
    let (mut input, mut held) = (io::stdin().lock(), Arc::new(Archive::default()));
    loop {
        let mut line = String::new();
        input.read_line(&mut line)?;
        let reply = match Order::parse(&line).ok_or(io::ErrorKind::UnexpectedEof)? {
            Order::Look if target.is_installed() => Reply::Installed,
            Order::Look => Reply::Failed,
            Order::Receive { key } => {
                // What a pipe does not take, sshd buffers at a high cost. This may be a socket.
                let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(1 << 20));
                take(target, Ok(&mut input), &key, true, &mut held)
            }
            Order::Fetch { key, keeps, token, addresses } => {
                take(target, peer::call(&addresses, token), &key, keeps, &mut held)
            }
            Order::Unpack => {
                target.unpack();
                Reply::Installed
            }
            Order::Listen { token, ports, addresses } => {
                Reply::Listening(peer::listen(&addresses, ports, token, &held))
            }
            Order::Exit => return Ok(ExitCode::SUCCESS),
        };
        tell(&reply);
        if reply == Reply::NoRoom {
            return Ok(NO_ROOM.into());
        }
    }
}

/// Reads the archive from `source` and installs the binary. `held` gets a good one that is kept.
fn take(
    target: &Target,
    source: io::Result<impl Read>,
    key: &Secret,
    keeps: bool,
    held: &mut Arc<Archive>,
) -> Reply {
    let mut told = Instant::now();
    let on_progress = || {
        if told.elapsed() > PROGRESS_INTERVAL {
            told = Instant::now();
            tell(&Reply::Progress);
        }
    };
    let Ok(source) = source else { return Reply::Failed };
    match target.install(source, key, keeps, on_progress) {
        Ok(archive) => {
            *held = Arc::new(archive);
            Reply::Installed
        }
        Err(Failure::Damaged) => Reply::Failed,
        Err(Failure::NoRoom) => Reply::NoRoom,
    }
}

/// Exits if the head has gone.
fn tell(reply: &Reply) {
    if io::stdout().write_all(reply.line().as_bytes()).is_err() {
        process::exit(1);
    }
}
