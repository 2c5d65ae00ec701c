use std::path::{Path, PathBuf};
use std::process::Command;

use super::{added_up, build, cluster, command};
use crate::support::{REPOSITORY, Run, program, scratch};

const TWO_HOSTS: &str = "host1:2,host2:1";
const OPEN_MPI: [&str; 4] = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"];

fn peer(name: &str) -> PathBuf {
    let folder = command(Path::new(REPOSITORY).join("benches/install-peers")).finish().success();
    Path::new(folder.stdout.trim()).join(name)
}

pub(super) fn with_mpi(compiler: impl AsRef<Path>) -> Command {
    let mut command = command(compiler);
    command.arg("-DWITH_MPI").envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
    command
}

/// Without the program's own MPI on two hosts, and with it on `hosts`.
fn serves_programs(launcher: &Path, flags: &[&str], mut compiler: Command, hosts: &str) {
    let cluster = cluster(2);
    build(&cluster.shared(), "both", &mut compiler);
    for (hosts, program, sums) in [
        (TWO_HOSTS, "./world rcx fork rcx", 2),
        (hosts, "./both rcx init mpi rcx finalize rcx", 4),
        (hosts, "./both init mpi rcx mpi finalize", 3),
    ] {
        let mut run = cluster.on(1, launcher);
        run.args(flags).args(["-n", "3", "-host", hosts]).args(program.split(' '));
        added_up(run.finish(), 3, sums);
    }
}

fn serves_programs_of_peer(name: &str, flags: &[&str]) {
    let prefix = peer(name);
    let mut compiler = with_mpi(prefix.join("bin/mpicc"));
    compiler.arg(format!("-Wl,-rpath,{}/lib", prefix.display()));
    serves_programs(&prefix.join("bin/mpiexec"), flags, compiler, TWO_HOSTS);
}

#[test]
fn ranks_meet_under_the_systems_open_mpi() {
    serves_programs(Path::new("mpirun.openmpi"), &OPEN_MPI, with_mpi("mpicc.openmpi"), TWO_HOSTS);
}

#[test]
fn ranks_meet_under_the_latest_open_mpi() {
    serves_programs_of_peer("openmpi", &OPEN_MPI);
}

#[test]
fn ranks_meet_under_the_systems_mpich() {
    // Its own MPI_Finalize sometimes hangs over TCP.
    serves_programs(Path::new("mpiexec.mpich"), &[], with_mpi("mpicc.mpich"), "host1:3");
}

#[test]
fn ranks_meet_under_the_latest_mpich() {
    serves_programs_of_peer("mpich", &[]);
}

#[test]
fn ranks_of_one_host_need_no_libpmix() {
    let mut run = command("mpirun.openmpi");
    run.env("RCX_PMIX_LIBRARY", "/absent").args(OPEN_MPI).args(["-n", "2"]);
    added_up(run.arg(program("world")).arg("rcx").finish(), 2, 1);
}

#[test]
fn a_first_call_after_mpich_has_ended_is_refused() {
    let folder = scratch();
    let program = build(folder.path(), "both", &mut with_mpi("mpicc.mpich"));
    let mut run = command("mpiexec.mpich");
    run.args(["-n", "2"]).arg(program).args(["init", "finalize", "rcx"]);
    run.finish().exits(3).says("MPI_Finalize");
}

#[test]
fn the_wait_for_a_rank_that_never_calls_is_bounded() {
    let cluster = cluster(2);
    // MPICH would leave the sleeper running on another host.
    for (launcher, flags, hosts) in
        [("mpiexec.mpich", &[][..], "host1:2"), ("mpirun.openmpi", &OPEN_MPI, "host1:1,host2:1")]
    {
        let mut run = cluster.on(1, launcher);
        run.env("RCX_STALL_TIMEOUT", "300ms").args(flags).args(["-host", hosts]);
        let script = "[ $PMI_RANK$PMIX_RANK = 0 ] && exec ./world rcx; exec sleep 600";
        let run = run.args(["-n", "2", "sh", "-c", script]).finish();
        assert_ne!(run.says("cannot find the other ranks: it waited 300ms for").code, 0);
    }
}

#[test]
fn the_variables_of_an_outer_launcher_do_not_count() {
    let inner = |outer: &mut Command| {
        outer.args(["mpiexec.mpich", "-n", "3"]).arg(program("world")).arg("rcx").finish()
    };
    added_up(inner(command("env").args(["RANK=0", "WORLD_SIZE=1"])), 3, 1);
    added_up(inner(command("mpirun.openmpi").args(OPEN_MPI).args(["-n", "1"])), 3, 1);
    added_up(inner(crate::support::rcx().args(["run", "-n", "1"])), 3, 1);
}
