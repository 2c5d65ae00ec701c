//! Faults planted in a fake cluster, and whom the verdict blames for each.

use std::time::Duration;

use super::fake::{FakeCluster, FakeHost, SPEED};
use crate::protocol::readings::Fault;
use crate::tools::health::report::text;
use crate::tools::health::verdict::{Disposition, Status, Verdict};

/// `fail h3 disk`
fn problems(verdict: &Verdict) -> Vec<String> {
    text::problems(verdict)
        .iter()
        .map(|it| format!("{} {}", it.finding.status, it.subject))
        .collect()
}

fn with_disposition(verdict: &Verdict, disposition: Disposition) -> Vec<usize> {
    (0..verdict.hosts.len())
        .filter(|&host| verdict.hosts[host].disposition == disposition)
        .collect()
}

#[test]
fn one_bad_measurement_or_one_failed_call_blames_nothing() {
    for seed in 0..60 {
        let hosts = 1 + seed as usize % 12;
        let mut cluster = FakeCluster { is_noisy: true, ..FakeCluster::of(hosts) };
        cluster.machines.iter_mut().for_each(|it| it.clock_ahead = Duration::ZERO);
        let (_, verdict) = cluster.check(seed);
        assert_eq!(problems(&verdict), [""; 0], "seed {seed}");
        assert_eq!((verdict.links.len(), cluster.ranks.len()), (hosts * (hosts - 1) / 2, hosts));
    }
}

#[test]
fn each_oddity_of_a_host_is_its_own_problem() {
    type Change = fn(&mut FakeHost);
    let cases: [(&str, Change); 24] = [
        ("warn h2 kernel", |it| it.info.kernel = "5.15".into()),
        ("warn h2 clock", |it| it.clock_ahead = Duration::ZERO),
        ("warn h2 load", |it| it.info.load = 30.0),
        ("warn h2 memory", |it| it.info.memory.free = 1 << 30),
        ("fail h2 memory", |it| it.info.memory.free = 1 << 20),
        ("fail h2 disk", |it| it.info.disks[0].room = None),
        ("fail h2 disk", |it| it.info.disks[0].is_out_of_inodes = true),
        ("warn h2 open-files", |it| it.info.open_files = 1024),
        ("warn h2 locked-memory", |it| it.info.locked_memory = Some(8 << 20)),
        ("warn h2 interface", |it| it.info.interfaces[0].megabits_per_second = Some(1000)),
        ("warn h2 interface", |it| it.info.interfaces[0].errors = 500),
        ("warn h2 mtu", |it| it.info.interfaces[0].mtu = Some(9000)),
        ("warn h2 infiniband", |it| it.info.ports[0].gigabits_per_second = 100),
        ("warn h2 rdma", |it| it.rail_speed /= 5.0),
        ("fail h2 rdma", |it| it.rail_speed = 0.0),
        ("fail h2 infiniband", |it| it.info.ports[0].state = "DOWN".into()),
        ("warn h2 compute", |it| it.stress.operations_per_second /= 4.0),
        ("fail h2 compute", |it| it.stress.wrong_cpus = vec![7]),
        ("warn h2 memory-test", |it| it.stress.bytes_per_second /= 4.0),
        ("fail h2 memory-test", |it| it.stress.wrong_bytes = 1),
        ("fail h2 gpus", |it| it.gpus = 1),
        ("warn h2 gpus", |it| it.gpus = 3),
        ("warn h2 driver", |it| it.driver = "550"),
        ("warn h2 GPU 0 copies, warn h2 GPU 1 copies", |it| it.copy_speed /= 4.0),
    ];
    for (seed, (expected, change)) in (0..).zip(cases) {
        let mut cluster = FakeCluster::of(4);
        change(&mut cluster.machines[2]);
        assert_eq!(problems(&cluster.check(seed).1).join(", "), expected);
        assert_eq!(cluster.ranks.contains(&2), expected.starts_with("warn"), "{expected}");
    }
}

#[test]
fn two_hosts_that_differ_are_told_so_without_a_culprit() {
    let mut cluster = FakeCluster::of(2);
    cluster.machines.iter_mut().for_each(|it| it.clock_ahead = Duration::ZERO);
    cluster.machines[0].driver = "550";
    assert_eq!(problems(&cluster.check(0).1), ["warn driver"]);
}

#[test]
fn a_host_is_blamed_for_its_links_only_if_they_are_bad_with_nearly_all_peers() {
    for (hosts, seed) in (3..12).zip(0..) {
        for (expected, speed) in
            [("fail", None), ("fail", Some(SPEED / 50.0)), ("warn", Some(SPEED / 5.0))]
        {
            for (peers, subject) in [(1, "link h0 - h1"), (hosts - 1, "h0 links")] {
                let mut cluster = FakeCluster::of(hosts);
                for peer in 1..=peers {
                    match speed {
                        Some(speed) => {
                            cluster.speeds.extend([((0, peer), speed), ((peer, 0), speed)])
                        }
                        None => cluster.break_pair(peer, 0),
                    }
                }
                assert_eq!(problems(&cluster.check(seed).1), [format!("{expected} {subject}")]);
            }
        }
    }
}

#[test]
fn two_crawling_hosts_do_not_set_what_is_usual_but_slower_links_between_racks_do() {
    let problems_where = |is_slow: fn(usize, usize) -> bool| {
        let mut cluster = FakeCluster::of(6);
        let pairs = (0..6).flat_map(|a| (0..6).map(move |b| (a, b)));
        cluster.speeds.extend(pairs.filter(|&(a, b)| is_slow(a, b)).map(|it| (it, SPEED / 20.0)));
        problems(&cluster.check(0).1)
    };
    assert_eq!(problems_where(|a, b| a.max(b) >= 4), ["fail h4 links", "fail h5 links"]);
    assert_eq!(problems_where(|a, b| a / 2 != b / 2), [""; 0]);
}

#[test]
fn a_firewall_between_all_hosts_or_two_halves_blames_no_host() {
    for (is_cut, usable) in
        [((|_, _| true) as fn(usize, usize) -> bool, 1), (|a, b| a < 5 && b >= 5, 5)]
    {
        let mut cluster = FakeCluster::of(9);
        let pairs = (0..9).flat_map(|a| (a + 1..9).map(move |b| (a, b)));
        pairs.filter(|&(a, b)| is_cut(a, b)).for_each(|(a, b)| cluster.break_pair(a, b));
        let (_, verdict) = cluster.check(0);
        assert_eq!(with_disposition(&verdict, Disposition::Failed), [0; 0]);
        assert_eq!(verdict.usable(), Vec::from_iter(0..usable));
    }
}

#[test]
fn links_that_are_all_far_below_their_interfaces_are_slow_too() {
    let mut cluster = FakeCluster::of(2);
    cluster.machines.iter_mut().for_each(|it| it.clock_ahead = Duration::ZERO);
    cluster.speeds.extend([((0, 1), 1e6), ((1, 0), 1e6)]);
    let (_, verdict) = cluster.check(0);
    assert_eq!(problems(&verdict), ["warn link h0 - h1"]);
    assert!(verdict.links[0].finding.reason.ends_with("their interfaces do 10 Gb/s"));
}

#[test]
fn the_usable_hosts_are_the_most_that_avoid_every_failed_link() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (hosts, odds) = (random.usize(2..10), random.u8(2..8));
        let mut cluster = FakeCluster::of(hosts);
        let pairs = (0..hosts).flat_map(|a| (0..a).map(move |b| (a, b)));
        let broken: Vec<(usize, usize)> = pairs.filter(|_| random.u8(..odds) == 0).collect();
        cluster.faults.extend(broken.iter().map(|&pair| (pair, Fault::Corrupted)));
        let (_, verdict) = cluster.check(seed);

        let mask = |hosts: &[usize]| hosts.iter().map(|host| 1_u32 << host).sum::<u32>();
        let failed = mask(&with_disposition(&verdict, Disposition::Failed));
        let works = |set: &u32| {
            set & failed == 0 && broken.iter().all(|(a, b)| set >> a & set >> b & 1 == 0)
        };
        let most = (0..1 << hosts).filter(works).map(u32::count_ones).max();
        let usable = mask(&verdict.usable());
        assert!(works(&usable) && Some(usable.count_ones()) == most, "seed {seed}");
        assert_eq!(Vec::from_iter(cluster.ranks), verdict.usable());
    }
}

#[test]
fn of_two_hosts_with_a_broken_link_the_one_with_a_warning_goes() {
    let mut cluster = FakeCluster::of(4);
    cluster.break_pair(0, 1);
    cluster.machines[0].info.open_files = 1024;
    assert_eq!(with_disposition(&cluster.check(0).1, Disposition::Avoided), [0]);
}

#[test]
fn a_host_that_dies_at_any_moment_is_the_only_one_blamed() {
    for seed in 0..120 {
        let mut cluster = FakeCluster::of(5);
        cluster.machines[1].results = seed as usize % 17;
        let (measurements, verdict) = cluster.check(seed);
        let mut problems = problems(&verdict);
        // If it dies during the allreduce, that fails too.
        problems.retain(|it| {
            it != "fail allreduce" || measurements.allreduce.as_ref().unwrap().hosts.len() < 5
        });
        assert_eq!(problems, ["fail h1 reach"], "seed {seed}");
    }
}

#[test]
fn a_wrong_allreduce_fails_hosts_that_passed_one_by_one() {
    let (measurements, verdict) =
        FakeCluster { breaks_allreduce: true, ..FakeCluster::of(3) }.check(0);
    assert_eq!(verdict.status(), Status::Fail);
    assert_eq!(text::sentence(&measurements, &verdict), "the allreduce failed");
}

#[test]
fn a_large_cluster_is_sampled_and_a_cut_off_host_still_found() {
    let mut cluster = FakeCluster::of(300);
    (0..300).filter(|&it| it != 77).for_each(|peer| cluster.break_pair(peer, 77));
    let (measurements, verdict) = cluster.check(0);
    assert!(measurements.is_sampled && verdict.links.len() <= 300 * 8);
    assert_eq!(problems(&verdict), ["fail h77 links"]);

    let mut cluster = FakeCluster::of(200);
    (0..200).for_each(|a| (0..a).for_each(|b| cluster.break_pair(a, b)));
    let (_, verdict) = cluster.check(0);
    let is_usable = |&host: &usize| verdict.hosts[host].disposition == Disposition::Usable;
    assert!(verdict.links.iter().all(|link| !link.ends.iter().all(is_usable)));
}
