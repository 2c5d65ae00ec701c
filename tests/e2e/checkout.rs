//! The binary embeds libraries that are built from the paths that the crates' build scripts report.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{REPOSITORY, Run, scratch};

const MANIFEST: &str = "package = { name = 'member', edition = '2024', links = 'member' }";

/// Returns what the package's build script has printed.
fn build_script_output(package: &Path) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(package).env("CARGO_HOME", package.with_file_name("home"));
    cargo.args(["check", "--quiet", "--offline", "--target-dir", "target"]).finish().success();
    let folders = fs::read_dir(package.join("target/debug/build")).unwrap();
    folders.filter_map(|it| fs::read_to_string(it.unwrap().path().join("output")).ok()).collect()
}

#[test]
fn a_checkout_that_moved_after_a_build_uses_its_own_sources() {
    let repository = Path::new(REPOSITORY);
    for member in ["algorithms", "kernels", "loader", "runtime", "runtime/capi"] {
        let folder = scratch();
        let [old, new] = ["old", "new"].map(|it| folder.path().canonicalize().unwrap().join(it));
        for name in [".cargo", "src", "bundled"] {
            fs::create_dir_all(old.join(name)).unwrap();
        }
        fs::write(old.join("Cargo.toml"), MANIFEST).unwrap();
        fs::write(old.join("src/lib.rs"), "").unwrap();
        fs::copy(repository.join(".cargo/config.toml"), old.join(".cargo/config.toml")).unwrap();
        fs::copy(repository.join(member).join("build.rs"), old.join("build.rs")).unwrap();
        build_script_output(&old);

        fs::rename(&old, &new).unwrap();
        let output = build_script_output(&new);
        assert!(output.contains(&format!("src={}\n", new.display())), "{member}: {output}");
    }
}
