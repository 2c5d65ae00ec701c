//! The user's machine's side of `--head`.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::HumanBytes;
use serde_bytes::Bytes;
use tokio::task::JoinSet;

use super::{Handover, Probe, results};
use crate::base::error::{Error, Result};
use crate::base::{limits, log, os};
use crate::head::payload::Payload;
use crate::head::{Settings, Stdin, staging};
use crate::protocol::frame;
use crate::registry::Name;
use crate::registry::heads::RemoteHead;
use crate::remote::command::RemoteCommand;
use crate::remote::pool::AgentPool;
use crate::remote::{Connector, block_on, listener};
use crate::spec::{Host, Job, Listener};

/// The most of a pipe on standard input that is copied to the head.
const PIPE_LIMIT: u64 = 1 << 30;
/// A pipe that has not ended by this time is named, since it may never end.
const PIPE_PATIENCE: Duration = Duration::from_secs(2);

/// Returns once `head` has started the ranks or has failed to, with the exit code.
pub fn hand_over(
    mut job: Job,
    settings: &Settings,
    head: Host,
    arguments: Vec<OsString>,
) -> Result<u8> {
    let mut payload = Payload::new(&job)?;
    let name = settings.name.clone().unwrap_or_else(|| Name::generate(&job.command(0)[0]));
    drop(name.claim()?);
    let (programs, mut files) = programs(&job, &payload)?;
    let input = standard_input(settings.stdin, &head)?;
    let input_size = input.as_ref().map(io::Take::limit);
    files.extend(input);

    let (connector, mut record) =
        (Connector::new(&job.remote), RemoteHead::new(&name, head.clone(), &job.remote));
    record.results = results::pending(&job, &payload)?;
    block_on(async {
        let others = job.hosts.iter().chain(&job.spares).filter(|it| !it.is(&head));
        let probe = Probe { hosts: others.cloned().collect(), options: job.remote.clone() };
        let refused = RemoteCommand::open(&head, &connector).await?.call("probe", probe).await?;
        copy_files(&job, &head).await?;
        // Its agent keeps other jobs from changing the head's mirrors until the head has read them.
        let holder = sync_to(&head, &job, &mut payload).await?;
        let command = RemoteCommand::open(&head, &connector).await?;
        // The record comes first, so that no job can start that this machine does not know.
        record.store().map_err(|error| {
            Error::launch(format!(
                "cannot note where {name} runs: {error}\nXDG_STATE_HOME names another place."
            ))
        })?;
        job.remote.listeners = start_listeners(refused, &connector, settings).await;
        job.move_head_to(&head);
        let handover = Handover {
            arguments,
            name: name.to_string(),
            job,
            payload,
            directory: env::current_dir().unwrap_or_default().into(),
            limits: limits::soft(),
            umask: limits::umask(),
            programs,
            input: input_size,
        };
        let encoded = postcard::to_stdvec(&handover)
            .map_err(|_| Error::usage("--head needs the job's directories to have UTF-8 names"))?;
        let mut first = Vec::new();
        frame::encode(&Bytes::new(&encoded), &mut first);
        let first: Box<dyn Read + Send> = Box::new(Cursor::new(first));
        let all = files.into_iter().fold(first, |all, file| Box::new(all.chain(file)));
        let code = command.run(vec!["take-over".into()], all).await?;
        holder.finish().await;
        if code != 0 {
            record.forget();
        } else if record.results.is_some() {
            log::say(format_args!("`rcx wait {name}` fetches its results, now or after its end"));
        }
        Ok(code)
    })
}

/// Puts what the job stages where the head will read it.
async fn copy_files(job: &Job, head: &Host) -> Result<()> {
    if job.stage.entries.is_empty() {
        return Ok(());
    }
    let alone = Job { hosts: vec![head.clone()], ..job.clone() };
    let mut agents = AgentPool::open(&alone.hosts, &alone.remote);
    let staged = staging::stage(&mut agents, &alone).await;
    agents.finish().await;
    staged.map_err(|it| it.error)?.inspect(|note| log::say(format_args!("{note} on {head}")));
    Ok(())
}

async fn sync_to(head: &Host, job: &Job, payload: &mut Payload) -> Result<AgentPool> {
    let hosts = Vec::from_iter(payload.sources.first().map(|_| head.clone()));
    let alone = Job { hosts, ..job.clone() };
    let mut agents = AgentPool::open(&alone.hosts, &alone.remote);
    for source in &mut payload.sources {
        if let Err(failure) = source.hand_over(&mut agents, &alone).await {
            agents.finish().await;
            return Err(failure.error);
        }
    }
    Ok(agents)
}

/// A host that this machine cannot reach either is left to the head, which may not need it.
async fn start_listeners(
    hosts: Vec<Host>,
    connector: &Connector,
    settings: &Settings,
) -> Vec<Listener> {
    let mut starts = JoinSet::new();
    for host in hosts {
        let (connector, network) = (connector.clone(), settings.network.clone());
        starts.spawn_local(async move { listener::start(host, &connector, network).await });
    }
    let started = starts.join_all().await.into_iter();
    started.filter_map(|it| it.inspect_err(|error| log::warn(error)).ok()).collect()
}

type Files = Vec<io::Take<File>>;

/// Opens the programs that hosts get from this machine. Returns their indices and sizes too.
fn programs(job: &Job, payload: &Payload) -> Result<(Vec<(usize, u64)>, Files)> {
    let sent = payload.programs.iter().enumerate().filter(|(_, it)| it.digest.is_some());
    let open = |index: usize| {
        let path = payload.program_file(job, index);
        let file = File::open(&path).and_then(rest_of).map_err(|error| {
            Error::launch(format!("cannot read {}: {}", path.display(), os::reason(&error)))
        })?;
        Ok(((index, file.limit()), file))
    };
    sent.map(|(index, _)| open(index)).collect()
}

fn rest_of(mut file: File) -> io::Result<io::Take<File>> {
    let size = file.metadata()?.len().saturating_sub(file.stream_position()?);
    Ok(file.take(size))
}

/// As with `--detach` alone, only a file or a pipe is the job's input. The head gets all of it now,
/// since this machine may be gone when a rank reads it.
fn standard_input(reader: Stdin, head: &Host) -> Result<Option<io::Take<File>>> {
    let read = || -> io::Result<Option<io::Take<File>>> {
        let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        match input.metadata()?.file_type() {
            _ if matches!(reader, Stdin::Nobody) => Ok(None),
            kind if kind.is_file() => rest_of(input).map(Some),
            kind if kind.is_fifo() => spool(input, head).and_then(rest_of).map(Some),
            _ => Ok(None),
        }
    };
    read().map_err(|error| {
        Error::usage(format!(
            "cannot copy standard input to {head}: {}\nGive the job a file, or --stdin none.",
            os::reason(&error)
        ))
    })
}

fn spool(pipe: File, head: &Host) -> io::Result<File> {
    let (mut file, (reading, ended)) = (tempfile::tempfile()?, mpsc::channel::<()>());
    let note = format!("reading standard input to its end, for {head}; --stdin none skips that");
    thread::spawn(move || {
        if ended.recv_timeout(PIPE_PATIENCE) == Err(RecvTimeoutError::Timeout) {
            log::say(note);
        }
    });
    if io::copy(&mut pipe.take(PIPE_LIMIT + 1), &mut file)? > PIPE_LIMIT {
        return Err(io::Error::other(format!("it has more than {}", HumanBytes(PIPE_LIMIT))));
    }
    drop(reading);
    file.rewind().map(|()| file)
}
