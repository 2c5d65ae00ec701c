//! Connects to a listener. It tries the endpoint's addresses in parallel, and keeps the first on
//! which the handshake succeeds.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::endpoint::own_addresses;
use super::listener::local_address;
use super::{ControlSocket, Endpoint, Key, handshake};
use crate::base::{settings, wait};

/// How long an address is tried alone before the next is tried in parallel.
const HEAD_START: Duration = Duration::from_millis(250);
/// TCP doubles the pause between its retries, so a connect is restarted after this long.
const ATTEMPT: Duration = Duration::from_secs(4);
const REDIALS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    /// The Unix socket, within this network namespace.
    Local,
    /// TCP on loopback, for ranks that were told to act as different hosts.
    Loopback,
    /// An address at which a handshake with that host has succeeded before.
    Proven(IpAddr),
    Unknown,
}

#[derive(Debug, thiserror::Error)]
#[error("{attempts}")]
pub(crate) struct DialError {
    /// True if the host answered that nobody listens, and false if it did not answer.
    pub(crate) refused: bool,
    attempts: String,
    /// The errno, if this process ran out of descriptors or memory.
    shortage: Option<i32>,
}

impl DialError {
    fn new(failures: &[(String, io::Error)]) -> Self {
        let lines: Vec<_> =
            failures.iter().map(|(place, cause)| format!("{place}: {cause}")).collect();
        let refused = failures.iter().any(|(_, it)| it.kind() == io::ErrorKind::ConnectionRefused);

        let mut codes = failures.iter().filter_map(|(_, cause)| cause.raw_os_error());
        let shortage = codes.find(|code| [libc::EMFILE, libc::ENFILE, libc::ENOMEM].contains(code));
        Self { refused, attempts: lines.join("; "), shortage }
    }

    /// Returns the cause if it lies in this process and not in the peer.
    pub(crate) fn local_cause(&self) -> Option<io::Error> {
        self.shortage.map(io::Error::from_raw_os_error)
    }
}

pub(crate) async fn dial(
    endpoint: &Endpoint,
    key: &Key,
    route: Route,
) -> Result<ControlSocket, DialError> {
    // A listener that is limited to some interfaces does not answer on loopback.
    let on_this_host =
        || [Ipv4Addr::LOCALHOST.into()].iter().chain(&endpoint.addresses).copied().collect();
    let addresses: Vec<IpAddr> = match route {
        Route::Local => {
            let stream = reach(local_address(endpoint.socket), key, route).await;
            return stream.map_err(|cause| DialError::new(&[("local socket".into(), cause)]));
        }
        Route::Loopback => on_this_host(),
        Route::Proven(address) => vec![address],
        Route::Unknown => {
            // An address that this host has too, such as Docker's bridge, would lead back here.
            let own = own_addresses();
            let foreign = |address: &&IpAddr| own.iter().all(|(_, it)| it != *address);
            match endpoint.addresses.iter().filter(foreign).copied().collect::<Vec<_>>() {
                // Containers that share a network but not a host name look like two hosts.
                none if none.is_empty() => on_this_host(),
                some => some,
            }
        }
    };
    let addresses = addresses.into_iter().map(|address| SocketAddr::new(address, endpoint.port));
    race(addresses, key, route).await
}

async fn race(
    addresses: impl Iterator<Item = SocketAddr>,
    key: &Key,
    route: Route,
) -> Result<ControlSocket, DialError> {
    let mut waiting = addresses.peekable();
    let mut running = Vec::new();
    let mut failures = Vec::new();
    let mut next_start = Instant::now();
    poll_fn(|context| {
        loop {
            if let Some(address) =
                waiting.next_if(|_| running.is_empty() || Instant::now() >= next_start)
            {
                running
                    .push((address, Box::pin(reach(SockaddrStorage::from(address), key, route))));
                next_start = Instant::now() + HEAD_START;
            }
            for index in (0..running.len()).rev() {
                match running[index].1.as_mut().poll(context) {
                    Poll::Ready(Ok(stream)) => return Poll::Ready(Ok(stream)),
                    Poll::Ready(Err(cause)) => {
                        failures.push((running.remove(index).0.to_string(), cause))
                    }
                    Poll::Pending => {}
                }
            }
            match (running.is_empty(), waiting.peek().is_some()) {
                (true, true) => continue,
                (true, false) => return Poll::Ready(Err(DialError::new(&failures))),
                (false, true) => wait::wake_at(next_start),
                (false, false) => {}
            }
            return Poll::Pending;
        }
    })
    .await
}

/// Connects and authenticates. The handshake has no time limit, because the listener's process may
/// only be stopped.
async fn reach(address: impl SockaddrLike, key: &Key, route: Route) -> io::Result<ControlSocket> {
    let mut redials = 0;
    loop {
        let attempt = async {
            let stream = connect(&address, route).await?;
            handshake::call(&stream, key).await.map(|()| stream)
        };
        match attempt.await {
            Err(cause) if redials < REDIALS && was_dropped(&cause) => redials += 1,
            result => return result,
        }
    }
}

/// Retries until the connect timeout, so that a shorter network outage is survived.
async fn connect(address: &impl SockaddrLike, route: Route) -> io::Result<ControlSocket> {
    let (start, limit) = (Instant::now(), settings::connect_timeout().map_err(io::Error::other)?);
    loop {
        let is_last = start.elapsed() >= limit;
        let cause = match wait::timeout(ATTEMPT, ControlSocket::connect(address)).await {
            None => io::ErrorKind::TimedOut.into(),
            // Only a proven address is retried. At any other, this error means that it is the wrong
            // one.
            Some(Err(cause)) if matches!(route, Route::Proven(_)) && has_no_route(&cause) => {
                wait::sleep(HEAD_START).await;
                cause
            }
            Some(result) => return result,
        };
        if is_last {
            return Err(cause);
        }
    }
}

fn has_no_route(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable)
}

fn was_dropped(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}
