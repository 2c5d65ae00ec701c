//! Wraps descriptors, shared memory and threads so that they are safe inside another program's
//! process, which may fork and has its own signal handlers.

pub(crate) mod buffers;
mod descriptor;
pub(crate) mod linking;
mod memory;
mod numa;
pub(crate) mod passing;
pub(crate) mod registered;
mod thread;

pub(crate) use descriptor::Descriptor;
pub use descriptor::forks;
pub(crate) use memory::{SharedMemory, whole_pages};
pub(crate) use numa::prefer_node;
pub(crate) use thread::spawn_thread;

use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{Error, Result};

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(bytes)
}

pub(crate) fn random_number() -> Result<u64> {
    random_bytes().map(u64::from_le_bytes)
}

/// Locks a mutex even if it is poisoned. The panic was reported when it happened, and must not
/// spread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Raises the soft limit on open files to `wanted`, as far as the hard limit allows.
pub(crate) fn raise_open_file_limit(wanted: u64) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && wanted.min(hard) > soft
    {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted.min(hard), hard);
    }
}

pub(crate) fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
