//! Help, completions and the manual page.

use std::fs;
use std::process::Command;

use crate::support::{Run, rcx, scratch};

fn printed(arguments: &[&str]) -> String {
    rcx().args(arguments).finish().success().stdout
}

#[test]
fn the_manual_page_has_every_flag_and_example_of_the_help() {
    let folder = scratch();
    let page = folder.path().join("rcx.1");
    fs::write(&page, printed(&["manual"])).unwrap();
    let flags = ["-man", "-Tascii", "-P-cbou", "-rLL=400n", "-ww"];
    let shown = Command::new("groff").args(flags).arg(&page).finish().success();
    assert_eq!(shown.stderr, "");
    for command in [&["run", "--help"][..], &["algo", "--help"], &["algo", "gen", "--help"]] {
        let help = printed(command);
        let flags = help.split([' ', '\n', ',', ';']).filter(|it| it.starts_with("--"));
        let examples = help.lines().filter_map(|line| line.strip_prefix("  rcx "));
        assert_eq!(examples.clone().count() > 0, command.len() == 2, "{help}");
        for part in flags.chain(examples) {
            assert!(shown.stdout.contains(part), "{part} is not in:\n{}", shown.stdout);
        }
    }
    assert!(!shown.stdout.contains("RCX AGENT"));
}

#[test]
fn shells_complete_commands_and_flags_but_not_internal_ones() {
    let folder = scratch();
    let in_shell = |shell: &str, then: &str| {
        fs::write(folder.path().join("script"), printed(&["completions", shell])).unwrap();
        let mut command = Command::new(shell);
        command.current_dir(&folder).env("HOME", folder.path());
        command.args(["-c", &format!("source ./script; {then}")]).finish().success().stdout
    };
    let bash = "COMP_WORDS=(rcx run --stal); COMP_CWORD=2; _rcx rcx --stal run; echo $COMPREPLY";
    assert_eq!(in_shell("bash", bash), "--stall-timeout\n");
    assert_eq!(in_shell("fish", "complete -C 'rcx a' | cut -f1"), "algo\nattach\n");
}
