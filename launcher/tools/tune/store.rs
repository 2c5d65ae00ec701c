//! Writes the algorithm directory that `rcx tune` saves and that later jobs load.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rcx_algorithms::{AlgoSet, Choice, Index, Rule};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::rules;
use crate::base::error::{Error, Result};

/// The prefix of the files that tuning copied, and so may remove again.
fn copy_prefix(contents: &[u8]) -> String {
    let digits: String = format!("{:x}", Sha256::digest(contents));
    format!("tuned-{digits:.8}-")
}

pub struct Store {
    path: PathBuf,
}

impl Store {
    /// Checks before measuring that the result can be saved.
    pub fn open(path: PathBuf) -> Result<Self> {
        if path.is_file() {
            let path = path.display();
            return Err(Error::usage(format!("{path} is a file; name a directory with --out")));
        }
        let store: Self = Self { path };
        let probe =
            fs::create_dir_all(&store.path).and_then(|()| NamedTempFile::new_in(&store.path));
        probe.map_err(|error| store.cannot_write(&error))?;
        store.present_rules().map(|_| store)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds `rules`, with those of `files` that they name. Rules for other calls stay.
    pub(super) fn save(&self, rules: Vec<Rule>, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        // The next tuning would refuse an index without rules.
        if rules.is_empty() {
            return Ok(());
        }
        let saved: Result<()> = self.add(rules, files);
        self.remove_unused_copies();
        saved
    }

    fn add(&self, mut rules: Vec<Rule>, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        let old: Vec<Rule> = self.present_rules()?;
        for rule in &mut rules {
            if let Choice::File(name) = &mut rule.choice {
                *name = self.add_copy(name, &files[name.as_str()])?;
            }
        }
        let index: Index = Index { rules: rules::merge(&old, rules) };
        self.write(Index::FILE_NAME, index.to_string().as_bytes())
    }

    /// A file without a rule would be offered every size that it admits. One that cannot be removed
    /// costs only speed, and the next tuning tries again.
    fn remove_unused_copies(&self) {
        let Ok(directory) = AlgoSet::load(&self.path) else { return };
        for (name, _) in directory.headers() {
            let (path, choice) = (self.path.join(name), Choice::File(name.to_owned()));
            if directory.index().rules.iter().all(|rule| rule.choice != choice)
                && fs::read(&path).is_ok_and(|contents| name.starts_with(&copy_prefix(&contents)))
            {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn present_rules(&self) -> Result<Vec<Rule>> {
        let refuse = |problem: String| {
            Error::usage(format!("{problem}\nRemove it, or name another directory with --out."))
        };
        let directory = AlgoSet::load(&self.path).map_err(|error| refuse(error.to_string()))?;
        let index: PathBuf = self.path.join(Index::FILE_NAME);
        if directory.index().rules.is_empty() && index.exists() {
            return Err(refuse(format!(
                "{} has no rules, and would be overwritten",
                index.display()
            )));
        }
        Ok(directory.index().rules.clone())
    }

    /// Copies a file into the directory, and returns its name there, which is unique to its
    /// contents.
    fn add_copy(&self, name: &str, contents: &[u8]) -> Result<String> {
        if fs::read(self.path.join(name)).is_ok_and(|present| present == contents) {
            return Ok(name.to_owned());
        }
        let name: String = copy_prefix(contents) + name;
        self.write(&name, contents).map(|()| name)
    }

    /// Replaces a file atomically, since a job may start meanwhile.
    fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        let replace = || -> io::Result<()> {
            let mut builder = tempfile::Builder::new();
            let mut file =
                builder.permissions(fs::Permissions::from_mode(0o666)).tempfile_in(&self.path)?;
            file.write_all(contents)?;
            file.persist(self.path.join(name)).map(drop).map_err(|it| it.error)
        };
        replace().map_err(|error| self.cannot_write(&error))
    }

    fn cannot_write(&self, error: &io::Error) -> Error {
        let path = self.path.display();
        Error::usage(format!("cannot write in {path}: {error}; name another directory with --out"))
    }
}

#[cfg(test)]
mod tests {
    use rcx_algorithms::{Basis, bundled};

    use super::*;

    #[test]
    fn a_tuning_that_gave_no_rule_does_not_hinder_the_next() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path().into()).unwrap().save(vec![], &BTreeMap::new()).unwrap();
        assert!(Store::open(folder.path().into()).is_ok());
    }

    #[test]
    fn a_winning_file_is_copied_and_goes_when_it_loses_but_the_users_own_stays() {
        let folder = tempfile::tempdir().unwrap();
        let file = bundled::directory("gpu-full-4").unwrap().files().unwrap().remove(0);
        let files = BTreeMap::from([(file.name().to_owned(), file.contents().to_vec())]);
        let store = Store::open(folder.path().into()).unwrap();
        let names_after = |choice: Choice| {
            let (collective, memory) =
                (file.header().collective.unwrap(), rcx_algorithms::Memory::Device);
            let rule = Rule {
                collective,
                ranks: 4,
                memory,
                bytes: 8..=64,
                choice,
                basis: Basis::Measured,
            };
            store.save(vec![rule], &files).unwrap();
            let saved = AlgoSet::load(folder.path()).unwrap();
            assert_eq!(saved.index().rules.len(), 1);
            saved.files().unwrap().iter().map(|it| it.name().to_owned()).collect::<Vec<_>>()
        };
        let copies = names_after(Choice::File(file.name().into()));
        assert!(copies.len() == 1 && copies[0].starts_with("tuned-"), "{copies:?}");
        assert!(names_after(Choice::OneShot).is_empty());

        fs::write(folder.path().join(file.name()), file.contents()).unwrap();
        assert_eq!(names_after(Choice::File(file.name().into())), [file.name()]);
        assert_eq!(names_after(Choice::OneShot), [file.name()]);
    }
}
