//! The port on which a `tunnel` is answered: the head's under Slurm, or a listener's.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::Poll;

use nix::sys::socket::{setsockopt, sockopt};
use rcx_runtime::SocketConfig;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub struct Port {
    listeners: Vec<TcpListener>,
    /// For callers to try.
    pub addresses: Vec<SocketAddr>,
}

impl Port {
    /// Listens on the chosen interface. A login node may lack it, and then listens on all.
    pub fn open(network: &SocketConfig) -> io::Result<Self> {
        let listen = |address: IpAddr| {
            let ports = network.ports.clone().unwrap_or(0..=0);
            let (first, mut others) = (*ports.start(), ports.skip(1));
            listen(address, first)
                .or_else(|error| others.find_map(|it| listen(address, it).ok()).ok_or(error))
        };
        let chosen = network.interface.as_ref().map(|_| network);
        let chosen = chosen.and_then(|it| it.addresses().ok()).unwrap_or_default();
        let listeners: Vec<TcpListener> = chosen.into_iter().flat_map(listen).collect();
        if !listeners.is_empty() {
            let addresses = listeners.iter().flat_map(TcpListener::local_addr).collect();
            return Ok(Self { listeners, addresses });
        }
        let listener = listen(Ipv6Addr::UNSPECIFIED.into())
            .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))?;
        let port = listener.local_addr()?.port();
        let is_routed = |it: &IpAddr| !matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
        let own = rcx_runtime::own_addresses().into_iter().map(|(_, it)| it).filter(is_routed);
        let addresses = own.map(|it| SocketAddr::new(it, port)).collect();
        Ok(Self { listeners: vec![listener], addresses })
    }

    /// It is cancel-safe.
    pub async fn accept(&self) -> io::Result<TcpStream> {
        let accepted = poll_fn(|context| {
            let mut polls = self.listeners.iter().map(|it| it.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        Ok(accepted.await?.0)
    }
}

fn listen(address: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    if address.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    socket.bind((address, port).into())?;
    socket.listen(4096)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_machine_that_lacks_the_interface_can_still_be_called() {
        let port =
            Port::open(&SocketConfig { interface: Some("absent0".into()), ports: None }).unwrap();
        let address = port.addresses.iter().find(|it| it.ip().is_loopback()).unwrap();
        let caller = TcpStream::connect(address).await.unwrap();
        let accepted = port.accept().await.unwrap();
        assert_eq!(accepted.peer_addr().unwrap().port(), caller.local_addr().unwrap().port());
    }
}
