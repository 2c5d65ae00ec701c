//! Accepts connections on a Unix socket and a TCP port, and drops those that fail the handshake.
//! The rendezvous and the service thread each have one.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockaddrStorage, UnixAddr, sockopt,
};

use super::socket::{open_socket, when_ready};
use super::{ControlSocket, Endpoint, Secret, handshake, netns_id};
use crate::SocketConfig;
use crate::base::os::{Descriptor, host_name, lock, random_number};
use crate::base::wait::{self, Spawner};
use crate::base::{log, settings};
use crate::{Error, Result};

/// The time allowed for a handshake. A rank that is dropped for taking longer connects again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const KEY_ID_TIMEOUT: Duration = Duration::from_millis(250);
/// Limits the connections that await authentication, so that they cannot use up the program's
/// descriptors.
const MOST_UNAUTHENTICATED: usize = 256;
const ANY_PORT_TRIES: usize = 64;
const PAUSE: Duration = Duration::from_millis(5);

/// The first and the latest failure to accept a caller for want of a descriptor, since the last success.
static LACK_OF_FILES: Mutex<Option<[Instant; 2]>> = Mutex::new(None);
/// An older failure is that of a listener which has been closed since.
const RECENT: Duration = Duration::from_secs(1);

pub(crate) struct Listener {
    sockets: Vec<Descriptor>,
    pub(crate) endpoint: Endpoint,
}

pub(super) fn local_address(socket: u64) -> UnixAddr {
    UnixAddr::new_abstract(format!("rcx-{socket:016x}").as_bytes()).expect("the name is short")
}

impl Listener {
    pub(crate) fn open(network: &SocketConfig) -> Result<Self> {
        settings::connect_timeout()?;
        let addresses = network.addresses()?;
        let name = random_number()?;
        let local = listen_locally(name).map_err(|it| Error::system("open a local socket", it))?;
        let (mut sockets, port) = listen_on_a_free_port(network, &addresses)?;
        sockets.push(local);
        let endpoint = Endpoint { netns_id: netns_id(), socket: name, port, addresses };
        Ok(Self { sockets, endpoint })
    }

    /// Whether a caller has waited that long because this process has too many open files.
    pub(crate) fn has_lacked_files_for(time: Duration) -> bool {
        lock(&LACK_OF_FILES)
            .is_some_and(|[first, latest]| latest - first >= time && latest.elapsed() < RECENT)
    }

    /// Opens only the Unix socket with this number.
    pub(crate) fn open_local(socket: u64) -> Result<Self> {
        let local =
            listen_locally(socket).map_err(|it| Error::system("open a local socket", it))?;
        Ok(Self { sockets: vec![local], endpoint: Endpoint::local(socket) })
    }

    /// Runs `serve` for each caller that proves the secret which `find` returns for the caller's
    /// key ID.
    pub(crate) fn serve<T: 'static>(
        self,
        spawner: &Spawner,
        find: impl Fn(u64) -> Option<(Secret, T)> + 'static,
        serve: impl AsyncFn(ControlSocket, T) + 'static,
    ) {
        let handlers = Rc::new((find, serve));
        for socket in self.sockets {
            let (handlers, inner) = (Rc::clone(&handlers), spawner.clone());
            let unauthenticated = Rc::new(Cell::new(0));
            spawner.spawn(async move {
                loop {
                    while unauthenticated.get() >= MOST_UNAUTHENTICATED {
                        wait::sleep(PAUSE).await;
                    }
                    let stream = accept(&socket).await;
                    let (handlers, unauthenticated) =
                        (Rc::clone(&handlers), Rc::clone(&unauthenticated));
                    unauthenticated.set(unauthenticated.get() + 1);
                    inner.spawn(async move {
                        let (find, serve) = &*handlers;
                        let found = authenticate(&stream, find, &unauthenticated).await;
                        unauthenticated.set(unauthenticated.get() - 1);
                        if let Some(found) = found {
                            serve(stream, found).await;
                        }
                    });
                }
            });
        }
    }
}

/// Runs the handshake. When many connections await authentication, it drops those that have not
/// sent a known key ID within [`KEY_ID_TIMEOUT`].
async fn authenticate<T>(
    stream: &ControlSocket,
    find: impl Fn(u64) -> Option<(Secret, T)>,
    unauthenticated: &Cell<usize>,
) -> Option<T> {
    let has_named_key = Cell::new(false);
    let find = |name| find(name).inspect(|_| has_named_key.set(true));
    let mut proof = pin!(handshake::answer(stream, find));
    match wait::timeout(KEY_ID_TIMEOUT, proof.as_mut()).await {
        None if has_named_key.get() || unauthenticated.get() < MOST_UNAUTHENTICATED / 2 => {
            wait::timeout(HANDSHAKE_TIMEOUT, proof).await.flatten()
        }
        outcome => outcome.flatten(),
    }
}

async fn accept(listener: &Descriptor) -> ControlSocket {
    let has_caller = || {
        poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
    };
    let attempt = || {
        let accepted = Descriptor::open(|| {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let fd = socket::accept4(listener.as_raw_fd(), flags)?;
            // SAFETY: the descriptor is new, so nothing else owns it.
            Ok(unsafe { OwnedFd::from_raw_fd(fd) })
        });
        // The kernel looks for a descriptor before it looks for a caller.
        accepted.map_err(|it| if it == Errno::EMFILE && !has_caller() { Errno::EAGAIN } else { it })
    };
    let mut lacks_since = None;
    loop {
        match when_ready(|| wait::wake_when_readable(listener), attempt).await {
            Ok(socket) => {
                lacks_since.inspect(|_| *lock(&LACK_OF_FILES) = None);
                return ControlSocket::new(socket);
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                let since = *lacks_since.get_or_insert_with(|| {
                    log::warn(Error::system("accept a rank's connection", cause));
                    Instant::now()
                });
                *lock(&LACK_OF_FILES) = Some([since, Instant::now()]);
            }
            Err(_) => {}
        }
        wait::sleep(PAUSE).await;
    }
}

fn listen_locally(name: u64) -> nix::Result<Descriptor> {
    let socket = open_socket(AddressFamily::Unix)?;
    socket::bind(socket.as_raw_fd(), &local_address(name))?;
    socket::listen(&socket, Backlog::MAXALLOWABLE)?;
    Ok(socket)
}

fn listen_on_a_free_port(
    network: &SocketConfig,
    addresses: &[IpAddr],
) -> Result<(Vec<Descriptor>, u16)> {
    let ports = network.ports.clone().unwrap_or(0..=0);
    let listen = |port| match (&network.interface, addresses) {
        (None, _) => listen_everywhere(port).map(|(socket, port)| (vec![socket], port)),
        (Some(_), []) => listen_at_each(&[Ipv4Addr::LOCALHOST.into()], port),
        (Some(_), _) => listen_at_each(addresses, port),
    };
    // A port that the kernel chose for one address may be in use at the next.
    let tries = if network.ports.is_none() { ANY_PORT_TRIES } else { 1 };
    for port in std::iter::repeat_n(ports.clone(), tries).flatten() {
        match listen(port) {
            Err(Errno::EADDRINUSE) => {}
            result => {
                return result.map_err(|cause| Error::system("listen for other ranks", cause));
            }
        }
    }
    Err(Error::argument(format!(
        "every port from {} to {} is in use on {}; allow one for each rank, and one more",
        ports.start(),
        ports.end(),
        host_name()
    )))
}

/// Listens on one port at all of the addresses.
fn listen_at_each(addresses: &[IpAddr], mut port: u16) -> nix::Result<(Vec<Descriptor>, u16)> {
    let mut sockets = Vec::new();
    for &address in addresses {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        match listen_at(open_socket(family)?, (address, port).into()) {
            Ok((socket, bound)) => {
                sockets.push(socket);
                port = bound;
            }
            // An IPv6 address cannot be used while it is being checked for duplicates.
            Err(Errno::EADDRNOTAVAIL) => {}
            Err(cause) => return Err(cause),
        }
    }
    if sockets.is_empty() { Err(Errno::EADDRNOTAVAIL) } else { Ok((sockets, port)) }
}

fn listen_everywhere(port: u16) -> nix::Result<(Descriptor, u16)> {
    let both_families = open_socket(AddressFamily::Inet6).and_then(|socket| {
        socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
        Ok((socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))))
    });
    let (socket, address) = match both_families {
        Ok(pair) => pair,
        Err(_) => (open_socket(AddressFamily::Inet)?, (Ipv4Addr::UNSPECIFIED, port).into()),
    };
    listen_at(socket, address)
}

fn listen_at(socket: Descriptor, address: SocketAddr) -> nix::Result<(Descriptor, u16)> {
    // Connections of the last job may linger on a port that the user fixed.
    socket::setsockopt(&socket, sockopt::ReuseAddr, &(address.port() != 0))?;
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&socket, Backlog::MAXALLOWABLE)?;
    let bound: SockaddrStorage = socket::getsockname(socket.as_raw_fd())?;
    let v6 = bound.as_sockaddr_in6().map(|it| it.port());
    let port = v6.or(bound.as_sockaddr_in().map(|it| it.port())).ok_or(Errno::EAFNOSUPPORT)?;
    Ok((socket, port))
}
