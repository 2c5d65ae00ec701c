//! The host's side of `protocol::command`: runs rcx as a child and carries its streams. The child
//! ends with the connection.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{self, ChildStdin, Command, Stdio};
use std::{env, thread};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use serde_bytes::ByteBuf;

use super::stdio::StdioPipe;
use crate::base::error::code;
use crate::protocol::command::{CommandReport, CommandRequest, FORWARDED};
use crate::protocol::{OutputStream, WaitStatus, frame, heartbeat_interval};

pub fn serve(request: CommandRequest, connection: File) -> io::Result<()> {
    let (stdout, stderr) = (StdioPipe::from_rank(request.window)?, StdioPipe::from_rank(None)?);
    let mut command = Command::new(env::current_exe()?);
    command.args(request.arguments).env(FORWARDED, "1").stdin(Stdio::piped());
    // An SSH agent that the login forwards goes away with it, so a head must not rely on one.
    command.env_remove("SSH_AUTH_SOCK");
    command.stderr(if request.merges_streams { &stdout } else { &stderr }.rank_end.try_clone()?);
    command.stdout(stdout.rank_end);
    // SAFETY: `prctl` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
    let mut child = command.spawn()?;
    drop((command, stderr.rank_end));

    let input = child.stdin.take();
    thread::spawn(move || pass_input(connection, input));
    thread::spawn(|| {
        loop {
            send(&CommandReport::Heartbeat);
            thread::sleep(heartbeat_interval(None));
        }
    });
    thread::scope(|scope| {
        scope.spawn(|| pass_output(stderr.agent_end, OutputStream::Stderr));
        pass_output(stdout.agent_end, OutputStream::Stdout)
    })?;
    send(&CommandReport::Exited(WaitStatus::from(child.wait()?).code()));
    Ok(())
}

fn pass_input(mut connection: File, mut input: Option<ChildStdin>) {
    while let Ok(bytes) = frame::read::<ByteBuf>(&mut connection) {
        input.take_if(|pipe| bytes.is_empty() || pipe.write_all(&bytes).is_err());
    }
    process::exit(code::LAUNCH.into());
}

fn pass_output(pipe: OwnedFd, stream: OutputStream) -> io::Result<()> {
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::empty()))?;
    let (mut pipe, mut bytes) = (File::from(pipe), vec![0; 64 << 10]);
    // A pty reports its end as an error.
    while let Ok(length @ 1..) = pipe.read(&mut bytes) {
        send(&CommandReport::Output(stream, bytes[..length].into()));
    }
    Ok(())
}

fn send(report: &CommandReport) {
    let (mut bytes, mut connection) = (Vec::new(), io::stdout().lock());
    frame::encode(report, &mut bytes);
    if connection.write_all(&bytes).and_then(|()| connection.flush()).is_err() {
        process::exit(code::LAUNCH.into());
    }
}
