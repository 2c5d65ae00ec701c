//! The jobs that this machine has handed to a `--head`. A file for each says where, so that
//! commands about the job can be passed on to rcx there.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};

use super::{JobPhase, Name, Overview};
use crate::base::error::{Error, Result, code};
use crate::base::{log, os};
use crate::protocol::command::FORWARDED;
use crate::remote::command::RemoteCommand;
use crate::remote::{Connector, block_on};
use crate::spec::{Host, LaunchMethod, RemoteOptions};

/// The limit for a login that only asks for a job's state, since its machine may be long gone.
const TIME_TO_ASK: Duration = Duration::from_secs(8);
const RETRY_PAUSE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct RemoteHead {
    pub name: String,
    pub host: Host,
    method: LaunchMethod,
    timeout: Option<Duration>,
    /// Once the job is known to have ended: its state, so that nobody has to log in for that.
    ended: Option<serde_json::Value>,
    /// What `--fetch` has yet to bring.
    pub results: Option<serde_json::Value>,
}

/// What a command that is passed on needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Forwarding {
    Plain,
    WithInput,
    /// It can be repeated, so it goes on after a broken connection.
    Repeated,
}

fn root() -> Option<PathBuf> {
    Some(os::base_directory("XDG_STATE_HOME", ".local/state")?.join("rcx/heads"))
}

pub fn all() -> BTreeSet<Name> {
    let entries = root().and_then(|root| root.read_dir().ok()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Frees a name for a new job, unless a job of that name still runs under a `--head`.
pub fn release(name: &Name) -> Result<()> {
    let Some(mut head) = RemoteHead::find(name) else { return Ok(()) };
    match head.ask().map(|it| it.state) {
        Ok(JobPhase::Ended) => {}
        Ok(_) => {
            return Err(Error::usage(format!(
                "a job named {name} is running, supervised from {}; stop it, or choose another --name",
                head.host
            )));
        }
        Err(error) if error.code() == code::FAILED => {}
        Err(_) => log::warn(format_args!(
            "an earlier job named {name} may still run, but {} does not answer; run rcx status there",
            head.host
        )),
    }
    if head.results.is_some() {
        log::warn(format_args!("the results of an earlier job named {name} were never fetched"));
    }
    head.forget();
    Ok(())
}

impl RemoteHead {
    pub fn new(name: &Name, host: Host, options: &RemoteOptions) -> Self {
        let (method, timeout) = (options.method.clone(), options.timeout);
        Self { name: name.to_string(), host, method, timeout, ended: None, results: None }
    }

    pub fn find(name: &Name) -> Option<Self> {
        // The head may share this machine's home, and so see the same file.
        let root = root().filter(|_| env::var_os(FORWARDED).is_none())?;
        serde_json::from_slice(&fs::read(root.join(name.to_string())).ok()?).ok()
    }

    pub fn store(&self) -> io::Result<()> {
        let root = root().ok_or_else(|| io::Error::other("HOME is not set"))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
        let file = tempfile::NamedTempFile::new_in(&root)?;
        serde_json::to_writer(&file, self)?;
        Ok(file.persist(root.join(&self.name)).map(drop)?)
    }

    pub fn forget(self) {
        root().map(|root| fs::remove_file(root.join(self.name)));
    }

    /// How the job's hosts are reached from this machine.
    pub fn options(&self) -> RemoteOptions {
        RemoteOptions::new(self.method.clone(), self.timeout)
    }

    fn connector(&self, timeout: Option<Duration>) -> Connector {
        Connector::new(&RemoteOptions::new(self.method.clone(), timeout))
    }

    /// Runs this process's command on the head, and returns its exit code.
    pub fn forward(&self, forwarding: Forwarding) -> Result<u8> {
        let (connector, mut has_connected) = (self.connector(self.timeout), false);
        let arguments: Vec<OsString> = env::args_os().skip(1).collect();
        let unharmed = |error: Error| {
            let (name, host) = (&self.name, &self.host);
            Error::launch(format!("{error}\n{name} is supervised from {host}, and may still run."))
        };
        loop {
            let was_connected = has_connected;
            let ended = block_on(async {
                let command = RemoteCommand::open(&self.host, &connector).await?;
                has_connected = true;
                let input: Box<dyn Read + Send> = match forwarding {
                    Forwarding::WithInput => Box::new(io::stdin()),
                    Forwarding::Plain | Forwarding::Repeated => Box::new(io::empty()),
                };
                command.run(arguments.clone(), input).await
            });
            match ended {
                Err(error) if has_connected && forwarding == Forwarding::Repeated => {
                    if !was_connected {
                        log::warn(format_args!("{error}; trying again until it answers"));
                    }
                    thread::sleep(RETRY_PAUSE);
                }
                ended => return ended.map_err(unharmed),
            }
        }
    }

    /// For a list of jobs. `None` if the head no longer knows the job.
    pub fn overview(mut self) -> Option<Overview> {
        match self.ask() {
            Err(error) if error.code() == code::FAILED => None,
            Err(_) => Some(Overview::bare(&self.name, JobPhase::Silent)),
            Ok(overview) => Some(overview),
        }
    }

    fn ask(&mut self) -> Result<Overview> {
        if let Some(Ok(ended)) = self.ended.clone().map(serde_json::from_value) {
            return Ok(ended);
        }
        let connector = self.connector(Some(TIME_TO_ASK));
        let text = block_on(async {
            let command = RemoteCommand::open(&self.host, &connector).await?;
            command.output(&["status", "--json", &self.name], Vec::new()).await
        })?;
        let answer: serde_json::Value = serde_json::from_slice(&text).map_err(Error::launch)?;
        let overview = Overview::deserialize(&answer["jobs"][0]).map_err(Error::launch)?;
        if overview.state == JobPhase::Ended {
            self.ended = Some(answer["jobs"][0].clone());
            // If this fails, the head is asked again next time.
            let _ = self.store();
        }
        Ok(overview)
    }
}
