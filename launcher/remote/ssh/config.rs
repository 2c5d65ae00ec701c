//! The user's SSH configuration for one host, as `ssh -G` resolves it.

use std::collections::HashMap;
use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;

use nix::unistd::{User, getuid};

use super::{command, config_files};
use crate::remote::ConnectError;
use crate::spec::Host;

/// Settings that only the `ssh` command can honour, unless they are off.
const BEYOND_LIBSSH2: [&str; 11] = [
    "ProxyJump",
    "ProxyCommand",
    "BindAddress",
    "BindInterface",
    "CertificateFile",
    "PKCS11Provider",
    "KnownHostsCommand",
    "RevokedHostKeys",
    "VerifyHostKeyDNS",
    "NoHostAuthenticationForLocalhost",
    "GSSAPIKeyExchange",
];

/// Keys are in lower case. Where a key holds one value, the first counts.
pub type Values = HashMap<String, Vec<String>>;

#[derive(Clone)]
pub struct Config {
    /// The name in the host list.
    alias: String,
    values: Values,
    /// Whether the `ssh` command is installed.
    pub has_command: bool,
    /// The options that tell the `ssh` command of what has been overruled.
    pub options: Vec<String>,
}

impl Config {
    pub async fn resolve(host: &Host) -> Result<Self, ConnectError> {
        Self::resolve_with(host, &[]).await
    }

    /// The `overruled` settings are in force while the files are read, since `Match` sees them.
    pub async fn resolve_with(
        host: &Host,
        overruled: &[(&str, String)],
    ) -> Result<Self, ConnectError> {
        let options: Vec<String> = overruled.iter().map(|(key, it)| option(key, it)).collect();
        let words: Vec<&str> = options.iter().map(String::as_str).chain(["-G"]).collect();
        let mut ssh = command::ssh(host, &words);
        let (mut values, has_command) =
            match ssh.stdin(Stdio::null()).kill_on_drop(true).output().await {
                Ok(output) if output.status.success() => {
                    let mut values = Values::new();
                    let text = String::from_utf8_lossy(&output.stdout);
                    for (key, value) in text.lines().filter_map(|line| line.split_once(' ')) {
                        values.entry(key.into()).or_default().push(value.into());
                    }
                    (values, true)
                }
                Ok(output) => {
                    let stderr = String::from_utf8_lossy(&output.stderr);
                    let stderr = stderr.trim_end();
                    return Err(ConnectError::Final(format!(
                        "ssh rejects its configuration:\n{stderr}"
                    )));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let files = [home().join(".ssh/config"), "/etc/ssh/ssh_config".into()];
                    (config_files::read(host, &files).map_err(ConnectError::Final)?, false)
                }
                Err(error) => {
                    return Err(ConnectError::Final(format!("cannot run ssh -G: {error}")));
                }
            };
        values.extend(overruled.iter().map(|(key, value)| (key.to_string(), vec![value.clone()])));
        Ok(Self { alias: host.name.clone(), values, has_command, options })
    }

    pub fn all(&self, key: &str) -> &[String] {
        self.values.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).first().map(String::as_str)
    }

    pub fn is_on(&self, key: &str) -> bool {
        let off = |value: &str| ["no", "false", "none", "off"].contains(&&*value.to_lowercase());
        self.get(key).is_some_and(|value| !off(value))
    }

    pub fn turn_on(&mut self, key: &str) {
        self.values.insert(key.into(), vec!["yes".into()]);
    }

    pub fn overrule(&mut self, key: &str, value: &str) {
        self.values.insert(key.into(), vec![value.into()]);
        self.options.push(option(key, value));
    }

    pub fn hostname(&self) -> &str {
        self.get("hostname").unwrap_or(&self.alias)
    }

    pub fn port(&self) -> u16 {
        self.get("port").and_then(|port| port.parse().ok()).unwrap_or(22)
    }

    pub fn least_rsa_bits(&self) -> u32 {
        self.get("requiredrsasize").and_then(|it| it.parse().ok()).unwrap_or(1024)
    }

    pub fn user(&self) -> String {
        self.get("user").map_or_else(local_user, String::from)
    }

    /// The setting that requires the `ssh` command, if any does.
    pub fn beyond_libssh2(&self) -> Option<&'static str> {
        if let Some(name) = BEYOND_LIBSSH2.into_iter().find(|it| self.is_on(&it.to_lowercase())) {
            return Some(name);
        }
        // A live master connection may be the only way in that needs no second factor.
        let master = self.get("controlpath").filter(|_| self.is_on("controlpath"));
        if self.has_command && master.is_some_and(|it| self.path(it).exists()) {
            return Some("ControlPath");
        }
        if self.has_command && self.is_on("forwardagent") {
            return Some("ForwardAgent");
        }
        let preferred = self.get("preferredauthentications").unwrap_or("publickey");
        (!self.is_on("pubkeyauthentication") || !preferred.contains("publickey"))
            .then_some("a login without keys")
    }

    /// Splits a setting that lists several files on one line.
    pub fn files(&self, key: &str) -> Vec<PathBuf> {
        let mut paths: Vec<String> = Vec::new();
        for word in
            self.get(key).filter(|_| self.is_on(key)).into_iter().flat_map(|it| it.split(' '))
        {
            // `ssh -G` does not quote, so a word that cannot start a path continues the last one.
            let starts_path = word.starts_with(['/', '~', '%', '$']) || self.path(word).is_file();
            match paths.last_mut() {
                Some(last) if !starts_path && !self.path(last).is_file() => {
                    *last += &format!(" {word}");
                }
                _ => paths.push(word.into()),
            }
        }
        paths.iter().map(|path| self.path(path)).collect()
    }

    /// Fills in `~`, `${VARIABLE}` and the `%` tokens.
    pub fn path(&self, template: &str) -> PathBuf {
        let template = template.strip_prefix("~/").map_or(template.into(), |it| format!("%d/{it}"));
        let mut path = String::new();
        let mut rest = template.chars();
        while let Some(next) = rest.next() {
            match next {
                '%' => path += &rest.next().map(|token| self.token(token)).unwrap_or_default(),
                '$' if rest.as_str().starts_with('{') => {
                    let name: String = rest.by_ref().skip(1).take_while(|&it| it != '}').collect();
                    path += &env::var(name).unwrap_or_default();
                }
                _ => path.push(next),
            }
        }
        path.into()
    }

    fn token(&self, token: char) -> String {
        match token {
            'd' => home().display().to_string(),
            'h' => self.hostname().into(),
            'i' => getuid().to_string(),
            'k' => self.get("hostkeyalias").unwrap_or(&self.alias).into(),
            'L' => self.token('l').split('.').next().unwrap_or_default().into(),
            'l' => Host::this_machine().name,
            'n' => self.alias.clone(),
            'p' => self.port().to_string(),
            'r' => self.user(),
            'u' => local_user(),
            other => other.into(),
        }
    }
}

fn option(key: &str, value: &str) -> String {
    // ssh would take the zone of an IPv6 address for a token.
    let value = if key == "hostname" { &value.replace('%', "%%") } else { value };
    format!("-o{key}={value}")
}

fn account() -> Option<User> {
    User::from_uid(getuid()).ok().flatten()
}

/// Like ssh, this prefers the password database to `$HOME`.
pub fn home() -> PathBuf {
    account().map(|user| user.dir).or_else(env::home_dir).unwrap_or_default()
}

fn local_user() -> String {
    account().map(|user| user.name).or_else(|| env::var("USER").ok()).unwrap_or_default()
}
