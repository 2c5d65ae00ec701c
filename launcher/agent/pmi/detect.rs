//! Tells `server` whether a program needs PMI-1 or PMIx, from the libraries that it would load.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Stdio};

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

/// The shared libraries that an executable loads.
fn libraries(executable: &Path, env: &RankEnv) -> Vec<PathBuf> {
    with_listing(executable, env, Listing::paths).unwrap_or_default()
}

/// Has the executable's libraries listed in the background, for [`linked`] to find later.
pub fn start_listing(executable: &Path, env: &RankEnv) {
    with_listing(executable, env, |_| ());
}

/// The loader's answer.
enum Listing {
    Asked(ChildStdout),
    Read(Vec<PathBuf>),
}

impl Listing {
    /// Waits for the answer at its first use.
    fn paths(&mut self) -> Vec<PathBuf> {
        let paths = match self {
            Self::Asked(answer) => read_paths(answer),
            Self::Read(paths) => return paths.clone(),
        };
        *self = Self::Read(paths.clone());
        paths
    }
}

/// Asking takes a process, so the answer is kept for later attempts, until the file changes.
fn with_listing<T>(executable: &Path, env: &RankEnv, then: fn(&mut Listing) -> T) -> Option<T> {
    type Question = (FileStamp, [Option<OsString>; 2]);
    thread_local!(static KNOWN: RefCell<Vec<(Question, Listing)>> = RefCell::default());

    let search = ["LD_LIBRARY_PATH", "LD_PRELOAD"].map(|name| env.get(name).map(Into::into));
    let question: Question = (fs::metadata(executable).ok()?.into(), search);
    KNOWN.with_borrow_mut(|known| {
        let (_, listing) = match known.iter().position(|it| it.0 == question) {
            Some(index) => &mut known[index],
            None => known.push_mut((question, Listing::Asked(ask_loader(executable, env)?))),
        };
        Some(then(listing))
    })
}

/// Does as `ldd` does. None of the program's code runs. The agent's loop reaps the process.
fn ask_loader(executable: &Path, env: &RankEnv) -> Option<ChildStdout> {
    if !starts_with(executable, b"\x7fELF") {
        return None;
    }
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut mapped = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
    let loader =
        mapped.find(|path| path.rsplit('/').next().is_some_and(|it| it.starts_with("ld-")))?;
    let mut command = env.command(loader);
    command.arg("--list").arg(executable.canonicalize().ok()?);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?.stdout
}

fn read_paths(answer: &mut ChildStdout) -> Vec<PathBuf> {
    let mut listing = Vec::new();
    let _ = answer.read_to_end(&mut listing);
    let path = |line: &str| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into());
    String::from_utf8_lossy(&listing).lines().filter_map(path).collect()
}
