//! Shares the ID under launchers that offer no key-value store. Rank 0 listens on a port derived
//! from the job's variables, and sends every caller the ID, masked with them and with a secret.
//!
//! Callers only read, so nothing is sent to another service that has one of the ports.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::id_store::IdStore;
use super::timed_socket::{Deadline, TimedSocket};
use super::user_key;
use crate::base::os::{host_name, random_bytes};
use crate::base::{settings, wait};
use crate::bootstrap::fingerprint;
use crate::{Error, ErrorKind, Result, UniqueId};

/// These lie below PyTorch's usual ports, and below Linux's ephemeral ports.
const PORTS: RangeInclusive<u16> = 20000..=26999;
const CANDIDATES: usize = 8;
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);

const WRONG_SECRET: io::ErrorKind = io::ErrorKind::InvalidData;

const SALT_BYTES: usize = 16;
/// The ID is followed by this many zeros, by which a caller knows that it has the right mask.
const CHECK_BYTES: usize = 8;
/// A hash of the job's variables, by which a caller tells a wrong secret from another job.
const TAG_BYTES: usize = 8;
const HEAD_BYTES: usize = SALT_BYTES + TAG_BYTES;
type Message = [u8; HEAD_BYTES + UniqueId::BYTES + CHECK_BYTES];

/// The address of a job's ID server.
pub(super) struct IdServerAddr {
    pub(super) host: String,
    /// True if all ranks are on this host.
    pub(super) is_local: bool,
    /// A string that is the same for all ranks of the job, and for no other job.
    pub(super) job: String,
    /// Without `RCX_JOB_SECRET`, the secret is the user's private key.
    pub(super) uses_key: bool,
}

pub(super) struct IdServer<'a> {
    address: &'a IdServerAddr,
    secret: String,
    secret_is_key: bool,
    ports: Vec<u16>,
    listening: Option<(TcpListener, Message)>,
}

impl<'a> IdServer<'a> {
    pub(super) fn new(address: &'a IdServerAddr) -> Result<Self> {
        let range = settings::network()?.ports.unwrap_or(PORTS);
        let count = range.len();
        let first = fingerprint(&[b"beacon port", address.job.as_bytes()]) as usize % count;
        let ports = range.cycle().skip(first).take(CANDIDATES.min(count)).collect();
        let given = settings::text(&["RCX_JOB_SECRET"]);
        let secret_is_key = given.is_none() && address.uses_key;
        let secret = if secret_is_key { user_key::load()? } else { given.unwrap_or_default() };
        Ok(Self { address, secret, secret_is_key, ports, listening: None })
    }

    fn tag(&self, salt: &[u8]) -> [u8; TAG_BYTES] {
        fingerprint(&[b"job tag", self.address.job.as_bytes(), salt]).to_le_bytes()
    }

    /// Masks or unmasks a message, which is the same operation.
    fn mask(&self, message: &mut Message) {
        let (salt, body) = message.split_at_mut(HEAD_BYTES);
        for (index, word) in (0u8..).zip(body.chunks_mut(8)) {
            let parts = [self.secret.as_bytes(), self.address.job.as_bytes(), salt, &[index]];
            let mask = fingerprint(&parts).to_le_bytes();
            word.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
        }
    }

    fn fetch(&self, host: &str, port: u16, deadline: Deadline) -> io::Result<UniqueId> {
        let mut socket = TimedSocket::connect(host, port, FETCH_TIMEOUT, deadline)?;
        socket.deadline = deadline.within(FETCH_TIMEOUT);
        let mut message: Message = socket.receive()?;
        self.mask(&mut message);
        let id = message[HEAD_BYTES..].strip_suffix(&[0; CHECK_BYTES]);
        let id = id.and_then(|it| it.try_into().ok()).map(UniqueId::from_bytes);
        id.ok_or_else(|| {
            match message[SALT_BYTES..HEAD_BYTES] == self.tag(&message[..SALT_BYTES]) {
                true => io::Error::new(WRONG_SECRET, "it has another RCX_JOB_SECRET"),
                false => io::Error::other("it serves another job"),
            }
        })
    }

    fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let listener = match self.address.is_local {
            true => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
            false => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).or_else(|cause| {
                let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
                if is_taken { Err(cause) } else { TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)) }
            }),
        }?;
        listener.set_nonblocking(true).map(|()| listener)
    }
}

impl IdStore for IdServer<'_> {
    fn put(&mut self, id: UniqueId) -> Result<()> {
        let mut message: Message = [0; _];
        let salt = random_bytes::<SALT_BYTES>()?;
        message[..HEAD_BYTES].copy_from_slice(&[&salt[..], &self.tag(&salt)].concat());
        message[HEAD_BYTES..][..UniqueId::BYTES].copy_from_slice(id.as_bytes());
        self.mask(&mut message);
        for &port in &self.ports {
            match self.listen(port) {
                Ok(listener) => {
                    self.listening = Some((listener, message));
                    return Ok(());
                }
                Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
                    return Err(Error::system(&format!("listen on port {port}"), cause));
                }
                // The ranks of the two jobs could not tell their servers apart.
                Err(_) if self.fetch("127.0.0.1", port, Deadline::after(None)).is_ok() => {
                    return Err(Error::usage(
                        "another rank 0 with the same variables is starting on this host; give \
                         each job its own MASTER_PORT",
                    ));
                }
                Err(_) => {}
            }
        }
        let message =
            format!("ports {:?} are all in use; choose others with RCX_PORTS", self.ports);
        Err(Error::new(ErrorKind::System, message))
    }

    fn serve(&mut self) {
        let Some((listener, message)) = &self.listening else { return };
        // The loop is bounded, so that a flood of callers cannot keep the wait from ending.
        for mut caller in listener.incoming().map_while(io::Result::ok).take(64) {
            // The message fits in an empty socket buffer. A rank that misses it connects again.
            let _ = caller.write_all(message);
        }
        wait::wake_when_readable(listener);
    }

    fn delete(self) {}

    fn read(&mut self, deadline: Deadline) -> Result<std::result::Result<UniqueId, String>> {
        let mut first_failure = None;
        for &port in &self.ports {
            match self.fetch(&self.address.host, port, deadline) {
                Ok(id) => return Ok(Ok(id)),
                Err(cause) if cause.kind() == WRONG_SECRET && self.secret_is_key => {
                    return Err(Error::usage(format!(
                        "{} does not share ~/{} with rank 0 on {}; copy one such file to all hosts, \
                         or {}",
                        host_name(),
                        user_key::FILE_NAME,
                        self.address.host,
                        user_key::REMEDY
                    )));
                }
                Err(cause) => first_failure.get_or_insert_with(|| {
                    format!("expected on {} at port {port}: {cause}", self.address.host)
                }),
            };
        }
        Ok(Err(first_failure.unwrap_or_default()))
    }
}
