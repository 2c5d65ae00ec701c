//! `rcx logs`: prints a detached job's stored output, each stream to its like.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::base::error::{Error, Result, code};
use crate::base::{log, os};
use crate::head::RankSet;
use crate::protocol::OutputStream;
use crate::registry::output::{OutputReader, Piece};
use crate::registry::{self, JobEnd, Name, detach};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Selection {
    pub last_lines: Option<u64>,
    /// rcx's own messages are printed whichever ranks are chosen.
    pub ranks: Option<RankSet>,
}

impl Selection {
    fn includes(&self, author: Option<u32>) -> bool {
        self.ranks.as_ref().zip(author).is_none_or(|(ranks, rank)| ranks.contains(rank))
    }
}

/// With `follow` it prints until the job ends, and returns the job's exit code.
pub fn print(job: &Name, selection: &Selection, follow: bool) -> Result<ExitCode> {
    let end = JobEnd::watch(job);
    if end.is_in_foreground {
        let advice = format!("`rcx attach {job}` shows its output from now on");
        return Err(Error::new(code::FAILED, format!("{job} was not detached; {advice}")));
    }
    let directory = detach::directory(job).ok_or_else(|| registry::unknown(job))?;
    let end = follow.then(|| thread::spawn(|| end.code()));
    let mut reader = OutputReader::open(&directory).map_err(|it| unreadable(&directory, &it))?;
    if selection.ranks.is_some() && !reader.knows_ranks() {
        return Err(Error::usage(format!(
            "{job} was started by an earlier rcx, which did not record its lines' ranks; leave out --ranks"
        )));
    }
    match copy(&mut reader, selection, || end.as_ref().is_some_and(|it| !it.is_finished())) {
        Ok(()) => end.map_or(Ok(0), |it| it.join().expect("it does not panic")).map(ExitCode::from),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        Err(error) => Err(unreadable(&directory, &error)),
    }
}

fn unreadable(directory: &Path, error: &io::Error) -> Error {
    Error::new(code::FAILED, format!("cannot print {}: {error}", directory.display()))
}

fn copy(
    reader: &mut OutputReader,
    selection: &Selection,
    may_grow: impl Fn() -> bool,
) -> io::Result<()> {
    if let Some(lines) = selection.last_lines {
        reader.skip_to_last(lines, |author| selection.includes(author))?;
    }
    let (mut stdout, mut stderr) = (BufWriter::new(io::stdout()), io::stderr());
    // In one file, a stream's unfinished line must not run into the other's next line.
    let (is_merged, mut last) = (os::streams_are_merged(), None::<Piece>);
    loop {
        let may_grow = may_grow();
        reader.refresh()?;
        while let Some(piece) = reader.next_piece(may_grow)? {
            if !selection.includes(piece.rank) {
                continue;
            }
            if let Some(last) = last.replace(piece.clone())
                && is_merged
                && last.stream != piece.stream
                && !reader.ends_line(&last)?
            {
                stdout.write_all(b"\n")?;
            }
            match piece.stream {
                OutputStream::Stdout => reader.copy(&piece, &mut stdout)?,
                OutputStream::Stderr => stdout.flush().and(reader.copy(&piece, &mut stderr))?,
            }
        }
        stdout.flush()?;
        if !may_grow {
            for name in reader.incomplete_streams() {
                log::say(format_args!(
                    "warning: the end of the job's {name} is missing, since its disk was full, and \
                     $TMPDIR was full too or has been cleared"
                ));
            }
            return Ok(());
        }
        thread::sleep(FOLLOW_INTERVAL);
    }
}
