//! `--head`: which host that is, and how the job's hosts look from there.

use std::ffi::OsStr;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{Host, HostOptions, Job, LaunchMethod};
use crate::base::error::{Error, Result};

/// How a head reaches a host that it cannot log in to; see `remote::listener`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listener {
    pub host: Host,
    pub addresses: Vec<SocketAddr>,
    pub secret: [u8; 32],
}

impl Job {
    /// The host that `--head` names, or `None` if that is this machine. A bare name stands for the
    /// entry of the host list that has it.
    pub fn head(&self, text: &OsStr, flags: &HostOptions) -> Result<Option<Host>> {
        let flags = HostOptions { hosts: Some(text.into()), exclude: Vec::new(), ..flags.clone() };
        let Ok([named]) = <[Host; 1]>::try_from(flags.resolve()?.0) else {
            return Err(Error::usage(format!("--head {} is not one host", text.display())));
        };
        let all = || self.hosts.iter().chain(&self.spares);
        let is_bare = named.user.is_none() && named.port.is_none();
        let listed = all().find(|it| it.is(&named));
        let listed = listed.or_else(|| all().find(|it| is_bare && it.name == named.name));
        let head = listed.unwrap_or(&named).clone();
        if head.is_local() {
            return Ok(None);
        }
        if matches!(self.remote.method, LaunchMethod::Slurm) {
            return Err(Error::usage(
                "--head cannot take a job out of its Slurm allocation\nRun rcx under sbatch instead.",
            ));
        }
        match all().find(|it| it.is_local()) {
            None => Ok(Some(head)),
            Some(here) => Err(Error::usage(format!(
                "--head {head} would free this machine, but {here} is among the job's hosts\n\
                 Leave it out of --hosts, or use --detach alone."
            ))),
        }
    }

    /// Makes this the job as `head` will run it.
    pub fn move_head_to(&mut self, head: &Host) {
        self.hosts.iter_mut().chain(&mut self.spares).for_each(|it| it.local = it.is(head));
        self.remote.is_handed_over = true;
    }
}
