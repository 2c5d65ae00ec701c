//! The live screen, as a terminal shows it.

use std::process::Command;

use nix::sys::signal::Signal;
use vt100::{Cell, Color, Screen};

use super::terminal::Terminal;
use super::*;
use crate::support::{RCX, without_settings};

const DOWN: &str = "\x1b[B";
const END: &str = "\x1b[F";

fn health(arguments: &[&str]) -> Command {
    let mut command = rcx();
    command.env_remove("NO_COLOR").arg("health").args(arguments);
    command
}

fn cells(screen: &Screen) -> impl Iterator<Item = &Cell> {
    let (rows, columns) = screen.size();
    (0..rows).flat_map(move |row| (0..columns).filter_map(move |column| screen.cell(row, column)))
}

#[test]
fn the_table_fills_in_and_every_key_does_its_work() {
    let cluster = Cluster::up(4);
    fill_disk(&cluster, 2);
    cluster.sh(3, "ip route add unreachable 10.77.0.4; ip route flush cache");
    cluster.sh(4, "ip route add unreachable 10.77.0.3");
    let mut command = cluster.rcx();
    command.env_remove("NO_COLOR").args(["health", "--hosts", "host[1-4]"]);
    let mut terminal = Terminal::start(command, 24, 80);

    let text =
        terminal.shows(&["Verdict: 2 of 4 hosts are usable; failed: host2; left out for a link"]);
    let row = |name: &str| text.lines().find(|it| it[1..].starts_with(name)).unwrap().trim_end();
    assert_has(row("host2"), &["fail", "B/s", "disk"]);
    assert!(row("host3").contains("link to host4") && row("host3").ends_with("\\ X"), "{text}");
    assert!(
        cells(&terminal.screen()).any(|it| it.contents() == "X" && it.bgcolor() != Color::Default)
    );

    terminal.press(DOWN);
    terminal.shows(&[">host2", "host2 (2 of 4)", "it is full", "Delete files there"]);
    terminal.press("n\r");
    terminal.shows(&["host3 (3 of 4)", "host3 cannot connect to host4", "memory-test"]);
    terminal.press("p");
    terminal.shows(&["Problems", "host2 disk", "link host3 - host4"]);
    terminal.press("?");
    terminal.shows(&["Help", "run the checks again", "broken, or crawling"]);
    // That brings host4 back, which was not in the allreduce.
    terminal.press("?xs\x15good\r");
    terminal.shows(&["excluded: host3", "have not been checked together"]);
    terminal.press("r");
    terminal.shows(&["Not checked", "Verdict: 2 of 4"]);
    terminal.press("s\x15good\r");
    terminal.shows(&["excluded: host3", "wrote 2 hosts to good"]);
    assert_eq!(fs::read_to_string(cluster.shared().join("good")).unwrap(), "host1\nhost4\n");

    cluster.sh(2, "rm /var/tmp/junk");
    terminal.press("r");
    terminal.shows(&["Verdict: 3 of 4 hosts are usable; excluded: host3"]);
    terminal.press("ds\r");
    terminal.shows(&["deep, ", "Checking", "the checks have not finished"]);
    terminal.press("r");
    terminal.shows(&["Verdict: 3 of 4"]);
    terminal.press("q");
    terminal.exits(0);
    terminal.shows(&["verdict: 3 of 4 hosts are usable"]);
    cluster.wait_until_idle();
}

#[test]
fn hundreds_of_hosts_scroll_and_fit_any_size_without_colour() {
    let name = "n".repeat(200);
    let mut command = health(&["--rsh=false", "--hosts", &format!("{name}[1-300]")]);
    command.env("NO_COLOR", "1");
    let mut terminal = Terminal::start(command, 24, 80);
    terminal.shows(&["hosts: 300 fail", "Verdict: no host is usable", "10 to a cell", "nn13 "]);
    terminal.press(END);
    for (rows, columns) in [(24, 80), (50, 200), (8, 40), (3, 20), (30, 61)] {
        terminal.resize(rows, columns);
        if rows < 8 {
            terminal.shows(&["too small"]);
            continue;
        }
        crate::support::wait_until("the screen has its new size", || {
            let lines: Vec<String> = terminal.screen().rows(0, columns).collect();
            let is_selected =
                |line: &String| line.starts_with(">~n") && line.contains("n300  fail");
            lines[0].len() == usize::from(columns)
                && lines[0].ends_with(" s ")
                && lines.iter().any(is_selected)
                && lines[usize::from(rows) - 1].starts_with(" q quit")
        });
        let is_plain = |it: &Cell| (it.fgcolor(), it.bgcolor()) == (Color::Default, Color::Default);
        assert!(cells(&terminal.screen()).all(is_plain));
    }
    terminal.press("q");
    terminal.exits(1);
}

#[test]
fn a_host_name_cannot_drive_the_terminal() {
    let mut command = without_settings("unshare");
    let rename = r#"printf 'a\033[2J\033[41m\342\200\256\346\274\242' >/proc/sys/kernel/hostname"#;
    command.args(["--uts", "sh", "-c", &format!("{rename}; exec \"$0\" health"), RCX]);
    let mut terminal = Terminal::start(command, 24, 80);
    terminal.shows(&[r"a\u{1b}[2J\u{1b}[41m\u{202e}漢 (1 of 1)", "Verdict: the host is usable"]);
    assert!(cells(&terminal.screen()).all(|it| it.bgcolor() == Color::Default));
    terminal.press("q");
    terminal.exits(0);
}

#[test]
fn the_terminal_is_restored_however_the_screen_is_left() {
    let waiting = || {
        let command = health(&["--hosts=a", "--host-timeout=off", "--rsh=sh -c 'cat >/dev/null'"]);
        let terminal = Terminal::start(command, 24, 80);
        terminal.shows(&["Checking... waiting for a", "No answer yet"]);
        terminal
    };
    for (keys, code) in [("\x03", 130), ("q", 1)] {
        let mut terminal = waiting();
        terminal.press(keys);
        terminal.exits(code);
        terminal.shows(&["the checks did not finish"]);
    }
    let mut terminal = waiting();
    terminal.press("\x1a");
    terminal.is_restored();
    crate::support::wait_until("the screen is back", || {
        terminal.signal(Signal::SIGCONT);
        terminal.screen().alternate_screen()
    });
    terminal.shows(&["waiting for a"]);
    terminal.signal(Signal::SIGTERM);
    terminal.exits(143);
}

#[test]
fn a_question_about_a_host_key_gets_the_terminal_for_a_while() {
    let cluster = Cluster::up(1);
    cluster.sh(0, "rm ~/.ssh/known_hosts; echo 'StrictHostKeyChecking ask' >~/.ssh/config");
    let mut command = cluster.rcx();
    command.args(["health", "--hosts", "host1"]);
    let mut terminal = Terminal::start(command, 24, 200);
    terminal.shows(&["Trust it (yes/no)?"]);
    terminal.is_restored();
    terminal.press("yes\r");
    terminal.shows(&["Verdict: the host is usable"]);
    terminal.press("q");
    terminal.exits(0);
}

#[test]
fn once_prints_a_plain_report_on_a_terminal_too() {
    let mut terminal = Terminal::start(health(&["--once"]), 60, 200);
    terminal.exits(0);
    terminal.shows(&["round trip  trouble", "verdict: the host is usable"]);
}
