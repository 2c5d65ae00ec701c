//! A client of the key-value store that torchrun's agent hosts, for one key.
//!
//! A request is a command byte followed by strings, each prefixed with its length as a native
//! `u64`.

use std::io;
use std::time::Duration;

use super::id_store::IdStore;
use super::timed_socket::{Deadline, TimedSocket};
use super::{from_hex, to_hex};
use crate::{Error, ErrorKind, Result, UniqueId};

const TIME_TO_CONNECT: Duration = Duration::from_secs(30);
const TIME_TO_DELETE: Duration = Duration::from_secs(5);
/// The key's value while it holds no ID.
const NO_ID: &[u8] = b"none";

/// The command bytes of one version. PyTorch 2.2 put a validation command first in the list, which
/// renumbered the others.
#[derive(Clone, Copy)]
struct Dialect {
    set: u8,
    compare_and_set: u8,
}

const WITH_VALIDATION: Dialect = Dialect { set: 1, compare_and_set: 2 };
const WITHOUT_VALIDATION: Dialect = Dialect { set: 0, compare_and_set: 1 };
const VALIDATE: u8 = 0;
const MAGIC: u32 = 0x3c85_f7ce;
const COUNT_KEYS: u8 = 7;

pub(super) struct TorchStore {
    socket: TimedSocket,
    dialect: Dialect,
    key: String,
    address: String,
}

impl TorchStore {
    pub(super) fn connect(host: &str, port: u16, run: &str, deadline: Deadline) -> Result<Self> {
        let address = format!("port {port} of {host}");
        let connect = || TimedSocket::connect(host, port, TIME_TO_CONNECT, deadline);
        let connected = connect().and_then(|socket| match validate(&socket) {
            Ok(()) => Ok((socket, WITH_VALIDATION)),
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => Err(cause),
            Err(_) => Ok((connect()?, WITHOUT_VALIDATION)),
        });
        let (socket, dialect) = connected.map_err(|cause| unusable(&address, &cause))?;
        // The key leaves out the restart count, on which the hosts' agents need not agree.
        Ok(Self { socket, dialect, key: format!("/rcx/id/{run}"), address })
    }

    fn request(&self, name: u8, values: &[&[u8]]) -> io::Result<()> {
        let mut bytes = vec![name];
        for string in [self.key.as_bytes()].iter().chain(values) {
            bytes.extend((string.len() as u64).to_ne_bytes());
            bytes.extend(*string);
        }
        self.socket.send(&bytes)
    }

    /// Sets the value and reads it back, because the store does not acknowledge a set.
    fn set(&self, value: &[u8]) -> io::Result<()> {
        self.request(self.dialect.set, &[value])?;
        self.get().map(drop)
    }

    /// Returns the value, or [`NO_ID`]. It uses a compare-and-set that changes nothing, because the
    /// store's own get fails on a missing key.
    fn get(&self) -> io::Result<Vec<u8>> {
        self.request(self.dialect.compare_and_set, &[NO_ID, NO_ID])?;
        let length = u64::from_ne_bytes(self.socket.receive()?);
        if length > 2 * UniqueId::BYTES as u64 {
            return Err(io::Error::other("its answer makes no sense"));
        }
        let mut value = vec![0; length as usize];
        self.socket.fill(&mut value).map(|()| value)
    }
}

/// Sends the validation command, and fails on a store from before 2.2. Such a store reads the magic
/// number and the four commands as the length of a key, which is too large, so it disconnects.
fn validate(socket: &TimedSocket) -> io::Result<()> {
    socket.send(&[&[VALIDATE], &MAGIC.to_ne_bytes()[..], &[COUNT_KEYS; 4]].concat())?;
    socket.receive::<{ 4 * size_of::<u64>() }>().map(drop)
}

fn unusable(address: &str, cause: &io::Error) -> Error {
    let message = format!(
        "cannot use torchrun's store at {address}: {cause}; check MASTER_ADDR and MASTER_PORT, or \
         unset TORCHELASTIC_USE_AGENT_STORE if torchrun did not start this process"
    );
    Error::new(ErrorKind::System, message)
}

impl IdStore for TorchStore {
    fn put(&mut self, id: UniqueId) -> Result<()> {
        self.set(to_hex(id).as_bytes()).map_err(|cause| unusable(&self.address, &cause))
    }

    fn delete(mut self) {
        self.socket.deadline = Deadline::after(Some(TIME_TO_DELETE));
        // An error is harmless: if the store has gone, so has the ID.
        let _ = self.set(NO_ID);
    }

    fn read(&mut self, _: Deadline) -> Result<std::result::Result<UniqueId, String>> {
        let value = match self.get() {
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => Vec::new(),
            value => value.map_err(|cause| unusable(&self.address, &cause))?,
        };
        Ok(from_hex(&value).ok_or_else(|| format!("no ID in torchrun's store at {}", self.address)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_answer_makes_the_client_panic_or_hang() {
        let id = to_hex(UniqueId::from_bytes([7; _]));
        let answer = [&(id.len() as u64).to_ne_bytes(), id.as_bytes()].concat();
        rcx_fuzz::fuzz(1000, &[answer], |bytes| {
            let (socket, _store) = TimedSocket::answering(bytes);
            let (key, address) = (String::new(), String::new());
            let mut store = TorchStore { socket, dialect: WITH_VALIDATION, key, address };
            store.read(Deadline::after(None)).is_ok_and(|id| id.is_ok())
        });
    }
}
