//! Both ends of a connection prove that they know a secret, without sending it.
//!
//! The caller sends the protocol's magic, the name of a key and a nonce. The listener answers with
//! a verdict, its own nonce and its proof; the caller sends its proof; the listener confirms.
//! Every message has a fixed size, so a stranger cannot make either side allocate.

use std::io;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::ControlSocket;
use crate::base::os::random_bytes;

/// The last byte is a version. Raise it with any change to a message or a shared-memory layout that
/// ranks exchange.
pub(super) const MAGIC: [u8; 8] = *b"rcx-net3";
const KNOWN: u8 = 1;
const UNKNOWN: u8 = 2;
const OTHER_VERSION: u8 = 3;

pub(crate) type Secret = [u8; 16];
type Nonce = [u8; 16];

#[derive(Clone, Copy)]
pub(crate) struct Key {
    /// The key's public ID. It differs for each listener, so a handshake with the wrong one fails.
    pub(crate) name: u64,
    pub(crate) secret: Secret,
}

impl Key {
    fn proof(&self, role: &[u8], caller: &Nonce, listener: &Nonce) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.secret).expect("HMAC takes any length");
        mac.chain_update(role)
            .chain_update(self.name.to_le_bytes())
            .chain_update(caller)
            .chain_update(listener)
    }
}

/// Runs the caller's side. Fails with `ConnectionRefused` if the listener does not hold `key`.
pub(super) async fn call(stream: &ControlSocket, key: &Key) -> io::Result<()> {
    let refused = |reason| io::Error::new(io::ErrorKind::ConnectionRefused, reason);
    let ours: Nonce = random_bytes().map_err(io::Error::other)?;
    stream.write_all(&[&MAGIC[..], &key.name.to_le_bytes(), &ours].concat()).await?;
    match stream.read_array().await? {
        [KNOWN] => {}
        [OTHER_VERSION] => return Err(io::Error::other("another version of rcx answered")),
        _ => return Err(refused("something else answered")),
    }
    let theirs: Nonce = stream.read_array().await?;
    let proof: [u8; 32] = stream.read_array().await?;
    key.proof(b"listener", &ours, &theirs)
        .verify_slice(&proof)
        .map_err(|_| refused("whoever answered lacks the secret"))?;
    stream.write_all(&key.proof(b"caller", &ours, &theirs).finalize().into_bytes()).await?;
    stream.read_array::<1>().await.map(drop)
}

/// Runs the listener's side. Returns what `find` holds under the caller's key, if the caller proves
/// that it knows the secret.
pub(super) async fn answer<T>(
    stream: &ControlSocket,
    find: impl FnOnce(u64) -> Option<(Secret, T)>,
) -> Option<T> {
    let magic: [u8; 8] = stream.read_array().await.ok()?;
    if magic[..7] != MAGIC[..7] {
        return None;
    }
    let name = u64::from_le_bytes(stream.read_array().await.ok()?);
    let theirs: Nonce = stream.read_array().await.ok()?;
    let Some((secret, found)) = find(name).filter(|_| magic == MAGIC) else {
        let _ = stream.write_all(&[if magic == MAGIC { UNKNOWN } else { OTHER_VERSION }]).await;
        return None;
    };
    let key = Key { name, secret };
    let ours: Nonce = random_bytes().ok()?;
    let proof = key.proof(b"listener", &theirs, &ours).finalize().into_bytes();
    stream.write_all(&[&[KNOWN][..], &ours, &proof].concat()).await.ok()?;
    let proof: [u8; 32] = stream.read_array().await.ok()?;
    key.proof(b"caller", &theirs, &ours).verify_slice(&proof).ok()?;
    stream.write_all(&[KNOWN]).await.ok()?;
    Some(found)
}
