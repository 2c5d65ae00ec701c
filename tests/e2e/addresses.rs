//! The addresses and interfaces that ranks and their libraries are given.

use std::fs;

use crate::support::{Cluster, Run, program};

/// Gives the host an interface that leads nowhere and comes before eth0, and makes its own name
/// resolve to loopback.
pub fn add_dead_end(cluster: &Cluster, host: u32) {
    cluster.sh(
        host,
        &format!(
            "ip link add dead0 index 1000 type veth peer name dead1 index 1001
             ip link set eth0 down; ip link set eth0 name port0
             ip link add eth0 index 1002 address 02:77:00:00:00:0{host} type bridge
             ip address flush port0; ip link set port0 master eth0 up
             ip address add 192.0.2.{host}/24 dev dead0; ip address add 10.77.0.{host}/24 dev eth0
             for link in dead0 dead1 eth0; do ip link set $link up; done
             sed 's/.* host{host}$/127.0.1.1 host{host}/' /etc/hosts >~/hosts
             mount --bind ~/hosts /etc/hosts"
        ),
    );
}

#[test]
fn gloo_runs_where_a_hosts_name_is_loopback() {
    let cluster = Cluster::up(2);
    [1, 2].into_iter().for_each(|host| add_dead_end(&cluster, host));
    let script = "import torch, torch.distributed as dist\n\
                  dist.init_process_group('gloo')\n\
                  value = torch.ones(1)\n\
                  dist.all_reduce(value)\n\
                  print(int(value))\n\
                  dist.destroy_process_group()";
    let mut run = cluster.rcx();
    run.args(["run", "-H", "host1:1,host2:1", "/usr/bin/python3", "-c", script]);
    assert_eq!(run.finish().success().stdout, "2\n2\n");
}

#[test]
fn other_libraries_are_told_the_interface_unless_the_user_has_chosen() {
    let cluster = Cluster::up(2);
    add_dead_end(&cluster, 2);
    let run = |flags: &str| {
        let mut run = cluster.rcx();
        run.args(["run", "-H", "host1:1,host2:1"]).args(flags.split_whitespace());
        let line = "echo $GLOO_SOCKET_IFNAME,$NCCL_SOCKET_IFNAME,$OMPI_MCA_btl_tcp_if_include";
        run.args(["sh", "-c", &format!("echo $RANK $({line})")]).finish()
    };
    assert_eq!(run("").success().sorted_lines(), ["0 eth0,,", "1 eth0,=eth0,eth0"]);
    let given = run("--iface eth0 -x GLOO_SOCKET_IFNAME=mine").success();
    assert_eq!(given.sorted_lines(), ["0 mine,=eth0,eth0", "1 mine,=eth0,eth0"]);

    // Open MPI would refuse the script's setting beside rcx's.
    let script = "echo $RANK ${OMPI_MCA_btl_tcp_if_include:-unset}";
    fs::create_dir(cluster.shared().join("bin")).unwrap();
    let wrapper = format!(". \"$(dirname $0)/site\"\n{script}");
    fs::write(cluster.shared().join("bin/wrapper"), wrapper).unwrap();
    for (site, expected) in [("", "1 eth0"), ("export OMPI_MCA_btl_tcp_if_exclude=lo", "1 unset")] {
        fs::write(cluster.shared().join("bin/site"), site).unwrap();
        for command in [["--", "bin/wrapper"], ["-c", &format!("{site}\n{script}")]] {
            let job =
                cluster.rcx().args(["run", "-H", "host1:1,host2:1", "sh"]).args(command).finish();
            assert_eq!(job.success().sorted_lines(), ["0 unset", expected]);
        }
    }

    fs::write(cluster.home(2).join(".nccl.conf"), "NCCL_SOCKET_IFNAME=mine").unwrap();
    cluster
        .sh(2, "mkdir ~/.openmpi; echo 'btl_tcp_if_exclude = dead0' >~/.openmpi/mca-params.conf");
    assert_eq!(run("").success().sorted_lines(), ["0 eth0,,", "1 eth0,,"]);
    run("--iface lo")
        .exits(125)
        .says("host2 cannot reach host1, which has no address but loopback");
}

#[test]
fn each_host_gets_the_address_at_which_it_reaches_rank_0() {
    let cluster = Cluster::up(3);
    cluster.sh(1, "ip address add 10.78.0.1/24 dev eth0");
    cluster.sh(2, "ip address add 10.78.0.2/24 dev eth0; ip route add unreachable 10.77.0.1");
    let mut run = cluster.rcx();
    run.args(["run", "-H", "host[1-3]:1", "sh", "-c", "echo $RANK $MASTER_ADDR"]);
    assert_eq!(
        run.finish().success().sorted_lines(),
        ["0 10.77.0.1", "1 10.78.0.1", "2 10.77.0.1"]
    );
}

#[test]
fn with_an_interface_nothing_listens_elsewhere() {
    let cluster = Cluster::up(1);
    let misbehave = cluster.share(&program("misbehave"));
    let sums = cluster.share(&program("exact_sums"));
    for (interface, address) in [("lo", "127.0.0.1"), ("eth0", "10.77.0.1")] {
        let run = |line: &str| {
            let mut run = cluster.rcx();
            run.args(["run", "-H", "host1:2", "--iface", interface, "sh", "-c"]);
            run.arg(format!("RCX_HOST_ID=$RANK exec {line}")).start()
        };
        run(&format!("{sums} 10")).finish().success();
        let job = run(&format!("{misbehave} hang 0"));
        job.wait_for("ready", 2);
        let listeners = cluster.sh(1, "ss -Hltn 'sport != 22' | awk '{ print $4 }' | cut -d: -f1");
        assert_eq!(listeners, format!("{address}\n").repeat(3));
        job.signal(nix::sys::signal::SIGTERM);
        job.finish().exits(143);
    }
}
