//! `rcx attach`: shows a running job's output from now on, and sends the head a line of standard
//! input whenever it asks for one.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use crate::base::error::{Error, Result, code};
use crate::head::{Console, OutputOptions};
use crate::protocol::frame;
use crate::registry::attach::ToClient;
use crate::registry::{self, ControlClient, JobEnd, Name, detach};

/// A longer line is sent in parts.
const LONGEST_LINE: u64 = 64 << 10;
/// How many messages may wait for this process's reader, beyond those that the head holds.
const BATCH: usize = 64;

pub fn attach(job: &Name, rank: Option<u32>) -> Result<ExitCode> {
    let end = JobEnd::watch(job);
    let Some(socket) = ControlClient::open(job).and_then(|it| it.attach(rank)) else {
        let ended = format!("{job} is not running; `rcx logs {job}` prints its output");
        let ended = detach::directory(job).map(|_| Error::new(code::FAILED, ended));
        return Err(ended.unwrap_or_else(|| registry::unknown(job)));
    };
    let failed = |error| Error::new(code::FAILED, format!("cannot attach to {job}: {error}"));
    let (want_line, wanted) = mpsc::channel();
    let typed = socket.try_clone().map_err(failed)?;
    thread::spawn(move || send_lines(&wanted, typed));

    let (mut console, mut socket) =
        (Console::new(OutputOptions::default(), None), BufReader::new(socket));
    for count in 1.. {
        match frame::read(&mut socket) {
            Ok(ToClient::Begin(ranks)) => {
                console.end();
                console.begin(ranks, None);
            }
            Ok(ToClient::Output { rank, stream, bytes, is_prompt }) => {
                console.output(rank, stream, bytes, is_prompt)
            }
            Ok(ToClient::Message(lines)) => console.print_message(lines),
            Ok(ToClient::WantLine) => _ = want_line.send(()),
            Ok(ToClient::Refused(why)) => return Err(Error::usage(why)),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(failed(io::Error::other("another version of rcx started it")));
            }
            Err(_) => break,
        }
        if count % BATCH == 0 {
            console.wait_until_flushed();
        }
        // The reader has left, as `head` does.
        if console.errors.try_recv().is_ok() {
            return Ok(ExitCode::from(code::FAILED));
        }
    }
    console.end();
    console.wait_until_flushed();
    end.code().map(ExitCode::from)
}

fn send_lines(wanted: &Receiver<()>, mut socket: UnixStream) -> io::Result<()> {
    for () in wanted {
        let (mut line, mut bytes) = (Vec::new(), Vec::new());
        // An error ends the input, as an empty line says.
        let _ = io::stdin().lock().take(LONGEST_LINE).read_until(b'\n', &mut line);
        frame::encode(&line, &mut bytes);
        socket.write_all(&bytes)?;
    }
    Ok(())
}
