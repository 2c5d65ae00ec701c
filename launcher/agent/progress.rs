//! Notices from outside that a rank is at work, however it moves its data: with `write`, through a
//! mapped file, over TCP or to its output. The supervisor waits longer for such a rank.

use std::collections::HashMap;
use std::fs;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use nix::unistd::Pid;

use super::descendants::Process;
use crate::base::os;
use crate::protocol::Activity;

/// A count that has grown by less than this is taken for the doings of an idle process: a library's
/// wake-ups, its questions to peers, or a script that polls.
const LEAST: Counts = Counts {
    written: 1 << 10,
    dirtied: 1 << 10,
    printed: 1,
    read: 1 << 20,
    transferred: 64 << 10,
    faults: 32,
};

/// In bytes, except for `faults`.
#[derive(Clone, Copy, Default)]
struct Counts {
    /// With `write`, to anything: also to sockets and pipes.
    written: u64,
    printed: u64,
    read: u64,
    /// Over TCP, in both directions.
    transferred: u64,
    /// Of files on a disk, also through a mapping.
    dirtied: u64,
    /// They show that a mapped file is read, or written on a tmpfs.
    faults: u64,
}

/// The counts at the last sample.
#[derive(Default)]
pub struct Progress(Option<Counts>);

impl Progress {
    /// What the processes have done since the last sample, if anything.
    pub fn sample(
        &mut self,
        processes: &[Process],
        printed: u64,
        traffic: &HashMap<u64, u64>,
    ) -> Option<Activity> {
        let mut now = Counts { printed, ..Counts::default() };
        for process in processes {
            let io = |key| os::keyed_number(format!("/proc/{}/io", process.pid), key).unwrap_or(0);
            now.written += io("wchar:");
            now.dirtied += io("write_bytes:");
            now.read += io("rchar:");
            now.transferred += sockets(process.pid).filter_map(|it| traffic.get(&it)).sum::<u64>();
            now.faults += process.faults;
        }
        now.written = now.written.saturating_sub(printed);
        let before = self.0.get_or_insert(now);
        let has_grown = |count: fn(&Counts) -> u64| count(&now) >= count(before) + count(&LEAST);
        let has_written = has_grown(|it| it.written);
        let is_working = has_written
            || has_grown(|it| it.printed)
            || has_grown(|it| it.read)
            || has_grown(|it| it.transferred)
            || has_grown(|it| it.faults);
        let is_writing = has_grown(|it| it.dirtied);
        // Small writes add up until they count.
        let written = if has_written { now.written } else { before.written.min(now.written) };
        *before = Counts { written, ..now };
        is_writing.then_some(Activity::Writing).or(is_working.then_some(Activity::Working))
    }
}

/// The inodes of a process's sockets.
pub fn sockets(pid: Pid) -> impl Iterator<Item = u64> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    files.filter_map(|file| {
        let target = fs::read_link(file.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

/// By inode, the bytes that each of the host's TCP connections has carried. /proc does not count
/// `send` and `recv`, so this asks as `ss -i` does; see sock_diag(7).
pub fn tcp_traffic() -> HashMap<u64, u64> {
    let mut traffic = HashMap::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let _ = dump(family as u8, |message| traffic.extend(parse(message)));
    }
    traffic
}

const NETLINK_HEADER: usize = 16;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;

/// Passes each `inet_diag_msg`, with its attributes, to `take`.
fn dump(family: u8, mut take: impl FnMut(&[u8])) -> Option<()> {
    let (kind, flags) = (SockType::Datagram, SockFlag::SOCK_CLOEXEC);
    let kernel = socket(AddressFamily::Netlink, kind, flags, SockProtocol::NetlinkSockDiag).ok()?;
    // An `nlmsghdr`, then an `inet_diag_req_v2` for established connections with their `tcp_info`.
    let mut request = [0; NETLINK_HEADER + 56];
    let length = request.len() as u32;
    request[..4].copy_from_slice(&length.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    request[16..19].copy_from_slice(&[family, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1)]);
    request[20..24].copy_from_slice(&(1_u32 << 1).to_ne_bytes());
    send(kernel.as_raw_fd(), &request, MsgFlags::empty()).ok()?;
    let mut buffer = vec![0; 32 << 10];
    loop {
        let received = recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok()?;
        let mut rest = &buffer[..received];
        while let Some(length) = field(rest, 0).map(u32::from_ne_bytes) {
            // Any other type is the end, or an error.
            field(rest, 4).filter(|&it| u16::from_ne_bytes(it) == SOCK_DIAG_BY_FAMILY)?;
            take(rest.get(NETLINK_HEADER..length as usize)?);
            rest = rest.get(length.next_multiple_of(4) as usize..)?;
        }
    }
}

fn parse(message: &[u8]) -> Option<(u64, u64)> {
    const INODE: usize = 68;
    /// `tcpi_bytes_acked` and `tcpi_bytes_received`, after the attribute's header.
    const BYTES: [usize; 2] = [4 + 120, 4 + 128];
    let mut attribute = message.get(INODE + 4..)?;
    while u16::from_ne_bytes(field(attribute, 2)?) != INET_DIAG_INFO {
        let length = u16::from_ne_bytes(field(attribute, 0)?);
        attribute = attribute.get(usize::from(length).max(4).next_multiple_of(4)..)?;
    }
    let [sent, received] = BYTES.map(|at| field(attribute, at).map(u64::from_ne_bytes));
    Some((u32::from_ne_bytes(field(message, INODE)?).into(), sent? + received?))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn writes_to_a_pipe_are_work_but_not_writing_to_a_file() {
        let mut cat =
            Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_raw(cat.id() as i32);
        let mut progress = Progress::default();
        let mut sample_after_echoes = || {
            // The kernel counts a write only as it returns, so the second shows that the first has.
            for _ in 0..2 {
                cat.stdin.as_mut().unwrap().write_all(&[0; 4096]).unwrap();
                cat.stdout.as_mut().unwrap().read_exact(&mut [0; 4096]).unwrap();
            }
            progress.sample(&[Process::read(pid).unwrap()], 0, &HashMap::new())
        };
        assert_eq!([sample_after_echoes(), sample_after_echoes()], [None, Some(Activity::Working)]);
        cat.wait().unwrap();
    }
}
