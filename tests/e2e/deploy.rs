//! How the binary gets to hosts that have only a shell.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Cluster, Finished, RCX, REPOSITORY, Run, rcx, scratch};

/// Prints the directory from which the host's ranks get librcx.so.
fn library_directory(cluster: &Cluster) -> Finished {
    library_directory_with(cluster, &[])
}

fn library_directory_with(cluster: &Cluster, flags: &[&str]) -> Finished {
    let mut run = cluster.rcx();
    run.args(["run", "-n1", "--hosts=host1"]).args(flags);
    run.args(["sh", "-c", "echo ${LD_LIBRARY_PATH%%:*}"]).finish()
}

#[test]
fn the_binary_is_copied_once_and_again_if_it_is_damaged() {
    let cluster = Cluster::bare(1);
    cluster.sh(1, &format!("test ! -e {RCX} && test ! -e {REPOSITORY}/Cargo.toml"));
    assert!(
        library_directory(&cluster).success().stdout.starts_with("/run/cluster/home/.cache/rcx/")
    );
    let copy = cluster.home(1).join(cluster.sh(1, "cd; echo .cache/rcx/*/rcx").trim());
    let stamp =
        |path: &Path| fs::metadata(path).map(|it| (it.ino(), it.modified().unwrap())).unwrap();
    let first = stamp(&copy);
    library_directory(&cluster).success();
    assert_eq!(stamp(&copy), first);

    cluster.wait_until_idle();
    fs::write(&copy, "").unwrap();
    library_directory(&cluster).success();
    assert!(fs::read(&copy).unwrap() == fs::read(RCX).unwrap());
}

/// Runs a job on all hosts. Returns what the head and what the hosts sent, in sizes of the binary.
fn first_launch(cluster: &Cluster, hosts: u32, mut run: Command, flags: &[&str]) -> (f64, f64) {
    let list = format!("--hosts=host[1-{hosts}]:1");
    let ran = run.args(["run", &list]).args(flags).arg("hostname").finish().success();
    assert_eq!((ran.sorted_lines().len(), &*ran.stderr), (hosts as usize, ""));
    cluster.wait_until_idle();
    let sent = |node| {
        let bytes = cluster.sh(node, "cat /sys/class/net/eth0/statistics/tx_bytes");
        bytes.trim().parse::<f64>().unwrap() / fs::metadata(RCX).unwrap().len() as f64
    };
    (sent(0), (1..=hosts).map(sent).sum())
}

/// The directory for the binary holds an equal copy, and nothing else.
fn assert_installed(cache: &Path) {
    let entries = fs::read_dir(cache).unwrap().map(|it| it.unwrap().path());
    let entry = entries.filter(|it| it.join("rcx").exists()).last().unwrap();
    assert_eq!(fs::read_dir(&entry).unwrap().count(), 1);
    assert!(fs::read(entry.join("rcx")).unwrap() == fs::read(RCX).unwrap());
}

#[test]
fn the_hosts_pass_a_compressed_copy_on_within_the_allowed_ports() {
    let cluster = Cluster::bare(7);
    let firewall = "ip rule add pref 1 ipproto tcp dport 7100-7103 lookup main
                    ip rule add pref 1 ipproto tcp sport 7100-7103 lookup main
                    ip rule add pref 2 blackhole ipproto tcp to 10.77.0.0/25";
    (1..=7).for_each(|host| _ = cluster.sh(host, firewall));
    let (head, hosts) = first_launch(&cluster, 7, cluster.rcx(), &["--ports=7100-7103"]);
    // A copy that stalls on a busy machine may cause another, so the exact count is a unit test.
    assert!(
        head < hosts && head + hosts < 7.0 * 0.7,
        "the head sent {head}, and the hosts {hosts}"
    );
    (1..=7).for_each(|host| assert_installed(&cluster.home(host).join(".cache/rcx")));
}

#[test]
fn hosts_that_cannot_reach_each_other_get_their_copies_from_the_head() {
    let cluster = Cluster::bare(3);
    // Answers are dropped, so a caller meets silence.
    let firewall = "ip rule add blackhole ipproto tcp sport 7100 to 10.77.0.0/25";
    (1..=3).for_each(|host| _ = cluster.sh(host, firewall));
    let (_, hosts) = first_launch(&cluster, 3, cluster.rcx(), &["--ports=7100-7103"]);
    assert!(hosts < 0.1, "the hosts sent {hosts}");
    (1..=3).for_each(|host| assert_installed(&cluster.home(host).join(".cache/rcx")));
}

#[test]
fn hosts_that_share_a_cache_get_one_copy() {
    let cluster = Cluster::bare(4);
    let mut run = cluster.rcx();
    run.env("RCX_CACHE_DIR", cluster.shared());
    let (head, hosts) = first_launch(&cluster, 4, run, &[]);
    assert!(head < 0.7 && hosts < 0.1, "the head sent {head}, and the hosts {hosts}");
    assert_installed(&cluster.shared().join("rcx"));
}

#[test]
fn an_unfit_home_gives_way_to_another_private_place() {
    let cluster = Cluster::bare(1);
    let unfit = [
        "mount -t tmpfs -o noexec,mode=700 cluster ~/.cache",
        "mount -t tmpfs -o ro,mode=700 cluster ~/.cache",
        "mount -t tmpfs -o size=64k,mode=700 cluster ~/.cache",
        "mount -t tmpfs -o size=2m,mode=700 cluster ~/.cache",
        "mount -t tmpfs -o mode=777 cluster ~/.cache",
        "mount -t tmpfs -o mode=700 cluster ~/.cache; mkdir -m 700 ~/other; ln -s ~/other ~/.cache/rcx",
    ];
    // The binary travels several times here, and a pipe is quicker than SSH.
    let rsh = format!("sh -c 'exec \"$0\" on 1 sh' '{REPOSITORY}/tests/cluster/cluster'");
    for change in unfit {
        cluster.sh(1, &format!("mkdir -p ~/.cache; {change}"));
        let directory = library_directory_with(&cluster, &["--rsh", &rsh]).success().stdout;
        assert!(directory.starts_with("/var/tmp/rcx-0/"), "{change}: {directory}");
        assert_eq!(cluster.sh(1, "find -L ~/.cache -name 'rcx*' -type f"), "", "{change}");
    }
}

#[test]
fn any_login_shell_works_and_its_greeting_is_shown_only_on_failure() {
    let cluster = Cluster::up(1);
    let greet = "printf '\\033[1mWelcome\\033[0m'";
    cluster.sh(1, "mkdir -p ~/.config/fish");
    for file in [".bashrc", ".zshenv", ".cshrc", ".config/fish/config.fish"] {
        fs::write(cluster.home(1).join(file), format!("{greet}\n")).unwrap();
    }
    let run = |user: &str| {
        let host = format!("{user}@host1");
        cluster.rcx().args(["run", "-n1", "--hosts", &host, "echo", "it's $HOME!"]).finish()
    };
    for user in ["root", "dash", "zsh", "tcsh", "fish"] {
        let run = run(user).success();
        assert_eq!((&*run.stdout, &*run.stderr), ("it's $HOME!\n", ""), "{user}");
    }
    fs::write(cluster.home(1).join(".bashrc"), format!("{greet}; exit")).unwrap();
    run("root").exits(125).says("Welcome").says("start-up files");
}

#[test]
fn a_host_on_which_the_binary_cannot_run_says_why() {
    let cluster = Cluster::up(1);
    fs::write(cluster.home(1).join(".bashrc"), "PATH=~/bin:$PATH").unwrap();
    cluster.sh(1, "mkdir ~/bin; echo 'echo Linux riscv64' >~/bin/uname; chmod +x ~/bin/uname");
    library_directory(&cluster)
        .exits(125)
        .says("host1: it runs Linux riscv64, and this rcx is built for");

    // A libgcc_s that wants a newer glibc than the host has. rcx loads it; the shell does not.
    cluster.sh(
        1,
        "rm ~/bin/uname; mkdir ~/lib; echo 'GLIBC_9.9 { newer; };' >versions
         echo 'void newer(void) {}' | cc -shared -nostdlib -xc - -o libc.so.6 \
             -Wl,--version-script=versions,-soname,libc.so.6
         echo 'void newer(void); void use(void) { newer(); }' |
             cc -shared -fPIC -nostdlib -xc - -xnone libc.so.6 -o ~/lib/libgcc_s.so.1
         rm libc.so.6; echo 'export LD_LIBRARY_PATH=~/lib' >~/.bashrc",
    );
    library_directory(&cluster)
        .exits(125)
        .says("GLIBC_9.9")
        .says("Build rcx on the oldest of the hosts");
    cluster.wait_until_idle();
}

#[test]
fn rsh_takes_a_command_in_the_style_of_docker_and_kubectl() {
    let folder = scratch();
    // Like them, it runs its arguments as they are, without a shell.
    let enter = "sh -c 'export WHERE=$1; shift; [ $1 != -- ] || shift; exec \"$@\"' enter";
    for rsh in [enter.to_owned(), format!("{enter} {{host}} --")] {
        let mut run = rcx();
        run.env("RCX_CACHE_DIR", folder.path()).args(["run", "--rsh", &rsh, "--hosts", "a:1,b:1"]);
        assert_eq!(run.args(["printenv", "WHERE"]).finish().success().sorted_lines(), ["a", "b"]);
    }
    let failing = ["run", "--rsh", "sh -c 'echo no such pod >&2'", "--hosts", "a", "true"];
    rcx().args(failing).finish().exits(125).says("cannot reach a").says("no such pod");
}
