//! Keeps hosts that run their own Python code, as for `python train.py`, from running different
//! versions of it. `scripts` is about a script that rcx copies. Under `--sync` both concern only
//! the files that it does not send.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Head;
use super::setup::{Result, SetupError};
use crate::base::error::Error;
use crate::files::modules::{Start, import_path};
use crate::files::some_of;
use crate::protocol::{Module, ProgramSpec, Ready};
use crate::spec::{Host, Job};

/// What the user's machine had of a program's code at the launch.
#[derive(Serialize, Deserialize)]
pub struct UsersCode {
    pub program: usize,
    modules: Vec<Module>,
    /// The hosts that last ran the program, and their code.
    last: RefCell<(Vec<Host>, Vec<Module>)>,
}

pub fn find(job: &Job, programs: &[ProgramSpec]) -> Vec<UsersCode> {
    let read = |(program, spec): (usize, &ProgramSpec)| {
        let start = Start::of(&spec.command).filter(|_| spec.digest.is_none())?;
        Some(UsersCode {
            program,
            modules: start.code(job.local_directory()),
            last: RefCell::default(),
        })
    };
    programs.iter().enumerate().filter_map(read).collect()
}

/// A file that one side lacks is no difference: its import fails there by itself.
fn differing<'a>(code: &'a [Module], others: &[Module]) -> Vec<&'a OsString> {
    let name = |it: &Module| import_path(it.path.as_ref());
    let by_name: HashMap<_, _> = others.iter().map(|it| (name(it), it.digest)).collect();
    let by_path: HashMap<_, _> = others.iter().map(|it| (&it.path, it.digest)).collect();
    // A script may have the name of a package beside it.
    let differs = |it: &&Module| {
        let other = by_path.get(&it.path).or_else(|| by_name.get(&name(it)));
        other.is_some_and(|other| *other != it.digest)
    };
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
            let (last_hosts, last_code) = users.last.borrow().clone();
            let has_run = |&host: &usize| last_hosts.iter().any(|it| it.is(&self.job.hosts[host]));
            // Each version with its hosts. Those of hosts that have run the job come first, and then
            // the commonest.
            let mut versions: Vec<(Vec<Module>, Vec<usize>)> = Vec::new();
            for &(host, _) in runners.iter().filter(|it| it.1 == users.program) {
                let code = self.unsent(&answers[host].own_code[index]);
                match versions.iter_mut().find(|it| it.0 == code) {
                    Some((_, hosts)) => hosts.push(host),
                    None => versions.push((code, vec![host])),
                }
            }
            versions.sort_by_key(|(_, hosts)| Reverse((hosts.iter().any(has_run), hosts.len())));
            let named = |hosts: &[usize]| self.hosts(hosts[0], hosts.len() - 1);
            for (position, (code, hosts)) in versions.iter().enumerate() {
                for (usual, usual_hosts) in &versions[..position] {
                    let paths = differing(code, usual);
                    if paths.is_empty() {
                        continue;
                    }
                    let error = Error::launch(format!(
                        "the ranks would run different code: {} on {} is not the same as on {}\n\
                         {} If they are meant to differ, make them separate programs of the job.",
                        some_of(&paths),
                        named(hosts),
                        named(usual_hosts),
                        self.how_to_send_code()
                    ));
                    return Err(SetupError { host: (self.attempt > 0).then_some(hosts[0]), error });
                }
            }
            let Some((code, hosts)) = versions.first() else { continue };
            let paths = differing(code, &last_code);
            if !paths.is_empty() && !hosts.iter().any(has_run) && !self.is_users(users, code) {
                let error = Error::launch(format!(
                    "{} would go on with another version of {} than the job has run\n{}",
                    named(hosts),
                    some_of(&paths),
                    self.how_to_send_code()
                ));
                return Err(SetupError { host: Some(hosts[0]), error });
            }
            let all = versions.iter().flat_map(|it| &it.1).map(|&it| self.job.hosts[it].clone());
            users.last.replace((all.collect(), code.to_vec()));
            let paths = differing(code, &users.modules);
            if !paths.is_empty() && self.attempt == 0 {
                self.console.warn(format!(
                    "{} will run another version of {} than yours\n{}",
                    named(hosts),
                    some_of(&paths),
                    self.how_to_send_code()
                ));
            }
        }
        Ok(())
    }

    /// Leaves out what `--sync` has brought to every host.
    fn unsent(&self, code: &[Module]) -> Vec<Module> {
        let is_sent =
            |it: &Module| self.payload.is_synced(&self.job.local_program(it.path.as_ref()));
        code.iter().filter(|it| !is_sent(it)).cloned().collect()
    }

    /// Whether this machine has that code now, as after an edit on a shared file system.
    fn is_users(&self, users: &UsersCode, code: &[Module]) -> bool {
        let start = Start::of(&self.payload.programs[users.program].command);
        start.is_some_and(|it| self.unsent(&it.code(self.job.local_directory())) == code)
    }
}
