//! Reads and appends to `known_hosts` files, for `trust`.
//!
//! libssh2's own reader misses wildcards and certificate authorities, and accepts a revoked key.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, Mac};
use sha1::Sha1;

use super::key::PublicKey;
use super::pattern;

/// The entries that apply to one host name.
#[derive(Default)]
pub struct Known {
    pub keys: Vec<KnownKey>,
    revoked: Vec<KnownKey>,
    pub has_authority: bool,
    /// All of them, as the lines of a file in which they apply to any name.
    pub lines: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct KnownKey {
    pub key: PublicKey,
    pub file: PathBuf,
    pub line: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    Known,
    Unknown,
    Changed(&'a KnownKey),
    Revoked(&'a KnownKey),
}

impl Known {
    /// `name` is in lower case, and is `[host]:port` for a port other than 22.
    pub fn load(files: &[PathBuf], name: &str) -> Self {
        let mut known = Self::default();
        for file in files {
            let bytes = fs::read(file).unwrap_or_default();
            for (line, text) in (1..).zip(String::from_utf8_lossy(&bytes).lines()) {
                let mut words = text.split_whitespace().peekable();
                let marker = words.next_if(|word| word.starts_with('@'));
                if !words.next().is_some_and(|names| applies(names, name)) {
                    continue;
                }
                let kind = words.next().map(kind_of_key);
                let key = words.next().and_then(PublicKey::from_base64);
                let Some(key) = key.filter(|key| kind == Some(key.kind())) else { continue };
                known.lines += format!("{} * {}\n", marker.unwrap_or(""), key.text()).trim_start();
                let entry = KnownKey { key, file: file.clone(), line };
                match marker {
                    None => known.keys.push(entry),
                    Some("@revoked") => known.revoked.push(entry),
                    Some(marker) => known.has_authority |= marker == "@cert-authority",
                }
            }
        }
        known
    }

    pub fn verdict(&self, key: &PublicKey) -> Verdict<'_> {
        if let Some(entry) = self.revoked.iter().find(|entry| entry.key == *key) {
            return Verdict::Revoked(entry);
        }
        if self.keys.iter().any(|entry| entry.key == *key) {
            return Verdict::Known;
        }
        let same_kind = self.keys.iter().find(|entry| entry.key.kind() == key.kind());
        same_kind.or(self.keys.first()).map_or(Verdict::Unknown, Verdict::Changed)
    }
}

/// The key type that a signature algorithm uses. RSA keys serve several algorithms.
pub fn kind_of_key(algorithm: &str) -> &str {
    if algorithm.starts_with("rsa-") { "ssh-rsa" } else { algorithm }
}

fn applies(names: &str, name: &str) -> bool {
    let Some(hashed) = names.strip_prefix("|1|") else {
        return !names.starts_with('#') && pattern::any_match(names.split(','), name);
    };
    hashed.split_once('|').is_some_and(|(salt, expected)| {
        BASE64_STANDARD.decode(salt).is_ok_and(|salt| hash(&salt, name) == expected)
    })
}

fn hash(salt: &[u8], name: &str) -> String {
    let mac = Hmac::<Sha1>::new_from_slice(salt).expect("HMAC takes a key of any length");
    BASE64_STANDARD.encode(mac.chain_update(name).finalize().into_bytes())
}

pub fn add(file: &Path, name: &str, key: &PublicKey, hashed: bool) -> io::Result<()> {
    let mut shown = name.to_owned();
    if hashed {
        let mut salt = [0; 20];
        getrandom::fill(&mut salt)?;
        shown = format!("|1|{}|{}", BASE64_STANDARD.encode(salt), hash(&salt, name));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))?;
    let unfinished = fs::read(file).is_ok_and(|bytes| bytes.last().is_some_and(|&it| it != b'\n'));
    let line = format!("{}{shown} {}\n", if unfinished { "\n" } else { "" }, key.text());
    // Append in one write, so that lines for hosts that are added at the same time do not
    // interleave.
    File::options().append(true).create(true).open(file)?.write_all(line.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> PublicKey {
        PublicKey([b"\0\0\0\x0bssh-ed25519\0\0\0\x20", &[byte; 32][..]].concat())
    }

    fn verdict(lines: &str, name: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, lines.replace("OURS", &key(1).text()).replace("OTHER", &key(2).text()))
            .unwrap();
        match Known::load(&[file.path().into()], name).verdict(&key(1)) {
            Verdict::Changed(entry) => format!("changed {}", entry.line),
            Verdict::Revoked(entry) => format!("revoked {}", entry.line),
            other => format!("{other:?}").to_lowercase(),
        }
    }

    #[test]
    fn lines_apply_by_wildcard_negation_and_port() {
        let cases = [
            ("x,GPU1 OURS comment\r\n", "gpu1", "known"),
            ("gpu?,*.lab OURS", "a.b.lab", "known"),
            ("gpu? OURS", "gpu10", "unknown"),
            ("gpu*,!gpu2 OURS", "gpu2", "unknown"),
            ("[gpu1]:2222 OURS", "[gpu1]:2222", "known"),
            ("[gpu1]:2222 OURS", "gpu1", "unknown"),
            ("#x,gpu1 OURS\n@cert-authority * OURS", "gpu1", "unknown"),
            ("gpu1 OTHER\ngpu1 OURS", "gpu1", "known"),
            ("\ngpu* OTHER", "gpu1", "changed 2"),
            ("gpu1 OURS\n@revoked * OURS", "gpu1", "revoked 2"),
        ];
        let mislabelled = format!("gpu1 {}", key(1).text().replacen("ed25519", "rsa", 1));
        assert_eq!(verdict(&mislabelled, "gpu1"), "unknown");
        for (lines, name, expected) in cases {
            assert_eq!(verdict(lines, name), expected, "{lines}");
        }
    }
}
