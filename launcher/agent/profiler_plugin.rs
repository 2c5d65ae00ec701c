//! Decides whether NCCL and RCCL are offered rcx's profiler plug-in. Most releases load only one,
//! and the user's own must win.
//!
//! rcx sets no variable for it. Its plug-in has the default name and is last on the library path,
//! so `NCCL_PROFILER_PLUGIN`, `nccl.conf` and any other directory on that path come first. This
//! module looks for the plug-ins that the library would try only later.

use std::path::{Path, PathBuf};
use std::{env, fs};

use memchr::memmem;

use super::rank_env::RankEnv;

const DEFAULT_NAMES: [&str; 2] = ["libnccl-profiler.so", "librccl-profiler.so"];
const LOADER_CACHE: &str = "/etc/ld.so.cache";
const SYSTEM_DIRECTORIES: [&str; 6] = [
    "/usr/lib",
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/local/lib",
    "/opt/rocm/lib",
];

/// Whether the host has a profiler plug-in under the default name, or one inside its network
/// plug-in.
pub fn user_has_one(env: &RankEnv) -> bool {
    let cache = fs::read(LOADER_CACHE).unwrap_or_default();
    let cached = || cache.split(|&it| it == 0).filter(|it| it.starts_with(b"/"));
    let path = env::split_paths(env.get("LD_LIBRARY_PATH").unwrap_or_default());
    let directories: Vec<PathBuf> = path.chain(SYSTEM_DIRECTORIES.map(PathBuf::from)).collect();
    let find = |name: &str| {
        let in_cache = cached().filter(|it| it.ends_with(name.as_bytes()));
        let in_cache = in_cache.filter_map(|it| str::from_utf8(it).ok()).map(PathBuf::from);
        // An outer job's own plug-in is not the user's.
        let is_ours =
            |file: &Path| file.parent().is_some_and(|it| it.with_file_name("librcx.so").exists());
        let mut files = directories.iter().map(|it| it.join(name)).chain(in_cache);
        files.find(|it| it.is_file() && !is_ours(it))
    };
    let chosen = env.get("NCCL_NET_PLUGIN").unwrap_or_default().to_string_lossy();
    let networks: Vec<String> = match &*chosen {
        "" => vec!["libnccl-net.so".into(), "librccl-net.so".into()],
        list => {
            list.split(',').flat_map(|it| [it.into(), format!("libnccl-net-{it}.so")]).collect()
        }
    };
    let has_profiler = |file: PathBuf| {
        fs::read(file).is_ok_and(|bytes| memmem::find(&bytes, b"\0ncclProfiler_v").is_some())
    };
    DEFAULT_NAMES.into_iter().any(|it| find(it).is_some())
        || networks.iter().filter_map(|it| find(it)).any(has_profiler)
}
