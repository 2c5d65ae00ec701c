use std::fs;

use super::mpi::with_mpi;
use super::{added_up, build, cluster};
use crate::support::Run;

/// One test, because Slurm is slow to start.
#[test]
fn ranks_meet_under_srun_and_a_batch_script_is_one_rank() {
    let cluster = cluster(2);
    build(&cluster.shared(), "both", &mut with_mpi("mpicc.mpich"));
    cluster.slurm();
    let srun = |plugin: &str, line: &str| {
        let mut srun = cluster.in_slurm("srun");
        // The plug-in makes a folder on each host, and the hosts share /tmp.
        srun.env("SLURM_PMIX_TMPDIR", "/var/tmp");
        srun.args(["-N2", "-n3", "--mpi", plugin, "sh", "-c", &format!("HOME=$PWD; {line}")])
            .finish()
    };
    // Each host has a home of its own.
    let apart = cluster.in_slurm("srun").args(["-N2", "-n3", "./world", "rcx"]).finish().exits(3);
    let apart = apart.says("host2 does not share ~/.rcx-key with rank 0 on host1");
    apart.says("SLURM_PROCID=0 and SLURM_STEP_NUM_TASKS=3 cannot find the other ranks: rank");
    let homeless = "[ $SLURM_PROCID = 1 ] && HOME=/nowhere; ./world rcx";
    srun("none", homeless).exits(3).says("cannot use /nowhere/.rcx-key").says("rank 1 does not");
    assert_eq!(cluster.sh(1, "stat -c %a ~/.rcx-key*"), "600\n");
    added_up(srun("none", "HOME=/nowhere RCX_JOB_SECRET=text ./world rcx"), 3, 1);
    added_up(srun("none", "./world rcx rcx && ./world rcx"), 3, 3);
    added_up(srun("pmix", "./world rcx rcx"), 3, 2);
    cluster.sh(0, "chmod 644 .rcx-key");
    srun("none", "./world rcx").exits(3).says("it is not yours alone");
    cluster.sh(0, "rm .rcx-key");
    added_up(srun("pmi2", "./world rcx"), 3, 1);
    added_up(srun("none", "RANK=$SLURM_PROCID WORLD_SIZE=3 ./world rcx; exit"), 3, 1);

    let mut with_mpich = cluster.in_slurm("srun");
    with_mpich.args("-N1 -n2 --mpi=pmi2 ./both rcx init mpi rcx finalize".split(' '));
    added_up(with_mpich.finish(), 2, 3);

    let mut nested = cluster.in_slurm("srun");
    nested.args(["-n1", "--mpi=pmix", "mpiexec.mpich", "-launcher", "fork", "-n", "2"]);
    added_up(nested.args(["./world", "rcx"]).finish(), 2, 1);

    let mut batch = cluster.in_slurm("sbatch");
    batch.args(["-N2", "-n3", "-o", "log", "--wrap", "./world rcx; touch done"]).finish().success();
    crate::support::wait_until("the script ends", || cluster.shared().join("done").exists());
    assert_eq!(fs::read_to_string(cluster.shared().join("log")).unwrap(), "rank 0 of 1: 0\n");
}
