//! Finds the job's programs on this host, so that the head learns of a missing one before any rank
//! starts.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, iter};

use super::rank_env::RankEnv;
use super::workspace::Workspace;
use crate::base::error::{Error, Result, code};
use crate::base::os;
use crate::base::program::{is_executable, is_path, is_python};
use crate::protocol::{Presence, ProgramSpec};

pub struct Invocation {
    pub executable: PathBuf,
    /// From `argv[0]` on.
    pub arguments: Vec<OsString>,
    /// Where the modules of a script that was copied into the scratch directory are.
    pub python_path: Option<PathBuf>,
    /// The variables that are set for this program only.
    pub environment: Vec<(OsString, OsString)>,
}

impl Invocation {
    pub fn is_text(&self) -> bool {
        !first_bytes(&self.executable).contains(&0)
    }
}

fn first_bytes(file: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(256).read_to_end(&mut start));
    start
}

pub fn find(
    program: ProgramSpec,
    index: usize,
    workspace: &Workspace,
    in_wdir: bool,
) -> Result<(Invocation, Presence)> {
    let ProgramSpec { command: mut arguments, digest, environment } = program;
    let env = workspace.env().clone().with_program(&environment, workspace.lib_dir());
    let name = PathBuf::from(&arguments[0]);
    let is_script = is_python(name.as_ref());
    let mut python_path = None;
    let mut presence = Presence::Present;
    let is_equal = |digest| {
        let is_usable = in_wdir && (is_script || is_executable(&name));
        is_usable && os::file_digest(&name).is_ok_and(|found| found == digest)
    };
    let file = if digest.is_some_and(|digest| !is_equal(digest)) {
        let path =
            Path::new(&format!("program-{index}")).join(name.file_name().unwrap_or_default());
        let copy = workspace.scratch().join(&path);
        presence = Presence::Wanted { path: path.into(), differs: in_wdir && name.exists() };
        if is_script {
            // Python looks for a script's modules beside it.
            python_path = Some(Path::new(".").join(name.parent().unwrap_or(&name)));
        }
        copy
    } else {
        locate(&name, &env, workspace)?
    };
    if !is_script {
        // Resolve /proc/self/exe, so that `ps` shows such a rank as rcx and not as "exe".
        let itself = (file == Path::new(crate::base::program::ITSELF))
            .then(|| env::current_exe().ok())
            .flatten();
        let executable = itself.filter(|path| path.exists()).unwrap_or(file);
        return Ok((Invocation { executable, arguments, python_path, environment }, presence));
    }
    let python = env.which("python").or_else(|| env.which("python3")).ok_or_else(|| {
        let (name, host) = (name.display(), workspace.name());
        let remedy = "Activate an environment that every host can see.";
        Error::new(
            code::NOT_FOUND,
            format!("cannot run {name} on {host}: no python is on the PATH\n{remedy}"),
        )
    })?;
    arguments.splice(..1, iter::once(python.clone().into()).chain(["-u".into(), file.into()]));
    Ok((Invocation { executable: python, arguments, python_path, environment }, presence))
}

fn locate(name: &Path, env: &RankEnv, workspace: &Workspace) -> Result<PathBuf> {
    let (shown, host) = (name.display(), workspace.name());
    let refuse =
        |code, fault: &str| Err(Error::new(code, format!("cannot run {shown} on {host}: {fault}")));
    if !is_path(name.as_ref()) {
        return match env.which(name) {
            Some(file) => Ok(file),
            None if name.is_file() => refuse(
                code::NOT_FOUND,
                &format!("not found on the PATH\nWrite ./{shown} for the file of that name."),
            ),
            None => refuse(
                code::NOT_FOUND,
                "not found on the PATH\nCheck the name, or install it there.",
            ),
        };
    }
    match name.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let here = env::current_dir().ok().filter(|_| name.is_relative());
            let place = here.map_or(String::new(), |it| format!(" in {}", it.display()));
            let remedy =
                "Check the path. A program given by a relative path is copied from this machine.";
            refuse(code::NOT_FOUND, &format!("not found{place}\n{remedy}"))
        }
        Err(error) => refuse(code::CANNOT_RUN, &format!("{}\nCheck the path.", os::reason(&error))),
        Ok(found) if found.is_dir() => {
            refuse(code::CANNOT_RUN, "it is a directory\nName the program in it.")
        }
        Ok(_) if is_python(name.as_ref()) || is_executable(name) => Ok(name.to_owned()),
        Ok(_) => refuse(code::CANNOT_RUN, &format!("it is not executable\nTry chmod +x {shown}")),
    }
}

/// Turns the error of a failed spawn into its cause and remedy.
pub fn explain(invocation: &Invocation, error: &io::Error, host: &str) -> Error {
    let (code, fault) = match error.raw_os_error() {
        Some(libc::ENOENT) => (code::CANNOT_RUN, missing_interpreter(&invocation.executable)),
        Some(libc::EMFILE | libc::ENFILE) => {
            (code::LAUNCH, "too many open files\nRaise the limit there (ulimit -Hn).".into())
        }
        Some(libc::EAGAIN | libc::ENOMEM) => (
            code::LAUNCH,
            "no room for another process\nRun fewer ranks there, or raise ulimit -u.".into(),
        ),
        Some(libc::ENOEXEC) => (
            code::CANNOT_RUN,
            "it is no program for that host\nBuild it for that processor.".into(),
        ),
        Some(libc::EACCES) => (
            code::CANNOT_RUN,
            "permission denied\nIts interpreter may not be executable, or its file system mounted noexec."
                .into(),
        ),
        Some(libc::ETXTBSY) => (
            code::CANNOT_RUN,
            "it is still being written\nWait until its build or copy has finished.".into(),
        ),
        Some(libc::E2BIG) => (
            code::CANNOT_RUN,
            "its arguments and environment are too long\nPass long values in a file.".into(),
        ),
        _ => (code::CANNOT_RUN, os::reason(error)),
    };
    Error::new(code, format!("cannot run {} on {host}: {fault}", invocation.arguments[0].display()))
}

fn missing_interpreter(file: &Path) -> String {
    let start = first_bytes(file);
    match String::from_utf8_lossy(&start).strip_prefix("#!").and_then(|it| it.split('\n').next()) {
        Some(line) if line.ends_with('\r') => {
            "its first line ends as on Windows\nSave it with Unix line endings.".into()
        }
        Some(line) => format!(
            "its interpreter, {}, is missing\nInstall that, or change the first line.",
            line.trim()
        ),
        None => "its loader is missing\nBuild it for that host's system.".into(),
    }
}
