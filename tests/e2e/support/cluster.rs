//! A private SSH cluster for one test, made of namespaces by `tests/cluster/cluster`.
//!
//! Node 0 is `head`; nodes 1 to N are `host1` to `hostN`, at 10.77.0.1 and up. Hosts see neither
//! the checkout, nor the rcx binary, nor any cache but their own.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use sha2::{Digest, Sha256};

use super::{RCX, REPOSITORY, Run, rcx, wait_until};

static DIGEST: LazyLock<String> =
    LazyLock::new(|| format!("{:x}", Sha256::digest(fs::read(RCX).unwrap())));
static FLAGS: LazyLock<String> =
    LazyLock::new(|| rcx().args(["cc", "--show"]).finish().success().stdout);

/// Goes away when dropped, and also if the test's process is killed.
pub struct Cluster {
    state: PathBuf,
    holder: Child,
}

impl Cluster {
    /// With the binary already in each host's cache, since copying it is most of a short test.
    pub fn up(hosts: u32) -> Self {
        let cluster = Self::bare(hosts);
        for host in 1..=hosts {
            let entry = cluster.home(host).join(".cache/rcx").join(&DIGEST[..32]);
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&entry).unwrap();
            // Across file systems this fails, and rcx copies itself as usual.
            let _ = fs::hard_link(RCX, entry.join("rcx"));
        }
        cluster
    }

    /// With hosts that have nothing of rcx.
    pub fn bare(hosts: u32) -> Self {
        super::keep_new_files_private();
        // Each node has a /var/tmp of its own, so $TMPDIR may not be a place that all can see.
        let state =
            tempfile::Builder::new().prefix("rcx-cluster-").tempdir_in("/tmp").unwrap().keep();
        let include = Path::new(&FLAGS.split(' ').next().unwrap()["-I".len()..]);
        let cache = include.ancestors().nth(2).unwrap();
        let hidden = [cache, Path::new(RCX).parent().unwrap(), Path::new(REPOSITORY)];
        let mut holder = script(&state, "cluster")
            .args(["hold", &hosts.to_string()])
            .env("CLUSTER_HIDE", env::join_paths(hidden).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let ready = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let cluster = Self { state, holder };
        assert!(
            ready.is_some(),
            "the cluster did not start; it needs root and scripts/install-test-deps"
        );
        fs::create_dir(cluster.shared()).unwrap();
        cluster
    }

    /// A directory that every node sees, and in which commands start.
    pub fn shared(&self) -> PathBuf {
        self.state.join("shared")
    }

    /// Copies a file into the shared directory, and returns `./NAME`.
    pub fn share(&self, file: &Path) -> String {
        let name = file.file_name().unwrap().to_str().unwrap();
        // A child writes the copy: another test's fork could inherit our descriptor and make it busy.
        Command::new("cp").arg(file).arg(self.shared()).finish().success();
        format!("./{name}")
    }

    /// Where the node's home directory can be reached from outside the cluster.
    pub fn home(&self, node: u32) -> PathBuf {
        self.state.join(format!("node{node}/home"))
    }

    /// rcx on the head. The command's pid is rcx's own.
    pub fn rcx(&self) -> Command {
        self.on(0, RCX)
    }

    /// Runs `program` on a node without SSH, so it works while that node is cut.
    pub fn on(&self, node: u32, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.script("cluster");
        command.args(["on", &node.to_string()]).arg(program);
        command
    }

    /// Runs a shell line on a node, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, node: u32, line: &str) -> String {
        self.on(node, "bash").args(["-euc", line]).finish().success().stdout
    }

    /// Starts one more sshd on a host.
    pub fn sshd(&self, host: u32, arguments: &[&str]) {
        self.script("cluster").args(["sshd", &host.to_string()]).args(arguments).finish().success();
    }

    /// Starts Slurm, with four CPUs on each host. `in_slurm` then runs its commands.
    pub fn slurm(&self) {
        self.script("cluster-slurm").arg("up").finish().success();
    }

    /// Runs `salloc`, `sbatch`, `srun` and the like on the head.
    pub fn in_slurm(&self, program: &str) -> Command {
        let mut command = self.script("cluster-slurm");
        command.args(["exec", program]);
        command
    }

    /// Silently drops all traffic to and from a host.
    pub fn cut(&self, host: u32) {
        self.script("cluster").args(["cut", &host.to_string()]).finish().success();
    }

    pub fn mend(&self, host: u32) {
        self.script("cluster").args(["mend", &host.to_string()]).finish().success();
    }

    /// The software of each client that has connected to the host, such as `libssh2_1.11.1`.
    pub fn ssh_clients(&self, host: u32) -> Vec<String> {
        let log = fs::read_to_string(self.state.join(format!("node{host}/log"))).unwrap();
        let versions = log.lines().filter_map(|line| line.split_once("remote software version "));
        versions.map(|(_, software)| software.trim().into()).collect()
    }

    /// "node pid command" for everything that runs in the cluster, less the SSH listeners.
    pub fn processes(&self) -> Vec<String> {
        let listing = self.script("cluster").arg("ps").finish().success().stdout;
        listing.lines().map(String::from).collect()
    }

    /// Fails unless every process in the cluster ends.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        wait_until("no process is left in the cluster", || self.processes().is_empty());
    }

    /// One of the scripts in `tests/cluster`, aimed at this cluster.
    pub fn script(&self, name: &str) -> Command {
        let mut command = script(&self.state, name);
        command.current_dir(self.shared());
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its standard input, which is the signal.
        let _ = self.holder.wait();
    }
}

fn script(state: &Path, name: &str) -> Command {
    let mut command =
        super::without_settings(Path::new(REPOSITORY).join("tests/cluster").join(name));
    command.env("CLUSTER_DIR", state);
    command
}
