//! Finds the modules beside a Python script that it may import, so that agents can compare them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::base::os;
use crate::base::program::is_python;

/// Bounds the entries that are looked at, since a data set may have a module's name.
const MOST_ENTRIES: usize = 20_000;

/// Each module's path from the script's folder, and its SHA-256. A module or package counts if its
/// name is a word in the script or in another that counts, which also covers `import_module`.
pub fn beside(script: &Path) -> Vec<(OsString, [u8; 32])> {
    let folder = script.with_file_name("");
    let mut budget = MOST_ENTRIES;
    let mut unused = children(&folder, &mut budget);
    let (mut pending, mut modules) = (vec![script.to_owned()], Vec::new());
    unused.retain(|it| it.file_name() != script.file_name());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(children(&path, &mut budget));
        } else if let Ok(bytes) = fs::read(&path) {
            let words: BTreeSet<&[u8]> = bytes
                .split(|&it| it.is_ascii() && !it.is_ascii_alphanumeric() && it != b'_')
                .collect();
            let is_named = |it: &mut PathBuf| {
                it.file_stem().is_some_and(|name| words.contains(name.as_encoded_bytes()))
            };
            pending.extend(unused.extract_if(.., is_named));
            let name = path.strip_prefix(&folder).ok().filter(|_| path != script);
            modules.extend(name.map(OsString::from).zip(os::file_digest(&path).ok()));
        }
    }
    modules.sort();
    modules
}

/// The Python files in a folder, and the folders that could be packages.
fn children(folder: &Path, budget: &mut usize) -> Vec<PathBuf> {
    let entries: Vec<fs::DirEntry> =
        fs::read_dir(folder).into_iter().flatten().flatten().take(*budget / 2).collect();
    *budget -= entries.len();
    let is_importable = |entry: &&fs::DirEntry| {
        let name = entry.file_name();
        let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
        let is_package = is_folder
            && !name.as_encoded_bytes().contains(&b'.')
            && !entry.path().join("pyvenv.cfg").exists();
        is_package || (is_python(&name) && entry.path().is_file())
    };
    entries.iter().filter(is_importable).map(fs::DirEntry::path).collect()
}
