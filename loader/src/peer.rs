//! A copy from one loader to another.
//!
//! The caller sends the first half of the listener's token, and the listener the second. The caller
//! then asks for the archive on one of its connections. The token only keeps strangers from being
//! served; the archive protects itself.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::{Archive, Secret};

/// Long enough for TCP to repeat one lost SYN. A firewall that drops packets costs this much.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// For how long a loader may say nothing to the head because of another loader.
pub const PEER_TIMEOUT: Duration =
    CONNECT_TIMEOUT.saturating_add(SILENCE_TIMEOUT.saturating_mul(2));
const HALF: usize = 16;

/// Tries all addresses at once. Returns the connection on which the archive arrives.
pub fn call(addresses: &[SocketAddr], token: Secret) -> io::Result<TcpStream> {
    let (found, first) = mpsc::channel();
    for &address in addresses {
        let found = found.clone();
        thread::Builder::new().spawn(move || greet(address, &token).map(|it| found.send(it)))?;
    }
    drop(found);
    let mut stream = first.recv().map_err(io::Error::other)?;
    stream.write_all(&[1])?;
    Ok(stream)
}

fn greet(address: SocketAddr, token: &Secret) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
    prepare(&stream)?;
    stream.write_all(&token[..HALF])?;
    expect(&mut stream, &token[HALF..])?;
    Ok(stream)
}

/// Serves from other threads until the process exits. Returns the addresses at which it does.
pub fn listen(
    addresses: &[IpAddr],
    ports: RangeInclusive<u16>,
    token: Secret,
    archive: &Arc<Archive>,
) -> Vec<SocketAddr> {
    let listen_at = |&address: &IpAddr| {
        let listener = ports.clone().find_map(|port| TcpListener::bind((address, port)).ok())?;
        let (bound, archive) = (listener.local_addr().ok()?, Arc::clone(archive));
        let accept = move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let archive = Arc::clone(&archive);
                // A caller that is turned away gets its copy from the head.
                let _ = thread::Builder::new().spawn(move || serve(stream, &token, &archive));
            }
        };
        thread::Builder::new().spawn(accept).ok().map(|_| bound)
    };
    addresses.iter().filter_map(listen_at).collect()
}

fn serve(mut stream: TcpStream, token: &Secret, archive: &Archive) -> io::Result<()> {
    prepare(&stream)?;
    expect(&mut stream, &token[..HALF])?;
    stream.write_all(&token[HALF..])?;
    stream.read_exact(&mut [0])?;
    archive.pieces().iter().try_for_each(|piece| stream.write_all(piece))?;
    // The side that closes first keeps its port for a minute, and ranks may need this one.
    stream.read(&mut [0]).map(drop)
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(SILENCE_TIMEOUT))?;
    stream.set_write_timeout(Some(SILENCE_TIMEOUT))
}

fn expect(stream: &mut TcpStream, wanted: &[u8]) -> io::Result<()> {
    let mut found = [0; HALF];
    stream.read_exact(&mut found)?;
    let differences = found.iter().zip(wanted).fold(0, |bits, (a, b)| bits | (a ^ b));
    if differences == 0 { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn only_a_caller_with_the_token_is_served() {
        let archive = Arc::new(Archive::seal(b"rcx", &[1; 32]));
        let addresses = listen(&[Ipv4Addr::LOCALHOST.into(); 2], 0..=0, [2; 32], &archive);
        let source = call(&addresses, [2; 32]).unwrap();
        let copy = Archive::open(source, 3, &[1; 32], true, |_| {}).unwrap();
        assert_eq!(copy.pieces(), archive.pieces());

        let mut stranger = TcpStream::connect(addresses[0]).unwrap();
        stranger.write_all(&[3; HALF]).unwrap();
        assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    }
}
