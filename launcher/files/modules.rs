//! Finds the modules beside a Python script that it may import, so that agents can compare them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::imports;
use crate::base::os;
use crate::base::program::is_python;
use crate::protocol::Module;

/// Bounds the entries that are looked at, since a data set may have a module's name.
const MOST_ENTRIES: usize = 20_000;
const PACKAGE_FILE: &str = "__init__.py";

pub fn beside(script: &Path) -> Vec<Module> {
    let (folder, imported) =
        (script.with_file_name(""), Start::Script(script.into()).imported("".as_ref()));
    let module = |path: &PathBuf| {
        Some(Module {
            path: path.strip_prefix(&folder).ok()?.into(),
            digest: os::file_digest(path).ok()?,
            is_imported: imported.contains(path),
        })
    };
    named(script).union(&imported).filter(|it| *it != script).filter_map(module).collect()
}

/// What a command has Python run.
#[derive(Debug, PartialEq)]
pub enum Start {
    Script(PathBuf),
    /// As `-m` names it.
    Module(String),
}

impl Start {
    /// Reads a command such as `train.py` or `env A=1 python -u -m train`.
    pub fn of(command: &[OsString]) -> Option<Self> {
        if is_python(&command[0]) {
            return Some(Self::Script(command[0].clone().into()));
        }
        let mut words = command.iter().skip_while(|it| !is_interpreter(it)).skip(1);
        loop {
            let word = words.next()?;
            let Some(flags) = word.to_str().and_then(|it| it.strip_prefix('-')) else {
                return Some(Self::Script(word.into()));
            };
            // These take a value, which is the rest of the word or else the next one.
            let at = flags.find(['c', 'm', 'W', 'X']).filter(|_| !flags.starts_with('-'));
            let Some((flag, rest)) = at.map(|at| flags[at..].split_at(1)) else { continue };
            let value = if rest.is_empty() { words.next()?.to_str()? } else { rest };
            match flag {
                "c" => return None,
                "m" => return Some(Self::Module(value.into())),
                _ => {}
            }
        }
    }

    /// The files that run, with their digests. The paths are from `wdir`, as the command's are.
    pub fn code(&self, wdir: &Path) -> Vec<Module> {
        let module = |file: PathBuf| {
            let (path, digest) = (file.strip_prefix(wdir).unwrap_or(&file), os::file_digest(&file));
            Some(Module { path: path.into(), digest: digest.ok()?, is_imported: true })
        };
        self.imported(wdir).into_iter().filter_map(module).collect()
    }

    /// The first files, and those that import statements lead to from there.
    fn imported(&self, wdir: &Path) -> BTreeSet<PathBuf> {
        let (top, mut pending) = match self {
            Self::Script(script) => (wdir.join(script).with_file_name(""), vec![wdir.join(script)]),
            Self::Module(name) => (wdir.into(), files_of(wdir, &format!("{name}.__main__"))),
        };
        // Reading a pipe would take its contents from the rank.
        pending.retain(|it| it.is_file());
        let mut found = BTreeSet::new();
        while let Some(file) = pending.pop() {
            if found.len() == MOST_ENTRIES || !found.insert(file.clone()) {
                continue;
            }
            let source = fs::read(&file).unwrap_or_default();
            for name in imports::names(&String::from_utf8_lossy(&source)) {
                let rest = name.trim_start_matches('.');
                let start = match name.len() - rest.len() {
                    0 => Some(&*top),
                    dots => file.ancestors().nth(dots).filter(|it| it.starts_with(&top)),
                };
                pending.extend(start.into_iter().flat_map(|it| files_of(it, rest)));
            }
        }
        found
    }
}

fn is_interpreter(word: &OsStr) -> bool {
    let name = Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default();
    name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.' || it == 't') == "python"
}

/// What importing a dotted name from `folder` runs.
fn files_of(folder: &Path, name: &str) -> Vec<PathBuf> {
    let mut path = folder.to_owned();
    let file = |part| {
        path.push(part);
        file_of(&path)
    };
    name.split('.').filter(|it| !it.is_empty()).filter_map(file).collect()
}

/// The file that an import finds at a path without an ending. A package comes before a module.
pub fn file_of(path: &Path) -> Option<PathBuf> {
    [path.join(PACKAGE_FILE), path.with_extension("py")].into_iter().find(|it| it.is_file())
}

/// The path that [`file_of`] takes, which is the same for `utils.py` and `utils/__init__.py`.
pub fn import_path(file: &Path) -> PathBuf {
    file.parent()
        .filter(|_| file.ends_with(PACKAGE_FILE))
        .map_or(file.with_extension(""), Into::into)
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
    fn the_script_or_module_is_found_among_the_interpreters_options() {
        let of = |line: &str| Start::of(&Vec::from_iter(line.split(' ').map(OsString::from)));
        for line in ["a.py b.py", "env A=1 /bin/python3.13t -uX dev -Wignore a.py -m b"] {
            assert_eq!(of(line), Some(Start::Script("a.py".into())), "{line}");
        }
        for line in ["python -m a.b c.py", "uv run python3 -Bma.b"] {
            assert_eq!(of(line), Some(Start::Module("a.b".into())), "{line}");
        }
        for line in ["python -c pass a.py", "cat a.py", "python -u", "pythonic a.py"] {
            assert_eq!(of(line), None, "{line}");
        }
    }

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
