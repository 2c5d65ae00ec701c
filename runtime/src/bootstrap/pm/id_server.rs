//! Shares the ID under launchers that offer no key-value store. Rank 0 listens on a port derived
//! from the job's variables, and sends every caller the ID, masked with them and with a secret.
//!
//! Callers only read, so nothing is sent to another service that has one of the ports. The one
//! exception is a rank that recognises its job but lacks the key: it replies with its rank.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::id_store::IdStore;
use super::timed_socket::{Deadline, TimedSocket};
use super::user_key;
use crate::base::os::{host_name, random_bytes};
use crate::base::{log, settings, wait};
use crate::bootstrap::{fingerprint, own_addresses};
use crate::{Error, ErrorKind, Result, SocketConfig, UniqueId};

/// These lie below PyTorch's usual ports, and below Linux's ephemeral ports.
const PORTS: RangeInclusive<u16> = 20000..=26999;
const CANDIDATES: usize = 8;
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);
/// The most connections that are kept open for such a reply. Each takes a descriptor.
const MOST_CALLERS: usize = 256;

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
    rank: u32,
    secret: String,
    network: SocketConfig,
    ports: Vec<u16>,
    listening: Option<(Vec<TcpListener>, Message)>,
    /// The connections that have been sent the ID and are still open, on which a rank may yet
    /// reply.
    callers: Vec<TcpStream>,
}

impl<'a> IdServer<'a> {
    pub(super) fn new(address: &'a IdServerAddr, rank: u32) -> Result<Self> {
        let network = settings::network()?;
        let range = network.ports.clone().unwrap_or(PORTS);
        let count = range.len();
        let first = fingerprint(&[b"beacon port", address.job.as_bytes()]) as usize % count;
        let ports = range.cycle().skip(first).take(CANDIDATES.min(count)).collect();
        let secret = match settings::text(&["RCX_JOB_SECRET"]) {
            // A rank without a key goes on with a wrong one, so that all ranks fail and none waits.
            None if address.uses_key => user_key::load().or_else(|error| {
                log::warn(error);
                random_bytes::<SALT_BYTES>().map(hex::encode)
            })?,
            given => given.unwrap_or_default(),
        };
        Ok(Self { address, rank, secret, network, ports, listening: None, callers: Vec::new() })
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
            if message[SALT_BYTES..HEAD_BYTES] != self.tag(&message[..SALT_BYTES]) {
                return io::Error::other("it serves another job");
            }
            if self.address.uses_key {
                let _ = socket.send(&self.rank.to_le_bytes());
            }
            io::Error::new(WRONG_SECRET, "it has another RCX_JOB_SECRET")
        })
    }

    /// Returns the addresses to listen on, or `None` for every interface. A chosen interface may
    /// not be the one that rank 0's host name resolves to, and the other ranks know only that name.
    fn own_addresses(&self) -> Result<Option<Vec<IpAddr>>> {
        let IdServerAddr { host, is_local, .. } = self.address;
        if *is_local {
            return Ok(Some(vec![Ipv4Addr::LOCALHOST.into()]));
        }
        if self.network.interface.is_none() {
            return Ok(None);
        }
        let own = own_addresses();
        let is_own = |it: &IpAddr| it.is_loopback() || own.iter().any(|(_, own)| own == it);
        let resolved = (host.as_str(), 0).to_socket_addrs().into_iter().flatten();
        let named: Vec<IpAddr> = resolved.map(|it| it.ip()).filter(is_own).collect();
        // Debian maps a host's own name to loopback, which hides the address that others find.
        let means_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok();
        let mut addresses = self.network.addresses()?;
        let is_known = |it: &IpAddr| !it.is_loopback() || means_loopback || addresses.is_empty();
        if !named.iter().any(is_known) {
            return Ok(None);
        }
        addresses.extend(named);
        addresses.sort();
        addresses.dedup();
        Ok(Some(addresses))
    }

    fn unshared_key(&self, whose: &str) -> Error {
        Error::usage(format!(
            "{whose} does not share ~/{} with rank 0 on {}; copy one such file to all hosts, or {}",
            user_key::FILE_NAME,
            self.address.host,
            user_key::REMEDY
        ))
    }
}

fn listen(addresses: Option<&[IpAddr]>, port: u16) -> io::Result<Vec<TcpListener>> {
    let bind = |address: IpAddr| {
        let listener = TcpListener::bind((address, port))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    let Some(addresses) = addresses else {
        let listener = bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|cause| {
            let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
            if is_taken { Err(cause) } else { bind(Ipv4Addr::UNSPECIFIED.into()) }
        });
        return Ok(vec![listener?]);
    };
    // An IPv6 address cannot be used while it is being checked for duplicates.
    let is_usable = |it: &io::Result<TcpListener>| {
        !it.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrNotAvailable)
    };
    addresses.iter().copied().map(bind).filter(is_usable).collect()
}

impl IdStore for IdServer<'_> {
    fn put(&mut self, id: UniqueId) -> Result<()> {
        let mut message: Message = [0; _];
        let salt = random_bytes::<SALT_BYTES>()?;
        message[..HEAD_BYTES].copy_from_slice(&[&salt[..], &self.tag(&salt)].concat());
        message[HEAD_BYTES..][..UniqueId::BYTES].copy_from_slice(id.as_bytes());
        self.mask(&mut message);
        let addresses = self.own_addresses()?;
        let here = if addresses.is_some() { self.address.host.as_str() } else { "127.0.0.1" };
        for &port in &self.ports {
            match listen(addresses.as_deref(), port) {
                Ok(listeners) => {
                    self.listening = Some((listeners, message));
                    return Ok(());
                }
                Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
                    return Err(Error::system(&format!("listen on port {port}"), cause));
                }
                // The ranks of the two jobs could not tell their servers apart.
                Err(_) if self.fetch(here, port, Deadline::after(None)).is_ok() => {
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

    fn serve(&mut self) -> Vec<(u32, Error)> {
        let Some((listeners, message)) = &self.listening else { return Vec::new() };
        for listener in listeners {
            // The loop is bounded, so that a flood of callers cannot keep the wait from ending.
            for mut caller in listener.incoming().map_while(io::Result::ok).take(64) {
                // The message fits in an empty socket buffer. A rank that misses it connects again.
                let sent = caller.write_all(message).and_then(|()| caller.set_nonblocking(true));
                self.callers.extend((sent.is_ok() && self.address.uses_key).then_some(caller));
            }
            wait::wake_when_readable(listener);
        }
        let mut ranks = Vec::new();
        self.callers.retain_mut(|caller| {
            let mut number = [0; 4];
            let answer = caller.read_exact(&mut number);
            ranks.extend(answer.is_ok().then(|| u32::from_le_bytes(number)));
            answer.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
        });
        self.callers.drain(..self.callers.len().saturating_sub(MOST_CALLERS));
        self.callers.iter().for_each(wait::wake_when_readable);
        ranks.into_iter().map(|rank| (rank, self.unshared_key(&format!("rank {rank}")))).collect()
    }

    fn delete(self) {}

    fn read(&mut self, deadline: Deadline) -> Result<std::result::Result<UniqueId, String>> {
        let mut first_failure = None;
        for &port in &self.ports {
            match self.fetch(&self.address.host, port, deadline) {
                Ok(id) => return Ok(Ok(id)),
                Err(cause) if cause.kind() == WRONG_SECRET && self.address.uses_key => {
                    return Err(self.unshared_key(&host_name().to_string()));
                }
                Err(cause) => first_failure.get_or_insert_with(|| {
                    format!("expected on {} at port {port}: {cause}", self.address.host)
                }),
            };
        }
        Ok(Err(first_failure.unwrap_or_default()))
    }
}
