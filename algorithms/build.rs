use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    // The rcx package builds librcx.so from these sources.
    let sources = env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=src={sources}");
    println!("cargo::rerun-if-env-changed=CHECKOUT_DIR");
    println!("cargo::rerun-if-changed=bundled");

    let mut table = String::new();
    for (directory, path) in entries(&Path::new(&sources).join("bundled")) {
        for (name, path) in entries(&path) {
            table += &format!("({directory:?}, {name:?}, include_bytes!({path:?})),\n");
        }
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("bundled.rs"), format!("&[{table}]")).expect("OUT_DIR is writable");
}

/// Returns `None` for a plain file.
fn entries(directory: &Path) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        found.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect();
    entries.sort();
    entries
}
