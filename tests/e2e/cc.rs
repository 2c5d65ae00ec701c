//! `rcx cc` and the cache behind it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{RCX, Run, rcx, scratch};

const PROGRAM: &str = "#include <rcx.h>
int main(void) {
    ncclComm_t comm;
    int size = 0;
    return rcxCommInitWorld(&comm) || ncclCommCount(comm, &size) || size != 1;
}";

fn cc(home: &Path) -> Command {
    let mut command = rcx();
    command.arg("cc").current_dir(home).env_remove("RCX_CACHE_DIR").env_remove("XDG_CACHE_HOME");
    command.env("HOME", home).env("TMPDIR", home);
    command
}

/// The directory that holds `lib` and `include`.
fn installation(home: &Path) -> PathBuf {
    let flags = cc(home).arg("--show").finish().success().stdout;
    Path::new(&flags.split(' ').next().unwrap()["-I".len()..]).parent().unwrap().into()
}

#[test]
fn a_program_starts_alone_even_after_its_library_gave_way_to_a_newer_one() {
    let home = scratch();
    let home = home.path();
    fs::write(home.join("a.c"), PROGRAM).unwrap();
    cc(home).args(["-Wall", "-Werror", "-c", "a.c"]).finish().success();
    // As under `make CC="rcx cc"`.
    cc(home).args(["a.o", "-o", "a"]).env("CC", format!("{RCX} cc")).finish().success();
    let alone = || Command::new(home.join("a")).env_clear().finish().success();
    alone();

    let old = installation(home);
    fs::rename(&old, old.with_file_name("newer")).unwrap();
    fs::remove_file(old.with_file_name("current")).unwrap();
    symlink("newer", old.with_file_name("current")).unwrap();
    alone();
}

#[test]
fn a_damaged_cache_is_repaired_and_an_open_one_is_not_used() {
    let home = scratch();
    let home = home.path();
    let first = installation(home);
    assert!(first.starts_with(home.join(".cache/rcx")));
    let header = first.join("include/rcx.h");
    let good = fs::read(&header).unwrap();
    fs::write(&header, vec![b' '; good.len()]).unwrap();
    assert_eq!(installation(home), first);
    assert_eq!(fs::read(&header).unwrap(), good);

    for opened in [".cache/rcx", ".cache"] {
        let set = |mode| fs::set_permissions(home.join(opened), PermissionsExt::from_mode(mode));
        set(0o777).unwrap();
        assert!(!installation(home).starts_with(home.join(".cache")), "{opened}");
        set(0o700).unwrap();
    }
}

#[test]
fn a_missing_compiler_is_named() {
    let home = scratch();
    let mut command = cc(home.path());
    command
        .arg("a.c")
        .env("CC", "no-such-cc -O2")
        .finish()
        .exits(127)
        .says("cannot run no-such-cc");
}
