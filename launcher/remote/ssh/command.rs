//! The `ssh` command, for what libssh2 cannot do.

use std::env;

use tokio::process::Command;

use super::config::Config;
use super::terminal::Terminal;
use crate::remote::failure::indented;
use crate::remote::{Connection, Failure, Role, Settings, deploy, start};
use crate::spec::Host;

/// What a configuration may set up for logins but a job must not inherit.
const PLAIN: [&str; 5] = [
    "-oClearAllForwardings=yes",
    "-oControlMaster=no",
    "-oForwardX11=no",
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
];
/// How ssh and sshd word a connection that was dropped before the login.
const DROPPED: [&str; 4] = [
    "_exchange_identification",
    "Connection closed by",
    "Connection reset by",
    "Permanently added",
];

/// `ssh OPTIONS -- HOST`.
pub fn ssh(host: &Host, options: &[&str]) -> Command {
    let mut command = Command::new("ssh");
    command.arg("-T").args(options);
    command.args(host.user.iter().flat_map(|user| ["-l", user]));
    command.args(host.port.map(|port| format!("-p{port}")));
    command.args(["--", &host.name]);
    command
}

/// Whether ssh could get an answer out of the user.
pub fn may_prompt(config: &Config) -> bool {
    !config.is_on("batchmode")
        && (Terminal::open().is_some() || env::var_os("SSH_ASKPASS").is_some())
}

pub async fn connect(
    host: &Host,
    config: &Config,
    settings: &Settings,
) -> Result<Connection, Failure> {
    let shell = |extra: &[&str], role: Role| {
        let mut command = ssh(host, &[&PLAIN, extra].concat());
        command.arg(deploy::SHELL);
        start(command, role)
    };
    // All hosts first try without questions, which can then come one host at a time.
    let mut result =
        deploy::start_agent(shell(&["-oBatchMode=yes"], Role::Transport)?, settings).await;
    if matches!(&result, Err(Failure::Ended(said)) if needs_answers(said)) && may_prompt(config) {
        let _turn = settings.shared.questions.lock().await;
        let _aside = crate::base::full_screen::step_aside();
        let patient = Settings { timeout: None, ..settings.clone() };
        result = deploy::start_agent(shell(&[], Role::Prompting)?, &patient).await;
    }
    result.map_err(|failure| interpret(host, failure))
}

fn needs_answers(said: &str) -> bool {
    (said.contains("Permission denied (") || said.contains("Host key verification failed"))
        && !said.contains("HAS CHANGED")
        && !said.contains("REVOKED")
}

/// Turns ssh's complaints into the cause and the remedy. Other failures pass unchanged.
pub fn interpret(host: &Host, failure: Failure) -> Failure {
    let Failure::Ended(said) = &failure else { return failure };
    let lines_with = |words: &[&str]| -> Vec<&str> {
        said.lines().filter(|line| words.iter().any(|word| line.contains(word))).collect()
    };
    let report = |cause: &str, words: &[&str], remedy: &str| {
        Failure::Final(format!("{cause}\n{}\n{remedy}", indented(&lines_with(words).join("\n"))))
    };
    let unreachable = ["ssh: ", "open failed", "timed out"];
    if said.contains("HAS CHANGED") {
        report(
            "a host key has changed:",
            &["Offending", "has changed"],
            "Someone may be intercepting the connection. If you know that the key was replaced, \
             remove the old one with ssh-keygen -R.",
        )
    } else if said.contains("REVOKED") || said.contains("revoked by") {
        report("a host key is revoked:", &["revoked"], "Have its administrator replace the key.")
    } else if said.contains("Host key verification failed") {
        let remedy = format!("Run `ssh {}` once, to check the key and store it.", host.name);
        report("a host key is not trusted:", &["ost key", "Certificate"], &remedy)
    } else if said.contains("Permission denied (") {
        report(
            "the login was refused:",
            &["Permission denied"],
            "Add your public key to ~/.ssh/authorized_keys there, as ssh-copy-id does.",
        )
    } else if !lines_with(&unreachable).is_empty() {
        report(
            "ssh could not connect:",
            &unreachable,
            "Check that it is up and runs an SSH server.",
        )
    } else if said.contains(DROPPED[0]) && lines_with(&DROPPED).len() == said.lines().count() {
        Failure::Dropped(said.replace('\n', "; "))
    } else {
        failure
    }
}
