//! No file of SSH's makes a parser panic, hang or take much memory.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcx_fuzz::fuzz;
use tempfile::NamedTempFile;

use super::config_files;
use super::key::{KeyFile, PublicKey};
use super::known_hosts::{Known, Verdict};
use crate::spec::Host;

fn fields(fields: &[&[u8]]) -> Vec<u8> {
    fields.iter().flat_map(|it| [&(it.len() as u32).to_be_bytes(), *it].concat()).collect()
}

fn key() -> PublicKey {
    PublicKey(fields(&[b"ssh-rsa", &[1, 0, 1], &[0, 200, 1, 2, 3]]))
}

#[test]
fn configuration_files() {
    let example =
        "Host gpu? !gpu2 *.lab\n HostName %h.lab\n PORT=2222\n IdentityFile \"a b\"\nMatch all\n";
    let (file, mut host) = (NamedTempFile::new().unwrap(), Host::default());
    host.name = "gpu1".into();
    fuzz(1000, &[example], |bytes| {
        fs::write(&file, bytes).unwrap();
        config_files::read(&host, &[file.path().into()]).is_ok()
    });
}

#[test]
fn known_hosts_files() {
    let (file, key) = (NamedTempFile::new().unwrap(), key());
    let text = key.text();
    let example = format!("gpu*,!gpu2 {text}\n@revoked old {text}\n|1|c2FsdA==|aGFzaA== {text}\n");
    fuzz(1000, &[example], |bytes| {
        fs::write(&file, bytes).unwrap();
        Known::load(&[file.path().into()], "gpu1").verdict(&key) == Verdict::Known
    });
}

#[test]
fn keys() {
    let header = [&b"openssh-key-v1\0"[..], &fields(&[b"none", b"none", b""]), &[0, 0, 0, 1]];
    let file = NamedTempFile::new().unwrap();
    fuzz(1000, &[[header.concat(), fields(&[&key().0])].concat()], |bytes| {
        let body = BASE64_STANDARD.encode(bytes);
        fs::write(&file, format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{body}\n")).unwrap();
        let public = KeyFile::read(file.path().into()).and_then(|it| it.public);
        public.is_some_and(|it| it.fingerprint().starts_with("ssh-rsa") & it.rsa_bits().is_some())
    });
}
