//! Small calls to the operating system that the head and the agent share.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::fstat;
use nix::unistd::{Pid, geteuid};
use sha2::{Digest, Sha256};

/// The soft limit to ask for. The hard limit may be a billion, and some programs close every
/// descriptor up to their limit.
const OPEN_FILES: u64 = 65_536;
const SPARE_FILES: u64 = 8;

/// Each rank costs its agent up to four descriptors, and each host costs the head a few.
pub fn raise_open_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(OPEN_FILES)), hard);
    }
}

/// Returns the limit on open files if it is nearly reached. The kernel assigns the lowest free
/// number, so a new descriptor shows how many are in use.
pub fn exhausted_file_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let next = io::stderr().as_fd().try_clone_to_owned().map(|file| file.as_raw_fd() as u64);
    next.ok().is_none_or(|next| next + SPARE_FILES >= limit).then_some(limit)
}

/// For a process that passes on the ranks' output. By default glibc returns each burst's buffers to
/// the kernel, and the next burst pays a page fault for every page.
pub fn keep_freed_memory() {
    // SAFETY: these take no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// The path in an environment variable. As XDG specifies, a relative one counts as unset.
pub fn absolute_path(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// One of XDG's base directories, or its default under the home directory.
pub fn base_directory(variable: &str, in_home: &str) -> Option<PathBuf> {
    absolute_path(variable).or_else(|| Some(absolute_path("HOME")?.join(in_home)))
}

/// From the kernel, so that processes which start at the same moment get different values.
pub fn random() -> u64 {
    getrandom::u64().expect("Linux has a source of random numbers")
}

/// The error's description, without "(os error N)".
pub fn reason(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |it| Errno::from_raw(it).desc().into())
}

pub fn file_digest(path: &Path) -> io::Result<[u8; 32]> {
    let mut hash = Sha256::new();
    io::copy(&mut File::open(path)?, &mut hash)?;
    Ok(hash.finalize().into())
}

/// Whether stdout and stderr go to one file, pipe or terminal.
pub fn streams_are_merged() -> bool {
    let [stdout, stderr] = [io::stdout().as_fd(), io::stderr().as_fd()]
        .map(|stream| fstat(stream).map(|it| (it.st_dev, it.st_ino)));
    stdout == stderr
}

/// How many bytes wait in a pipe. Either end will do.
pub fn bytes_in_pipe(pipe: &impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open, and `FIONREAD` writes one `int`.
    unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) };
    count as usize
}

/// The connections that wait on a non-blocking socket, but only so many that an endless stream of
/// them cannot hold up the caller.
pub fn waiting_connections(listener: &UnixListener) -> impl Iterator<Item = UnixStream> {
    // An `accept` that finds nothing has made and freed a socket, which costs far more than this.
    let is_ready = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1);
    listener.incoming().map_while(Result::ok).take(if is_ready { 64 } else { 0 })
}

/// The process at the other end of a Unix socket, unless it is another user's.
pub fn own_peer(socket: &impl AsFd) -> Option<Pid> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    (peer.uid() == geteuid().as_raw()).then(|| Pid::from_raw(peer.pid()))
}

/// The number after `key`, in a file like /proc/meminfo that has one key on each line.
pub fn keyed_number(file: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The time since 1970.
pub fn unix_nanoseconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
