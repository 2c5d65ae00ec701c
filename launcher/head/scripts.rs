//! Keeps a Python script from running with modules of another age than its own. Under `--sync` that
//! concerns only those that it does not send.
//!
//! At the launch, every module that the script imports must equal the user's on each host that has
//! it. On a restart the hosts may also have been edited since, as on a shared file system. They then
//! run their own script with their own modules, if all have the same.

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
        let is_compared = program::is_python(&it.command[0]);
        let file =
            it.digest.filter(|_| is_compared).map(|_| job.local_program(it.command[0].as_ref()))?;
        let (text, modules) = (fs::read(&file).ok()?, modules::beside(&file));
        Some(Launched { program: index, text, modules, equal_hosts: RefCell::default() })
    };
    programs.iter().enumerate().filter_map(read).collect()
}

fn imported(modules: &[Module]) -> Vec<&Module> {
    modules.iter().filter(|it| it.is_imported).collect()
}

impl Head<'_> {
    /// What the agents are to compare.
    pub fn scripts(&self) -> Vec<Script> {
        let is_compared = |script: &Launched, module: &Module| {
            let file =
                self.job.local_program(self.job.programs[script.program].command[0].as_ref());
            self.payload.sources.is_empty()
                || module.is_imported && !self.payload.is_synced(&file.with_file_name(&module.path))
        };
        let script = |it: &Launched| Script {
            program: it.program,
            modules: it.modules.iter().filter(|module| is_compared(it, module)).cloned().collect(),
            is_restart: self.attempt > 0,
        };
        self.payload.scripts.iter().map(script).collect()
    }

    /// The programs for an attempt. Hosts that need a copy get the user's file as it is now, so on a
    /// restart the others must compare theirs with that.
    pub fn programs(&self) -> Vec<ProgramSpec> {
        let mut programs = self.payload.programs_after_sync(&self.job);
        for (index, program) in programs.iter_mut().enumerate().filter(|_| self.attempt > 0) {
            if let Some(digest) = &mut program.digest
                && let Some(file) = self.users_file(index)
                && self.outdated(index).is_none()
            {
                *digest = os::file_digest(&file).unwrap_or(*digest);
            }
        }
        programs
    }

    /// `None` on a `--head`, where a file at that path need not be the user's.
    fn users_file(&self, program: usize) -> Option<PathBuf> {
        self.payload.copies.is_empty().then(|| self.payload.program_file(&self.job, program))
    }

    /// The script of the launch, if the user has since changed its modules. A host that needs a copy
    /// has the older ones.
    fn outdated(&self, program: usize) -> Option<&Launched> {
        let script = self.payload.scripts.iter().find(|it| it.program == program)?;
        let file =
            self.users_file(program).filter(|_| self.attempt > 0 && !script.text.is_empty())?;
        (imported(&modules::beside(&file)) != imported(&script.modules)).then_some(script)
    }

    /// An [outdated](Self::outdated) script, to be written at `path`.
    pub fn older_script(&self, program: usize, path: &OsString) -> Option<Frames> {
        let piece = |bytes: &[u8]| SetupRequest::File { path: path.clone(), bytes: bytes.into() };
        self.outdated(program).map(|script| {
            let name = self.job.programs[program].command[0].display();
            self.console.say(format!(
                "your modules have changed, so hosts get {name} as it was at the launch"
            ));
            Frames::new(script.text.chunks(PIECE).map(piece))
        })
    }

    /// The remedy for code that differs on a host.
    pub fn how_to_send_code(&self) -> &'static str {
        match self.job.transfers.project {
            None => "Give --sync, which brings the whole folder up to date.",
            Some(_) => {
                "--sync does not send it, since it is excluded or outside this folder. Add a line !PATH to .rcxignore, or start rcx further up."
            }
        }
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
            let differing = paths(code, true);
            if differing.is_empty() {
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
                     {} To run the hosts' own code, write `python {name}`.",
                    self.job.hosts[host],
                    some_of(&differing),
                    self.how_to_send_code()
                ));
                return Err(SetupError { host: is_restart.then_some(host), error });
            }
            edited.push((host, code));
        }
        if let Some(&(host, code)) = edited.first() {
            let runs_other_code = |its: &HostCode| {
                its.script != code.script || imported(&its.modules) != imported(&code.modules)
            };
            let others: Vec<usize> =
                found.iter().filter(|it| runs_other_code(it.1)).map(|it| it.0).collect();
            if let Some(&other) = others.first() {
                let error = Error::launch(format!(
                    "the ranks would run different code: {} has edits to {} that {} lacks\n{}",
                    self.job.hosts[host],
                    some_of(&paths(code, true)),
                    self.job.hosts[other],
                    self.how_to_send_code()
                ));
                let rarer = if 2 * others.len() > found.len() { host } else { other };
                return Err(SetupError { host: Some(rarer), error });
            }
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
