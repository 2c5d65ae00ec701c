//! Finds the modules beside a Python script that it may import, so that agents can compare them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::imports;
use crate::base::os;
use crate::base::program::is_python;
use crate::protocol::Module;

/// Bounds the entries that are looked at, since a data set may have a module's name.
const MOST_ENTRIES: usize = 20_000;

pub fn beside(script: &Path) -> Vec<Module> {
    let (folder, imported) = (script.with_file_name(""), imported(script));
    let module = |path: &PathBuf| {
        Some(Module {
            path: path.strip_prefix(&folder).ok()?.into(),
            digest: os::file_digest(path).ok()?,
            is_imported: imported.contains(path),
        })
    };
    named(script).union(&imported).filter(|it| *it != script).filter_map(module).collect()
}

/// The files that import statements lead to, from the script and from each other.
fn imported(script: &Path) -> BTreeSet<PathBuf> {
    let top = script.with_file_name("");
    let (mut pending, mut found) = (vec![script.to_owned()], BTreeSet::new());
    while let Some(file) = pending.pop() {
        if found.len() == MOST_ENTRIES || !found.insert(file.clone()) {
            continue;
        }
        for name in imports::names(&String::from_utf8_lossy(&fs::read(&file).unwrap_or_default())) {
            let rest = name.trim_start_matches('.');
            let start = match name.len() - rest.len() {
                0 => Some(&*top),
                dots => file.ancestors().nth(dots).filter(|it| it.starts_with(&top)),
            };
            let Some(mut path) = start.map(Path::to_owned) else { continue };
            for part in rest.split('.').filter(|it| !it.is_empty()) {
                path.push(part);
                let candidates = [path.join("__init__.py"), path.with_extension("py")];
                pending.extend(candidates.into_iter().find(|it| it.is_file()));
            }
        }
    }
    found
}

/// A module or package counts if its name is a word in the script or in another that counts. That
/// covers imports by a computed name, and much that is never imported.
fn named(script: &Path) -> BTreeSet<PathBuf> {
    let folder = script.with_file_name("");
    let mut budget = MOST_ENTRIES;
    let mut unused = children(&folder, &mut budget);
    let (mut pending, mut modules) = (vec![script.to_owned()], BTreeSet::new());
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
            modules.insert(path);
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_import_statements_reach_counts_as_imported() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("train.py", "from pkg import a, VALUE\nimport space.b\nload(data)  # as in plot"),
            ("pkg/__init__.py", ""),
            ("pkg/a.py", "from .sub.c import f"),
            ("pkg/sub/c.py", "from .. import d"),
            ("pkg/d.py", "import pkg.a"),
            ("pkg/unused.py", ""),
            ("space/b.py", ""),
            ("data/prepare.py", ""),
            ("plot.py", ""),
            ("other.py", ""),
        ] {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let modules = beside(&folder.path().join("./train.py"));
        let names = |is_imported| {
            let chosen = modules.iter().filter(|it| it.is_imported == is_imported);
            Vec::from_iter(chosen.map(|it| it.path.to_str().unwrap())).join(" ")
        };
        assert_eq!(names(true), "pkg/__init__.py pkg/a.py pkg/d.py pkg/sub/c.py space/b.py");
        assert_eq!(names(false), "data/prepare.py pkg/unused.py plot.py");
    }
}
