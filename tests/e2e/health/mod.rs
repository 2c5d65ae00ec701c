//! `rcx health` and `rcx run --preflight`.

mod cluster;
mod gpus;
mod screen;
mod terminal;

use std::fs;

use serde_json::Value;

use crate::support::{Cluster, Finished, Run, rcx, scratch};

/// What `--json` printed.
struct Report(Value);

impl Report {
    #[track_caller]
    fn of(run: Finished) -> Self {
        Self(serde_json::from_str(&run.stdout).unwrap())
    }

    fn list(&self, key: &str) -> &[Value] {
        self.0[key].as_array().unwrap()
    }

    /// `host2 disk` or `host2 GPU 1 ecc`, with the check.
    fn checks(&self) -> impl Iterator<Item = (String, &Value)> {
        self.list("hosts").iter().flat_map(|host| {
            host["checks"].as_array().unwrap().iter().map(|check| {
                let gpu = check["gpu"].as_u64().map_or(String::new(), |it| format!("GPU {it} "));
                (format!("{} {gpu}{}", text(&host["name"]), text(&check["check"])), check)
            })
        })
    }

    fn failed_checks(&self) -> Vec<String> {
        self.checks().filter(|(_, it)| it["status"] == "fail").map(|(title, _)| title).collect()
    }

    /// The worst check whose title ends so, as `status: value; reason`.
    #[track_caller]
    fn check(&self, title: &str) -> String {
        let found = self.checks().filter(|(it, _)| it.ends_with(title)).map(|(_, check)| check);
        let check = found.min_by_key(|it| it["status"] == "ok");
        let check = check.unwrap_or_else(|| panic!("no check {title:?} in {:#}", self.0));
        assert_eq!(check["status"] == "ok", check["remedy"].is_null());
        format!("{}: {}; {}", text(&check["status"]), text(&check["value"]), text(&check["reason"]))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

/// Frames between the two go to an address that nobody has, so nothing says that they are lost.
fn break_pair(cluster: &Cluster, first: u32, second: u32) {
    let entry = format!("10.77.0.{second} lladdr 02:77:00:00:01:01 dev eth0 nud permanent");
    cluster.sh(first, &format!("ip neigh replace {entry}"));
}

fn refuse_key(cluster: &Cluster, host: u32) {
    fs::write(cluster.home(host).join(".ssh/authorized_keys"), "").unwrap();
}

fn fill_disk(cluster: &Cluster, host: u32) {
    cluster
        .sh(host, "mount -t tmpfs -o size=1m full /var/tmp; head -c 1M /dev/zero >/var/tmp/junk");
}

#[test]
fn this_machine_gets_every_check_listed_and_a_list_that_runs() {
    let folder = scratch();
    let (list, page) = (folder.path().join("good"), folder.path().join("page.html"));
    let mut health = rcx();
    let run = health.args(["health", "--write-hosts"]).arg(&list).arg("--html").arg(&page).finish();
    let report = run.success().says("wrote 1 host to").stdout;
    let checks =
        ["reach", "clock", "load", "memory", "disk", "open-files", "compute", "memory-test"];
    assert_has(&report, &checks);
    assert_has(&report, &["allreduce: 1.0 MiB over 1 host", "verdict: the host is usable\n"]);
    assert!(!report.contains('\x1b'));
    rcx().args(["run", "-n", "1", "--hosts"]).arg(&list).arg("true").finish().success();

    let page = fs::read_to_string(page).unwrap();
    assert_has(&page, &["<!doctype html>", "verdict: the host is usable", "memory-test"]);
    assert!(["src=", "href=", "url(", "<script"].iter().all(|it| !page.contains(it)));
}

#[test]
fn a_path_that_cannot_be_written_is_refused_before_any_host_is_touched() {
    let folder = scratch();
    let touched = folder.path().join("touched");
    for (flag, path) in
        [("--html", folder.path().join("no/page")), ("--write-hosts", folder.path().into())]
    {
        let rsh = format!("--rsh=touch {} {{host}}", touched.display());
        let mut health = rcx();
        health.current_dir(&folder).args(["health", "--hosts=a", &rsh, flag]).arg(path);
        health.finish().exits(2).says(flag);
    }
    assert!(!touched.exists());
}

#[test]
fn the_list_is_left_alone_when_no_host_passes() {
    let folder = scratch();
    let list = folder.path().join("hosts");
    fs::write(&list, "a\nb\n").unwrap();
    let mut health = rcx();
    health.args(["health", "--rsh=false", "--hosts"]).arg(&list).arg("--write-hosts").arg(&list);
    let run = health.finish().exits(1).says("was not written, since no host passed");
    assert_has(&run.stdout, &["fail  a reach: not reached", "verdict: no host is usable"]);
    assert_eq!(fs::read_to_string(list).unwrap(), "a\nb\n");
}

#[test]
fn an_interface_that_is_not_there_fails_the_host_and_names_those_that_are() {
    let run = rcx().args(["health", "--json", "--iface", "nosuch0"]).finish().exits(1);
    assert_has(&Report::of(run).check("interface"), &["fail", "\"nosuch0\"; choose from", "lo"]);
}
