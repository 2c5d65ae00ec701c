//! Faults planted on namespace hosts, and hosts without any.

use super::*;

fn health(cluster: &Cluster, hosts: &str) -> std::process::Command {
    let mut command = cluster.rcx();
    command.args(["health", "--json", "--hosts", hosts]);
    command
}

fn slow_down(cluster: &Cluster, sender: u32, receivers: &str) {
    let filter = format!("protocol ip u32 match ip dst {receivers} flowid 1:1");
    cluster.sh(
        sender,
        &format!(
            "tc qdisc add dev eth0 root handle 1: htb
             tc class add dev eth0 parent 1: classid 1:1 htb rate 8mbit
             tc filter add dev eth0 parent 1: {filter}"
        ),
    );
}

/// `host4 host5`, with the link.
fn failed_links(report: &Report) -> impl Iterator<Item = (String, &Value)> {
    let failed = report.list("links").iter().filter(|link| link["status"] == "fail");
    failed.map(|link| (format!("{} {}", text(&link["from"]), text(&link["to"])), link))
}

#[test]
fn each_planted_fault_is_blamed_on_its_host_or_link_and_the_written_list_passes() {
    let cluster = Cluster::up(10);
    cluster.cut(2);
    refuse_key(&cluster, 3);
    break_pair(&cluster, 4, 5);
    slow_down(&cluster, 7, "10.77.0.6");
    // The switch's port for host8, and so SSH too, takes less than host8 sends to its peers.
    cluster.sh(0, "ip link set v8 mtu 1400; ip route add 10.77.0.8 dev eth0 mtu 1300");
    fill_disk(&cluster, 9);
    cluster.sh(10, "ip link set eth0 mtu 9000");

    let run = health(&cluster, "host[1-10]:2").args(["--write-hosts", "good"]).finish().exits(1);
    let report = Report::of(run);
    let failed = ["host2 reach", "host3 reach", "host8 links", "host9 disk"];
    assert_eq!(report.failed_checks(), failed, "{:#}", report.0);
    assert_has(&report.check("host2 reach"), &["no answer within 8s"]);
    assert_has(&report.check("host3 reach"), &["refused"]);
    assert_has(&report.check("host8 links"), &["small packets pass", "1448 bytes"]);
    assert_has(&report.check("host9 disk"), &["/var/tmp: 0 B free of 1.0 MiB; it is full"]);
    assert_eq!(report.check("host10 mtu"), "warn: 9000 on eth0; most have 1500");

    let (own, of_hosts): (Vec<_>, Vec<_>) =
        failed_links(&report).partition(|(_, link)| link["culprit"].is_null());
    assert_eq!(Vec::from_iter(own.iter().map(|(ends, _)| ends)), ["host4 host5", "host6 host7"]);
    assert_has(text(&own[0].1["reason"]), &["host4 cannot connect to host5"]);
    assert_has(text(&own[1].1["reason"]), &["host7 sends to host6 at"]);
    assert!(of_hosts.len() == 7 && of_hosts.iter().all(|(_, link)| link["culprit"] == "host8"));

    let list = fs::read_to_string(cluster.shared().join("good")).unwrap();
    let kept: Vec<&str> = list.lines().map(|it| it.strip_suffix(" slots=2").unwrap()).collect();
    let one_of = |pair: [&str; 2]| pair.iter().filter(|it| kept.contains(it)).count() == 1;
    assert!(kept.len() == 4 && one_of(["host4", "host5"]) && one_of(["host6", "host7"]), "{list}");
    health(&cluster, "./good").finish().success();
    cluster.wait_until_idle();
}

#[test]
fn a_host_that_sends_slowly_to_all_is_blamed_rather_than_its_links() {
    let cluster = Cluster::up(3);
    slow_down(&cluster, 1, "10.77.0.0/25");
    let report = Report::of(health(&cluster, "host[1-3]").finish().exits(1));
    assert_eq!(report.failed_checks(), ["host1 links"]);
    assert!(failed_links(&report).all(|(_, link)| link["culprit"] == "host1"));
    assert_has(text(&report.list("checks")[0]["value"]), &["over 2 hosts"]);
}

#[test]
fn sixteen_healthy_hosts_have_every_pair_tested() {
    let cluster = Cluster::up(16);
    let report = Report::of(health(&cluster, "host[1-16]").finish().success());
    assert_eq!((&report.0["version"], report.list("links").len()), (&1.into(), 120));
    for key in ["bytes_per_second", "bytes_per_second_back", "round_trip_seconds"] {
        assert!(report.list("links").iter().all(|link| link[key].as_f64().unwrap() > 0.0));
    }
    assert_has(text(&report.list("checks")[0]["value"]), &["over 16 hosts"]);
}

/// Few hosts are the harder case, since one lucky timing sets what is usual.
#[test]
fn twenty_runs_on_healthy_hosts_fail_nothing() {
    let cluster = Cluster::up(3);
    for run in 0..20 {
        health(&cluster, ["host[1-2]", "host[1-3]"][run % 2]).finish().success();
    }
}

#[test]
fn preflight_swaps_in_a_sound_spare_or_starts_nothing() {
    let cluster = Cluster::up(4);
    fill_disk(&cluster, 1);
    refuse_key(&cluster, 3);
    let run = |hosts: &str| {
        let report = "touch started; echo $RCX_RANK $(hostname)";
        cluster
            .rcx()
            .args(["run", "--preflight", "-n", "4", "--hosts", hosts, "sh", "-c", report])
            .finish()
    };
    run("host[1-3]:2").exits(125).says("host1 disk").says("too few spare hosts to replace host1");
    assert!(!cluster.shared().join("started").exists());

    let job =
        run("host[1-4]:2").success().says("host3 reach").says("host4 takes the place of host1");
    assert_eq!(job.sorted_lines(), ["0 host4", "1 host4", "2 host2", "3 host2"]);
    // Only two of host1's slots were to be used.
    run("host2:2,host1:8,host4:2").success().says("host4 takes the place of host1");
    run("host2:2,host1:8,host4:1").exits(125).says("too few spare hosts");

    let elastic = |nodes: &str| {
        let line = format!("run --preflight --nnodes {nodes} --hosts host[1-4]:1 hostname");
        cluster.rcx().args(line.split(' ')).finish()
    };
    assert_eq!(elastic("2:3").success().says("is left out").sorted_lines(), ["host2", "host4"]);
    elastic("3:4").exits(125).says("too few spare hosts");
}
