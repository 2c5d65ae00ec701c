//! Which addresses and ports ranks use, and whom they let in.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use super::scenario;
use crate::support::{RCX, Run, Running, program, without_settings};

/// The TCP ports on which the program and its ranks listen.
fn listening_ports(program: &Running) -> Vec<u16> {
    let pid = program.pid();
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    let sockets = Command::new("ss").arg("-Hltnp").finish().success().stdout;
    let is_ours =
        |line: &&str| children.split_whitespace().any(|it| line.contains(&format!("pid={it},")));
    let port = |line: &str| line.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok();
    sockets.lines().filter(is_ours).filter_map(port).collect()
}

#[test]
fn strangers_get_nothing_and_hold_nothing_up() {
    let mut program = scenario(3, 3, &["paused"]).start_with(Stdio::piped());
    program.wait_for("ready", 1);
    let ports = listening_ports(&program);
    assert_eq!(ports.len(), 3);

    let mut idle = Vec::new();
    for port in ports {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        idle.extend((0..20).map(|_| connect()));
        let wrong_key = [&b"rcx-net3"[..], &[7; 24]].concat();
        for (greeting, expected) in [(&b"GET / HT"[..], &[][..]), (&wrong_key, &[2])] {
            let (mut stranger, mut answer) = (connect(), Vec::new());
            stranger.write_all(greeting).unwrap();
            stranger.read_to_end(&mut answer).unwrap();
            assert_eq!(answer, expected);
        }
    }
    program.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert_eq!(program.finish().success().stderr, "");
}

#[test]
fn an_unknown_interface_is_refused_with_the_choices() {
    let finished = scenario(1, 1, &["paused"]).env("RCX_IFACE", "nosuch0").finish().exits(1);
    finished.says("matches \"nosuch0\"; choose from ");
}

#[test]
fn a_job_between_hosts_is_told_once_that_their_rdma_cannot_be_used() {
    let with_port = r#"port=/sys/class/infiniband/mlx5_0/ports/1
        mount -t tmpfs none /sys/class && mkdir -p $port &&
        echo "$1" >$port/state && echo "$2" >$port/link_layer && shift 2 && exec "$@""#;
    for (state, layer, identity, warning) in [
        ("4: ACTIVE", "InfiniBand", "$RANK", Some("'s mlx5_0: ")),
        ("4: ACTIVE", "Ethernet", "$RANK", Some("'s mlx5_0: ")),
        ("4: ACTIVE", "InfiniBand", "one", None),
        ("1: DOWN", "InfiniBand", "$RANK", None),
    ] {
        let mut job = without_settings("unshare");
        job.args(["--mount", "sh", "-c", with_port, "sh", state, layer, RCX, "run", "-n", "2"]);
        job.args(["sh", "-c", &format!("RCX_HOST_ID={identity} exec $0 none 0")]);
        let job = job.arg(program("misbehave")).finish().success();
        assert_eq!(
            job.stderr.matches("Between hosts rcx uses TCP").count(),
            warning.iter().count()
        );
        job.says(warning.unwrap_or_default());
    }
}
