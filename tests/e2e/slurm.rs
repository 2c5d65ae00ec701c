//! Jobs inside an allocation of a real Slurm.

use crate::support::{Cluster, RCX, Run, program, wait_until};

#[test]
fn srun_starts_the_agents_and_jobs_end_as_they_do_elsewhere() {
    let sums = program("exact_sums");
    let cluster = Cluster::bare(2);
    let sums = cluster.share(&sums);
    cluster.slurm();
    let salloc = |flags: &[&str]| {
        let mut command = cluster.in_slurm("salloc");
        command.args(["-Q", "-N2", "--ntasks-per-node=2", RCX, "run"]).args(flags);
        command
    };

    // One node now has the binary and the other has not.
    let mut only_second = cluster.in_slurm("salloc");
    // A step on one node could not get the job's total of GPUs.
    only_second.args(["-Q", "-N2", "--gpus=8", RCX, "run", "--hosts=host2:1"]);
    let only_second = only_second.arg("hostname").finish().success();
    assert_eq!(only_second.stdout, "host2\n");
    for (request, expected) in [
        ("--ntasks-per-node=2 --gpus-per-task=1", ["0,1", "0,1"]),
        ("--ntasks=5 --gpus-per-task=1", ["0", "0,1,2,3"]),
    ] {
        let mut job = cluster.in_slurm("salloc");
        job.args(["-Q", "-N2"]).args(request.split(' ')).args([RCX, "run", "--per-host=1"]);
        let job = job.args(["--gpus=none", "printenv", "CUDA_VISIBLE_DEVICES"]).finish().success();
        assert_eq!(job.sorted_lines(), expected, "{request}");
    }
    let run = salloc(&[&sums, "1000"]).finish().success();
    assert_eq!(run.stdout.matches(" of 4\n").count(), 4, "{}", run.stdout);
    salloc(&["sh", "-c", "[ $RCX_RANK = 3 ] && exit 9; exec sleep 600"])
        .finish()
        .exits(9)
        .says("rank 3 on host2");

    // The head's arguments for the hosts are the addresses at which it listens.
    let line =
        "tr '\\0' '\\n' </proc/$(ps -o ppid= $(ps -o ppid= $PPID) | tr -d ' ')/cmdline | grep :";
    let called = salloc(&["--hosts=host2:1", "--iface=eth0", "sh", "-c", line]).finish().success();
    assert!(called.stdout.starts_with("10.77.") && called.stdout.lines().count() == 1);

    // A firewall forgets the connection, and a second step resumes it.
    let line = "echo up; until [ -e go ]; do sleep 0.02; done; echo done";
    let resumed = salloc(&["--hosts=host2:1", "--host-timeout=4s", "sh", "-c", line]).start();
    resumed.wait_for("up", 1);
    let port = "$(ss -Htnp state established | sed -En '/\"rcx\"/s/^ *([0-9]+ +){2}[^ ]*:([0-9]+) .*/\\2/p')";
    cluster.sh(2, &format!("ip rule add blackhole ipproto tcp sport {port}; touch go"));
    assert_eq!(resumed.finish().success().stdout, "up\ndone\n");

    let checkpoint = "trap 'trap : TERM; echo saved; exit' TERM; echo job $SLURM_JOB_ID; while :; do sleep 1; done";
    let cancelled = salloc(&["sh", "-c", checkpoint]).start();
    cancelled.wait_for("job ", 4);
    let id = cancelled.stdout().split_whitespace().nth(1).unwrap().to_owned();
    cluster.in_slurm("scancel").arg(id).finish().success();
    let cancelled = cancelled.finish().exits(143);
    assert!(!cancelled.stderr.contains("lost host"), "{}", cancelled.stderr);
    assert_eq!(cancelled.stdout.matches("saved").count(), 4, "{}", cancelled.stderr);

    let is_of_a_job =
        |line: &String| ["/rcx ", "sleep", "srun", "guardian"].iter().any(|it| line.contains(it));
    wait_until("no process of a job is left", || !cluster.processes().iter().any(is_of_a_job));
    assert!(cluster.ssh_clients(1).is_empty() && cluster.ssh_clients(2).is_empty());
}
