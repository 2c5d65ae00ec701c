use std::ffi::OsString;
use std::process::Command;
use std::{env, fs};

use super::{added_up, build, cluster};
use crate::support::{Cluster, Finished, Run};

/// `RCX_TEST_TORCHRUN` names another version's.
fn torchrun(cluster: &Cluster, host: u32) -> Command {
    let program = env::var_os("RCX_TEST_TORCHRUN").unwrap_or(OsString::from("/usr/bin/torchrun"));
    let mut command = cluster.on(host, program);
    command.arg("--monitor_interval=0.1");
    // Debian's fails on its own defaults for these. No rank is local rank 9.
    command.args(["--redirects=9:1", "--tee=9:1"]);
    command
}

#[test]
fn ranks_of_two_hosts_meet_through_the_agents_store_under_stale_slurm_variables() {
    let cluster = cluster(2);
    let agents = [(1, 2), (2, 1)].map(|(host, ranks)| {
        let mut agent = torchrun(&cluster, host);
        agent.envs([("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "2")]);
        agent.env("SLURM_PROCID", (host - 1).to_string());
        agent.args([format!("--node_rank={}", host - 1), format!("--nproc_per_node={ranks}")]);
        agent.args(["--nnodes=2", "--master_addr=host1", "--no_python"]);
        agent.args(["sh", "-c", "./world rcx rcx && ./world rcx"]).start()
    });
    let [first, second] = agents.map(|agent| agent.finish().success());
    added_up(Finished { stdout: first.stdout + &second.stdout, ..second }, 3, 3);
}

#[test]
fn the_id_that_a_killed_attempt_left_in_the_store_is_passed_over() {
    // The first rank 0 is killed while it waits. The second comes later than rank 1.
    let script = r#"case $TORCHELASTIC_RESTART_COUNT$RANK in
        00) exec timeout -s KILL 1 ./world rcx ;;
        01) exec sleep 600 ;;
        10) sleep 0.3 ;;
    esac; exec ./world rcx"#;
    let cluster = cluster(1);
    let mut run = torchrun(&cluster, 1);
    run.args(["--nproc_per_node=2", "--max_restarts=1", "--no_python", "sh", "-c", script]);
    added_up(run.finish(), 2, 1);
}

#[test]
fn the_programs_own_pytorch_keeps_its_port_where_the_agent_hosts_no_store() {
    let script = "import ctypes, os, torch.distributed as dist
assert os.environ['TORCHELASTIC_USE_AGENT_STORE'] == 'False'
ctypes.CDLL('./before.so').add_up_ranks()
dist.init_process_group('gloo')
assert os.system('./world rcx') == 0
dist.barrier()
dist.destroy_process_group()";
    let cluster = cluster(1);
    build(&cluster.shared(), "before.so", Command::new("cc").args(["-shared", "-fPIC"]));
    fs::write(cluster.shared().join("train.py"), script).unwrap();
    let mut run = torchrun(&cluster, 1);
    run.env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1");
    added_up(run.args(["--standalone", "--nproc_per_node=2", "train.py"]).finish(), 2, 2);
}
