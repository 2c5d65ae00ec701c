//! Command lines and allocations of other launchers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Cluster, Run, rcx, scratch};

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
    fs::write(folder.path().join("hydra"), "a:2 binding=user:0,1+2\nb:1 binding=user:3,4").unwrap();
    let cases = [
        ("-np 3 --hostfile machines --allow-run-as-root --bind-to none -x A=1", "a1 a1 b1"),
        ("-n 3 -machinefile machines --map-by node:OVERSUBSCRIBE", "a b a"),
        ("-H a,b --map-by ppr:1:node --mca btl self", "a b"),
        ("-H a,b -N 2 --mca rmaps_base_mapping_policy node -mca routed direct", "a b a b"),
        ("-H a:1 --mca mca_base_env_list B=1;A=3", "a3"),
        ("-f hydra", "a a b"),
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
    run("--nnodes 1:4 true").success();
    run("--nnodes 1:4 -n 2 true").exits(2).says("Give --per-host in place of -n");
    run("--nnodes 4:1 true").exits(2).says("like 2:4");
    run("--hostfile absent true").exits(2).says("cannot read the host list ./absent");
    run("--hostfile f -H a true").exits(2).says("cannot be combined with other hosts");
    run("--mca rmaps seq true").exits(2).says("--mca rmaps has no meaning in rcx");
    run("--mca orte_abort_on_non_zero_status 0 true").exits(2).says("steers mpirun itself");
    run("-launcher fork true").exits(2).says("Use --hosts and --rsh");
    run("-outfile-pattern out true").exits(2).says("Use --log-dir");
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
    for line in ["-n 1 echo a : -n 2 --tag echo", "-n 1 echo a : --wdir b -np 2 echo"] {
        run(line).exits(2).says("other flags go before the first program");
    }
}

#[test]
fn an_allocation_supplies_the_hosts() {
    let folder = scratch();
    fs::write(folder.path().join("nodes"), "a\na\nb\n").unwrap();
    let queues = "a 1 x.q@a UNDEFINED\nb 1 x.q@b 0,0:0,1\na 1 y.q@a <NULL>\n";
    fs::write(folder.path().join("queues"), queues).unwrap();
    let slurm = "SLURM_JOB_ID=1;SLURM_JOB_NODELIST=n[08-10];SLURM_TASKS_PER_NODE=1(x2),2";
    let cases = [
        ("PBS_NODEFILE=nodes", "a a b"),
        ("LSB_MCPU_HOSTS=a 1 b 2 ", "a b b"),
        ("PE_HOSTFILE=queues", "a a b"),
        ("LSB_HOSTS=a b", "a b"),
        (slurm, "n08 n09 n10 n10"),
    ];
    for (variables, expected) in cases {
        let mut run = run_in(folder.path());
        run.envs(variables.split(';').map(|it| it.split_once('=').unwrap()));
        assert_eq!(placed(&mut run), expected, "{variables}");
    }
}

/// Writes a script, and returns a `PATH` that starts with its folder.
fn stand_in(folder: &Path, name: &str, body: &str) -> String {
    fs::write(folder.join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    format!("{}:/usr/bin:/bin", folder.display())
}

#[test]
fn mpiruns_ssh_arguments_reach_ssh_and_its_prefix_the_ranks() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p", "12345"]);
    cluster.sh(0, "echo 'HostKeyAlias host1' >>~/.ssh/config");
    let mut run = cluster.rcx();
    run.args(["run", "-H", "head:1,host1:1", "-mca", "plm_rsh_args", "-p 12345"]);
    run.args([
        "--prefix",
        "/mpi",
        "-x",
        "PATH",
        "sh",
        "-c",
        "echo $RANK ${PATH%%:*} ${SSH_CONNECTION##* }",
    ]);
    let run = run.env_remove("SSH_CONNECTION").finish().success();
    assert_eq!(run.sorted_lines(), ["0 /mpi/bin", "1 /mpi/bin 12345"]);
}

#[test]
fn lsf_and_grid_engine_start_the_agents_inside_their_jobs() {
    let folder = scratch();
    fs::write(folder.path().join("queues"), "localhost 1 q UNDEFINED\nb 1 q UNDEFINED\n").unwrap();
    for (name, value, command, expected) in [
        ("LSB_HOSTS", "localhost b", "blaunch", " b-sh"),
        ("PE_HOSTFILE", "queues", "qrsh", " -inherit-b-sh"),
    ] {
        let path = stand_in(folder.path(), command, "IFS=-; WHERE=\"$*\" exec sh");
        let mut run = rcx();
        run.current_dir(&folder).env("PATH", path).env(name, value).arg("run");
        run.args(["sh", "-c", "echo \"$RCX_RANK $WHERE\""]);
        assert_eq!(run.finish().success().sorted_lines(), ["0 ", &format!("1{expected}")]);
        run.envs([("PATH", "/nowhere"), ("SGE_ROOT", "/nowhere"), ("ARC", "lx")]);
        run.finish().exits(2).says(&format!("{command} is not on the"));
    }
}

#[test]
fn grid_engines_qrsh_is_found_off_the_path_and_not_needed_without_its_variables() {
    let cluster = Cluster::up(1);
    let platform = cluster.shared().join("bin/lx");
    fs::create_dir_all(&platform).unwrap();
    fs::write(platform.join("qrsh"), "#!/bin/sh\nBY=qrsh exec sh\n").unwrap();
    cluster.sh(0, "chmod +x bin/lx/qrsh; echo host1 1 q UNDEFINED >queues");
    let mut run = cluster.rcx();
    run.env("PE_HOSTFILE", "queues").env("SGE_ROOT", cluster.shared()).env_remove("ARC");
    run.args(["run", "sh", "-c", "echo ${BY:-$(hostname)}"]);
    assert_eq!(run.finish().success().stdout, "host1\n");
    assert_eq!(run.env("ARC", "lx").finish().success().stdout, "qrsh\n");
}

#[test]
fn under_pbs_an_agent_joins_the_job_and_takes_its_hosts_gpus() {
    let cluster = Cluster::up(1);
    let attach = "[ $2 = 7.pbs ] || { echo no such job >&2; exit 1; }; echo $4 >/var/tmp/session";
    let path = stand_in(&cluster.shared(), "pbs_attach", attach);
    cluster.sh(
        0,
        "printf '%s\\n' head.lab host1 host1 >/var/tmp/7.pbs
         sed 's/ head$/& head.lab/' /etc/hosts >~/hosts; mount --bind ~/hosts /etc/hosts",
    );
    cluster.sh(1, "printf CUDA_VISIBLE_DEVICES=6,7 >/var/tmp/7.pbs.env");
    let run = |job: &str| {
        let mut run = cluster.rcx();
        run.envs([("PATH", &*path), ("PBS_JOBID", job), ("PBS_NODEFILE", "/var/tmp/7.pbs")]);
        run.envs([("CUDA_VISIBLE_DEVICES", "4,5"), ("NCPUS", "9999"), ("OMP_NUM_THREADS", "9999")]);
        let line = "[ $OMP_NUM_THREADS -lt 9999 ] && echo $RANK $CUDA_VISIBLE_DEVICES \
                    $(grep -sxc $(ps -o sid= $$) /var/tmp/session)";
        run.args(["run", "--gpus", "none", "sh", "-c", line]).finish()
    };
    assert_eq!(run("7.pbs").success().sorted_lines(), ["0 4,5", "1 6,7 1", "2 6,7 1"]);
    run("8.pbs").exits(125).says("cannot join PBS job 8.pbs on host1: no such job");
    cluster.sh(0, "find . -name pbs_attach -delete");
    run("7.pbs").exits(125).says("on host1: pbs_attach is not on the PATH");
}

#[test]
fn a_host_without_the_active_python_environment_runs_no_other_python() {
    let cluster = Cluster::up(2);
    cluster.sh(0, "/usr/bin/python3 -m venv --without-pip env; echo 'print(1)' >train.py");
    cluster.sh(2, "mount -t tmpfs empty env");
    let run = |hosts: &str, command: &[&str]| {
        let mut run = cluster.rcx();
        run.env("PATH", format!("{}/env/bin:/usr/bin:/bin", cluster.shared().display()));
        run.args(["run", "-H", hosts]).args(command).finish()
    };
    assert_eq!(run("host1:1", &["train.py"]).success().stdout, "1\n");
    for command in [&["train.py"][..], &["python3", "train.py"]] {
        let refused = run("host1:1,host2:1", command).exits(127).says("on host2: it lacks /tmp/");
        assert_eq!(refused.stdout, "");
    }
    run("host2:1", &["sh", "-c", "python3 train.py"]).exits(127).says("active Python environment");
    assert_eq!(run("host2:1", &["hostname"]).success().stderr, "");
}
