//! Turns a YAML job file into flags, for `arguments`. Its keys are derived from clap's flags of
//! `rcx run`, so the two cannot drift apart.

mod depth;
mod programs;
#[cfg(test)]
mod schema;
mod values;

use std::any::TypeId;
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command};
use serde::de::{Deserializer, MapAccess};

use self::depth::{DEEPEST, too_deep};
use self::values::{Budget, Checked, Fields, Mapping, Several, Text};
use super::aliases::{self, Alias, Flag, flag};
use super::programs::Part;
use super::{hostlist, text};
use crate::base::error::{Error, Result};

const LARGEST_MIB: u64 = 1;
/// What one key, and one host of a range, cost against the [`Budget`].
const KEY_COST: usize = 8192;
const HOST_COST: usize = 32;
/// A key that is less like a known one than this is no misspelling of it.
const LEAST_LIKENESS: f64 = 0.85;
const SHELL_OPERATORS: [&str; 6] = ["|", "||", "&", "&&", ";", "<"];
const REDIRECTIONS: [&str; 4] = [">", "1>", "2>", "&>"];

pub struct JobFile {
    pub flags: Vec<Flag>,
    pub command: Vec<OsString>,
}

pub fn is_job_file(word: &OsStr) -> bool {
    let ending = Path::new(word).extension().unwrap_or_default();
    ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml")
}

pub fn read(path: &Path, run: &Command) -> Result<JobFile> {
    let name = path.display();
    let text = text::read(path, LARGEST_MIB)
        .map_err(|error| Error::usage(format!("cannot read the job file {name}: {error}")))?;
    if let Some(line) = too_deep(&text) {
        return Err(Error::usage(format!("{name}:{line}: values nest deeper than {DEEPEST}")));
    }
    let folder = super::absolute(&Path::new(".").join(path.parent().unwrap_or(path)))?;
    let keys = Keys { run, folder: &folder, budget: Budget::new() };
    let pairs = serde_yaml::Deserializer::from_str(&text)
        .deserialize_map(Mapping(&keys.budget, &keys))
        .map_err(|error| Error::usage(format!("{name}{}", located(&error, &text))))?;

    let (command, mut flags): (Vec<Flag>, Vec<Flag>) =
        pairs.into_iter().flat_map(|(_, flags)| flags).partition(|flag| flag.name == "command");
    let mut command: Vec<OsString> = command.into_iter().filter_map(|word| word.value).collect();
    let has = |name: &str| flags.iter().any(|flag| flag.name == name);
    let (moves, has_programs) = (has("wdir") && !has("sync"), has(programs::FLAG));
    if command.is_empty() != has_programs {
        return Err(Error::usage(match has_programs {
            true => format!("{name} has both command and programs; keep one"),
            false => format!("{name} has no command; add one like `command: [./train]`"),
        }));
    }
    // A program beside the file is meant, also where the ranks start elsewhere.
    let anchor = |command: &mut [OsString]| -> Result<()> {
        let beside = folder.join(&command[0]);
        if moves && crate::base::program::is_path(&command[0]) && beside.is_file() {
            command[0] = super::absolute(&beside)?.into();
        }
        Ok(())
    };
    for value in
        flags.iter_mut().filter(|it| it.name == programs::FLAG).flat_map(|it| &mut it.value)
    {
        let mut part = Part::decode(&value.to_string_lossy()).map_err(Error::usage)?;
        anchor(&mut part.command)?;
        *value = part.encode().into();
        // clap needs some command.
        command = part.command;
    }
    anchor(&mut command)?;
    flags.push(flag("default-wdir", folder));
    Ok(JobFile { flags, command })
}

/// `:LINE: problem`, and the line itself.
fn located(error: &serde_yaml::Error, text: &str) -> String {
    let Some(place) = error.location() else { return format!(": {error}") };
    let suffix = format!(" at line {} column {}", place.line(), place.column());
    let line = text::lines(text).nth(place.line() - 1).unwrap_or_default();
    let hint = if line.starts_with('\t') {
        "\nYAML needs spaces for indentation, not tabs."
    } else if line.contains('\u{a0}') {
        "\nThis line has a no-break space, as pasted from a web page; type it again."
    } else if line.starts_with("```") {
        "\nRemove the Markdown fence around the file."
    } else {
        ""
    };
    let shown: String = line.chars().filter(|it| !it.is_control()).take(100).collect();
    format!(":{}: {}\n  {shown}{hint}", place.line(), error.to_string().replacen(&suffix, "", 1))
}

/// The flags that have a key.
fn options(run: &Command) -> impl Iterator<Item = (String, &Arg)> {
    let shown = run.get_arguments().filter(|arg| !arg.is_hide_set());
    shown.filter_map(|arg| Some((arg.get_long()?.replace('-', "_"), arg)))
}

struct Keys<'a> {
    run: &'a Command,
    folder: &'a Path,
    budget: Budget,
}

impl Fields for Keys<'_> {
    type Item = Vec<Flag>;
    const EXPECTED: &'static str = "keys and values, such as `ranks: 4`";

    fn key(&self, typed: &str) -> Checked<Option<String>> {
        // Such keys only hold anchors.
        if typed.starts_with("x-") || typed.starts_with('.') {
            return Ok(None);
        }
        self.budget.spend(KEY_COST)?;
        let key = typed.to_lowercase().replace('-', "_");
        let own = options(self.run).map(|(name, _)| name);
        let names: Vec<String> =
            own.chain(["command", "programs", "version"].map(String::from)).collect();
        if names.contains(&key) {
            return Ok(Some(key));
        }
        let start: String = typed.chars().take(40).collect();
        let likeness = |name: &String| strsim::jaro_winkler(name, &start.to_lowercase());
        let nearest = names.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let near = nearest.filter(|name| likeness(name) > LEAST_LIKENESS);
        let hint = hint(&start, near.map(String::as_str));
        Err(format!("unknown key {start:?}; {hint}"))
    }

    fn value<'de, A: MapAccess<'de>>(
        &self,
        key: &str,
        map: &mut A,
    ) -> std::result::Result<Vec<Flag>, A::Error> {
        if key == "programs" {
            return map.next_value_seed(programs::Programs(self));
        }
        let name = key.replace('_', "-");
        let mut several = |expected, scalar, element, joint| {
            map.next_value_seed(Several { budget: &self.budget, expected, scalar, element, joint })
        };
        let as_typed = |text: &str| Ok(text.to_owned());
        let alone = |text: &str| Ok(vec![text.to_owned()]);
        let (hosts, host) = (|text: &str| self.hosts(text), |text: &str| self.host(text));
        let arg = options(self.run).find(|(name, _)| name == key).map(|(_, arg)| arg);
        let values: Vec<String> = match (key, arg) {
            ("command", _) => several("a list of words, or one string", &words, &as_typed, None)?,
            ("env", _) => several("names and values", &no_scalar, &as_typed, Some('='))?,
            ("hosts" | "exclude", _) => {
                let list = several("hosts like [a:4, b:4], or a file", &hosts, &host, Some(':'))?;
                Some(list.join("\n")).filter(|it| !it.is_empty()).into_iter().collect()
            }
            (_, Some(arg)) if matches!(arg.get_action(), ArgAction::Append) => {
                let list = several("a value or a list", &alone, &as_typed, None)?;
                return Ok(list.iter().map(|it| flag(&name, self.resolved(arg, it))).collect());
            }
            (_, Some(arg)) => {
                return map
                    .next_value_seed(Text(&self.budget, |it: &str| self.single(arg, name, it)));
            }
            (_, None) => map.next_value_seed(Text(&self.budget, version))?,
        };
        Ok(values.into_iter().map(|value| flag(&name, value)).collect())
    }
}

impl Keys<'_> {
    fn single(&self, arg: &Arg, name: String, text: &str) -> Checked<Vec<Flag>> {
        if matches!(text, "" | "~" | "null") {
            return Ok(Vec::new());
        }
        if arg.get_action().takes_values() {
            check(arg, text)?;
            return Ok(vec![flag(&name, self.resolved(arg, text))]);
        }
        let name = match &*text.to_lowercase() {
            "true" | "yes" | "on" => name,
            "false" | "no" | "off" => format!("no-{name}"),
            _ => return Err(format!("{text:?} is neither true nor false")),
        };
        let exists = self.run.get_arguments().any(|arg| arg.get_long() == Some(&name));
        Ok(exists.then_some(Flag { name, value: None }).into_iter().collect())
    }

    fn resolved(&self, arg: &Arg, text: &str) -> OsString {
        let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        if is_path { self.path(text).into() } else { text.into() }
    }

    fn path(&self, text: &str) -> PathBuf {
        match text.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            // --stage drops what comes before "/./", so the destination stays relative.
            None => self.folder.join(".").join(text),
        }
    }

    fn host(&self, text: &str) -> Checked<String> {
        self.budget.spend(hostlist::check(text)? * HOST_COST)?;
        // With the comma, it cannot be taken for the name of a file.
        Ok(format!("{text},"))
    }

    fn hosts(&self, text: &str) -> Checked<Vec<String>> {
        let path = self.path(text);
        let is_file = hostlist::names_file(text, &path);
        Ok(vec![if is_file { path.to_string_lossy().into() } else { self.host(text)? }])
    }
}

/// What to write in place of an unknown key. `near` is the known key that it resembles.
fn hint(typed: &str, near: Option<&str>) -> String {
    let name = typed.to_lowercase().replace('_', "-");
    let renamed = match (&*name, aliases::find(&name)) {
        (_, Some(Alias::Same(own) | Alias::Fixed(own, _))) => Some(own),
        ("n" | "world-size" | "num-processes", _) => Some("ranks"),
        ("nproc-per-node" | "ntasks-per-node", _) => Some("per-host"),
        ("hostfile" | "machinefile", _) => Some("hosts"),
        ("nodes" | "num-nodes" | "num-machines", _) => Some("nnodes"),
        ("program", _) => Some("command, or programs for several"),
        ("cmd" | "script", _) => Some("command"),
        ("cwd" | "workdir", _) => Some("wdir"),
        ("args" | "arguments", _) => {
            return "put the arguments in command, like [./train, --epochs, 3]".into();
        }
        _ => None,
    };
    let is_variable = typed.contains('_') && !typed.contains(char::is_lowercase);
    match renamed.or(near) {
        _ if is_variable => format!("a variable goes under env, like env: {{{typed}: value}}"),
        Some(key) => format!("did you mean {}?", key.replace('-', "_")),
        None => "the keys are command and the options of rcx run --help".into(),
    }
}

/// Checks a value with the flag's own parser.
fn check(arg: &Arg, text: &str) -> Checked<()> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone());
    let command = Command::new("key").arg(alone.ignore_case(arg.is_ignore_case_set()));
    let Err(error) = command.try_get_matches_from(["key", "--", text]) else { return Ok(()) };
    let choices = arg.get_possible_values();
    let choices: Vec<&str> = choices.iter().map(|it| it.get_name()).collect();
    let reason =
        error.source().map_or(format!("write one of {}", choices.join(", ")), <_>::to_string);
    Err(format!("{text:?} is not valid: {reason}"))
}

fn words(line: &str) -> Checked<Vec<String>> {
    // shlex would make an empty word of a backslash that ends a line.
    let line = &line.replace("\\\n", "");
    let words = shlex::split(line).ok_or("a quote is not closed")?;
    if has_second_command(line) {
        return Err("several commands need a shell; write [sh, -c, \"...\"], \
                    or end a continued line with \\"
            .into());
    }
    let needs_shell = |word: &&String| {
        SHELL_OPERATORS.contains(&word.as_str())
            || REDIRECTIONS.iter().any(|start| word.starts_with(start))
    };
    match words.iter().find(needs_shell) {
        Some(word) => Err(format!("{word} needs a shell; write [sh, -c, \"...\"]")),
        None => Ok(words),
    }
}

/// Whether a later line, outside quotes, starts with anything but an option.
fn has_second_command(lines: &str) -> bool {
    // A job file has no NUL, so NUL can mark the line ends.
    let marked = lines.replace('\n', "\n\0 ");
    let words = shlex::split(&marked).unwrap_or_default();
    let starts = words.split(|word| word == "\0").filter_map(<[String]>::first);
    starts.skip(1).any(|word| !word.starts_with('-'))
}

fn no_scalar(_: &str) -> Checked<Vec<String>> {
    Err("write variables like {NAME: value}".into())
}

fn version(text: &str) -> Checked<Vec<String>> {
    if text == "1" {
        Ok(Vec::new())
    } else {
        Err("this rcx reads only version 1; upgrade it".into())
    }
}
