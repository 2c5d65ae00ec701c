//! Reads SSH public keys, and what a private key file shows without its passphrase, for `login` and
//! `trust`.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(pub Vec<u8>);

impl PublicKey {
    pub fn from_base64(text: &str) -> Option<Self> {
        BASE64_STANDARD.decode(text).ok().map(Self)
    }

    pub fn from_file(path: &Path) -> Option<Self> {
        Self::from_base64(fs::read_to_string(path).ok()?.split_whitespace().nth(1)?)
    }

    /// Such as `ssh-ed25519`.
    pub fn kind(&self) -> &str {
        field(&mut &self.0[..]).and_then(|name| str::from_utf8(name).ok()).unwrap_or_default()
    }

    pub fn rsa_bits(&self) -> Option<u32> {
        let rest = &mut &self.0[..];
        match field(rest)? {
            b"ssh-rsa" => {}
            // A certificate starts with a nonce.
            b"ssh-rsa-cert-v01@openssh.com" => _ = field(rest)?,
            _ => return None,
        }
        let [_exponent, modulus] = [field(rest)?, field(rest)?];
        let first = modulus.iter().position(|&byte| byte != 0)?;
        Some(8 * (modulus.len() - first) as u32 - modulus[first].leading_zeros())
    }

    pub fn fingerprint(&self) -> String {
        format!("{} SHA256:{}", self.kind(), BASE64_STANDARD_NO_PAD.encode(Sha256::digest(&self.0)))
    }

    /// As in a `known_hosts` line.
    pub fn text(&self) -> String {
        format!("{} {}", self.kind(), BASE64_STANDARD.encode(&self.0))
    }
}

pub struct KeyFile {
    pub path: PathBuf,
    pub public: Option<PublicKey>,
    /// False if only the public key is here, which then selects a key in ssh-agent.
    pub is_private: bool,
    pub is_encrypted: bool,
    pub certificate: Option<PathBuf>,
}

impl KeyFile {
    pub fn read(path: PathBuf) -> Option<Self> {
        let beside = |ending: &str| PathBuf::from(format!("{}{ending}", path.display()));
        let text = fs::read_to_string(&path).unwrap_or_default();
        let header = openssh_header(&text);
        let is_private = text.contains("PRIVATE KEY");
        let is_encrypted = header.as_ref().map_or(text.contains("ENCRYPTED"), |(it, _)| *it);
        let public = (header.map(|(_, public)| public))
            .or_else(|| PublicKey::from_file(&beside(".pub")))
            .or_else(|| PublicKey::from_file(&path).filter(|_| !is_private));
        let certificate = Some(beside("-cert.pub")).filter(|it| it.exists());
        (is_private || public.is_some()).then_some(Self {
            path,
            public,
            is_private,
            is_encrypted,
            certificate,
        })
    }
}

/// Whether a key in OpenSSH's own format is encrypted, and its public half.
fn openssh_header(text: &str) -> Option<(bool, PublicKey)> {
    let body: String = text.lines().filter(|line| !line.starts_with("-----")).collect();
    let bytes = BASE64_STANDARD.decode(body).ok()?;
    let rest = &mut bytes.strip_prefix(b"openssh-key-v1\0")?;
    let [cipher, _derivation, _options] = [field(rest)?, field(rest)?, field(rest)?];
    let _key_count = rest.split_off(..4)?;
    Some((cipher != b"none", PublicKey(field(rest)?.into())))
}

/// Takes one length-prefixed field off the front.
fn field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
    rest.split_off(..length as usize)
}
