//! Builds librcx.so, the small libraries that `--runtime` preloads, and the loader. The binary embeds
//! them, so that one file is all a host needs.
//!
//! Cargo cannot make a package depend on another's `cdylib`, so this runs a nested build of a
//! small crate that links rcx-capi.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const MEMBERS: [&str; 4] = ["algorithms", "capi", "kernels", "runtime"];
/// The vendors' sonames.
const ALIASES: [&str; 2] = ["libnccl.so.2", "librccl.so.1"];
/// The names under which NCCL and RCCL look for a profiler plug-in.
const PROFILERS: [&str; 2] = ["libnccl-profiler.so", "librccl-profiler.so"];
const WATCH: &str = "librcx-watch.so";
const LOADER: &str = "rcx-loader";

fn main() {
    let out = variable("OUT_DIR");
    let shim = out.join("librcx");
    let profile =
        if env::var("PROFILE").is_ok_and(|it| it == "release") { "release" } else { "dev" };
    let library = out.join("librcx.so");

    println!("cargo::rerun-if-changed=launcher/build.rs");
    println!("cargo::rustc-env=RCX_HEADERS={}", sources("capi").join("include").display());
    println!("cargo::rustc-env=RCX_PYTHON={}", sources("runtime").join("python").display());
    // Clippy only checks, so nothing will run the binary and the long build would be wasted.
    if env::var_os("CLIPPY_ARGS").is_some() {
        for name in ALIASES.into_iter().chain(PROFILERS).chain([WATCH, LOADER, "librcx.so"]) {
            fs::write(out.join(name), []).expect("OUT_DIR is writable");
        }
        write_digest(&library);
        return;
    }
    for member in MEMBERS.into_iter().chain(["loader"]) {
        println!("cargo::rerun-if-changed={}", sources(member).display());
    }
    write_shim(&shim);
    // The service thread runs the library's code, so dlclose must not unmap it.
    let flags = ["--lib", "--", "-Clink-arg=-Wl,-soname,librcx.so,-z,nodelete"];
    fs::copy(build(&shim, profile, &flags).join("librcx.so"), &library)
        .expect("the nested build made the library");
    build_loader(&out);
    write_digest(&library);
    // These are empty, and `dlsym` finds their symbols in librcx.so.
    for name in ALIASES.into_iter().chain(PROFILERS) {
        link_c_library(
            &out,
            name,
            &["-nostdlib", "-xc", "/dev/null", "-Wl,--no-as-needed", "-lrcx"],
        );
    }
    let watch = sources("capi").join("preload/watch.c");
    link_c_library(&out, WATCH, &[&watch.to_string_lossy(), "-pthread", "-ldl"]);
}

/// Stores the hash, since computing it at every start would take a tenth of a launch.
fn write_digest(library: &Path) {
    let digest = Sha256::digest(fs::read(library).expect("it was just written"));
    fs::write(library.with_extension("sha256"), digest).expect("OUT_DIR is writable");
}

fn link_c_library(out: &Path, name: &str, inputs: &[&str]) {
    // The compiler through which rustc links, which suits the target too.
    let status = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()))
        .current_dir(out)
        .arg("-I")
        .arg(sources("capi").join("include"))
        .args(["-O2", "-fPIC", "-shared", "-s", "-L.", "-o", name, &format!("-Wl,-soname,{name}")])
        .args(inputs)
        .status()
        .expect("the C compiler can be started");
    assert!(status.success(), "the build of {name} failed");
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo did not set {name}")).into()
}

fn sources(member: &str) -> PathBuf {
    variable(&format!("DEP_RCX_{}_SRC", member.to_uppercase()))
}

fn write_shim(shim: &Path) {
    let patches: String = MEMBERS
        .map(|member| format!("rcx-{member} = {{ path = {:?} }}\n", sources(member)))
        .concat();
    let manifest = format!(
        r#"[workspace]

[package]
name = "librcx"
version = "0.0.0"
edition = "2024"

[lib]
name = "rcx"
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
rcx-capi = {{ path = {capi:?} }}

[patch.crates-io]
{patches}
[profile.dev]
debug = false
package.rcx-algorithms.opt-level = 1
package.rcx-kernels.opt-level = 2
package.quick-xml.opt-level = 2
package.sha2.opt-level = 3

[profile.release]
lto = "fat"
codegen-units = 1
strip = true
"#,
        capi = sources("capi"),
    );
    write_package(shim, &manifest, "lib.rs", "use rcx_capi as _;\n");
}

/// It is optimised in every profile, since each fresh host is sent it.
fn build_loader(out: &Path) {
    let manifest = format!(
        r#"[workspace]

[package]
name = "loader"
version = "0.0.0"
edition = "2024"

[[bin]]
name = "{LOADER}"
path = "main.rs"

[dependencies]
rcx-loader = {{ path = {:?} }}

[profile.release]
lto = "fat"
codegen-units = 1
panic = "abort"
strip = true
"#,
        sources("loader"),
    );
    let shim = out.join("loader");
    write_package(&shim, &manifest, "main.rs", "use rcx_loader::main;\n");
    fs::copy(build(&shim, "release", &[]).join(LOADER), out.join(LOADER))
        .expect("the nested build made the loader");
}

fn write_package(shim: &Path, manifest: &str, file: &str, code: &str) {
    fs::create_dir_all(shim).expect("OUT_DIR is writable");
    write_if_changed(&shim.join("Cargo.toml"), manifest.as_bytes());
    write_if_changed(&shim.join(file), code.as_bytes());
    // The same versions as the binary's, where the package came with a lock file.
    if let Ok(lock) = fs::read(variable("CARGO_MANIFEST_DIR").join("Cargo.lock")) {
        write_if_changed(&shim.join("Cargo.lock"), &lock);
    }
}

/// Leaves the modification time alone where it can, since cargo rebuilds by it.
fn write_if_changed(path: &Path, contents: &[u8]) {
    if fs::read(path).ok().as_deref() != Some(contents) {
        fs::write(path, contents).expect("OUT_DIR is writable");
    }
}

/// Returns the directory that has the result.
fn build(shim: &Path, profile: &str, flags: &[&str]) -> PathBuf {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let status = Command::new(variable("CARGO"))
        .current_dir(shim)
        .args(["rustc", "--profile", profile, "--target", &target, "--target-dir", "target"])
        .args(flags)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "the nested build in {} failed", shim.display());
    shim.join("target").join(target).join(if profile == "dev" { "debug" } else { profile })
}
