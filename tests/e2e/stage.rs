//! `--stage`, between hosts that share no files.

use std::fs;

use crate::support::{Cluster, Finished, RCX, Run, rcx, scratch};

fn same_size_and_time(text: &str) -> String {
    format!("cd ~/job; touch -r data/a* old; echo {text} >'data/a b'; touch -r old data/a*")
}

#[test]
fn staging_copies_what_changed_and_leaves_the_users_files_alone() {
    let cluster = Cluster::up(2);
    cluster.sh(
        0,
        "mkdir -p ~/job/data/empty; cd ~/job; head -c 3000000 /dev/urandom >data/big
         echo one >'data/a b'; ln -s . data/loop; : >data/nothing
         printf '#!/bin/sh\\ncat data/a*; cksum <data/big; ls -d data/e* data/n*' >show; chmod +x show",
    );
    let run = || {
        let line = "cd ~/job; exec \"$0\" run --per-host 1 -H host1,host2 --stage data --stage show ./show";
        cluster.on(0, "sh").args(["-c", line, RCX]).finish()
    };
    let assert_copies_match = |run: Finished| {
        let here = cluster.sh(0, "cd ~/job; ./show; ./show");
        let mut expected: Vec<&str> = here.lines().collect();
        expected.sort_unstable();
        assert_eq!(run.success().sorted_lines(), expected);
    };
    assert_copies_match(run().says("leaves out").says("staged "));
    cluster.sh(0, "rm ~/job/data/loop");
    assert!(!run().success().stderr.contains("staged"));

    cluster.sh(0, "chmod +x ~/job/data/nothing");
    run().success();
    cluster.sh(1, "test -x ~/job/data/nothing");

    cluster.sh(0, "cd ~/job/data; chmod 600 nothing; chmod 700 empty");
    cluster.sh(0, &same_size_and_time("two"));
    assert_copies_match(run());
    assert_eq!(cluster.sh(1, "cd ~/job/data; stat -c %a nothing empty"), "600\n700\n");

    cluster.sh(0, "echo second >~/job/data/'a b'");
    assert_copies_match(run().says("staged 1 file to 2 hosts (14 B in all)"));

    // An equal file of the user's is compared once, and then known.
    cluster.sh(2, "touch -d yesterday ~/job/data/big");
    assert_copies_match(run().says("staged 1 file to 1 host"));
    assert!(!run().success().stderr.contains("staged"));

    cluster.sh(2, &same_size_and_time("sekond"));
    run().exits(125).says("host2 has a /run/cluster/home/job/data/a b of its own");
    for edit in ["edited", "edited again"] {
        cluster.sh(2, &format!("echo {edit} >~/job/data/'a b'"));
        run().exits(125).says("host2 has a /run/cluster/home/job/data/a b of its own");
        assert_eq!(cluster.sh(2, "cat ~/job/data/'a b'").trim(), edit);
    }
    assert_eq!(cluster.sh(2, "find ~/job -name '.rcx*'"), "");
}

#[test]
fn two_files_cannot_be_staged_to_one_place() {
    let folder = scratch();
    for name in ["a", "b"] {
        fs::create_dir(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name).join("x"), name).unwrap();
    }
    let run = |first: &str, second: &str| {
        let mut run = rcx();
        run.current_dir(folder.path());
        run.args(["run", "-n1", "--stage", first, "--stage", second, "true"]).finish()
    };
    run("a/./x", "b/./x").exits(2).says("would copy both");
    run("a", "a/x").success();
}
