//! Connects through the `ssh` command, for what libssh2 cannot do.

use std::env;

use tokio::process::Command;

use super::config::Config;
use super::terminal::Terminal;
use crate::remote::error::indented;
use crate::remote::{ChildRole, ConnectError, Connection, Connector, deploy, relay, start};
use crate::spec::Host;

/// Turns off settings that suit interactive logins but not a job.
const PLAIN: [&str; 5] = [
    "-oClearAllForwardings=yes",
    "-oControlMaster=no",
    "-oForwardX11=no",
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
];
/// The messages of ssh and sshd for a connection that was dropped before the login.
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

/// Whether ssh has a way to prompt the user.
pub fn may_prompt(config: &Config) -> bool {
    !config.is_on("batchmode")
        && (relay::head_group().is_some_and(Terminal::is_held_by)
            || env::var_os("SSH_ASKPASS").is_some())
}

pub async fn connect(
    host: &Host,
    config: &Config,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    let shell = |extra: &[&str], role: ChildRole| {
        // An ssh that lacks this setting would refuse it.
        let stdin: &[&str] = if config.is_on("stdinnull") { &["-oStdinNull=no"] } else { &[] };
        let overruled: Vec<&str> = config.options.iter().map(String::as_str).collect();
        let mut command = ssh(host, &[&PLAIN, stdin, &overruled, extra].concat());
        command.arg(deploy::SHELL);
        start(command, role)
    };
    // Try without prompts first, in parallel. Hosts that need one then prompt one at a time.
    let mut result =
        deploy::start_agent(shell(&["-oBatchMode=yes"], ChildRole::Transport)?, connector).await;
    if matches!(&result, Err(ConnectError::Ended(stderr)) if needs_answers(stderr))
        && may_prompt(config)
    {
        let _permit = super::PROMPTS.lock().await;
        let _aside = relay::step_aside().await;
        let patient = Connector { timeout: None, ..connector.clone() };
        result = deploy::start_agent(shell(&[], ChildRole::Prompting)?, &patient).await;
    }
    result.map_err(|failure| interpret(host, failure))
}

fn needs_answers(stderr: &str) -> bool {
    (stderr.contains("Permission denied (") || stderr.contains("Host key verification failed"))
        && !stderr.contains("HAS CHANGED")
        && !stderr.contains("REVOKED")
}

/// Turns ssh's error messages into a cause and a remedy. Other failures pass unchanged.
pub fn interpret(host: &Host, failure: ConnectError) -> ConnectError {
    let ConnectError::Ended(stderr) = &failure else { return failure };
    let lines_with = |words: &[&str]| -> Vec<&str> {
        stderr.lines().filter(|line| words.iter().any(|word| line.contains(word))).collect()
    };
    let report = |cause: &str, words: &[&str], remedy: &str| {
        ConnectError::Final(format!(
            "{cause}\n{}\n{remedy}",
            indented(&lines_with(words).join("\n"))
        ))
    };
    let unreachable = ["ssh: ", "open failed", "timed out"];
    let misconfigured = ["Bad configuration option", "Bad owner or permissions"];
    if stderr.contains("HAS CHANGED") {
        report(
            "a host key has changed:",
            &["Offending", "has changed"],
            "Someone may be intercepting the connection. If you know that the key was replaced, \
             remove the old one with ssh-keygen -R.",
        )
    } else if stderr.contains("REVOKED") || stderr.contains("revoked by") {
        report("a host key is revoked:", &["revoked"], "Have its administrator replace the key.")
    } else if stderr.contains("Host key verification failed") {
        let remedy = format!("Run `ssh {}` once, to check the key and store it.", host.name);
        report("a host key is not trusted:", &["ost key", "Certificate"], &remedy)
    } else if stderr.contains("Too many authentication failures") {
        report(
            "it allows fewer keys than were offered:",
            &["Too many"],
            "Name the right key with IdentityFile, and set IdentitiesOnly yes.",
        )
    } else if stderr.contains("Permission denied (") && stderr.contains("bad permissions") {
        report(
            "ssh does not use a key that others can read:",
            &["bad permissions", "Permission denied"],
            "Make it private with chmod 600.",
        )
    } else if stderr.contains("Permission denied (") && !stderr.contains("publickey") {
        report(
            "the login was refused:",
            &["Permission denied"],
            "It takes no keys. Use a method that it lists: kinit for GSSAPI, a terminal for a password.",
        )
    } else if stderr.contains("Permission denied (") {
        report(
            "the login was refused:",
            &["Permission denied"],
            "Add your public key to ~/.ssh/authorized_keys there, as ssh-copy-id does.",
        )
    } else if !lines_with(&misconfigured).is_empty() {
        report("ssh refuses its configuration:", &misconfigured, "Correct that file.")
    } else if stderr.contains("Unable to negotiate") {
        report(
            "ssh has no algorithm in common with it:",
            &["Unable to negotiate"],
            "Allow an algorithm of its offer in ~/.ssh/config, or update its SSH server.",
        )
    } else if !lines_with(&unreachable).is_empty() {
        let remedy = if stderr.contains("Could not resolve") {
            "Check its spelling and this machine's DNS, or list the host by its address."
        } else if stderr.contains("Network is unreachable") {
            super::session::NO_ROUTE
        } else if stderr.contains("administratively prohibited") {
            "The jump host does not forward connections. Start the job from there."
        } else {
            "Check that it is up and runs an SSH server."
        };
        report("ssh could not connect:", &unreachable, remedy)
    } else if stderr.contains(DROPPED[0]) && lines_with(&DROPPED).len() == stderr.lines().count() {
        ConnectError::Dropped(stderr.replace('\n', "; "))
    } else {
        failure
    }
}
