//! `--fetch` under `--head`. The user's machine may be away when the job ends, so it keeps the order,
//! and the head keeps the hosts that ran ranks. The first command that sees the end then fetches.

use std::process::ExitCode;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::signals::{SignalAction, Signals};
use crate::head::Head;
use crate::head::fetch::{self, Order, UsedHosts};
use crate::head::payload::Payload;
use crate::registry::heads::RemoteHead;
use crate::registry::{ControlClient, Name, detach};
use crate::remote::command::{self, RemoteCommand};
use crate::remote::{Connector, block_on};
use crate::spec::{Host, Job};

/// What the user's machine keeps until the results are there.
#[derive(Serialize, Deserialize)]
struct Pending {
    order: Order,
    /// As the user's machine reaches them.
    hosts: Vec<Host>,
}

/// For [`RemoteHead::results`]. `None` without `--fetch`.
pub fn pending(job: &Job, payload: &Payload) -> Result<Option<serde_json::Value>> {
    let hosts = job.hosts.iter().chain(&job.spares).cloned().collect();
    let pending =
        Order::new(job, payload).map(|order| serde_json::to_value(Pending { order, hosts }));
    pending.transpose().map_err(|_| Error::usage("--head needs the paths of --fetch to be UTF-8"))
}

impl Head<'_> {
    /// Call this before an attempt's ranks start, since the head may be killed later.
    pub fn store_used_hosts(&self) {
        let is_wanted = self.job.is_fetched_later();
        let Some(background) = self.background.as_ref().filter(|_| is_wanted) else { return };
        let store = || -> io::Result<()> {
            let file = NamedTempFile::new_in(&background.directory)?;
            serde_json::to_writer(&file, &self.payload.used_hosts)?;
            Ok(file.persist(background.directory.join(detach::USED_HOSTS)).map(drop)?)
        };
        if let Err(error) = store() {
            self.console.warn(format!("cannot note the hosts for --fetch: {error}"));
        }
    }
}

/// `rcx used-hosts`, on the head: answers with a job's hosts, or with `None` while it runs.
pub fn used_hosts() -> Result<ExitCode> {
    let name: Name = command::question::<String>()?.parse().map_err(Error::usage)?;
    let read = || -> io::Result<UsedHosts> {
        let directory = detach::directory(&name).ok_or(io::ErrorKind::NotFound)?;
        Ok(serde_json::from_slice(&fs::read(directory.join(detach::USED_HOSTS))?)?)
    };
    let hosts = ControlClient::open(&name).is_none().then(read).transpose();
    let hosts =
        hosts.map_err(|error| Error::launch(format!("no record of {name}'s hosts: {error}")))?;
    command::answer(&hosts).map(|()| ExitCode::SUCCESS)
}

/// Fetches the job's results if it has ended and they are still to come. Takes the exit code of the
/// command that was passed on, and returns rcx's.
pub fn fetch_results(head: RemoteHead, exit_code: u8) -> Result<u8> {
    let Some(pending) = &head.results else { return Ok(exit_code) };
    let Pending { order, hosts } = Pending::deserialize(pending).map_err(Error::launch)?;
    let options = head.options();
    let fetched = block_on(async {
        let command = RemoteCommand::open(&head.host, &Connector::new(&options)).await?;
        let used: Option<UsedHosts> = command.call("used-hosts", &head.name).await?;
        let Some(mut used) = used else { return Ok(None) };
        used.all = hosts.into_iter().filter(|host| used.all.iter().any(|it| it.is(host))).collect();
        let signals = Signals::listen().map_err(Error::launch)?;
        let stopped = async {
            loop {
                if let SignalAction::Stop(signal) = signals.next().await {
                    return signal;
                }
            }
        };
        Ok(Some(order.fetch(&used, &options, stopped, &|it| log::say(it)).await))
    });
    match fetched.inspect_err(|error| log::say(format_args!("cannot fetch: {error}"))) {
        Ok(None) => Ok(exit_code),
        Ok(Some(true)) => {
            // A new job may have taken the name meanwhile.
            let current = head.name.parse().ok().as_ref().and_then(RemoteHead::find);
            if let Some(mut current) = current.filter(|it| it.results == head.results) {
                current.results = None;
                // If this fails, the next command finds the same files and brings nothing.
                let _ = current.store();
            }
            Ok(exit_code)
        }
        Ok(Some(false)) | Err(_) => {
            log::say(format_args!("`rcx wait {}` tries again.", head.name));
            Ok(fetch::without_results(exit_code))
        }
    }
}
