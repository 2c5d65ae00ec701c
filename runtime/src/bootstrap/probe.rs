//! Opens plain TCP connections by the route that ranks would take, for the network tests of `rcx
//! health`.

use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use super::id::rendezvous_key;
use super::{ControlSocket, Listener, Route, UniqueId, dial};
use crate::SocketConfig;
use crate::base::os::random_bytes;
use crate::base::wait::{self, Worker};
use crate::{Error, ErrorKind, Result};

/// Accepts connections from callers that have its ID, on a thread of its own, until it is dropped.
pub struct ProbeListener {
    id: UniqueId,
    _worker: Worker,
}

impl ProbeListener {
    /// Starts listening. `on_accept` gets each authenticated connection, and must not block.
    pub fn open(
        network: &SocketConfig,
        on_accept: impl Fn(TcpStream) + Send + 'static,
    ) -> Result<Self> {
        let listener = Listener::open(network)?;
        let key = rendezvous_key(random_bytes()?);
        let id = UniqueId::encode(key.secret, listener.endpoint.clone());
        let worker = Worker::start("rcx/probe", move |tasks| {
            let find = move |name| (name == key.name).then_some((key.secret, ()));
            listener.serve(&tasks.spawner, find, async move |stream: ControlSocket, ()| {
                let _ = blocking(stream).map(&on_accept);
            });
        })?;
        Ok(Self { id, _worker: worker })
    }

    pub fn id(&self) -> UniqueId {
        self.id
    }

    /// Connects to the listener with this ID, at the first of its addresses that passes the
    /// handshake.
    pub fn connect(id: &UniqueId, limit: Duration) -> Result<TcpStream> {
        let (key, endpoint) = id.decode()?;
        let dialled = wait::block_on(wait::timeout(limit, dial(&endpoint, &key, Route::Unknown)));
        let attempts = match dialled {
            Some(Ok(stream)) => return blocking(stream),
            Some(Err(cause)) => cause.to_string(),
            None => {
                let addresses: Vec<_> =
                    endpoint.addresses.iter().map(|it| it.to_string()).collect();
                format!("no answer from port {} of {}", endpoint.port, addresses.join(" or "))
            }
        };
        Err(Error::new(ErrorKind::LostPeer, attempts))
    }
}

fn blocking(stream: ControlSocket) -> Result<TcpStream> {
    let socket = stream.into_socket().as_fd().try_clone_to_owned().map(TcpStream::from);
    socket
        .and_then(|socket| socket.set_nonblocking(false).map(|()| socket))
        .map_err(|cause| Error::system("keep a connection", cause))
}
