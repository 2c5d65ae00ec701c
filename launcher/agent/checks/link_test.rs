//! Both ends of a TCP test between two agents.
//!
//! The client sends length-prefixed messages, and the server echoes each. The length `FLOOD`
//! instead makes the server send the pattern until the client closes. So the receiver decides when
//! a timing ends, and a slow link takes no longer to test than a fast one.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use rcx_runtime::{ProbeListener, UniqueId};

use super::{CHECK_TIMEOUT, host, pattern};
use crate::base::os;
use crate::protocol::checks::LinkTest;
use crate::protocol::readings::{Fault, Timing};

const HEADER: usize = 4;
const FLOOD: u32 = u32::MAX;
const SMALL: usize = 16;
const PINGS: usize = 16;
/// A timing may end after this long if the link has already shown the required speed.
const SHORTEST: Duration = Duration::from_millis(25);
/// TCP needs this many round trips to get up to speed.
const RAMP: u32 = 30;

pub fn on_accept(stream: TcpStream) {
    // If no thread can start, the connection closes and the client reports that.
    let _ = thread::Builder::new().spawn(move || serve(stream));
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    set_limit(&stream, CHECK_TIMEOUT)?;
    loop {
        let mut header = [0; HEADER];
        stream.read_exact(&mut header)?;
        let length = u32::from_le_bytes(header);
        if length == FLOOD {
            loop {
                stream.write_all(pattern::from(0))?;
            }
        }
        let mut message = header.to_vec();
        message.resize((length as usize).clamp(HEADER, pattern::PERIOD), 0);
        stream.read_exact(&mut message[HEADER..])?;
        stream.write_all(&message)?;
    }
}

/// Connects and echoes a small and a large message. The large one fills exactly one packet:
/// segmentation offload could carry a longer one past a virtual switch's MTU.
pub fn contact(test: &LinkTest) -> Result<(), Fault> {
    let mut stream = dial(test)?;
    echo(&mut stream, SMALL, broke_off)?;
    let full = getsockopt(&stream, sockopt::TcpMaxSeg).map_err(|it| broke_off(it.into()))?;
    echo(&mut stream, full as usize, |error| match error.kind() {
        ErrorKind::WouldBlock => Fault::LargePacketsVanish(full),
        _ => broke_off(error),
    })
}

pub fn time(test: &LinkTest, window: Duration, enough: f64) -> Result<Timing, Fault> {
    let mut stream = dial(test)?;
    let ends = stream.local_addr().and_then(|own| Ok([own, stream.peer_addr()?]));
    let addresses = ends.map_err(broke_off)?.map(|end| end.ip());
    let (began, mut round_trip) = (Instant::now(), Duration::MAX);
    for _ in (0..PINGS).take_while(|&done| done < 2 || began.elapsed() < window / 2) {
        let start = Instant::now();
        echo(&mut stream, SMALL, broke_off)?;
        round_trip = round_trip.min(start.elapsed());
    }
    let window = window.max((round_trip * RAMP).min(test.limit));
    let bytes_per_second = measure_receive(&mut stream, window, enough)?;
    Ok(Timing { round_trip, bytes_per_second, addresses, was_crowded: host::is_crowded() })
}

fn dial(test: &LinkTest) -> Result<TcpStream, Fault> {
    let stream =
        ProbeListener::connect(&UniqueId::from_bytes(test.listener.into_array()), test.limit);
    let stream = stream.map_err(|error| Fault::NoConnection(error.to_string()))?;
    set_limit(&stream, test.limit).map(|()| stream).map_err(broke_off)
}

fn set_limit(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(limit)).and(stream.set_write_timeout(Some(limit)))
}

fn echo(
    stream: &mut TcpStream,
    bytes: usize,
    blame: impl Fn(io::Error) -> Fault,
) -> Result<(), Fault> {
    let sent = [&(bytes as u32).to_le_bytes(), &pattern::from(0)[HEADER..bytes]].concat();
    let mut received = vec![0; bytes];
    stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received)).map_err(blame)?;
    if received == sent { Ok(()) } else { Err(Fault::Corrupted) }
}

/// Receives the pattern, checks it, and returns the bytes per second.
fn measure_receive(stream: &mut TcpStream, window: Duration, enough: f64) -> Result<f64, Fault> {
    let (mut buffer, mut received) = (vec![0; pattern::PERIOD], 0);
    stream.write_all(&FLOOD.to_le_bytes()).map_err(broke_off)?;
    // Timing starts at the first byte, which leaves out the sender's wake-up time.
    let mut start = None;
    loop {
        let length = match stream.read(&mut buffer) {
            Ok(0) => return Err(broke_off(ErrorKind::UnexpectedEof.into())),
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(broke_off(error)),
        };
        if pattern::wrong_bytes(&buffer[..length], received) > 0 {
            return Err(Fault::Corrupted);
        }
        received += length;
        let (since, before) = *start.get_or_insert((Instant::now(), received));
        let elapsed = since.elapsed();
        let rate = (received - before) as f64 / elapsed.as_secs_f64();
        if received > before && (elapsed >= window || elapsed >= SHORTEST && rate >= enough) {
            return Ok(rate);
        }
    }
}

fn broke_off(error: io::Error) -> Fault {
    Fault::BrokeOff(match error.kind() {
        ErrorKind::WouldBlock => "data stopped arriving".into(),
        ErrorKind::UnexpectedEof => "the peer hung up".into(),
        _ => os::reason(&error),
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn one_changed_byte_in_a_flood_is_corruption() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut peer, _) = listener.accept().unwrap();
        let sender = thread::spawn(move || {
            let mut bytes = pattern::from(0).repeat(2);
            bytes[400_000] ^= 0x10;
            peer.read_exact(&mut [0; HEADER]).and_then(|()| peer.write_all(&bytes))
        });
        assert_eq!(measure_receive(&mut stream, CHECK_TIMEOUT, f64::MAX), Err(Fault::Corrupted));
        drop(stream);
        let _ = sender.join();
    }
}
