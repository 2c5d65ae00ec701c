//! Without `--sync`, keeps a Python script from running with modules of another age than its own.
//!
//! At the launch, every module that the script imports must equal the user's on each host that has
//! it. On a restart a host may also have been edited since, as on a shared file system. It then runs
//! its own script with its own modules.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Head;
use super::setup::{Result, SetupError};
use crate::base::error::Error;
use crate::base::{os, program};
use crate::files::{modules, some_of};
use crate::protocol::{HostCode, Module, ProgramSpec, Ready, Script, SetupRequest};
use crate::remote::pool::Frames;
use crate::spec::{Host, Job};

/// Bytes of a script in one message.
const PIECE: usize = 64 << 10;

/// A script as it was at the launch.
#[derive(Serialize, Deserialize)]
pub struct Launched {
    program: usize,
    text: Vec<u8>,
    modules: Vec<Module>,
    /// The hosts that have had this very script and these modules of their own.
    equal_hosts: RefCell<Vec<Host>>,
}

pub fn find(job: &Job, programs: &[ProgramSpec]) -> Vec<Launched> {
    let read = |(index, it): (usize, &ProgramSpec)| {
        let is_compared = program::is_python(&it.command[0]) && job.transfers.project.is_none();
        let file =
            it.digest.filter(|_| is_compared).map(|_| job.local_program(it.command[0].as_ref()))?;
        let (text, modules) = (fs::read(&file).ok()?, modules::beside(&file));
        Some(Launched { program: index, text, modules, equal_hosts: RefCell::default() })
    };
    programs.iter().enumerate().filter_map(read).collect()
}

impl Head<'_> {
    /// What the agents are to compare.
    pub fn scripts(&self) -> Vec<Script> {
        let script = |it: &Launched| Script {
            program: it.program,
            modules: it.modules.clone(),
            is_restart: self.attempt > 0,
            current: self.users_file(it.program).and_then(|it| os::file_digest(&it).ok()),
        };
        self.payload.scripts.iter().map(script).collect()
    }

    /// `None` on a `--head`, where a file at that path need not be the user's.
    fn users_file(&self, program: usize) -> Option<PathBuf> {
        self.payload.copies.is_empty().then(|| self.payload.program_file(&self.job, program))
    }

    /// The script of the launch, to be written at `path`, if the user has since changed its modules.
    /// A host that needs a copy has the older ones.
    pub fn older_script(&self, program: usize, path: &OsString) -> Option<Frames> {
        let script = self.payload.scripts.iter().find(|it| it.program == program)?;
        let file =
            self.users_file(program).filter(|_| self.attempt > 0 && !script.text.is_empty())?;
        let piece = |bytes: &[u8]| SetupRequest::File { path: path.clone(), bytes: bytes.into() };
        let imported =
            |all: &[Module]| Vec::from_iter(all.iter().filter(|it| it.is_imported).cloned());
        (imported(&modules::beside(&file)) != imported(&script.modules)).then(|| {
            let name = self.job.programs[program].command[0].display();
            self.console.say(format!(
                "your modules have changed, so hosts get {name} as it was at the launch"
            ));
            Frames::new(script.text.chunks(PIECE).map(piece))
        })
    }

    /// `runners` pairs each host with the programs that it runs.
    pub fn check_scripts(
        &self,
        runners: &BTreeSet<(usize, usize)>,
        answers: &[Ready],
    ) -> Result<()> {
        for (index, script) in self.payload.scripts.iter().enumerate() {
            let hosts = runners.iter().filter(|(_, program)| *program == script.program);
            let found: Vec<(usize, &HostCode)> =
                hosts.map(|&(host, _)| (host, &answers[host].code[index])).collect();
            self.check_script(script, &found)?;
        }
        Ok(())
    }

    fn check_script(&self, script: &Launched, found: &[(usize, &HostCode)]) -> Result<()> {
        let program = &self.payload.programs[script.program];
        let (name, is_restart) = (program.command[0].display(), self.attempt > 0);
        let paths = |code: &HostCode, is_imported| -> Vec<OsString> {
            let chosen = code.modules.iter().filter(|it| it.is_imported == is_imported);
            chosen.map(|it| it.path.clone()).collect()
        };
        let was_equal =
            |host: usize| script.equal_hosts.borrow().iter().any(|it| it.is(&self.job.hosts[host]));
        let is_users = |code: &HostCode| {
            let Some(file) = self.users_file(script.program) else { return false };
            let is_equal = |it: &Module| {
                os::file_digest(&file.with_file_name(&it.path)).ok() == Some(it.digest)
            };
            os::file_digest(&file).ok() == code.script
                && code.modules.iter().filter(|it| it.is_imported).all(is_equal)
        };
        let (mut edited, mut doubtful) = (Vec::new(), Vec::new());
        for &(host, code) in found {
            let imported = paths(code, true);
            if imported.is_empty() {
                if code.script == program.digest && !was_equal(host) {
                    script.equal_hosts.borrow_mut().push(self.job.hosts[host].clone());
                }
                doubtful.extend((!code.modules.is_empty() && !is_restart).then_some((host, code)));
                continue;
            }
            let is_edit = found.iter().any(|&(other, its)| was_equal(other) && its == code);
            if !(is_restart && code.script.is_some() && (is_edit || is_users(code))) {
                let error = Error::launch(format!(
                    "cannot run {name} on {}: it would import that host's version of {}\n\
                     Give --sync, which brings the whole folder up to date. To run the hosts' own code, write `python {name}`.",
                    self.job.hosts[host],
                    some_of(&imported)
                ));
                return Err(SetupError { host: is_restart.then_some(host), error });
            }
            edited.push((host, code));
        }
        if let Some(&(host, code)) = edited.first() {
            let (hosts, modules) =
                (self.hosts(host, edited.len() - 1), some_of(&paths(code, true)));
            self.console.warn(format!(
                "{hosts} will run {name} with the edits made to {modules} since the launch"
            ));
        }
        if let Some(&(host, code)) = doubtful.first() {
            let (hosts, modules) =
                (self.hosts(host, doubtful.len() - 1), some_of(&paths(code, false)));
            self.console.warn(format!(
                "{hosts} may import another version of {modules}; --sync sends yours"
            ));
        }
        Ok(())
    }
}
