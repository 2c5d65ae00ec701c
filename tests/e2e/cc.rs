//! `rcx cc` and the cache behind it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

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
    // As a restore from a full disk leaves it: the link that dates the last comparison is the newest.
    fs::write(&header, "").unwrap();
    let (link, changed) = (first.with_file_name("current"), header.metadata().unwrap().modified());
    while link.symlink_metadata().unwrap().modified().unwrap() <= *changed.as_ref().unwrap() {
        fs::remove_file(&link).unwrap();
        symlink(first.file_name().unwrap(), &link).unwrap();
    }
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

fn make_old(entry: &Path) {
    Command::new("touch").args(["-hd", "31 days ago"]).arg(entry).finish().success();
}

/// Makes the installation look like an earlier version's, and returns where it is then.
fn outdate(home: &Path, name: &str) -> PathBuf {
    let old = installation(home);
    let moved = old.with_file_name(name.repeat(32));
    fs::rename(&old, &moved).unwrap();
    fs::remove_file(old.with_file_name("current")).unwrap();
    make_old(&moved);
    moved
}

#[test]
fn pruning_takes_only_what_is_old_and_unused() {
    let home = scratch();
    let home = home.path();
    let (unused, root) = (outdate(home, "a"), home.join(".cache/rcx"));
    let [mapped, recent, leftover, staged] =
        ["b".repeat(32), "c".repeat(32), "job-0123".into(), "staged".into()]
            .map(|it| root.join(it));
    for entry in [&mapped, &recent, &leftover, &staged] {
        fs::create_dir(entry).unwrap();
    }
    fs::copy(unused.join("lib/librcx.so"), mapped.join("librcx.so")).unwrap();
    let mut user = Command::new("sh");
    user.env("LD_PRELOAD", mapped.join("librcx.so")).args(["-c", "echo started; read -r line"]);
    let user = user.start_with(Stdio::piped());
    user.wait_for("started", 1);
    [&mapped, &leftover, &staged].into_iter().for_each(|it| make_old(it));

    let current = installation(home);
    assert!(!unused.exists() && !leftover.exists());
    assert!(mapped.exists() && recent.exists() && staged.exists());

    // The version in use is renewed however old it is, and that prunes again.
    drop(user);
    make_old(&current);
    assert_eq!(installation(home), current);
    assert!(current.join("lib/librcx.so").exists() && !mapped.exists());
}

#[test]
fn cmake_and_pkg_config_projects_find_the_library_and_outlast_it() {
    let home = scratch();
    let home = home.path();
    let project = "cmake_minimum_required(VERSION 3.13)\nproject(a C)\nfind_package(rcx REQUIRED)\n\
                   add_executable(a a.c)\ntarget_link_libraries(a rcx::rcx)\n";
    fs::write(home.join("CMakeLists.txt"), project).unwrap();
    fs::write(home.join("a.c"), PROGRAM).unwrap();
    let prefix = cc(home).arg("--prefix").finish().success().stdout;
    let script = r#"cmake -B build -DCMAKE_PREFIX_PATH="$0" && cmake --build build &&
        cc a.c -o b $(PKG_CONFIG_PATH="$0/lib/pkgconfig" pkg-config --cflags --libs rcx)"#;
    Command::new("sh").current_dir(home).args(["-c", script, prefix.trim()]).finish().success();

    let old = outdate(home, "a");
    installation(home);
    assert!(!old.exists());
    for program in ["build/a", "b"] {
        Command::new(home.join(program)).env_clear().finish().success();
    }
}
