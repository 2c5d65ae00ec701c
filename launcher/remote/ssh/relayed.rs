//! A login that a relay makes for the head. The head's configuration decides where it leads and
//! which host keys count. The relay's host supplies only the credentials.

use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::process;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::trust::Trust;
use crate::spec::Host;

/// With these, the head's verdict on a host key needs more than `known_hosts`.
const OWN_CHECKS: [&str; 2] = ["knownhostscommand", "revokedhostkeys"];
/// On the relay's host, these could lead elsewhere, admit another host key or change a file.
const TURNED_OFF: [(&str, &str); 11] = [
    ("proxyjump", "none"),
    ("proxycommand", "none"),
    ("controlpath", "none"),
    ("globalknownhostsfile", "none"),
    ("knownhostscommand", "none"),
    ("verifyhostkeydns", "no"),
    ("nohostauthenticationforlocalhost", "no"),
    ("gssapikeyexchange", "no"),
    ("checkhostip", "no"),
    ("updatehostkeys", "no"),
    ("addkeystoagent", "no"),
];

/// It holds nothing secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    hostname: String,
    user: String,
    port: u16,
    /// The head's lines for this host, with `*` for its name.
    known_hosts: String,
    /// The head's `ForwardAgent` for this host, unless that is off.
    pub forwarded_agent: Option<String>,
}

/// The head's `ForwardAgent` for `host`, unless that is off.
pub async fn forwarded_agent(host: &Host) -> Option<String> {
    forward_agent(&Config::resolve(host).await.ok()?)
}

fn forward_agent(config: &Config) -> Option<String> {
    let is_forwarded = config.has_command && config.is_on("forwardagent");
    config.get("forwardagent").filter(|_| is_forwarded).map(String::from)
}

impl Login {
    /// `None` if a relay could not tell that it has reached the host which the head means.
    pub async fn resolve(host: &Host) -> Option<Self> {
        let config = Config::resolve(host).await.ok()?;
        // Behind a tunnel or a proxy, such a name means another machine than it does on the relay.
        let name = config.hostname();
        let is_loopback =
            name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        if is_loopback || OWN_CHECKS.iter().any(|it| config.is_on(it)) {
            return None;
        }
        Some(Self {
            known_hosts: Trust::load(&config, None).known_lines()?,
            hostname: config.hostname().into(),
            user: config.user(),
            port: config.port(),
            forwarded_agent: forward_agent(&config),
        })
    }

    /// Changes the relay's configuration. The returned file must stay open during the login.
    pub(super) fn apply(&self, config: &mut Config) -> io::Result<File> {
        let mut keys = File::from(memfd_create("known_hosts", MFdFlags::MFD_CLOEXEC)?);
        keys.write_all(self.known_hosts.as_bytes())?;
        // An ssh that lacks a setting would refuse it, so only those that are on are named.
        for (key, off) in TURNED_OFF {
            if config.is_on(key) {
                config.overrule(key, off);
            }
        }
        config.overrule("hostname", &self.hostname);
        config.overrule("user", &self.user);
        config.overrule("port", &self.port.to_string());
        config.overrule("forwardagent", if self.forwarded_agent.is_some() { "yes" } else { "no" });
        if self.forwarded_agent.is_some() {
            // ssh forwards the agent that it uses, which must be the one that the relay was given.
            config.overrule("identityagent", "SSH_AUTH_SOCK");
        }
        config.overrule("stricthostkeychecking", "yes");
        let path = format!("/proc/{}/fd/{}", process::id(), keys.as_raw_fd());
        config.overrule("userknownhostsfile", &path);
        Ok(keys)
    }
}
