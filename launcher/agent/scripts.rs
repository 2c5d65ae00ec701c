//! Reads the scripts that ranks are about to run, so that `rank_network` can tell which variables
//! they set themselves.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::program::Invocation;
use super::rank_env::RankEnv;

const MOST_FILES: usize = 64;
/// A larger file is data.
const LARGEST: u64 = 1 << 20;

/// The programs' arguments, the text files among them, and the shell scripts that any of these name.
pub fn texts(programs: &[&Invocation], env: &RankEnv) -> Vec<String> {
    let arguments = || programs.iter().flat_map(|it| &it.arguments);
    let mut texts: Vec<String> = arguments().map(|it| it.to_string_lossy().into()).collect();
    let mut pending: Vec<PathBuf> =
        texts.iter().flat_map(|it| named(it, ".".as_ref(), env)).collect();
    pending.extend(arguments().rev().take(MOST_FILES).map(PathBuf::from));
    pending.extend(programs.iter().map(|it| it.executable.clone()));
    let mut seen = BTreeSet::new();
    while let Some(file) = pending.pop().filter(|_| seen.len() < MOST_FILES) {
        if file.metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST)
            && seen.insert(file.clone())
            && let Ok(text) = fs::read_to_string(&file)
        {
            pending.extend(named(&text, file.parent().unwrap_or(&file), env));
            texts.push(text);
        }
    }
    texts
}

/// Where the files may be that `text` sources or that end in `.sh`. `folder` holds the text.
fn named(text: &str, folder: &Path, env: &RankEnv) -> Vec<PathBuf> {
    // This leaves `"$(dirname "$0")/site"` one word.
    let text = text.replace(['"', '\'', '{', '}'], "").replace("(dirname ", "");
    let words: Vec<&str> = text.split([' ', '\t', '\n', ';']).filter(|it| !it.is_empty()).collect();
    let is_script = |&(before, word): &(&&str, &&str)| {
        matches!(*before, "source" | ".") || word.ends_with(".sh")
    };
    let places = |(_, &word): (&&str, &&str)| {
        let (first, rest) = word.split_once('/').unwrap_or(("", word));
        let variable = if first == "~" { Some("HOME") } else { first.strip_prefix('$') };
        // A start that only the shell could work out is mostly the script's own folder.
        let start = variable.and_then(|name| env.get(name)).map_or(folder, Path::new);
        [word.into(), start.join(rest)]
    };
    [&""].into_iter().chain(&words).zip(&words).filter(is_script).flat_map(places).collect()
}
