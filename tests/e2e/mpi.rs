//! MPI programs on their own libraries.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::support::{Cluster, RCX, REPOSITORY, Run, rcx, scratch};

#[derive(Clone, Copy, Debug)]
pub enum Mpi {
    Mpich4,
    Mpich5,
    OpenMpi4,
    OpenMpi5,
}

impl Mpi {
    fn build(self, folder: &Path) -> PathBuf {
        self.compile("mpi_sum", folder)
    }

    /// Debian has the older two, and `benches/install-peers` the newer.
    pub fn compile(self, source: &str, folder: &Path) -> PathBuf {
        let peer = |name: &str| {
            let peers = Command::new(Path::new(REPOSITORY).join("benches/install-peers")).finish();
            let prefix = Path::new(peers.success().stdout.trim()).join(name);
            let mut compiler = Command::new(prefix.join("bin/mpicc"));
            compiler.arg(format!("-Wl,-rpath,{}/lib", prefix.display()));
            compiler
        };
        let mut compiler = match self {
            Self::Mpich4 => Command::new("mpicc.mpich"),
            Self::Mpich5 => peer("mpich"),
            Self::OpenMpi4 => Command::new("mpicc.openmpi"),
            Self::OpenMpi5 => peer("openmpi"),
        };
        let program = folder.join(format!("{self:?}"));
        compiler
            .env("OMPI_CC", "cc")
            .env("MPICH_CC", "cc")
            .args(["-g", "-Wall", "-Wextra", "-Werror"]);
        compiler
            .arg(Path::new(REPOSITORY).join(format!("tests/programs/{source}.c")))
            .arg("-o")
            .arg(&program);
        compiler.finish().success();
        program
    }
}

fn assert_one_job_across_hosts(cluster: &Cluster, mpi: Mpi) {
    let program = mpi.build(&cluster.shared());
    let mut run = cluster.rcx();
    // MPICH's UCX transport can hang in MPI_Finalize over TCP, under its own launcher too.
    run.args(["run", "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "FI_PROVIDER", "tcp"]);
    run.args(["-H", "host1:2,host2:1", "-np", "1"]);
    let run = run.arg(&program).args([":", "-np", "2"]).arg(&program).finish().success();
    let expected = [
        "rank 0 of 3, program 0, sum 3, 2 on host1",
        "rank 1 of 3, program 1, sum 3, 2 on host1",
        "rank 2 of 3, program 1, sum 3, 1 on host2",
    ];
    assert_eq!(run.sorted_lines(), expected, "{mpi:?}: {}", run.stderr);
    assert_eq!(cluster.sh(1, "ls -A /dev/shm"), "");
}

#[test]
fn mpich_programs_run_across_hosts() {
    let cluster = Cluster::up(2);
    assert_one_job_across_hosts(&cluster, Mpi::Mpich5);

    // Debian's build has only UCX, so it stays on one host.
    let older = Mpi::Mpich4.build(&cluster.shared());
    let run =
        cluster.rcx().args(["run", "-x", "UCX_TLS=self,sm", "-H", "host1:2"]).arg(older).finish();
    assert_eq!(run.success().stdout.matches("of 2, program 0, sum 1, 2 on host1").count(), 2);
}

#[test]
fn open_mpi_programs_run_across_hosts() {
    let cluster = Cluster::up(2);
    [Mpi::OpenMpi4, Mpi::OpenMpi5]
        .into_iter()
        .for_each(|mpi| assert_one_job_across_hosts(&cluster, mpi));
}

#[test]
fn both_mpis_keep_to_the_interface_that_works_and_to_the_open_ports() {
    let cluster = Cluster::up(2);
    for host in [1, 2] {
        crate::addresses::add_dead_end(&cluster, host);
        // Routing rules stand in for a firewall.
        cluster.sh(
            host,
            "for ports in 'sport 22' 'sport 40000-40019' 'dport 40000-40019'; do
                 ip rule add pref 10 ipproto tcp $ports lookup main
             done
             ip rule add pref 20 ipproto tcp prohibit",
        );
    }
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        let mut run = cluster.rcx();
        run.envs([
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("FI_PROVIDER", "tcp"),
            ("OMPI_MCA_pml", "ob1"),
        ]);
        run.args(["run", "-H", "host1:1,host2:1", "--ports", "40000-40019", "--timeout", "30"]);
        let run = run.arg(mpi.build(&cluster.shared())).finish().success();
        assert_eq!(run.stdout.matches("of 2, program 0, sum 1").count(), 2, "{mpi:?}");
    }
}

#[test]
fn a_rank_that_aborts_or_skips_finalize_ends_the_job() {
    let folder = scratch();
    for mpi in [Mpi::Mpich5, Mpi::OpenMpi5] {
        let program = mpi.build(folder.path());
        // Naming the transport saves Open MPI a slow search for others.
        let flags = ["run", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"];
        let run = |what: &str| rcx().args(flags).arg(&program).arg(what).finish();
        run("abort").exits(7).says("rank 1 on");
        let mut restarted = rcx();
        restarted.args(flags).args(["--restarts", "1"]).arg(&program).arg("abort");
        restarted.finish().exits(7).says("restart 1 of 1");
        run("desert").exits(124).says("exited without calling MPI_Finalize");
    }
}

#[test]
fn open_mpis_own_messages_are_shown_and_its_ranks_know_their_socket() {
    let folder = scratch();
    let program = Mpi::OpenMpi5.build(folder.path());
    let flags = ["run", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"];
    let failed = rcx().args(flags).arg("--tag").arg(&program).arg("misaddress").finish();
    let failed = failed.exits(6).says("MPI_ERR_RANK");
    assert!(failed.stderr.lines().any(|it| it.starts_with("[1] ") && it.contains("in MPI_Send")));

    // On one CPU, the ranks are sure to share a socket.
    let mut pinned = crate::support::without_settings("sh");
    pinned.args(["-c", "exec taskset -c $(cut -d' ' -f39 /proc/self/stat) \"$@\"", "-", RCX]);
    pinned.args(flags).arg(&program);
    assert_eq!(pinned.arg("sockets").finish().success().stdout, "2\n2\n");
}

#[test]
fn open_mpi_sessions_make_communicators_within_and_across_hosts() {
    let cluster = Cluster::up(2);
    let program = Mpi::OpenMpi5.compile("mpi_session", &cluster.shared());
    for hosts in ["host1:3", "host1:2,host2:1"] {
        let mut run = cluster.rcx();
        run.args(["run", "--mca", "pml", "ob1", "-H", hosts]).arg(&program);
        let expected = ["rank 0: -1 3", "rank 1: 1 3", "rank 2: 1 3"];
        assert_eq!(run.finish().success().sorted_lines(), expected);
    }
}

#[test]
fn jobs_of_one_rank_never_pass_as_one_job() {
    let folder = scratch();
    let cases = [
        (Mpi::Mpich4, "pmix", "pmi"),
        (Mpi::Mpich5, "pmix", "pmi"),
        (Mpi::OpenMpi4, "pmi", "pmix"),
        (Mpi::OpenMpi5, "pmi", "pmix"),
    ];
    for (mpi, wrong, right) in cases {
        let program = mpi.build(folder.path());
        let run = |wrapper: &[&str]| {
            rcx().args(["run", "-n", "2", "--mpi", wrong]).args(wrapper).arg(&program).finish()
        };
        run(&[]).exits(2).says(&format!("Use --mpi {right},"));
        // Behind a wrapper rcx cannot see the library, which must then stop by itself.
        let hidden = run(&["env", "OMPI_MCA_pml=ob1"]);
        assert!(
            hidden.code != 0 && !hidden.stdout.contains(" of 1,"),
            "{mpi:?}: {}",
            hidden.stdout
        );
    }
}

#[test]
fn a_script_gets_the_protocol_of_the_mpi_on_the_path() {
    let folder = scratch();
    let script = folder.path().join("job.sh");
    fs::write(&script, "echo ${PMI_RANK:+pmi}${PMIX_RANK:+pmix}").unwrap();
    let search = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
    for (launcher, expected) in [("mpiexec.mpich", "pmi\n"), ("mpiexec.openmpi", "pmix\n")] {
        let link = folder.path().join("mpiexec");
        let _ = fs::remove_file(&link);
        symlink(Path::new("/usr/bin").join(launcher), link).unwrap();
        let run = rcx().env("PATH", &search).args(["run", "-n", "1", "sh"]).arg(&script).finish();
        assert_eq!(run.success().stdout, expected);
    }
}

#[test]
fn open_mpi_is_refused_on_a_host_without_libpmix() {
    let folder = scratch();
    let program = Mpi::OpenMpi4.build(folder.path());
    let hide =
        "mount --bind /dev/null $(realpath $(cc -print-file-name=libpmix.so.2)); exec \"$@\"";
    let mut run = Command::new("unshare");
    run.args(["--mount", "sh", "-ec", hide, "-", RCX, "run", "-n", "2"]).arg(program);
    assert_eq!(run.finish().exits(125).says("needs a PMIx server").stdout, "");
}

#[test]
fn a_remote_agent_starts_with_the_users_settings_for_libpmix_and_no_others() {
    let cluster = Cluster::up(1);
    let mut run = cluster.rcx();
    run.env("PMIX_INHERITED", "a 'b'").env("OTHER", "1").env("PMIX_RANK", "7");
    run.args(["run", "-n", "1", "--hosts", "host1", "-x", "PMIX_GIVEN=$c", "sh", "-c"]);
    run.arg("grep -zE '^(PMIX_|OTHER=)' /proc/$PPID/environ | sort -z");
    assert_eq!(run.finish().success().stdout, "PMIX_GIVEN=$c\0PMIX_INHERITED=a 'b'\0");
}

#[test]
fn open_mpi_starts_after_a_restart_whether_or_not_the_last_attempt_used_it() {
    let folder = scratch();
    let peers =
        Command::new(Path::new(REPOSITORY).join("benches/install-peers")).finish().success();
    let newest = format!("{}/openmpi/bin:/usr/bin:/bin", peers.stdout.trim());
    for (mpi, path) in [(Mpi::OpenMpi4, "/usr/bin:/bin"), (Mpi::OpenMpi5, &newest)] {
        let program = mpi.build(folder.path());
        for first in ["true", "$0"] {
            let line = format!("[ $RCX_ATTEMPT = 1 ] && exec $0; {first} >/dev/null; exit 1");
            let mut run = rcx();
            run.env("PATH", path).args("run -n 2 --restarts 1 --mpi pmix sh -c".split(' '));
            let job = run.arg(line).arg(&program).finish().success();
            assert_eq!(job.stdout.matches(" of 2, ").count(), 2, "{mpi:?}: {}", job.stdout);
        }
    }
}
