//! Loads a directory of algorithm files and its optional index, for the selector.
//!
//! Every rank loads it at every init, so loading reads only each file's first tag. The rest is
//! parsed and proven once, when a communicator of that size needs it.

mod index;
mod proofs;
mod size_rules;

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::{fmt, fs, io};

use sha2::{Digest, Sha256};

use crate::error::{Defect, Fault};
use crate::file::{ProofResult, Source};
use crate::{Choice, Error, FileAlgorithm, Header, limits, text};
pub use index::{Basis, Index, Rule, parse_size};
use proofs::ProofCache;
pub(crate) use size_rules::SizeRule;

/// The algorithms of one directory. It is cheap to clone, and clones share what has been proven.
#[derive(Clone)]
pub struct AlgoSet(Arc<Contents>);

struct Contents {
    label: String,
    /// The entries are sorted by name, so that the order on disk never matters.
    entries: Vec<Entry>,
    index: Index,
}

struct Entry {
    source: Arc<Source>,
    header: Header,
    known: Option<ProofResult>,
    proven: OnceLock<Result<FileAlgorithm, Error>>,
}

impl Entry {
    fn proven(&self) -> Result<FileAlgorithm, Error> {
        self.proven.get_or_init(|| FileAlgorithm::new(self.source.clone(), self.known)).clone()
    }
}

/// A proven directory, to be written on another host and loaded there without proving it again.
#[derive(Clone, Debug)]
pub struct Export {
    pub files: Vec<(String, Vec<u8>)>,
    pub warnings: Vec<String>,
}

/// Hidden files are left out, because editors and macOS create such copies of real files.
pub(crate) fn is_algorithm_file(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    !name.starts_with('.') && (name.ends_with(".xml") || name.ends_with(".xml.gz"))
}

impl AlgoSet {
    /// Loads the `.xml` and `.xml.gz` files and the index, and ignores everything else.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut names = Self::file_names(path)?;
        names.retain(|name| name != proofs::FILE_NAME);
        Self::read(path, names)
    }

    /// Loads what the launcher wrote from an [`Export`], and trusts its proofs.
    pub fn load_exported(path: &Path) -> Result<Self, Error> {
        Self::read(path, Self::file_names(path)?)
    }

    fn read(path: &Path, names: Vec<String>) -> Result<Self, Error> {
        let mut files = Vec::new();
        let mut bytes = 0;
        for name in names {
            let file = path.join(&name);
            let contents = text::read_file(&file).map_err(|it| it.in_file(file.display()))?;
            bytes += contents.len() as u64;
            check_total(bytes, path.display())?;
            files.push((name, contents));
        }
        Self::from_files(&path.display().to_string(), files)
    }

    /// Returns the sorted names of the algorithm files that [`Self::load`] would read.
    pub fn algorithm_names(path: &Path) -> Result<Vec<String>, Error> {
        Ok(Self::file_names(path)?.into_iter().filter(|name| is_algorithm_file(name)).collect())
    }

    fn file_names(path: &Path) -> Result<Vec<String>, Error> {
        let unreadable = |error: io::Error| {
            let reason = format!("{error}; name a directory of MSCCL XML files");
            Defect::Unreadable.because(reason).in_file(path.display())
        };
        let mut names = Vec::new();
        for entry in fs::read_dir(path).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_wanted =
                is_algorithm_file(&name) || name == Index::FILE_NAME || name == proofs::FILE_NAME;
            // A broken symbolic link is kept, so that reading it reports the error.
            if is_wanted && fs::metadata(entry.path()).map_or(true, |it| it.is_file()) {
                if entry.file_name().to_str().is_none() {
                    let fault = Defect::Unreadable.because("its name is not UTF-8; rename it");
                    return Err(fault.in_file(entry.path().display()));
                }
                names.push(name);
            }
            limits::check(names.len() as u64, limits::DIRECTORY_FILES + 2, "files or more")
                .map_err(|fault| fault.in_file(path.display()))?;
        }
        names.sort();
        Ok(names)
    }

    /// Loads files from memory, and trusts a proof cache among them. `label` stands for the
    /// directory in messages.
    pub fn from_files(label: &str, files: Vec<(String, Vec<u8>)>) -> Result<Self, Error> {
        Self::new(label, files.into_iter().map(|(name, bytes)| (name, bytes.into())).collect())
    }

    pub(crate) fn new(
        label: &str,
        mut files: Vec<(String, Cow<'static, [u8]>)>,
    ) -> Result<Self, Error> {
        files.sort_by(|left, right| left.0.cmp(&right.0));
        let path_of = |name: &str| format!("{}/{name}", label.trim_end_matches('/'));
        let text_of = |name: &str| {
            let bytes = files.iter().find(|it| it.0 == name).map_or(&[][..], |it| &it.1);
            text::decode(bytes)
        };
        let in_index = |fault: Fault| fault.in_file(path_of(Index::FILE_NAME));
        let index = text_of(Index::FILE_NAME).and_then(|text| Index::parse(&text));
        let index = index.map_err(in_index)?.unwrap_or_default();
        let proofs = ProofCache::parse(&text_of(proofs::FILE_NAME).unwrap_or_default());

        let mut entries = Vec::new();
        let mut bytes = 0;
        for (name, contents) in files.into_iter().filter(|it| is_algorithm_file(&it.0)) {
            let source = Source::new(path_of(&name), name, contents);
            let text = text::unpack(&source.contents).map_err(|it| it.in_file(&source.path))?;
            bytes += text.len() as u64;
            check_total(bytes, label)?;
            let header = Header::parse(&text).map_err(|fault| fault.in_file(&source.path))?;
            let known = proofs.of(source.digest);
            entries.push(Entry { source, header, known, proven: OnceLock::new() });
        }
        index.rules.iter().try_for_each(|rule| check_rule(rule, &entries)).map_err(in_index)?;
        let label = label.to_owned();
        Ok(Self(Arc::new(Contents { label, entries, index })))
    }

    pub fn label(&self) -> &str {
        &self.0.label
    }

    /// Whether it is a clone of `other`.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns the index, which is empty if the directory has none.
    pub fn index(&self) -> &Index {
        &self.0.index
    }

    /// Returns each file's name and first tag, sorted by name. The files have not necessarily been
    /// proven.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &Header)> {
        self.0.entries.iter().map(|entry| (entry.source.name.as_str(), &entry.header))
    }

    /// Proves every file.
    pub fn files(&self) -> Result<Vec<FileAlgorithm>, Error> {
        self.0.entries.iter().map(Entry::proven).collect()
    }

    /// Returns a hash of all that selection depends on, which excludes the directory's path.
    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new_with_prefix(self.index().to_string());
        for Entry { source, .. } in &self.0.entries {
            hash.update(Sha256::digest(&source.name));
            hash.update(source.digest);
        }
        hash.finalize().into()
    }

    /// Proves every file afresh, and adds the proof cache with which ranks skip doing so.
    pub fn export(&self) -> Result<Export, Error> {
        let fresh = |entry: &Entry| FileAlgorithm::new(entry.source.clone(), None);
        let proven = self.0.entries.iter().map(fresh).collect::<Result<Vec<_>, _>>()?;
        let mut warnings: Vec<String> =
            proven.iter().flat_map(|it| it.warnings()).cloned().collect();
        if proven.is_empty() && self.index().rules.is_empty() {
            warnings.push(format!("{} has no .xml file and no index", self.label()));
        }
        let mut files: Vec<_> =
            proven.iter().map(|file| (file.name().to_owned(), file.contents().to_vec())).collect();
        files.push((Index::FILE_NAME.to_owned(), self.index().to_string().into()));
        files.push((proofs::FILE_NAME.to_owned(), proofs::write(&proven).into()));
        Ok(Export { files, warnings })
    }
}

fn check_total(bytes: u64, directory: impl fmt::Display) -> Result<(), Error> {
    limits::check(bytes, limits::DIRECTORY_BYTES, "bytes or more in all")
        .map_err(|fault| fault.in_file(directory))
}

fn check_rule(rule: &Rule, entries: &[Entry]) -> Result<(), Fault> {
    let Choice::File(name) = &rule.choice else { return Ok(()) };
    let flaw = match entries.iter().find(|it| it.source.name == *name).map(|it| &it.header) {
        Some(it) if it.collective == Some(rule.collective) && it.ranks == rule.ranks => {
            return Ok(());
        }
        Some(it) => format!("is for {} on {} ranks", it.purpose, it.ranks),
        None => "is not in the directory".to_owned(),
    };
    Err(Defect::Malformed.because(format!(
        "a rule for {} on {} ranks names {name}, which {flaw}; correct or remove the rule",
        rule.collective, rule.ranks
    )))
}

impl fmt::Debug for AlgoSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.label())
    }
}
