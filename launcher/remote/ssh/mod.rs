//! Reaches a host as `ssh` would: through libssh2 where that is enough, else through the command.
//!
//! A question to the user ends the attempt that raised it, so typing never counts against the time
//! limit. The next attempt starts with the answer.

pub mod command;
mod config;
mod config_files;
#[cfg(test)]
mod fuzz;
mod key;
mod known_hosts;
mod login;
mod pattern;
mod pump;
mod session;
mod terminal;
mod trust;

use std::io;
use std::path::Path;

use self::config::Config;
use self::key::PublicKey;
pub use self::login::Passphrases;
use self::terminal::Terminal;
use super::{Connection, Failure, Settings, deploy};
use crate::spec::Host;

/// Why libssh2 did not get to a shell.
enum Obstacle {
    /// The `ssh` command must not try after this. A changed or revoked host key is one.
    Failed(Failure),
    /// What is needed that libssh2 lacks.
    Unsupported(String),
    /// The configuration says to ask about this host key.
    UnknownKey(PublicKey),
    Refused(login::Refusal),
}

impl Obstacle {
    fn fatal(text: impl Into<String>) -> Self {
        Self::Failed(Failure::Final(text.into()))
    }
}

impl From<Failure> for Obstacle {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<io::Error> for Obstacle {
    fn from(error: io::Error) -> Self {
        Self::fatal(format!("this machine could not open a connection: {error}"))
    }
}

pub async fn connect(host: &Host, settings: &Settings) -> Result<Connection, Failure> {
    let mut config = settings.in_time(Config::resolve(host)).await??;
    if !settings.may_ask {
        config.turn_on("batchmode");
    }
    let obstacle = match config.beyond_libssh2() {
        Some(setting) => Obstacle::Unsupported(setting.into()),
        None => match open_shell(host, &config, settings).await {
            Ok(shell) => return deploy::start_agent(shell, settings).await,
            Err(obstacle) => obstacle,
        },
    };
    let may_prompt = || config.has_command && command::may_prompt(&config);
    match obstacle {
        Obstacle::Failed(failure) => return Err(failure),
        Obstacle::Unsupported(what) if !config.has_command => {
            return Err(Failure::Final(format!(
                "it needs the ssh command ({what}).\nInstall OpenSSH's client."
            )));
        }
        Obstacle::Unsupported(_) => {}
        // With no terminal, ssh may still have a program to ask through.
        Obstacle::UnknownKey(_) if may_prompt() => {}
        Obstacle::UnknownKey(key) => return Err(Failure::Final(trust::unknown(&config, &key))),
        Obstacle::Refused(refusal) => {
            let askable = refusal.takes_passwords || refusal.locked.is_some();
            if !(refusal.ssh_may_succeed && config.has_command || askable && may_prompt()) {
                return Err(Failure::Final(refusal.explain(&config)));
            }
        }
    }
    command::connect(host, &config, settings).await
}

async fn open_shell(
    host: &Host,
    config: &Config,
    settings: &Settings,
) -> Result<Connection, Obstacle> {
    let questions = &settings.shared.questions;
    let terminal = || if config.is_on("batchmode") { None } else { Terminal::open() };
    let mut confirmed: Option<PublicKey> = None;
    loop {
        let typed = questions.lock().await.clone();
        let opening = session::open_shell(config, confirmed.clone(), typed.clone());
        let obstacle = match settings.in_time(opening).await? {
            Err(obstacle @ (Obstacle::UnknownKey(_) | Obstacle::Refused(_))) => obstacle,
            other => return other,
        };
        let mut latest = questions.lock().await;
        let may_ask = !matches!(&obstacle, Obstacle::Refused(it) if it.locked.is_none());
        let _aside =
            (may_ask && !config.is_on("batchmode")).then(crate::base::full_screen::step_aside);
        match (&obstacle, terminal()) {
            (Obstacle::UnknownKey(key), Some(terminal)) => {
                confirm(&terminal, host, key).await?;
                confirmed = Some(key.clone());
            }
            (Obstacle::Refused(login::Refusal { locked: Some(file), .. }), Some(terminal)) => {
                // Another host may have asked in the meantime.
                if latest.get(file) == typed.get(file) {
                    ask_passphrase(terminal, file, &mut latest).await;
                }
            }
            _ => return Err(obstacle),
        }
    }
}

async fn confirm(terminal: &Terminal, host: &Host, key: &PublicKey) -> Result<(), Obstacle> {
    let question = format!("{host} is new, with key {}. Trust it (yes/no)?", key.fingerprint());
    if terminal.ask(&question).await.trim().eq_ignore_ascii_case("yes") {
        Ok(())
    } else {
        Err(Obstacle::fatal("its host key was not accepted.\nAnswer yes if it is the right one."))
    }
}

async fn ask_passphrase(terminal: Terminal, file: &Path, typed: &mut Passphrases) {
    let answers = typed.entry(file.into()).or_default();
    let again = if answers.is_empty() { "" } else { "that was wrong; " };
    answers.push(terminal.ask_secret(&format!("{again}passphrase for {}:", file.display())).await);
}
