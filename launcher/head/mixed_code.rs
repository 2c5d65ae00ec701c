//! Without `--sync`, keeps hosts that run their own Python code, as for `python train.py`, from
//! running different versions of it. `scripts` is about a script that rcx copies.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Head;
use super::setup::{Result, SetupError};
use crate::base::error::Error;
use crate::files::modules::Start;
use crate::files::some_of;
use crate::protocol::{Module, ProgramSpec, Ready};
use crate::spec::Job;

/// What the user's machine had of a program's code at the launch.
#[derive(Serialize, Deserialize)]
pub struct UsersCode {
    pub program: usize,
    modules: Vec<Module>,
}

pub fn find(job: &Job, programs: &[ProgramSpec]) -> Vec<UsersCode> {
    let read = |(program, spec): (usize, &ProgramSpec)| {
        let is_hosts_own = spec.digest.is_none() && job.transfers.project.is_none();
        let start = Start::of(&spec.command).filter(|_| is_hosts_own)?;
        Some(UsersCode { program, modules: start.code(&job.wdir) })
    };
    programs.iter().enumerate().filter_map(read).collect()
}

/// A file that one side lacks is no difference: its import fails there by itself.
fn differing<'a>(code: &'a [Module], others: &[Module]) -> Vec<&'a OsString> {
    let others: HashMap<_, _> = others.iter().map(|it| (&it.path, it.digest)).collect();
    let differs = |it: &&Module| others.get(&it.path).is_some_and(|other| *other != it.digest);
    code.iter().filter(differs).map(|it| &it.path).collect()
}

impl Head<'_> {
    /// `runners` pairs each host with the programs that it runs.
    pub fn check_own_code(
        &self,
        runners: &BTreeSet<(usize, usize)>,
        answers: &[Ready],
    ) -> Result<()> {
        for (index, users) in self.payload.own_code.iter().enumerate() {
            // Each version with its hosts, the commonest first.
            let mut versions: Vec<(&[Module], Vec<usize>)> = Vec::new();
            for &(host, _) in runners.iter().filter(|it| it.1 == users.program) {
                let code = &answers[host].own_code[index];
                match versions.iter_mut().find(|it| it.0 == code) {
                    Some((_, hosts)) => hosts.push(host),
                    None => versions.push((code, vec![host])),
                }
            }
            versions.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
            let named = |hosts: &[usize]| self.hosts(hosts[0], hosts.len() - 1);
            for (position, (code, hosts)) in versions.iter().enumerate() {
                for (usual, usual_hosts) in &versions[..position] {
                    let paths = differing(code, usual);
                    if paths.is_empty() {
                        continue;
                    }
                    let error = Error::launch(format!(
                        "the ranks would run different code: {} on {} is not the same as on {}\n\
                         Give --sync, which sends yours. If they are meant to differ, make them separate programs of the job.",
                        some_of(&paths),
                        named(hosts),
                        named(usual_hosts)
                    ));
                    return Err(SetupError { host: (self.attempt > 0).then_some(hosts[0]), error });
                }
            }
            let Some((code, hosts)) = versions.first().filter(|_| self.attempt == 0) else {
                continue;
            };
            let paths = differing(code, &users.modules);
            if !paths.is_empty() {
                self.console.warn(format!(
                    "{} will run another version of {} than yours; --sync sends yours",
                    named(hosts),
                    some_of(&paths)
                ));
            }
        }
        Ok(())
    }
}
