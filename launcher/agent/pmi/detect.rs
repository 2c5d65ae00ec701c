//! Tells `server` whether a program needs PMI-1 or PMIx, from the libraries that it would load.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::agent::rank_env::RankEnv;
use crate::protocol::FileStamp;

pub const PMIX_LIBRARY: &str = "libpmix.so.2";
/// These run a script when their first argument is not an option.
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    /// No MPI library was found.
    Unknown,
    Pmi,
    /// The path of that MPI's own libpmix, or else the bare soname.
    Pmix(PathBuf),
}

/// The family of the MPI library that the executable links.
pub fn linked(executable: &Path, env: &RankEnv) -> Family {
    let libraries = libraries(executable, env);
    let find = |start: &str| {
        let fits = |path: &&PathBuf| {
            path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        libraries.iter().find(fits)
    };
    let is_mpi = ["libmpi.", "libmpi_", "libmpich"].into_iter().any(|it| find(it).is_some());
    match (find("libpmix."), find("libopen-pal")) {
        (Some(pmix), _) => Family::Pmix(pmix.clone()),
        // Open MPI 4 loads libpmix only later, through a plug-in.
        (None, Some(open_mpi)) => {
            let beside = open_mpi.with_file_name(PMIX_LIBRARY);
            Family::Pmix(if beside.exists() { beside } else { PMIX_LIBRARY.into() })
        }
        (None, None) if is_mpi => Family::Pmi,
        (None, None) => Family::Unknown,
    }
}

/// Where the Open MPI that the executable links is installed.
pub fn open_mpi_prefix(executable: &Path, env: &RankEnv) -> Option<PathBuf> {
    let is_core = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libopen-pal"))
    };
    Some(libraries(executable, env).into_iter().find(is_core)?.parent()?.parent()?.into())
}

/// The family of the `mpiexec` on the ranks' `PATH`.
pub fn on_the_path(env: &RankEnv) -> Family {
    let Some(launcher) = env.which("mpiexec").or_else(|| env.which("mpirun")) else {
        return Family::Unknown;
    };
    let launcher = launcher.canonicalize().unwrap_or(launcher);
    if launcher.to_string_lossy().contains("hydra") { Family::Pmi } else { linked(&launcher, env) }
}

pub fn is_script(executable: &Path, arguments: &[OsString]) -> bool {
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    let has_file = arguments.get(1).is_some_and(|it| !it.as_encoded_bytes().starts_with(b"-"));
    name.starts_with("python")
        || (SHELLS.contains(&&*name) && has_file)
        || starts_with(executable, b"#!")
}

fn starts_with<const N: usize>(file: &Path, magic: &[u8; N]) -> bool {
    let mut start = [0; N];
    File::open(file).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start == *magic
}

/// The shared libraries that an executable loads. Asking takes a process, so the answer is kept for
/// later attempts, until the file changes.
fn libraries(executable: &Path, env: &RankEnv) -> Vec<PathBuf> {
    type Question = (FileStamp, [Option<OsString>; 2]);
    thread_local!(static KNOWN: RefCell<Vec<(Question, Vec<PathBuf>)>> = RefCell::default());

    let Ok(file) = fs::metadata(executable) else { return Vec::new() };
    let search = ["LD_LIBRARY_PATH", "LD_PRELOAD"].map(|name| env.get(name).map(Into::into));
    let question: Question = (file.into(), search);
    KNOWN.with_borrow_mut(|known| {
        let index = known.iter().position(|it| it.0 == question).unwrap_or_else(|| {
            known.push((question, ask_loader(executable, env)));
            known.len() - 1
        });
        known[index].1.clone()
    })
}

/// Does as `ldd` does. None of the program's code runs.
fn ask_loader(executable: &Path, env: &RankEnv) -> Vec<PathBuf> {
    let ask = || {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let mut mapped = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
        let loader =
            mapped.find(|path| path.rsplit('/').next().is_some_and(|it| it.starts_with("ld-")))?;
        let mut command = env.command(loader);
        command.arg("--list").arg(executable.canonicalize().ok()?);
        command.stdin(Stdio::null()).stderr(Stdio::null()).output().ok()
    };
    let listing = starts_with(executable, b"\x7fELF").then(ask).flatten().map(|it| it.stdout);
    let listing = String::from_utf8_lossy(listing.as_deref().unwrap_or_default());
    let path = |line: &str| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into());
    listing.lines().filter_map(path).collect()
}
