//! Several programs in one job, from a job file or written as for mpirun:
//! `-n 1 ./server : -n 4 -H a,b -x K=V ./worker`.

use std::ffi::OsString;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::MAX_RANKS;
use crate::base::error::{Error, Result};

const COUNT_FLAGS: [&str; 4] = ["-n", "-np", "--np", "--ranks"];
const HOST_FLAGS: [&str; 5] = ["-H", "-host", "--host", "-hosts", "--hosts"];

/// One program, as the user described it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub ranks: Option<u32>,
    /// As for `--hosts`.
    pub hosts: Option<OsString>,
    /// As for `-x`.
    pub env: Vec<OsString>,
    pub command: Vec<OsString>,
}

impl Part {
    /// The value of the hidden flag that carries a job file's program.
    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn decode(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    fn parse(mut words: &[OsString]) -> Option<Self> {
        let mut part = Self::default();
        while let [flag, rest @ ..] = words
            && flag.as_encoded_bytes().starts_with(b"-")
        {
            let flag = flag.to_str()?;
            let (flag, value, rest) = match flag.split_once('=') {
                Some((flag, value)) => (flag, value.into(), rest),
                None => (flag, rest.first()?.clone(), &rest[1..]),
            };
            words = rest;
            match flag {
                _ if COUNT_FLAGS.contains(&flag) => {
                    part.ranks = Some(
                        value.to_str()?.parse().ok().filter(|it| (1..=MAX_RANKS).contains(it))?,
                    );
                }
                _ if HOST_FLAGS.contains(&flag) => {
                    part.hosts = Some(
                        Vec::from_iter(part.hosts.into_iter().chain([value])).join(",".as_ref()),
                    );
                }
                "-hostfile" | "--hostfile" => part.hosts = Some(Path::new(".").join(value).into()),
                // MPICH's `-env KEY VALUE`.
                "-env" if !value.as_encoded_bytes().contains(&b'=') => {
                    part.env.push([value, rest.first()?.clone()].join("=".as_ref()));
                    words = &rest[1..];
                }
                "-x" | "-env" | "--env" => part.env.push(value),
                _ => return None,
            }
        }
        part.command = words.into();
        Some(part).filter(|_| !words.is_empty())
    }
}

/// The programs, or none if there is only one. `first_count` is the `-n` before the first.
///
/// A colon is an ordinary argument, as in `cut -d : -f 1`, unless a program's own flags, or the
/// path of a program, come next.
pub fn split(words: &[OsString], first_count: Option<u32>) -> Result<Vec<Part>> {
    let is_count_flag = |word: &OsString| COUNT_FLAGS.iter().any(|flag| word == flag);
    let is_count = |pair: &[OsString]| {
        is_count_flag(&pair[0]) && pair[1].to_str().is_some_and(|it| it.parse::<u32>().is_ok())
    };
    let is_own_flag = |word: &OsString| {
        let name = word.to_str().and_then(|it| it.split('=').next()).unwrap_or_default();
        let others = ["-hostfile", "--hostfile", "-x", "-env", "--env"];
        COUNT_FLAGS.iter().chain(&HOST_FLAGS).chain(&others).any(|it| *it == name)
    };
    let starts_program = |rest: &[OsString]| match rest.split(|word| word == ":").next() {
        Some(part @ [first, ..]) if first.as_encoded_bytes().starts_with(b"-") => {
            is_count_flag(first)
                || (is_own_flag(first) && (part.len() > 2 || Part::parse(part).is_some()))
                || part.windows(2).any(is_count)
                || Part::parse(part).is_some_and(|it| is_program(it.command[0].as_ref()))
        }
        Some([first, ..]) => is_program(Path::new(first)),
        _ => false,
    };
    let colons =
        (0..words.len()).filter(|&at| words[at] == ":" && starts_program(&words[at + 1..]));
    let ends: Vec<usize> = colons.chain([words.len()]).collect();
    if ends.len() == 1 {
        return Ok(Vec::new());
    }
    let first = Part {
        ranks: first_count.or(Some(1)),
        command: words[..ends[0]].into(),
        ..Part::default()
    };
    let later = ends.windows(2).map(|pair| {
        Part::parse(&words[pair[0] + 1..pair[1]]).ok_or_else(|| {
            Error::usage(
                "after \":\" write -n N, -H HOSTS or -x KEY=VALUE and then a program; other flags go before the first program.\n\
                 If the colon is an argument, put -- before the program.",
            )
        })
    });
    // After a leading colon, the first program has flags of its own too.
    (ends[0] > 0).then_some(Ok(first)).into_iter().chain(later).collect()
}

fn is_program(path: &Path) -> bool {
    let can_run =
        access(path, AccessFlags::X_OK).is_ok() || path.extension() == Some("py".as_ref());
    path.as_os_str().as_encoded_bytes().contains(&b'/') && path.is_file() && can_run
}
