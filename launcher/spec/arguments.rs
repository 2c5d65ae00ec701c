//! Rewrites the command line of `rcx run`, so that clap sees only rcx's own flags.
//!
//! Other launchers' spellings are translated, and a job file is replaced by the flags it stands
//! for.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::{Arg, ArgAction, Command};

use super::aliases::{self, Alias, Flag};
use super::{file, hostlist, mca};
use crate::base::error::{Error, Result};
use crate::base::log;

/// `arguments` start with the name of rcx itself. Other subcommands pass unchanged.
pub fn expand(
    arguments: impl IntoIterator<Item = OsString>,
    rcx: &Command,
) -> Result<Vec<OsString>> {
    let mut words: VecDeque<OsString> = arguments.into_iter().collect();
    let is_run = words.get(1).is_some_and(|word| word == "run");
    let Some(run) = rcx.find_subcommand("run").filter(|_| is_run) else { return Ok(words.into()) };
    let mut expanded: Vec<OsString> = words.drain(..2).collect();
    let mut line = Line { run, words, flags: Vec::new() };

    let mut end = line.read_flags()?;
    if end == End::Program && line.words.front().is_some_and(|word| file::is_job_file(word)) {
        end = line.read_job_file()?;
    }
    line.join_host_lists()?;
    if end == End::Program && line.words.iter().any(|word| word == ":") {
        line.flags.push(Flag { name: "split-at-colons".into(), value: None });
    }
    expanded.extend(line.flags.into_iter().map(|Flag { name, value }| {
        let mut word = OsString::from(format!("--{name}"));
        word.extend(value.iter().flat_map(|value| ["=".as_ref(), value.as_os_str()]));
        word
    }));
    expanded.extend((end != End::Unknown).then(|| "--".into()));
    expanded.extend(line.words);
    Ok(expanded)
}

/// What follows the flags.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Program,
    /// A command that is to be taken exactly as it is.
    Literal,
    /// Something that clap will explain or refuse, such as `--help`.
    Unknown,
}

struct Line<'a> {
    run: &'a Command,
    words: VecDeque<OsString>,
    flags: Vec<Flag>,
}

impl<'a> Line<'a> {
    fn read_flags(&mut self) -> Result<End> {
        while let Some(word) = self.words.pop_front_if(|it| matches!(it.as_bytes(), [b'-', _, ..]))
        {
            if word == "--" {
                return Ok(End::Literal);
            }
            let mut halves = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let typed = halves.next().unwrap_or_default().to_string_lossy();
            let name = typed.trim_start_matches('-').replace('_', "-");
            let joined = halves.next().map(OsString::from);
            if name == "m" || name == "module" {
                let module = self.value(&typed, joined)?;
                self.push_front([python(), "-u".into(), "-m".into(), module]);
                return Ok(End::Literal);
            }
            // MPICH's `-env KEY VALUE` is not rcx's `--env KEY`.
            let alias = if typed == "-env" { aliases::find("genv") } else { aliases::find(&name) };
            if let Some(alias) = alias {
                self.read_alias(alias, &typed, joined)?;
            } else if let Some(own) = self.own(&name) {
                self.read_own(own, &typed, joined)?;
            } else if let [b'-', letter, value @ ..] = word.as_bytes()
                && let Some(own) = self.own(&char::from(*letter).to_string())
                && (*letter != b'n' || value.iter().all(u8::is_ascii_digit))
            {
                self.read_own(own, &typed, Some(OsStr::from_bytes(value).into()))?;
            } else if word.len() > 2 && !word.as_bytes().starts_with(b"--") {
                // clap would read it as a cluster of short flags.
                return Err(Error::usage(format!("there is no flag {typed}; see rcx run --help")));
            } else {
                self.words.push_front(word);
                return Ok(End::Unknown);
            }
        }
        Ok(End::Program)
    }

    fn own(&self, name: &str) -> Option<&'a Arg> {
        let is_short = |arg: &Arg| arg.get_short().is_some_and(|it| name.chars().eq([it]));
        self.run.get_arguments().find(|arg| arg.get_long() == Some(name) || is_short(arg))
    }

    fn read_own(&mut self, own: &Arg, typed: &str, joined: Option<OsString>) -> Result<()> {
        let takes_value = own.get_action().takes_values();
        let value = if takes_value { Some(self.value(typed, joined)?) } else { joined };
        self.flags.push(Flag { name: own.get_long().unwrap_or_default().into(), value });
        Ok(())
    }

    fn read_alias(&mut self, alias: Alias, typed: &str, joined: Option<OsString>) -> Result<()> {
        match alias {
            Alias::Same(name) => {
                self.read_own(self.own(name).expect("aliases name real flags"), typed, joined)?;
            }
            Alias::Fixed(name, value) => self.flags.push(aliases::flag(name, value)),
            Alias::Convert(convert) => {
                let value = self.value(typed, joined)?;
                self.flags.extend(convert(&value)?);
            }
            Alias::Mca => {
                let key = self.value(typed, joined)?.to_string_lossy().into_owned();
                let (key, value) = match key.split_once('=') {
                    Some((key, value)) => (key, value.into()),
                    None => (&*key, self.value(typed, None)?),
                };
                self.flags.extend(mca::flags(key, &value)?);
            }
            Alias::Variable => {
                let key = self.value(typed, joined)?;
                let flag = if key.as_bytes().contains(&b'=') {
                    aliases::flag("env", key)
                } else {
                    aliases::variable(key, &self.value(typed, None)?)
                };
                self.flags.push(flag);
            }
            Alias::Redundant => {}
            Alias::Ignored(values, reason) => {
                if values > 0 {
                    self.value(typed, joined)?;
                }
                log::say(format_args!("{typed} has no meaning in rcx and is ignored: {reason}"));
            }
            Alias::Refused(advice) => return Err(aliases::refusal(typed, advice)),
        }
        Ok(())
    }

    fn value(&mut self, typed: &str, joined: Option<OsString>) -> Result<OsString> {
        let next = || self.words.pop_front_if(|word| !word.as_bytes().starts_with(b"--"));
        joined.or_else(next).ok_or_else(|| Error::usage(format!("{typed} needs a value")))
    }

    fn push_front(&mut self, words: impl IntoIterator<Item = OsString>) {
        self.words = words.into_iter().chain(self.words.drain(..)).collect();
    }

    /// Reads the job file that the next word names. Flags may follow it too, and all flags override
    /// the file.
    fn read_job_file(&mut self) -> Result<End> {
        let path = self.words.pop_front().unwrap_or_default();
        let end = self.read_flags()?;
        if let Some(extra) = self.words.front().filter(|_| end != End::Unknown) {
            return Err(Error::usage(format!(
                "{extra:?} follows the job file; the program's arguments go in its command"
            )));
        }
        let mut job = file::read(Path::new(&path), self.run)?;
        job.flags
            .retain(|from_file| !self.flags.iter().any(|given| self.overrides(given, from_file)));
        self.flags.splice(..0, job.flags);
        if end == End::Unknown {
            return Ok(end);
        }
        self.push_front(job.command);
        Ok(End::Literal)
    }

    /// As for mpirun, `-H a -H b` means both.
    fn join_host_lists(&mut self) -> Result<()> {
        let given = self.flags.extract_if(.., |flag| flag.name == "hosts");
        let lists: Vec<OsString> = given.filter_map(|flag| flag.value).collect();
        let is_file = |it: &OsString| hostlist::names_file(&it.to_string_lossy(), Path::new(it));
        if lists.len() > 1 && lists.iter().any(is_file) {
            return Err(Error::usage(
                "a host file cannot be combined with other hosts; keep one, or use --exclude",
            ));
        }
        if !lists.is_empty() {
            self.flags.push(aliases::flag("hosts", lists.join(OsStr::new(","))));
        }
        Ok(())
    }

    fn overrides(&self, given: &Flag, from_file: &Flag) -> bool {
        let adds = |arg: &Arg| matches!(arg.get_action(), ArgAction::Append);
        let subject = |flag: &Flag| flag.name.trim_start_matches("no-").to_owned();
        subject(given) == subject(from_file) && !self.own(&given.name).is_some_and(adds)
    }
}

fn python() -> OsString {
    let name = if crate::base::program::on_path("python").is_some() { "python" } else { "python3" };
    name.into()
}
