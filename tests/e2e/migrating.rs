//! Command lines and allocations of other launchers.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Run, rcx, scratch};

/// `rcx run`, with every host played by this machine.
fn run_in(folder: &Path) -> Command {
    let mut command = rcx();
    command.current_dir(folder).args(["run", "--rsh", "sh -c 'WHERE=$0 exec sh'"]);
    command
}

/// The host of each rank, and the rank's `$A`.
fn placed(command: &mut Command) -> String {
    let run = command.args(["sh", "-c", "echo $RCX_RANK $WHERE$A"]).finish().success();
    run.sorted_lines().iter().map(|line| &line[2..]).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_usual_flags_of_mpirun_mpiexec_and_torchrun_work() {
    let folder = scratch();
    fs::write(folder.path().join("machines"), "a slots=2\nb slots=2\n").unwrap();
    let cases = [
        ("-np 3 --hostfile machines --allow-run-as-root --bind-to none -x A=1", "a1 a1 b1"),
        ("-n 3 -machinefile machines --map-by node:OVERSUBSCRIBE", "a b a"),
        ("-H a,b --map-by ppr:1:node --mca btl self", "a b"),
        ("-H a:1 -host b:2", "a b b"),
        ("-f machines -ppn 1 -genv A -1", "a-1 b-1"),
        ("-hosts a,b -N 1 -env A=2 -wdir /", "a2 b2"),
        ("--hosts a,b --nnodes=1 --nproc_per_node=2 --standalone --max_restarts 1", "a a"),
    ];
    for (flags, expected) in cases {
        assert_eq!(placed(run_in(folder.path()).args(flags.split(' '))), expected, "{flags}");
    }
}

#[test]
fn a_flag_that_has_no_meaning_here_says_so() {
    let run = |flags: &str| rcx().arg("run").args(flags.split(' ')).finish();
    run("-n 1 --rdzv_backend c10d true").success().says("--rdzv_backend has no meaning in rcx");
    run("--rankfile r true").exits(2).says("--rankfile has no meaning in rcx");
    run("--map-by ppr:2:socket true").exits(2).says("Use slot, node or ppr:K:node");
    run("--nnodes 2 true").exits(2).says("name all hosts with --hosts");
    run("--nnodes 1:4 true").exits(2).says("--nnodes MIN:MAX has no meaning");
    run("--hostfile absent true").exits(2).says("cannot read the host list ./absent");
    run("--hostfile f -H a true").exits(2).says("cannot be combined with other hosts");
    run("-npp 2 true").exits(2).says("there is no flag -npp");
}

#[test]
fn a_module_runs_with_python_and_keeps_its_arguments() {
    let folder = scratch();
    fs::write(folder.path().join("job.py"), "import sys; print(*sys.argv[1:])").unwrap();
    let mut run = rcx();
    run.current_dir(folder.path()).args(["run", "-n", "1", "-m", "job", "-np", "2", "--tag"]);
    assert_eq!(run.finish().success().stdout, "-np 2 --tag\n");
}

#[test]
fn a_colon_starts_another_program_only_where_one_follows() {
    let run = |line: &str| rcx().arg("run").args(line.split(' ')).finish();
    assert_eq!(run("-n 1 echo a : -n 2 echo b").success().sorted_lines(), ["a", "b", "b"]);
    assert_eq!(run("-n 1 echo -d : -f 1").success().stdout, "-d : -f 1\n");
    assert_eq!(run("-n 1 -- echo a : -n 2 b").success().stdout, "a : -n 2 b\n");
    assert_eq!(run("-n 1 echo a : /bin/echo b").success().sorted_lines(), ["a", "b"]);
    assert_eq!(run("-n 1 echo -d : /etc/passwd").success().stdout, "-d : /etc/passwd\n");
    for line in ["-n 1 echo a : -n 2 -x A=1 echo", "-n 1 echo a : -H b -np 2 echo"] {
        run(line).exits(2).says("other flags go before the first program");
    }
}

#[test]
fn an_allocation_supplies_the_hosts() {
    let folder = scratch();
    fs::write(folder.path().join("nodes"), "a\na\nb\n").unwrap();
    let slurm = "SLURM_JOB_ID=1;SLURM_JOB_NODELIST=n[08-10];SLURM_TASKS_PER_NODE=1(x2),2";
    let cases = [
        ("PBS_NODEFILE=nodes", "a a b"),
        ("LSB_MCPU_HOSTS=a 1 b 2 ", "a b b"),
        ("LSB_HOSTS=a b", "a b"),
        (slurm, "n08 n09 n10 n10"),
    ];
    for (variables, expected) in cases {
        let mut run = run_in(folder.path());
        run.envs(variables.split(';').map(|it| it.split_once('=').unwrap()));
        assert_eq!(placed(&mut run), expected, "{variables}");
    }
}
