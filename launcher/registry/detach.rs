//! `--detach`: forks the head into the background, and keeps its output and exit code in a
//! directory that `rcx status` and `rcx logs` read.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};

use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::Name;
use super::output::{ORDER, STREAMS, rest_of};
use crate::base::error::{Error, Result, code};
use crate::base::log;

/// How the job's last attempt ended, in the form that `--log-dir` has.
pub const REPORT: &str = "report.json";
/// Under `--head` with `--fetch`: the hosts that have run ranks.
pub const USED_HOSTS: &str = "used-hosts.json";
const EXIT_CODE: &str = "exit-code";

pub enum Side {
    /// The process that the user waits for, with the code that it should exit with.
    Foreground(u8),
    Background(Background),
}

pub struct Background {
    pub directory: PathBuf,
    foreground: Option<PipeWriter>,
}

fn root() -> Option<PathBuf> {
    Some(crate::base::os::base_directory("XDG_STATE_HOME", ".local/state")?.join("rcx/jobs"))
}

/// `None` unless a job of that name has been detached.
pub fn directory(name: &Name) -> Option<PathBuf> {
    Some(root()?.join(name.to_string())).filter(|it| it.is_dir())
}

/// The names of all detached jobs, including those that have ended.
pub fn all() -> BTreeSet<Name> {
    let entries = root().and_then(|root| root.read_dir().ok()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn exit_code(name: &Name) -> Option<u8> {
    fs::read_to_string(directory(name)?.join(EXIT_CODE)).ok()?.trim().parse().ok()
}

/// Forks, and returns in both processes. The foreground returns once the job has started its ranks
/// or has failed to. The process must have only one thread.
pub fn split(name: &Name) -> Result<Side> {
    let root =
        root().ok_or_else(|| Error::usage("--detach needs HOME or XDG_STATE_HOME to be set"))?;
    let directory = root.join(name.to_string());
    let shown = directory.display().to_string();
    fork_into(directory, name).map_err(|error| {
        Error::launch(format!(
            "cannot detach the job into {shown}: {error}\nXDG_STATE_HOME names another place."
        ))
    })
}

fn fork_into(directory: PathBuf, name: &Name) -> io::Result<Side> {
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    move_aside(&directory)?;
    // This takes the room for the code now, since the disk may be full at the end.
    fs::write(directory.join(EXIT_CODE), "   \n")?;
    File::create(directory.join(ORDER))?;
    let [stdout, stderr] = STREAMS.map(|stream| File::create(directory.join(stream)));
    let (stdin, stdout, stderr) = (kept_input()?, stdout?, stderr?);
    let (mut started, foreground) = io::pipe()?;
    // SAFETY: the process has one thread, so the child may do anything.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        setsid()?;
        dup2_stdin(stdin).and(dup2_stdout(stdout)).and(dup2_stderr(stderr))?;
        return Ok(Side::Background(Background { directory, foreground: Some(foreground) }));
    };
    drop(foreground);
    if started.read_exact(&mut [0]).is_err() {
        let _ = waitpid(child, None);
        io::copy(&mut File::open(directory.join(STREAMS[1]))?, &mut io::stderr())?;
        return Ok(Side::Foreground(exit_code(name).unwrap_or(code::LAUNCH)));
    }
    let _ = writeln!(io::stdout(), "{name}");
    log::say(format!(
        "job {name} runs in the background; give that name to rcx status, logs, attach, wait or stop"
    ));
    Ok(Side::Foreground(0))
}

/// Moves the files of an earlier job of the same name to `earlier-N/`.
fn move_aside(directory: &Path) -> io::Result<()> {
    let outputs = STREAMS.into_iter().chain([ORDER]).map(Path::new);
    let names = outputs
        .flat_map(|it| [it.into(), rest_of(it)])
        .chain([EXIT_CODE, REPORT, USED_HOSTS].map(Into::into));
    let mut old = names.filter(|it| directory.join(it).symlink_metadata().is_ok()).peekable();
    let mut places = (1..u32::MAX).map(|number| directory.join(format!("earlier-{number}")));
    let Some(place) = old.peek().and_then(|_| places.find(|it| !it.exists())) else {
        return Ok(());
    };
    fs::create_dir(&place)?;
    old.try_for_each(|name| fs::rename(directory.join(&name), place.join(&name)))
}

/// A file or a pipe stays the job's input. A terminal or a socket ends with the user's session.
fn kept_input() -> io::Result<File> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let kind = input.metadata()?.file_type();
    if kind.is_file() || kind.is_fifo() { Ok(input) } else { File::open("/dev/null") }
}

impl Background {
    /// Tells the foreground process that the ranks have started, so that it exits.
    pub fn started(&mut self) {
        self.foreground.take().map(|mut pipe| pipe.write_all(b"!"));
    }

    pub fn ended(&self, code: u8) {
        // If this fails, `rcx status` says only that the job has ended.
        let file = File::options().write(true).open(self.directory.join(EXIT_CODE));
        let _ = file.and_then(|mut file| file.write_all(format!("{code:<3}\n").as_bytes()));
    }
}
