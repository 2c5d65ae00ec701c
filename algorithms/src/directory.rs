//! A directory of algorithm files.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::{Choice, Collective, Defect, Error, FileAlgorithm, Memory, Preferences};

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Directory {
    label: String,
    files: Arc<Vec<(String, Vec<u8>)>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub collective: Collective,
    pub bytes: RangeInclusive<u64>,
    pub choice: Choice,
    pub file: Option<FileAlgorithm>,
}

pub(crate) fn is_algorithm_file(name: &str) -> bool {
    name.ends_with(".xml")
}

type Offers = (Vec<(Collective, FileAlgorithm)>, Vec<Offer>);

impl Directory {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let label = path.display().to_string();
        let read = || -> std::io::Result<Vec<_>> {
            let named = |it: std::fs::DirEntry| {
                Ok((it.file_name().to_string_lossy().into_owned(), std::fs::read(it.path())?))
            };
            path.read_dir()?.map(|entry| named(entry?)).collect()
        };
        let kind = Defect::Unreadable;
        let files =
            read().map_err(|it| Error { path: label.clone(), kind, reason: it.to_string() });
        Self::from_files(&label, files?)
    }

    pub fn from_files(label: &str, mut files: Vec<(String, Vec<u8>)>) -> Result<Self, Error> {
        files.sort();
        Ok(Self { label: label.to_owned(), files: Arc::new(files) })
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn digest(&self) -> [u8; 32] {
        let hash = self.files.iter().fold(Sha256::new(), |hash, it| hash.chain_update(&it.1));
        hash.finalize().into()
    }

    pub fn export(&self) -> Result<Export, Error> {
        Ok(Export { files: self.files.to_vec(), warnings: Vec::new() })
    }

    pub(crate) fn offers(&self, _: u32, _: Memory, it: &Preferences) -> Result<Offers, Error> {
        let _ = (it.most_channels, is_algorithm_file);
        Ok(Offers::default())
    }
}

/// A proven directory, ready to be written on another host and loaded there.
#[derive(Clone, Debug)]
pub struct Export {
    pub files: Vec<(String, Vec<u8>)>,
    pub warnings: Vec<String>,
}
