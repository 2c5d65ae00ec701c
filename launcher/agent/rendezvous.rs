//! What the agent on rank 0's host opens for the job: the bootstrap rendezvous, and a free port for
//! `MASTER_PORT`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rcx_runtime::{ErrorKind, Rendezvous, SocketConfig};

use crate::base::error::{Error, Result, code};
use crate::base::os;
use crate::protocol::{IdBytes, SetupReply};

/// Below the ephemeral range, where an outgoing connection could take the port before rank 0
/// listens on it.
const PORTS: RangeInclusive<u16> = 20_000..=29_499;

pub struct BootstrapRoot {
    _rendezvous: Rendezvous,
    /// An abstract socket named after the port. It keeps other jobs from choosing that port, which
    /// must itself stay free for rank 0.
    _claim: UnixDatagram,
}

impl BootstrapRoot {
    pub fn open(
        network: &SocketConfig,
        master_port: Option<u16>,
        host: &str,
    ) -> Result<(Self, SetupReply)> {
        let refused = |error: rcx_runtime::Error| {
            let code =
                if error.kind() == ErrorKind::InvalidArgument { code::USAGE } else { code::LAUNCH };
            Error::new(code, format!("cannot open the rendezvous on {host}: {error}"))
        };
        let rendezvous = Rendezvous::open(network).map_err(refused)?;
        let (master_port, claim) = match master_port {
            Some(port) => claim(port).map_err(|error| {
                Error::launch(format!(
                    "cannot use port {port} on {host} as MASTER_PORT: {}\n\
                     Name another, or none to get a free one.",
                    os::reason(&error)
                ))
            })?,
            None => free_port(network.ports.clone()).ok_or_else(|| {
                Error::launch(format!("found no free port on {host} for MASTER_PORT"))
            })?,
        };
        let id = IdBytes::new(*rendezvous.id().as_bytes());
        let answer = SetupReply::Rendezvous {
            id,
            addresses: network.addresses().map_err(refused)?,
            master_port,
        };
        Ok((Self { _rendezvous: rendezvous, _claim: claim }, answer))
    }
}

fn free_port(allowed: Option<RangeInclusive<u16>>) -> Option<(u16, UnixDatagram)> {
    let first = PORTS.start() + (os::random() % PORTS.len() as u64) as u16;
    let anywhere = (first..=*PORTS.end()).chain(*PORTS.start()..first);
    // Try --ports from the top, since ranks take theirs from the bottom.
    allowed.into_iter().flatten().rev().chain(anywhere).find_map(|port| claim(port).ok())
}

fn claim(port: u16) -> io::Result<(u16, UnixDatagram)> {
    let claim =
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("rcx-port-{port}"))?)?;
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
        _ => Ok((port, claim)),
    }
}
