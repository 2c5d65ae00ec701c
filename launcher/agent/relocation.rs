//! Points a job at the directories that `--sync` has put in other places than they have on the
//! head, so that no path in its command or environment leads to missing or older files.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::workspace::Workspace;
use crate::base::error::{Error, Result};
use crate::protocol::Prepare;
use crate::protocol::files::Tree;

/// The variables through which programs find code.
const VARIABLES: [&str; 5] =
    ["PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
/// In the scratch directory.
const WRAPPERS: &str = "moved-scripts";

/// Directories as the head names them, each with its place here.
#[derive(Default)]
pub struct Relocations(Vec<(PathBuf, PathBuf)>);

impl Relocations {
    pub fn add(&mut self, tree: &Tree, place: &Path) {
        self.0.extend([&tree.source, &tree.destination].map(|it| (it.into(), place.into())));
    }

    /// `None` if the path is the same here.
    pub fn moved(&self, path: &Path) -> Option<PathBuf> {
        let holders = self.0.iter().filter(|(from, _)| path.starts_with(from));
        let (from, to) = holders.max_by_key(|(from, _)| from.as_os_str().len())?;
        let rest = path.strip_prefix(from).ok().filter(|_| from != to)?;
        Some(if rest == "" { to.clone() } else { to.join(rest) })
    }

    fn rewrite(&self, word: &mut OsString) {
        if let Some(moved) = self.moved(word.as_ref()) {
            *word = moved.into();
        }
    }

    pub fn apply(&self, prepare: &mut Prepare, workspace: &Workspace) -> Result<()> {
        if self.0.iter().all(|(from, to)| from == to) {
            return Ok(());
        }
        prepare.wdir.iter_mut().for_each(|it| self.rewrite(it));
        prepare.programs.iter_mut().flat_map(|it| &mut it.command).for_each(|it| self.rewrite(it));
        let (mut modules, mut wrapped) = (Vec::new(), None);
        if let Some(virtual_env) = &mut prepare.virtual_env {
            let usual = PathBuf::from(&virtual_env.bin);
            self.rewrite(&mut virtual_env.bin);
            let bin = Path::new(&virtual_env.bin);
            modules = self.editable_packages(bin);
            if bin != usual {
                self.wrap_scripts(bin, workspace)?;
                wrapped = Some(virtual_env.bin.clone());
            }
        }
        if !modules.is_empty() && !prepare.environment.iter().any(|(name, _)| name == "PYTHONPATH")
        {
            prepare.environment.push(("PYTHONPATH".into(), OsString::new()));
        }
        let own = prepare.programs.iter_mut().flat_map(|it| &mut it.environment);
        for (name, value) in prepare.environment.iter_mut().chain(own) {
            if !VARIABLES.iter().any(|it| name == it) {
                continue;
            }
            let given = env::split_paths(value).filter(|_| !value.is_empty());
            let mut list: Vec<OsString> = given.map(Into::into).collect();
            list.iter_mut().for_each(|it| self.rewrite(it));
            if name == "PYTHONPATH" {
                list.extend(modules.iter().map(Into::into));
            } else if let Some(at) =
                list.iter().position(|it| name == "PATH" && Some(it) == wrapped.as_ref())
            {
                list.insert(at, workspace.scratch().join(WRAPPERS).into());
            }
            *value = list.join(OsStr::new(":"));
        }
        Ok(())
    }

    /// The new places of the packages that `pip install -e` has linked into an environment.
    fn editable_packages(&self, bin: &Path) -> Vec<PathBuf> {
        let children = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let files =
            children(bin.with_file_name("lib")).flat_map(|it| children(it.join("site-packages")));
        let mut places = Vec::new();
        for file in files {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let text = || fs::read_to_string(&file).unwrap_or_default();
            if name.ends_with(".pth") {
                places.extend(text().lines().filter_map(|line| self.moved(line.as_ref())));
            } else if name.starts_with("__editable__") && name.ends_with("_finder.py") {
                // setuptools lists each package's own path, in quotes.
                let text = text();
                let mapping = text.lines().filter(|line| line.starts_with("MAPPING"));
                let packages =
                    mapping.flat_map(|it| it.split('\'')).filter_map(|it| self.moved(it.as_ref()));
                places.extend(packages.filter_map(|it| Some(it.parent()?.to_owned())));
            }
        }
        places.dedup();
        places
    }

    /// An environment's scripts name its Python by its usual path, so each gets a wrapper.
    fn wrap_scripts(&self, bin: &Path, workspace: &Workspace) -> Result<()> {
        for script in fs::read_dir(bin).into_iter().flatten().flatten() {
            let mut line = String::new();
            let _ = fs::File::open(script.path())
                .and_then(|it| BufReader::new(it.take(4096)).read_line(&mut line));
            let Some(python) =
                line.trim_end().strip_prefix("#!").and_then(|it| self.moved(it.as_ref()))
            else {
                continue;
            };
            let words = [python, script.path()].map(|it| it.into_os_string().into_encoded_bytes());
            let command =
                shlex::bytes::try_join(words.iter().map(Vec::as_slice)).map_err(Error::launch)?;
            let text = [b"#!/bin/sh\nexec ", &*command, b" \"$@\"\n"].concat();
            workspace.append(Path::new(WRAPPERS).join(script.file_name()).as_ref(), &text)?;
        }
        Ok(())
    }
}
