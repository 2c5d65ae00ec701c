//! The algorithm directories that are built into rcx.

use crate::Directory;

pub fn names() -> Vec<&'static str> {
    Vec::new()
}

pub fn directory(name: &str) -> Option<Directory> {
    Directory::from_files(name, Vec::new()).ok().filter(|_| names().contains(&name))
}

/// The pairs of ranks that the directory's schedules need linked.
pub fn required_links(_name: &str) -> Vec<(u32, u32)> {
    Vec::new()
}
