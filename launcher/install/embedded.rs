//! The libraries and headers that build.rs embeds in the binary, for `cache` to unpack.

macro_rules! header {
    ($name:literal) => {
        (concat!("include/", $name), include_bytes!(concat!(env!("RCX_HEADERS"), "/", $name)))
    };
}

const PKG_CONFIG: &str =
    concat!(include_str!("share/rcx.pc"), "Version: ", env!("CARGO_PKG_VERSION"), "\n");

macro_rules! library {
    ($folder:literal, $name:literal) => {
        (concat!($folder, "/", $name), include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

/// The SHA-256 of librcx.so, the first of [`FILES`]. It is too large to hash at every start.
pub const LIBRARY_DIGEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librcx.sha256"));

/// Each file's path under an installation's root, and its contents.
pub static FILES: &[(&str, &[u8])] = &[
    library!("lib", "librcx.so"),
    // These are in a subdirectory, because `lib` is on every rank's search path.
    library!("lib/preload", "libnccl.so.2"),
    library!("lib/preload", "librccl.so.1"),
    library!("lib/preload", "librcx-watch.so"),
    header!("nccl.h"),
    header!("rccl/rccl.h"),
    header!("rcx.h"),
    ("lib/cmake/rcx/rcx-config.cmake", include_bytes!("share/rcx-config.cmake")),
    ("lib/pkgconfig/rcx.pc", PKG_CONFIG.as_bytes()),
];
