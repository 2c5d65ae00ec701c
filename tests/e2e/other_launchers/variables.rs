//! Ranks that are started by hand, with a launcher's variables.

use std::process::Command;

use super::{added_up, cluster, command};
use crate::support::{Cluster, Finished, Run, program};

fn rank(cluster: &Cluster, host: u32, rank: u32) -> Command {
    let mut command = cluster.on(host, "./world");
    command.arg("rcx").env("RANK", rank.to_string());
    command.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "host1"), ("MASTER_PORT", "29500")]);
    command
}

fn with(variables: &str) -> Finished {
    command("env").args(variables.split_whitespace()).arg(program("world")).arg("rcx").finish()
}

#[test]
fn only_ranks_with_the_jobs_secret_get_the_id() {
    let cluster = cluster(2);
    let first = rank(&cluster, 1, 0).env("RCX_JOB_SECRET", "right").start();
    crate::support::wait_until("rank 0 listens", || cluster.sh(1, "ss -Hltnp").contains(":2"));

    let mut outsider = rank(&cluster, 2, 1);
    outsider.envs([("RCX_JOB_SECRET", "wrong"), ("RCX_STALL_TIMEOUT", "300ms")]);
    outsider.finish().exits(3).says("it waited 300ms for rank 0 (expected on host1");
    let twin = rank(&cluster, 1, 0).env("RCX_JOB_SECRET", "right").finish();
    twin.exits(3).says("give each job its own MASTER_PORT");

    let second = rank(&cluster, 2, 1).env("RCX_JOB_SECRET", "right").finish().success();
    let first = first.finish();
    added_up(Finished { stdout: second.stdout + &first.stdout, ..first }, 2, 1);
}

#[test]
fn rank_0_names_the_rank_that_never_came() {
    let cluster = cluster(1);
    let run = rank(&cluster, 1, 0).env("RCX_STALL_TIMEOUT", "200ms").finish();
    run.exits(3).says("waited 200ms for rank 1");
    let run = rank(&cluster, 1, 0).env("TORCHELASTIC_USE_AGENT_STORE", "True").finish();
    run.exits(3).says("cannot use torchrun's store at port 29500 of host1");
}

#[test]
fn a_rank_of_several_that_has_no_channel_never_runs_alone() {
    for (variables, advice) in [
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not both set"),
        ("RANK=2 WORLD_SIZE=2", "set it to a number below WORLD_SIZE, which is 2"),
        ("RANK=0 WORLD_SIZE=many", "WORLD_SIZE is \"many\""),
        ("RCX_RANK=0 RCX_SIZE=2", "RCX_AGENT is not set"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "PMIX_NAMESPACE is not set"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=job RCX_PMIX_LIBRARY=/absent", "cannot load libpmix"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_FD is not set"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=1", "does not lead to mpiexec"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=99", "does not lead to mpiexec"),
        ("PMI_ID=0 PMI_PORT=localhost:1", "without -pmi-port"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "does not know this launcher"),
    ] {
        assert_eq!(with(variables).exits(3).says(advice).stdout, "");
    }
}

#[test]
fn a_process_that_is_no_rank_of_several_runs_alone() {
    for variables in [
        "",
        "RANK=0 WORLD_SIZE=1",
        "WORLD_SIZE=8",
        "SLURM_PROCID=0 SLURM_NTASKS=8",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=4294967290",
    ] {
        added_up(with(variables), 1, 1);
    }
}

#[test]
fn with_an_interface_rank_0_listens_there_and_where_its_name_leads() {
    let cluster = cluster(2);
    for host in [1, 2] {
        cluster.sh(
            host,
            &format!(
                "ip link add link eth0 name fast type macvlan mode bridge
                 ip address add 10.78.0.{host}/24 dev fast; ip link set fast up"
            ),
        );
    }
    for (interface, expected) in [("eth0", "10.77.0.1\n"), ("fast", "10.77.0.1\n10.78.0.1\n")] {
        let start = |host| rank(&cluster, host, host - 1).env("RCX_IFACE", interface).start();
        let first = start(1);
        let line = "ss -Hltn 'sport >= 20000 and sport < 27000' | awk '{ print $4 }'";
        let listeners = || cluster.sh(1, &format!("{line} | sed 's/:[0-9]*$//' | sort"));
        crate::support::wait_until("rank 0 listens only there", || listeners() == expected);
        let (second, first) = (start(2).finish().success(), first.finish());
        added_up(Finished { stdout: second.stdout + &first.stdout, ..first }, 2, 1);
    }
}
