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
use super::session::allowed;
use super::trust::Trust;
use crate::spec::Host;

/// With these, the head's verdict on a host key needs more than `known_hosts`.
const OWN_CHECKS: [&str; 2] = ["knownhostscommand", "revokedhostkeys"];
/// These limit the signatures that prove a host's key or its certificate.
const ALGORITHMS: [&str; 2] = ["hostkeyalgorithms", "casignaturealgorithms"];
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
    /// The name that a host certificate must have.
    key_name: String,
    /// The head's lists for [`ALGORITHMS`].
    algorithms: [Option<String>; 2],
    least_rsa_bits: u32,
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
            key_name: config.get("hostkeyalias").unwrap_or(name).into(),
            algorithms: ALGORITHMS.map(|key| config.get(key).map(String::from)),
            least_rsa_bits: config.least_rsa_bits(),
            user: config.user(),
            port: config.port(),
            forwarded_agent: forward_agent(&config),
        })
    }

    /// The settings to resolve the relay's configuration with.
    pub(super) fn destination(&self) -> Vec<(&'static str, String)> {
        vec![
            ("hostname", self.hostname.clone()),
            ("canonicalizehostname", "no".into()),
            ("hostkeyalias", self.key_name.clone()),
            ("user", self.user.clone()),
            ("port", self.port.to_string()),
        ]
    }

    /// Changes the rest of that configuration. The returned file must stay open during the login.
    pub(super) fn apply(&self, config: &mut Config) -> io::Result<File> {
        let mut keys = File::from(memfd_create("known_hosts", MFdFlags::MFD_CLOEXEC)?);
        keys.write_all(self.known_hosts.as_bytes())?;
        // An ssh that lacks a setting would refuse it, so only those that are on are named.
        for (key, off) in TURNED_OFF {
            if config.is_on(key) {
                config.overrule(key, off);
            }
        }
        config.overrule("forwardagent", if self.forwarded_agent.is_some() { "yes" } else { "no" });
        if self.forwarded_agent.is_some() {
            // ssh forwards the agent that it uses, which must be the one that the relay was given.
            config.overrule("identityagent", "SSH_AUTH_SOCK");
        }
        config.overrule("stricthostkeychecking", "yes");
        let path = format!("/proc/{}/fd/{}", process::id(), keys.as_raw_fd());
        config.overrule("userknownhostsfile", &path);
        if config.least_rsa_bits() < self.least_rsa_bits {
            config.overrule("requiredrsasize", &self.least_rsa_bits.to_string());
        }
        for (key, heads) in ALGORITHMS.into_iter().zip(&self.algorithms) {
            heads.iter().try_for_each(|heads| limit_algorithms(config, key, heads))?;
        }
        Ok(keys)
    }
}

/// Drops from the relay's list what the head's lacks. The two may have different versions of ssh, so
/// the head's list is not simply taken over.
fn limit_algorithms(config: &mut Config, key: &str, heads: &str) -> io::Result<()> {
    if !config.has_command {
        // libssh2 passes over the names that it does not know.
        config.overrule(key, heads);
        return Ok(());
    }
    let Some(own) = config.get(key) else { return Ok(()) };
    let (mut common, others): (Vec<&str>, Vec<&str>) =
        own.split(',').partition(|&name| allowed(heads, vec![name]).contains(&name));
    if common.is_empty() {
        return Err(io::Error::other(format!("the relay allows none of the head's {key}")));
    }
    if !others.is_empty() {
        // Given a list, ssh no longer puts the algorithms of the known keys first.
        Trust::load(config, None).order(&mut common);
        config.overrule(key, &common.join(","));
    }
    Ok(())
}
