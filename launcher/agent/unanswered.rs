//! Finds the ranks' TCP connections whose packets get no answer, which shows that a hang is the
//! network's fault whatever library the ranks use.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::unistd::Pid;

use super::progress::sockets;
use crate::protocol::Unanswered;

/// A congested network loses a packet once or twice. Three tries in a row take 1.4 s or more.
const LEAST_TRIES: u64 = 3;
const OPENING: &str = "02";

pub fn own_addresses() -> Vec<IpAddr> {
    let address = |interface: InterfaceAddress| {
        let address = interface.address?;
        let version_4 = address.as_sockaddr_in().map(|it| it.ip().into());
        version_4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    getifaddrs().into_iter().flatten().filter_map(address).collect()
}

/// `processes` gives each process with its rank.
pub fn connections(processes: impl Iterator<Item = (u32, Pid)>) -> Vec<Unanswered> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let mut by_inode: HashMap<u64, (SocketAddr, Option<u64>)> =
        tables.iter().flatten().flat_map(|table| table.lines()).filter_map(parse).collect();
    if by_inode.is_empty() {
        return Vec::new();
    }
    let owned = processes.flat_map(|(rank, pid)| sockets(pid).map(move |inode| (rank, inode)));
    let unanswered = |(rank, inode)| {
        let (peer, bytes) = by_inode.remove(&inode)?;
        Some(Unanswered { rank, peer, bytes })
    };
    owned.filter_map(unanswered).collect()
}

/// A line of the kernel's table, if its connection gets no answer.
fn parse(line: &str) -> Option<(u64, (SocketAddr, Option<u64>))> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, _, peer, state, queues, _, resent, _, probes, inode, ..] = fields[..] else {
        return None;
    };
    let number = |text: &str| u64::from_str_radix(text, 16).ok();
    let waiting = number(queues.split_once(':')?.0).filter(|&bytes| bytes > 0)?;
    // A peer that does not read still answers probes, which keeps their count low.
    if number(resent)?.max(probes.parse().ok()?) < LEAST_TRIES {
        return None;
    }
    let (address, port) = peer.split_once(':')?;
    // The address is printed as words of 32 bits, in the processor's byte order.
    let word = |at| Some((number(address.get(at..at + 8)?)? as u32).to_ne_bytes());
    let bytes: Vec<u8> = (0..32).step_by(8).filter_map(word).flatten().collect();
    let address = (<[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    let peer = SocketAddr::new(address.ok()?.to_canonical(), number(port)? as u16);
    Some((inode.parse().ok()?, (peer, (state != OPENING).then_some(waiting))))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_connections_that_were_resent_several_times_count() {
        let line = |peer: &str, rest: &str| parse(&format!("0: 01004D0A:9C40 {peer}:9C41 {rest}"));
        let peer = "10.77.0.2:40001".parse().unwrap();
        let stuck = "01 00001000:00000000 01:0000012C 00000004 0 0 77 2";
        assert_eq!(line("02004D0A", stuck), Some((77, (peer, Some(4096)))));
        assert_eq!(line("0000000000000000FFFF000002004D0A", stuck), line("02004D0A", stuck));
        let opening = "02 00000001:00000000 01:0000012C 00000003 0 0 77 2";
        assert_eq!(line("02004D0A", opening), Some((77, (peer, None))));
        assert_eq!(line("02004D0A", "01 00001000:00000000 01:00000014 00000001 0 0 77 2"), None);
        assert_eq!(line("02004D0A", "01 00001000:00000000 04:0000012C 00000000 0 0 77 2"), None);
    }
}
