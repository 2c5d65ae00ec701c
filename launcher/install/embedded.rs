//! The library and headers that travel inside the binary.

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

/// Of the first of [`FILES`], which is far larger than the rest.
pub const LIBRARY_DIGEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librcx.sha256"));

/// Each file's path under an installation's root, and its contents.
pub static FILES: &[(&str, &[u8])] = &[
    library!("lib", "librcx.so"),
    // Apart, because ranks have `lib` on their search path whatever --runtime says.
    library!("lib/preload", "libnccl.so.2"),
    library!("lib/preload", "librccl.so.1"),
    library!("lib/preload", "librcx-watch.so"),
    header!("nccl.h"),
    header!("rccl/rccl.h"),
    header!("rcx.h"),
    ("lib/cmake/rcx/rcx-config.cmake", include_bytes!("share/rcx-config.cmake")),
    ("lib/pkgconfig/rcx.pc", PKG_CONFIG.as_bytes()),
];
