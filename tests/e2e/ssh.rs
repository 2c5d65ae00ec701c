//! Reaching hosts through real SSH servers.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use crate::support::{Cluster, Finished, RCX, Run};

fn hostnames(cluster: &Cluster, hosts: &str) -> Finished {
    cluster.rcx().args(["run", "--per-host", "1", "--hosts", hosts, "hostname"]).finish()
}

/// Replaces the head's SSH configuration.
fn configure(cluster: &Cluster, lines: &str) {
    fs::write(cluster.home(0).join(".ssh/config"), lines).unwrap();
}

fn clients(cluster: &Cluster, host: u32) -> Vec<String> {
    cluster.ssh_clients(host).iter().map(|it| it.split('_').next().unwrap().into()).collect()
}

#[track_caller]
fn assert_one_refusal(cluster: &Cluster, run: Finished, texts: &[&str]) {
    let run = texts.iter().fold(run.exits(125), |run, text| run.says(text));
    assert_eq!(run.stderr.matches("cannot reach").count(), 1, "{}", run.stderr);
    assert!(run.stderr.lines().count() <= 4 && run.stdout.is_empty(), "{}", run.stderr);
    cluster.wait_until_idle();
}

#[test]
fn an_unreachable_host_is_named_with_the_remedy() {
    let cluster = Cluster::up(2);
    let closed = hostnames(&cluster, "host1,host2 port=23");
    assert_one_refusal(&cluster, closed, &["host2 (port 23)", "refused", "listens on port 23"]);
    assert_one_refusal(
        &cluster,
        hostnames(&cluster, "nowhere"),
        &["nowhere has no address", "spelling"],
    );
    cluster.cut(2);
    let silent =
        cluster.rcx().args(["run", "--host-timeout=300ms", "--hosts=host2", "true"]).finish();
    assert_one_refusal(&cluster, silent, &["host2: no answer within 300ms", "--host-timeout"]);
}

#[test]
fn a_refused_key_is_named_with_the_remedy() {
    let cluster = Cluster::up(2);
    fs::write(cluster.home(2).join(".ssh/authorized_keys"), "").unwrap();
    let texts = ["host2: it refused every key for root", ".ssh/id_ed25519", "ssh-copy-id"];
    assert_one_refusal(&cluster, hostnames(&cluster, "host1,host2"), &texts);
    assert_eq!(clients(&cluster, 2), ["libssh2"]);
}

#[test]
fn a_changed_or_revoked_host_key_ends_the_job_and_ssh_gets_no_second_try() {
    let cluster = Cluster::up(1);
    cluster.sh(0, "cd ~/.ssh; cp known_hosts good; echo host1 $(cat id_ed25519.pub) >known_hosts");
    let texts = ["host1: its host key has changed", ".ssh/known_hosts:1", "-R 'host1'"];
    for strictness in ["yes", "ask", "accept-new"] {
        configure(&cluster, &format!("StrictHostKeyChecking {strictness}"));
        assert_one_refusal(&cluster, hostnames(&cluster, "host1"), &texts);
    }
    cluster.sh(0, "cp ~/.ssh/known_hosts relative");
    configure(&cluster, "StrictHostKeyChecking accept-new\nUserKnownHostsFile ~/absent relative");
    assert_one_refusal(&cluster, hostnames(&cluster, "host1"), &["has changed", "relative:1"]);
    configure(&cluster, "StrictHostKeyChecking no");
    hostnames(&cluster, "host1").success().says("the host key of host1 has changed");

    cluster.sh(0, "cd ~/.ssh; { cat good; echo @revoked $(cat good); } >known_hosts");
    assert_one_refusal(&cluster, hostnames(&cluster, "host1"), &["revoked by", "known_hosts:2"]);
    assert_eq!(clients(&cluster, 1), ["libssh2"; 6]);
}

#[test]
fn a_new_host_key_is_stored_only_if_the_configuration_allows() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p", "2222"]);
    cluster.sh(0, "rm ~/.ssh/known_hosts");
    for strictness in ["yes", "ask\nBatchMode yes"] {
        configure(&cluster, &format!("StrictHostKeyChecking {strictness}"));
        assert_one_refusal(
            &cluster,
            hostnames(&cluster, "host1"),
            &["not in known_hosts", "ssh-keyscan"],
        );
    }
    configure(&cluster, "StrictHostKeyChecking accept-new\nHashKnownHosts yes");
    hostnames(&cluster, "host1 port=2222").success();

    // Both ssh and rcx must be able to read the hashed line that rcx wrote.
    configure(&cluster, "StrictHostKeyChecking yes");
    assert!(cluster.sh(0, "ssh-keygen -F '[host1]:2222'").contains("|1|"));
    hostnames(&cluster, "host1 port=2222").success();
    hostnames(&cluster, "host1").exits(125);
}

#[test]
fn aliases_includes_and_matches_apply_and_the_known_kind_of_key_is_asked_for() {
    let cluster = Cluster::up(1);
    cluster.sh(1, "ssh-keygen -q -t ecdsa -N '' -f second");
    cluster.sshd(1, &["-p", "2222", "-h", cluster.shared().join("second").to_str().unwrap()]);
    cluster.sh(0, "echo stable $(cat second.pub) >second.known; mv ~/.ssh/id_ed25519 ~/host1.key");
    cluster.sh(0, "printf 'Host gpu\\nHostName host1\\nHostKeyAlias stable\\n' >~/.ssh/more");
    let known = cluster.shared().join("second.known");
    configure(
        &cluster,
        &format!(
            "Include more\nMatch host host1\nPort 2222\nIdentityFile ~/%h.key\n\
             StrictHostKeyChecking yes\nUserKnownHostsFile {}",
            known.display()
        ),
    );
    assert_eq!(hostnames(&cluster, "gpu").success().stdout, "host1\n");
    assert_eq!(clients(&cluster, 1), ["libssh2"]);
}

#[test]
fn every_key_of_the_agent_is_offered() {
    let cluster = Cluster::up(1);
    let mut agent = cluster.on(0, "ssh-agent");
    let agent = agent.args(["-D", "-a", "/run/agent"]).start();
    agent.wait_for("SSH_AUTH_SOCK", 1);
    cluster.sh(
        0,
        "cd ~/.ssh; for key in a b; do ssh-keygen -q -t ed25519 -N '' -f $key; done
         SSH_AUTH_SOCK=/run/agent ssh-add -q a b id_ed25519; rm id_ed25519*",
    );
    let run = || {
        let command = ["SSH_AUTH_SOCK=/run/agent", RCX, "run", "-n1", "--hosts=host1", "true"];
        cluster.on(0, "env").args(command).finish()
    };
    run().success();
    configure(&cluster, "IdentitiesOnly yes\nIdentityFile ~/.ssh/b\nBatchMode yes");
    run().exits(125).says("refused every key");
    assert_eq!(clients(&cluster, 1), ["libssh2"; 2]);
}

#[test]
fn the_users_limits_on_login_keys_are_kept() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p2222", "-oPubkeyAcceptedAlgorithms=rsa-sha2-256"]);
    cluster.sh(
        0,
        "ssh-keygen -q -t rsa -b 1024 -N '' -f ~/rsa; cp ~/rsa.pub .; install -m644 ~/rsa ~/open",
    );
    cluster.sh(1, "cat rsa.pub >>~/.ssh/authorized_keys");
    let agent = cluster.on(0, "ssh-agent").args(["-D", "-a", "/run/agent"]).start();
    agent.wait_for("SSH_AUTH_SOCK", 1);
    cluster.sh(0, "SSH_AUTH_SOCK=/run/agent ssh-add -q ~/rsa");
    let cases = [
        ("IdentityFile ~/rsa\nPubkeyAcceptedAlgorithms rsa-sha2-512", None),
        (
            "IdentityFile ~/.ssh/id_ed25519\nPubkeyAcceptedAlgorithms rsa-sha2-512",
            Some("is not in Pubkey"),
        ),
        ("IdentityFile ~/rsa\nPubkeyAcceptedAlgorithms rsa-sha2-512\nPort 2222", Some("refused")),
        ("IdentityFile ~/rsa\nRequiredRSASize 3072", Some("rsa is shorter than RequiredRSASize")),
        ("IdentityFile ~/absent\nIdentityAgent /run/agent", None),
        (
            "IdentityFile ~/absent\nIdentityAgent /run/agent\nRequiredRSASize 3072",
            Some("is shorter"),
        ),
        ("IdentityFile ~/open", Some("open is open to other users")),
    ];
    for (lines, refusal) in cases {
        configure(&cluster, &format!("BatchMode yes\n{lines}"));
        let run = hostnames(&cluster, "host1");
        match refusal {
            Some(words) => run.exits(125).says(words),
            None => run.success(),
        };
    }
}

#[test]
fn a_locked_key_that_the_server_does_not_want_needs_no_passphrase() {
    let cluster = Cluster::up(1);
    cluster.sh(0, "ssh-keygen -q -a 1 -t ed25519 -N opensesame -f ~/other");
    configure(&cluster, "BatchMode yes\nIdentityFile ~/other");
    assert_one_refusal(
        &cluster,
        hostnames(&cluster, "host1"),
        &["refused every key", "ssh-copy-id"],
    );
}

#[test]
fn settings_for_retries_input_and_the_agent_are_followed() {
    let cluster = Cluster::up(1);
    configure(&cluster, "ConnectionAttempts 60\nPort 2222");
    let late = cluster.rcx().args(["run", "-n1", "--hosts=host1", "true"]).start();
    let resets = "awk '/^Tcp: [0-9]/ { print $15 }' /proc/net/snmp";
    crate::support::wait_until("it has been refused once", || cluster.sh(1, resets) != "0\n");
    cluster.sshd(1, &["-p2222", "-oMaxAuthTries=2"]);
    late.finish().success();

    let agent = cluster.on(0, "ssh-agent").args(["-D", "-a", "/run/agent"]).start();
    agent.wait_for("SSH_AUTH_SOCK", 1);
    let keys = "for key in a b c; do ssh-keygen -q -t ed25519 -N '' -f $key; done";
    cluster.sh(0, &format!("{keys}; SSH_AUTH_SOCK=/run/agent ssh-add -q a b c"));
    configure(&cluster, "BatchMode yes\nIdentityAgent /run/agent\nForwardAgent yes\nStdinNull yes");
    let listed = cluster.rcx().args(["run", "-n1", "--hosts=host1", "ssh-add", "-l"]).finish();
    assert_eq!(listed.success().stdout.lines().count(), 3);
    configure(&cluster, "BatchMode yes\nIdentityAgent /run/agent\nPort 2222");
    hostnames(&cluster, "host1").exits(125).says("IdentitiesOnly");
}

#[test]
fn questions_go_to_the_terminal_and_a_passphrase_is_asked_for_once() {
    let cluster = Cluster::up(2);
    cluster.sh(0, "cd ~/.ssh; ssh-keygen -q -p -a 1 -N opensesame -f id_ed25519");
    assert_one_refusal(
        &cluster,
        hostnames(&cluster, "host1"),
        &["needs its passphrase", "ssh-add"],
    );

    cluster.sh(0, "sed -i 's/host\\*/host1/' ~/.ssh/known_hosts");
    configure(&cluster, "CheckHostIP no");
    let on_terminal = |hosts: &str, dialogue: &[(&str, &str)]| {
        let line = format!("{RCX} run --per-host 1 --hosts {hosts} hostname");
        let mut run =
            cluster.on(0, "script").args(["-qec", &line, "/dev/null"]).start_with(Stdio::piped());
        for (question, answer) in dialogue {
            run.wait_for(question, 1);
            writeln!(run.child.stdin.as_ref().unwrap(), "{answer}").unwrap();
        }
        let keyboard = run.child.stdin.take();
        let screen = run.finish().success().stdout;
        drop(keyboard);
        screen
    };
    let dialogue = [("Trust it", "yes"), ("passphrase for", "typo"), ("was wrong", "opensesame")];
    assert!(!on_terminal("host2", &dialogue).contains("opensesame"));
    let screen = on_terminal("host1,host2", &[("passphrase for", "opensesame")]);
    assert_eq!(screen.matches("passphrase for").count(), 1, "{screen}");
    assert!(clients(&cluster, 2).iter().all(|client| client == "libssh2"));

    // The ssh command asks by itself.
    configure(&cluster, "BindAddress 10.77.0.254");
    let screen = on_terminal("host1", &[("Enter passphrase", "opensesame")]);
    assert!(screen.ends_with("host1\r\n"), "{screen}");
}

#[test]
fn a_head_without_an_ssh_command_still_follows_the_configuration() {
    let cluster = Cluster::up(1);
    let run = || {
        let command = ["PATH=/nowhere", RCX, "run", "-n1", "--hosts=gpu", "/bin/hostname"];
        cluster.on(0, "env").args(command).finish()
    };
    configure(&cluster, "Host gpu\n  HostName host1");
    assert_eq!(run().success().stdout, "host1\n");
    for algorithms in ["-ssh-ed*", "ecdsa-*"] {
        configure(&cluster, &format!("HostName host1\nHostKeyAlgorithms {algorithms}"));
        run().exits(125);
    }
    configure(&cluster, "Host gpu\n  ProxyJump host1");
    assert_one_refusal(&cluster, run(), &["needs the ssh command (ProxyJump)"]);
}

#[test]
fn a_job_runs_through_a_jump_host() {
    let cluster = Cluster::up(3);
    cluster.sh(2, "rm -r ~/.cache");
    cluster.sh(0, "for host in 2 3; do ip route add unreachable 10.77.0.$host; done");
    hostnames(&cluster, "host2").exits(125);
    configure(&cluster, "BatchMode yes\nHost host2 host3\n  ProxyJump host1");
    assert_eq!(hostnames(&cluster, "host[2-3]").success().sorted_lines(), ["host2", "host3"]);
    cluster.wait_until_idle();

    fs::write(cluster.home(3).join(".ssh/authorized_keys"), "").unwrap();
    assert_one_refusal(&cluster, hostnames(&cluster, "host3"), &["host3: the login was refused"]);
    cluster.sh(
        0,
        "cd ~/.ssh; sed -i 's/host\\*/host1/' known_hosts; echo host2 $(cat *.pub) >>known_hosts",
    );
    configure(&cluster, "BatchMode yes\nCheckHostIP no\nHost host2\n  ProxyJump host1");
    assert_one_refusal(
        &cluster,
        hostnames(&cluster, "host2"),
        &["host key has changed", "known_hosts:2"],
    );
}

#[test]
fn certificates_of_users_and_hosts_work() {
    let cluster = Cluster::up(1);
    cluster.sh(
        0,
        "for key in authority server; do ssh-keygen -q -t ed25519 -N '' -f $key; done
         ssh-keygen -q -s authority -I me -n root ~/.ssh/id_ed25519.pub
         ssh-keygen -q -s authority -I host1 -h -n host1 server.pub",
    );
    let at = |name: &str| cluster.shared().join(name).display().to_string();
    let users = format!("-oTrustedUserCAKeys={}", at("authority.pub"));
    cluster.sshd(1, &["-p2222", &users, "-oAuthorizedKeysFile=none"]);
    cluster.sshd(1, &["-p2223", "-h", &at("server"), "-c", &at("server-cert.pub")]);
    hostnames(&cluster, "host1 port=2222").success();
    cluster.sh(0, "echo '@cert-authority *' $(cat authority.pub) >~/.ssh/known_hosts");
    hostnames(&cluster, "host1 port=2223").success();
    assert_eq!(clients(&cluster, 1), ["libssh2", "OpenSSH"]);
}

#[test]
fn ssh_takes_over_when_the_server_offers_only_what_libssh2_lacks() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p2222", "-oKexAlgorithms=sntrup761x25519-sha512@openssh.com"]);
    hostnames(&cluster, "host1 port=2222").success();
    assert_eq!(clients(&cluster, 1), ["libssh2", "OpenSSH"]);
}

#[test]
fn a_server_that_drops_connections_is_tried_again_and_no_rank_starts_twice() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p2222", "-oMaxStartups=1"]);
    configure(&cluster, "HostName host1\nPort 2222");
    let mut run = cluster.rcx();
    let run = run.args(["run", "--hosts", "alias[1-4]:2", "printenv", "RCX_RANK"]).finish();
    assert_eq!(run.success().sorted_lines(), ["0", "1", "2", "3", "4", "5", "6", "7"]);

    // An idle connection now takes the only place.
    let mut idle = cluster.on(0, "bash");
    let idle = idle
        .args(["-c", "until exec 3<>/dev/tcp/host1/2222 && grep -m1 SSH- <&3; do :; done; read"]);
    let idle = idle.start_with(Stdio::piped());
    idle.wait_for("SSH-", 1);
    let refused =
        cluster.rcx().args(["run", "--host-timeout=1s", "--hosts=alias1", "true"]).finish();
    refused.exits(125).says("cannot reach alias1");
}

#[test]
fn bulk_data_passes_both_ways_intact_while_the_session_changes_its_keys() {
    let cluster = Cluster::up(1);
    cluster.sshd(1, &["-p2222", "-oRekeyLimit=2M"]);
    let line = format!("{RCX} run -n1 --hosts 'host1 port=2222' cat <sent >echoed");
    cluster.sh(0, &format!("head -c 6000000 /dev/urandom >sent; {line}; cmp sent echoed"));
}
