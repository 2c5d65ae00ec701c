//! The library and headers that travel inside the binary.

macro_rules! header {
    ($name:literal) => {
        (concat!("include/", $name), include_bytes!(concat!(env!("RCX_HEADERS"), "/", $name)))
    };
}

/// Each file's path under an installation's root, and its contents.
pub static FILES: [(&str, &[u8]); 4] = [
    ("lib/librcx.so", include_bytes!(concat!(env!("OUT_DIR"), "/librcx.so"))),
    header!("nccl.h"),
    header!("rccl/rccl.h"),
    header!("rcx.h"),
];
