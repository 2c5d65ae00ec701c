//! Several programs in one job, written as for mpirun: `-n 1 ./server : -n 4 ./worker`.

use std::ffi::OsString;
use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::{MAX_RANKS, Program};
use crate::base::error::{Error, Result};

const COUNT_FLAGS: [&str; 3] = ["-n", "-np", "--np"];

/// The programs and the number of all their ranks, or `None` if there is only one program.
///
/// A colon is an ordinary argument, as in `cut -d : -f 1`, unless flags with a count, or the path
/// of a program, come next.
pub fn split(words: &[OsString], first_count: Option<u32>) -> Result<Option<(Vec<Program>, u32)>> {
    let is_count_flag = |word: &OsString| COUNT_FLAGS.iter().any(|flag| word == flag);
    let is_count = |pair: &[OsString]| {
        is_count_flag(&pair[0]) && pair[1].to_str().is_some_and(|it| it.parse::<u32>().is_ok())
    };
    let starts_program = |rest: &[OsString]| match rest.split(|word| word == ":").next() {
        Some(part @ [first, ..]) if first.as_encoded_bytes().starts_with(b"-") => {
            is_count_flag(first) || part.windows(2).any(is_count)
        }
        Some([first, ..]) => is_program(Path::new(first)),
        _ => false,
    };
    let colons =
        (1..words.len()).filter(|&at| words[at] == ":" && starts_program(&words[at + 1..]));
    let ends: Vec<usize> = colons.chain([words.len()]).collect();
    if ends.len() == 1 {
        return Ok(None);
    }
    let mut programs = vec![Program { first_rank: 0, command: words[..ends[0]].into() }];
    let mut size = first_count.unwrap_or(1);
    for pair in ends.windows(2) {
        let (count, command) = match &words[pair[0] + 1..pair[1]] {
            [flag, count, command @ ..] if is_count_flag(flag) => {
                (count.to_str().and_then(|it| it.parse::<u32>().ok()), command)
            }
            command => (Some(1), command),
        };
        let has_program =
            command.first().is_some_and(|it| !it.as_encoded_bytes().starts_with(b"-"));
        let Some(count @ 1..=MAX_RANKS) = count.filter(|_| has_program) else {
            return Err(Error::usage(
                "after \":\" write -n N and then a program; other flags go before the first program.\n\
                 If the colon is an argument, put -- before the program.",
            ));
        };
        programs.push(Program { first_rank: size, command: command.into() });
        size = super::placement::check_size(u64::from(size) + u64::from(count))?;
    }
    Ok(Some((programs, size)))
}

fn is_program(path: &Path) -> bool {
    let can_run =
        access(path, AccessFlags::X_OK).is_ok() || path.extension() == Some("py".as_ref());
    path.as_os_str().as_encoded_bytes().contains(&b'/') && path.is_file() && can_run
}
