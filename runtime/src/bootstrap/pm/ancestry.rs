//! Reads the environments of this process's ancestors, so that detection can tell which of several
//! nested launchers is the nearest.

use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

/// Returns the PIDs of this process's ancestors, the parent first.
pub(super) fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .take_while(|&pid| pid != 0)
}

/// Returns through how many ancestors all these variables were inherited unchanged, which is 0 if
/// the parent set one of them.
pub(super) fn generations(names: &[&str]) -> usize {
    let entry = |name: &&str| Some([name.as_bytes(), b"=", env::var_os(name)?.as_bytes()].concat());
    let entries: Vec<Vec<u8>> = names.iter().filter_map(entry).collect();
    let had_them = |pid: &u32| {
        fs::read(format!("/proc/{pid}/environ")).is_ok_and(|environment| {
            entries.iter().all(|entry| environment.split(|&byte| byte == 0).any(|it| it == entry))
        })
    };
    ancestors().take_while(had_them).count()
}
