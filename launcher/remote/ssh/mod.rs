//! Connects to a host as `ssh` would: through libssh2 where that is enough, else through the
//! command.
//!
//! A prompt ends the attempt that raised it, so typing never counts against the host timeout. The
//! next attempt starts with the answer.

pub mod command;
mod config;
mod config_files;
#[cfg(test)]
mod fuzz;
mod key;
mod known_hosts;
mod login;
mod pattern;
mod policy;
mod pump;
mod relayed;
mod session;
mod terminal;
mod trust;

use std::io;
use std::sync::LazyLock;

use tokio::sync::Mutex;

use self::config::Config;
use self::key::PublicKey;
pub use self::login::Passphrases;
pub use self::relayed::{Login, forwarded_agent};
pub use self::terminal::Terminal;
use super::relay::{self, Question};
use super::{ConnectError, Connection, Connector, NO_ANSWER_REMEDY, deploy};
use crate::spec::Host;

/// The passphrases typed so far. The lock is held during a prompt, since there is one terminal.
static PROMPTS: LazyLock<Mutex<Passphrases>> = LazyLock::new(Mutex::default);

/// Why libssh2 did not get to a shell.
enum SshError {
    /// The `ssh` command must not be tried after this, as after a changed or revoked host key.
    Failed(ConnectError),
    /// The host needs this feature, which libssh2 lacks.
    Unsupported(String),
    /// The configuration says to ask about this host key.
    UnknownKey(PublicKey),
    Refused(login::Refusal),
}

impl SshError {
    fn fatal(text: impl Into<String>) -> Self {
        Self::Failed(ConnectError::Final(text.into()))
    }
}

impl From<ConnectError> for SshError {
    fn from(failure: ConnectError) -> Self {
        Self::Failed(failure)
    }
}

impl From<io::Error> for SshError {
    fn from(error: io::Error) -> Self {
        Self::fatal(format!("this machine could not open a connection: {error}"))
    }
}

/// Starts with the passphrases that the user has typed before.
pub async fn remember(passphrases: Passphrases) {
    *PROMPTS.lock().await = passphrases;
}

pub async fn connect(host: &Host, connector: &Connector) -> Result<Connection, ConnectError> {
    let destination = connector.login.as_ref().map(|it| it.destination()).unwrap_or_default();
    let mut config = connector.with_timeout(Config::resolve_with(host, &destination)).await??;
    if !connector.may_ask {
        config.turn_on("batchmode");
    }
    let applied = connector.login.as_ref().map(|it| it.apply(&mut config)).transpose();
    let _known_hosts = applied.map_err(|error| ConnectError::Final(error.to_string()))?;
    let error = match config.beyond_libssh2() {
        Some(setting) => SshError::Unsupported(setting.into()),
        None => match open_shell(host, &config, connector).await {
            Ok(shell) => {
                return deploy::start_agent(shell, connector).await.map_err(
                    |failure| match failure {
                        ConnectError::Ended(why) if why.contains(pump::BROKE) => {
                            ConnectError::Dropped(why)
                        }
                        ConnectError::Final(why) => ConnectError::Final(after_login(&why)),
                        other => other,
                    },
                );
            }
            Err(error) => error,
        },
    };
    let may_prompt = || config.has_command && command::may_prompt(&config);
    match error {
        SshError::Failed(failure) => return Err(failure),
        SshError::Unsupported(what) if !config.has_command => {
            return Err(ConnectError::Final(format!(
                "it needs the ssh command ({what}).\nInstall OpenSSH's client."
            )));
        }
        SshError::Unsupported(_) => {}
        // Without a terminal, ssh may still prompt through `SSH_ASKPASS`.
        SshError::UnknownKey(_) if may_prompt() => {}
        SshError::UnknownKey(key) => {
            return Err(ConnectError::Final(trust::unknown(&config, &key)));
        }
        SshError::Refused(refusal) => {
            let askable = refusal.takes_passwords || refusal.locked.is_some();
            if !(refusal.ssh_may_succeed && config.has_command || askable && may_prompt()) {
                return Err(ConnectError::Final(refusal.explain(&config)));
            }
        }
    }
    command::connect(host, &config, connector).await
}

/// Once the login has worked, silence is no reason to suspect the host's power or a firewall.
fn after_login(why: &str) -> String {
    why.replace(
        NO_ANSWER_REMEDY,
        "The login worked, so check that your start-up files there finish and that its home \
         directory answers, or raise --host-timeout.",
    )
}

async fn open_shell(
    host: &Host,
    config: &Config,
    connector: &Connector,
) -> Result<Connection, SshError> {
    let mut confirmed: Option<PublicKey> = None;
    loop {
        let typed = PROMPTS.lock().await.clone();
        let opening = session::open_shell(config, confirmed.clone(), typed.clone());
        let error = match connector.with_timeout(opening).await? {
            Err(error @ (SshError::UnknownKey(_) | SshError::Refused(_))) => error,
            other => return other,
        };
        let mut latest = PROMPTS.lock().await;
        match &error {
            _ if config.is_on("batchmode") => return Err(error),
            SshError::UnknownKey(key) => {
                let text =
                    format!("{host} is new, with key {}. Trust it (yes/no)?", key.fingerprint());
                let Some(answer) = relay::ask(Question::Text(text)).await else {
                    return Err(error);
                };
                if !answer.trim().eq_ignore_ascii_case("yes") {
                    return Err(SshError::fatal(
                        "its host key was not accepted.\nAnswer yes if it is the right one.",
                    ));
                }
                confirmed = Some(key.clone());
            }
            SshError::Refused(login::Refusal { locked: Some(file), .. }) => {
                // The user may have typed it for another host in the meantime.
                if latest.get(file) == typed.get(file) {
                    let Some(answer) = relay::ask(Question::Passphrase(file.clone())).await else {
                        return Err(error);
                    };
                    latest.entry(file.clone()).or_default().push(answer);
                }
            }
            _ => return Err(error),
        }
    }
}
