//! HOST's side of `--head`.

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_bytes::ByteBuf;
use tokio::task::JoinSet;

use super::{Handover, Probe};
use crate::base::error::{Error, Result};
use crate::base::{limits, os};
use crate::head::payload::Payload;
use crate::head::sync::Source;
use crate::head::{Settings, supervise};
use crate::protocol::command::FORWARDED;
use crate::remote::command::{self, RemoteCommand};
use crate::remote::listener::keeper;
use crate::remote::{Connector, block_on};
use crate::spec::Host;

/// `rcx probe`: answers with the hosts that this machine cannot log in to without a prompt.
pub fn probe() -> Result<ExitCode> {
    let Probe { hosts, options } = command::question()?;
    let connector = Connector::new(&options).without_prompts();
    let refused: Vec<Host> = block_on(async {
        let mut logins = JoinSet::new();
        for host in hosts {
            let connector = connector.clone();
            logins.spawn_local(async move {
                RemoteCommand::open(&host, &connector).await.is_err().then_some(host)
            });
        }
        Ok(logins.join_all().await.into_iter().flatten().collect())
    })?;
    command::answer(&refused).map(|()| ExitCode::SUCCESS)
}

/// `rcx take-over`: becomes the job's head. `settings_of` reads the user's command line.
pub fn take_over(settings_of: fn(Vec<OsString>) -> Settings) -> Result<u8> {
    // SAFETY: the process has one thread.
    unsafe { env::remove_var(FORWARDED) };
    let bytes: ByteBuf = command::question()?;
    let Handover {
        arguments,
        name,
        mut job,
        mut payload,
        directory,
        limits,
        umask,
        programs,
        input,
    } = postcard::from_bytes(&bytes).map_err(Error::launch)?;
    let state = os::base_directory("XDG_STATE_HOME", ".local/state")
        .ok_or_else(|| Error::usage("--head needs HOME or XDG_STATE_HOME to be set there"))?;
    let copies = state.join(format!("rcx/copies-{:016x}", os::random()));
    let _keeper = keeper::start(&job.remote, || drop(fs::remove_dir_all(&copies)))
        .map_err(|error| Error::launch(format!("cannot start a process: {error}")))?;
    receive(&copies, &programs, input, &mut payload).map_err(|error| {
        Error::launch(format!(
            "cannot keep the job's program and input in {} on {}: {}\n\
             Free some space there, or set XDG_STATE_HOME in that host's login environment.",
            copies.display(),
            Host::this_machine(),
            os::reason(&error)
        ))
    })?;
    limits::raise_to(&limits);
    limits::add_to_umask(umask);
    // Where this host lacks the user's directory, relative paths start from the login directory.
    // A mirror at that path does not count, since the first job would not find it and the next would.
    if !payload.sources.first().is_some_and(Source::is_mirrored) {
        let _ = env::set_current_dir(directory);
    }
    job.stage.use_copies()?;
    // The checks between attempts must see the user's variables, and not only this login's.
    job.env.clone_from(&payload.environment);
    let name = Some(name.parse().map_err(Error::launch)?);
    supervise(job, payload, &Settings { name, ..settings_of(arguments) })
}

/// Stores the programs, and makes the job's input this process's own.
fn receive(
    directory: &Path,
    programs: &[(usize, u64)],
    input: Option<u64>,
    payload: &mut Payload,
) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let store = |size: u64, file: &mut File| match io::copy(&mut io::stdin().take(size), file)? {
        copied if copied == size => Ok(()),
        _ => Err(io::Error::other("a file shrank while it was copied")),
    };
    for &(index, size) in programs {
        let path: PathBuf = directory.join(format!("program-{index}"));
        store(size, &mut File::create(&path)?)?;
        payload.copies.insert(index, path);
    }
    let path = input.map_or("/dev/null".into(), |_| directory.join("input"));
    if let Some(size) = input {
        store(size, &mut File::create(&path)?)?;
    }
    Ok(nix::unistd::dup2_stdin(File::open(path)?)?)
}
