//! Encodes the unique ID, which holds the rendezvous's addresses and the secret that admits a rank.

use std::fmt;

use super::{Endpoint, Key, Secret, fingerprint};
use crate::{Error, Result};

const MAGIC: &[u8; 4] = b"rcx1";

/// The ID that all ranks of a new communicator must share. It holds a secret, so keep it out of
/// logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    pub const BYTES: usize = 128;

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
    }

    pub(super) fn encode(secret: Secret, mut endpoint: Endpoint) -> Self {
        loop {
            let mut bytes = [0; Self::BYTES];
            let (magic, rest) = bytes.split_at_mut(MAGIC.len());
            magic.copy_from_slice(MAGIC);
            if postcard::to_slice(&(secret, &endpoint), rest).is_ok() {
                return Self(bytes);
            }
            endpoint.addresses.pop().expect("an ID without addresses fits");
        }
    }

    pub(crate) fn decode(&self) -> Result<(Key, Endpoint)> {
        let decoded = self.0.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok());
        let (secret, endpoint) = decoded.ok_or_else(|| {
            Error::argument(
                "the unique ID did not come from rcx's ncclGetUniqueId; make it on one rank and \
                 send all 128 bytes to the others",
            )
        })?;
        Ok((rendezvous_key(secret), endpoint))
    }
}

pub(super) fn rendezvous_key(secret: Secret) -> Key {
    Key { name: fingerprint(&[b"rendezvous", &secret]), secret }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("UniqueId").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn an_id_keeps_the_likeliest_addresses_that_fit() {
        let addresses: Vec<_> = (0..16).map(|it| Ipv6Addr::from_bits(it).into()).collect();
        let endpoint = Endpoint { netns_id: u64::MAX, socket: u64::MAX, port: 65535, addresses };
        let (key, decoded) = UniqueId::encode([7; 16], endpoint.clone()).decode().unwrap();
        assert_eq!(key.secret, [7; 16]);
        assert_eq!(decoded.addresses, endpoint.addresses[..4]);
    }

    #[test]
    fn bytes_that_were_never_filled_are_refused() {
        assert!(UniqueId::from_bytes([0; 128]).decode().is_err());
    }
}
