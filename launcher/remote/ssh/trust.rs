//! Decides by OpenSSH's rules whether to accept the key that a host presents.

use std::net::IpAddr;
use std::path::PathBuf;

use super::SshError;
use super::config::Config;
use super::key::PublicKey;
use super::known_hosts::{self, Known, KnownKey, Verdict};
use crate::base::log;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Strictness {
    Yes,
    Ask,
    AcceptNew,
    No,
}

pub struct Trust {
    config: Config,
    strictness: Strictness,
    files: Vec<PathBuf>,
    /// What `known_hosts` calls this host.
    name: String,
    known: Known,
    /// A key that the user has just confirmed.
    confirmed: Option<PublicKey>,
}

impl Trust {
    pub fn load(config: &Config, confirmed: Option<PublicKey>) -> Self {
        let setting = config.get("stricthostkeychecking").unwrap_or("ask").to_lowercase();
        let strictness = match &*setting {
            "ask" => Strictness::Ask,
            "accept-new" => Strictness::AcceptNew,
            "no" | "false" | "off" => Strictness::No,
            _ => Strictness::Yes,
        };
        let files =
            [config.files("userknownhostsfile"), config.files("globalknownhostsfile")].concat();
        let name = match config.get("hostkeyalias") {
            Some(alias) => alias.to_lowercase(),
            None => with_port(config.hostname(), config.port()),
        };
        let known = Known::load(&files, &name);
        Self { config: config.clone(), strictness, files, name, known, confirmed }
    }

    pub fn expects_certificate(&self) -> bool {
        self.known.has_authority || self.without_port().has_authority
    }

    /// [`Known::lines`], or `None` if they would admit no key.
    pub fn known_lines(&self) -> Option<String> {
        let bare = self.without_port();
        let admits = |known: &Known| known.has_authority || !known.keys.is_empty();
        (admits(&self.known) || admits(&bare)).then(|| self.known.lines.clone() + &bare.lines)
    }

    /// Sorts first the algorithms for which a key is on file, as ssh does. Otherwise a host with
    /// several keys could present one that looks changed.
    pub fn order(&self, algorithms: &mut [&str]) {
        algorithms.sort_by_key(|&algorithm| {
            let kind = known_hosts::kind_of_key(algorithm);
            !self.known.keys.iter().any(|entry| entry.key.kind() == kind)
        });
    }

    pub fn check(&self, key: &PublicKey, address: IpAddr) -> Result<(), SshError> {
        if let Some(bits) = key.rsa_bits().filter(|&bits| bits < self.config.least_rsa_bits()) {
            return Err(SshError::fatal(format!(
                "its RSA host key has only {bits} bits, fewer than RequiredRSASize.\n\
                 Give the host a stronger key."
            )));
        }
        if self.config.is_on("checkhostip") && self.config.get("hostkeyalias").is_none() {
            let name = with_port(&address.to_string(), self.config.port());
            self.refuse_if_bad(&Known::load(&self.files, &name).verdict(key), &name, key)?;
        }
        let verdict = self.known.verdict(key);
        self.refuse_if_bad(&verdict, &self.name, key)?;
        match verdict {
            Verdict::Unknown => self.check_unknown(key),
            Verdict::Changed(_) => {
                let name = &self.name;
                log::warn(format_args!(
                    "the host key of {name} has changed; going on, since StrictHostKeyChecking is off"
                ));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn refuse_if_bad(
        &self,
        verdict: &Verdict,
        name: &str,
        key: &PublicKey,
    ) -> Result<(), SshError> {
        let place = |entry: &KnownKey| format!("{}:{}", entry.file.display(), entry.line);
        match verdict {
            Verdict::Revoked(entry) => Err(SshError::fatal(format!(
                "its host key is revoked by {}.\nHave its administrator replace the key.",
                place(entry)
            ))),
            Verdict::Changed(entry) if self.strictness != Strictness::No => {
                Err(SshError::fatal(format!(
                    "its host key has changed: {} is not the key in {}.\n\
                     Someone may be intercepting the connection. If you know that the key was \
                     replaced, run: ssh-keygen -f '{}' -R '{name}'",
                    key.fingerprint(),
                    place(entry),
                    entry.file.display()
                )))
            }
            _ => Ok(()),
        }
    }

    fn check_unknown(&self, key: &PublicKey) -> Result<(), SshError> {
        match self.without_port().verdict(key) {
            Verdict::Known => return Ok(()),
            revoked @ Verdict::Revoked(_) => return self.refuse_if_bad(&revoked, &self.name, key),
            _ => {}
        }
        match self.strictness {
            Strictness::Yes => return Err(SshError::fatal(unknown(&self.config, key))),
            Strictness::Ask if self.confirmed.as_ref() != Some(key) => {
                return Err(SshError::UnknownKey(key.clone()));
            }
            _ => {}
        }
        let hashed = self.config.is_on("hashknownhosts");
        if let Some(file) = self.config.files("userknownhostsfile").first()
            && let Err(error) = known_hosts::add(file, &self.name, key, hashed)
        {
            let (name, file) = (&self.name, file.display());
            log::warn(format_args!("cannot add the host key of {name} to {file}: {error}"));
        }
        Ok(())
    }

    /// For a port other than 22, ssh also accepts the entries for the bare name.
    fn without_port(&self) -> Known {
        if self.name.starts_with('[') && self.known.keys.is_empty() {
            Known::load(&self.files, &self.config.hostname().to_lowercase())
        } else {
            Known::default()
        }
    }
}

pub fn unknown(config: &Config, key: &PublicKey) -> String {
    let file = config.files("userknownhostsfile").into_iter().next();
    let file = file.unwrap_or_else(|| config.path("~/.ssh/known_hosts"));
    format!(
        "its host key ({}) is not in known_hosts.\n\
         If that is the right key, add it: ssh-keyscan -p {} {} >> '{}'\n\
         Or set StrictHostKeyChecking to accept-new in ~/.ssh/config.",
        key.fingerprint(),
        config.port(),
        config.hostname(),
        file.display()
    )
}

fn with_port(name: &str, port: u16) -> String {
    if port == 22 { name.to_lowercase() } else { format!("[{}]:{port}", name.to_lowercase()) }
}
