//! Keeps `device/abi.h` the same as the Rust types that it is generated from.

use std::path::Path;
use std::{env, fs};

use cbindgen::{Builder, Config};

const SETTINGS: &str = r##"
language = "C++"
header = "// Generated from kernels/src/gpu/abi, which explains every field, by\n// UPDATE_ABI=1 cargo test -p rcx-kernels --test abi_header"
pragma_once = true
no_includes = true
documentation = false
after_includes = "#include \"platform.h\""
[export]
include = ["Awaits", "Batch", "ConnState", "Counters", "DevComm", "DevPlan", "DevWork", "KernelArgs", "LineTest", "Message", "Move", "Op", "OpMessage", "Operand", "OperandKind", "Queue", "RegAddrs", "RegEntry", "SlotHeader", "Status", "StreamWaitFlags", "Timings"]
exclude = ["BytePtr", "MaybeUninit", "WordPtr"]
"##;

#[test]
fn the_kernels_header_matches_the_rust_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let settings = tempfile::NamedTempFile::new().unwrap();
    fs::write(&settings, SETTINGS).unwrap();
    let bindings = Builder::new()
        .with_config(Config::from_file(&settings).unwrap())
        .with_src(root.join("src/types.rs"))
        .with_src(root.join("src/gpu/abi/mod.rs"))
        .generate();
    let mut text = Vec::new();
    bindings.unwrap().write(&mut text);
    // The kernel is built without the C library's headers, and with its own names for integers.
    let names = [
        ("uintptr_t", "u32"),
        ("uint8_t", "u8"),
        ("uint16_t", "u16"),
        ("uint32_t", "u32"),
        ("uint64_t", "u64"),
    ];
    let text = String::from_utf8(text).unwrap();
    let text = names.iter().fold(text, |text, (from, to)| text.replace(from, to));

    let header = root.join("device/abi.h");
    if env::var_os("UPDATE_ABI").is_some() {
        fs::write(&header, &text).unwrap();
    }
    assert!(
        fs::read_to_string(header).unwrap() == text,
        "device/abi.h is stale; its first lines say why"
    );
}
