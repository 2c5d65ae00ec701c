//! `rcx logs`: prints the files in which a detached job's head writes its output.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::base::error::{Error, Result, code};
use crate::registry::{self, ControlClient, Name, detach};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

pub fn print(job: Name, follow: bool) -> Result<ExitCode> {
    let Some(directory) = detach::directory(&job) else {
        let attached = || {
            Error::new(
                code::FAILED,
                format!("{job} was not detached, so it prints where it was started"),
            )
        };
        return Err(
            ControlClient::open(&job).map_or_else(|| registry::unknown(&job), |_| attached())
        );
    };
    match copy(&directory, || follow && registry::running().contains(&job)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(code::FAILED, format!("cannot print {}: {error}", directory.display())))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn copy(directory: &Path, may_grow: impl Fn() -> bool) -> io::Result<()> {
    let [stdout, stderr] = detach::STREAMS.map(|stream| File::open(directory.join(stream)));
    let (mut stdout, mut stderr) = (stdout?, stderr?);
    loop {
        let is_last = !may_grow();
        io::copy(&mut stdout, &mut io::stdout())?;
        io::stdout().flush()?;
        io::copy(&mut stderr, &mut io::stderr())?;
        if is_last {
            return Ok(());
        }
        thread::sleep(FOLLOW_INTERVAL);
    }
}
