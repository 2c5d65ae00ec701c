//! Finds the Python environment that the job's `PATH` selects on this machine, so that agents can
//! check that their hosts have it too.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use crate::base::program::{is_executable, is_path, search};
use crate::protocol::VirtualEnv;
use crate::spec::Job;

/// What venv and virtualenv, and what conda and its likes, leave in an environment's root.
const MARKERS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];

/// The installation that a virtual environment's Python comes from, if it is not the system's, as
/// with pyenv and uv.
pub fn own_interpreter(root: &Path) -> Option<PathBuf> {
    let settings = fs::read_to_string(root.join(MARKERS[0])).ok()?;
    let pairs = settings.lines().filter_map(|line| line.split_once('='));
    let (_, bin) = pairs.into_iter().find(|(key, _)| key.trim() == "home")?;
    let prefix = Path::new(bin.trim()).parent()?;
    // A prefix like ~/.local holds much else.
    let is_shared = ["/", "/usr", "/usr/local"].iter().any(|it| prefix == Path::new(it))
        || prefix.ends_with(".local")
        || std::env::home_dir().is_some_and(|home| home.starts_with(prefix));
    (prefix.is_absolute() && !is_shared).then(|| prefix.into())
}

/// The environments of programs that are named by a path, as in `.venv/bin/python`.
pub fn named(job: &Job) -> impl Iterator<Item = PathBuf> {
    job.programs.iter().filter(|it| is_path(&it.command[0])).filter_map(|program| {
        let file = job.local_program(program.command[0].as_ref());
        let root: PathBuf = file.ancestors().nth(2)?.components().collect();
        MARKERS.iter().any(|marker| root.join(marker).exists()).then_some(root)
    })
}

pub fn find(path: Option<&OsStr>, job: &Job) -> Option<VirtualEnv> {
    let python = search(path, "python").or_else(|| search(path, "python3"))?;
    let bin = python.parent()?;
    let root = bin.parent().filter(|_| bin.is_absolute())?;
    MARKERS.iter().find(|marker| root.join(marker).exists())?;
    let is_interpreter = |name: &OsString| {
        let version = name.as_encoded_bytes().strip_prefix(b"python");
        version.is_some_and(|it| it.iter().all(|byte| b"0123456789.".contains(byte)))
    };
    let names = fs::read_dir(bin).ok()?.flatten().map(|entry| entry.file_name());
    let mut programs: Vec<OsString> = names.filter(is_interpreter).collect();
    programs.retain(|name| is_executable(&bin.join(name)));
    for name in job.programs.iter().map(|program| &program.command[0]) {
        if !is_path(name) && search(path, name) == Some(bin.join(name)) && !programs.contains(name)
        {
            programs.push(name.clone());
        }
    }
    Some(VirtualEnv { bin: bin.into(), programs })
}
