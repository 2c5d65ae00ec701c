//! The user's limits on login keys, which `ssh` keeps and libssh2 knows nothing of.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::unistd::getuid;

use super::config::Config;
use super::key::{KeyFile, PublicKey};
use super::pattern;

const CERTIFICATE: &str = "-cert-v01@openssh.com";
const RSA: [&str; 3] = ["rsa-sha2-512", "rsa-sha2-256", "ssh-rsa"];

pub struct KeyPolicy<'a> {
    /// PubkeyAcceptedAlgorithms, if it is set or `ssh -G` has filled it in.
    algorithms: Option<&'a str>,
    least_rsa_bits: Option<u32>,
}

impl<'a> KeyPolicy<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self {
            // The second is its name before OpenSSH 8.5.
            algorithms: config
                .get("pubkeyacceptedalgorithms")
                .or(config.get("pubkeyacceptedkeytypes")),
            least_rsa_bits: config.get("requiredrsasize").and_then(|it| it.parse().ok()),
        }
    }

    fn allows(&self, algorithm: &str) -> bool {
        let is_in = |list: &str| pattern::any_match(list.split(','), algorithm);
        // Without `ssh -G`, the list may still be a change to the default, which lacks SHA-1.
        let is_default = !algorithm.starts_with("ssh-rsa") && !algorithm.starts_with("ssh-dss");
        match self.algorithms.map(|list| (list.split_at_checked(1), list)) {
            None => is_default,
            Some((Some(("+" | "^", added)), _)) => is_default || is_in(added),
            Some((Some(("-", removed)), _)) => is_default && !is_in(removed),
            Some((_, list)) => is_in(list),
        }
    }

    /// The signature algorithms that an RSA key or certificate may use, as libssh2 names them.
    pub fn rsa_algorithms(&self, key: &PublicKey) -> Vec<&'static str> {
        let suffix = if key.kind().ends_with(CERTIFICATE) { CERTIFICATE } else { "" };
        RSA.into_iter().filter(|name| self.allows(&format!("{name}{suffix}"))).collect()
    }

    /// The error completes "the key …".
    pub fn check(&self, key: &PublicKey) -> Result<(), &'static str> {
        let is_allowed = match key.rsa_bits() {
            Some(bits) if bits < self.least_rsa_bits.unwrap_or(1024) => {
                return Err("is shorter than RequiredRSASize");
            }
            Some(_) => !self.rsa_algorithms(key).is_empty(),
            None => self.allows(key.kind()),
        };
        if is_allowed { Ok(()) } else { Err("is not in PubkeyAcceptedAlgorithms") }
    }

    /// Whether a key must be known before it is offered.
    pub fn has_limits(&self) -> bool {
        self.algorithms.is_some() || self.least_rsa_bits.is_some()
    }
}

/// Like ssh, this minds only the user's own files.
pub fn is_open_to_others(file: &KeyFile) -> bool {
    fs::metadata(&file.path).is_ok_and(|it| it.uid() == getuid().as_raw() && it.mode() & 0o077 != 0)
}
