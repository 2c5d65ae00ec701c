//! Renders a verdict outside the live screen, and writes the files that the user asked for.

pub mod heat;
mod hosts;
mod html;
pub mod json;
pub mod text;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::measurements::Measurements;
use super::verdict::Verdict;
use crate::base::error::{Error, Result, code};
use crate::base::{format, os, output_file};

/// The files that the user asked for.
pub struct Outputs {
    pub hosts: Option<PathBuf>,
    pub html: Option<PathBuf>,
}

impl Outputs {
    /// Checks that the paths are writable, before any host is contacted.
    pub fn check(&self) -> Result<()> {
        for (flag, path) in [("--write-hosts", &self.hosts), ("--html", &self.html)] {
            let Some(path) = path else { continue };
            draft(path).map_err(|error| {
                let (path, reason) = (path.display(), os::reason(&error));
                Error::usage(format!("cannot write {path} for {flag}: {reason}"))
            })?;
        }
        self.html.iter().try_for_each(|path| output_file::check("--html", path, "<!doctype html>"))
    }

    /// Writes the files, and returns a message about each.
    pub fn write(&self, measurements: &Measurements, verdict: &Verdict) -> Vec<Result<String>> {
        let page = self.html.iter().map(|path| {
            replace(path, &html::page(measurements, verdict))
                .map(|()| format!("wrote {}", path.display()))
        });
        page.chain(self.hosts.iter().map(|path| write_hosts(path, measurements, verdict))).collect()
    }
}

/// Writes the list only if its hosts have passed together, since it may replace the user's only
/// list.
pub fn write_hosts(path: &Path, measurements: &Measurements, verdict: &Verdict) -> Result<String> {
    let usable = verdict.usable();
    let was_tested = |host| {
        measurements.allreduce.as_ref().is_some_and(|it| it.hosts.binary_search(host).is_ok())
    };
    let obstacle = if !measurements.is_complete {
        "the checks have not finished"
    } else if usable.is_empty() {
        "no host passed"
    } else if verdict.has_failed_as_a_whole() {
        "the allreduce failed"
    } else if !usable.iter().all(was_tested) {
        "these hosts have not been checked together"
    } else {
        replace(path, &hosts::list(usable.iter().map(|&host| &measurements.hosts[host].host)))?;
        return Ok(format!(
            "wrote {} to {}",
            format::counted(usable.len(), "host"),
            path.display()
        ));
    };
    Err(Error::new(code::FAILED, format!("{} was not written, since {obstacle}", path.display())))
}

/// Returns a temporary file beside the real one, and the real one's path. `None` for a device or a
/// pipe.
fn draft(path: &Path) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let found = fs::metadata(path).ok();
    match &found {
        Some(it) if it.is_dir() => return Err(io::Error::from_raw_os_error(libc::EISDIR)),
        Some(it) if !it.is_file() => return Ok(None),
        _ => {}
    }
    let real = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = real.parent().unwrap_or(&real);
    fs::metadata(folder)?;
    let mode = found.map_or(Permissions::from_mode(0o666), |it| it.permissions());
    Ok(Some((tempfile::Builder::new().permissions(mode).tempfile_in(folder)?, real)))
}

/// Replaces the file atomically.
fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let Some((mut file, real)) = draft(path)? else { return fs::write(path, text) };
        file.as_file_mut().write_all(text.as_bytes())?;
        file.persist(real).map(drop).map_err(|it| it.error)
    };
    write().map_err(|error| {
        let message = format!("cannot write {}: {}", path.display(), os::reason(&error));
        Error::new(code::FAILED, message)
    })
}
