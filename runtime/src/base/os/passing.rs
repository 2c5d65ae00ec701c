//! Passes a descriptor to another process over a Unix socket, which is how memfds are shared.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// Sends `file` with one byte of data, because a stream socket sends no control message without
/// data.
pub(crate) fn send(socket: BorrowedFd<'_>, file: BorrowedFd<'_>) -> nix::Result<()> {
    let rights = [file.as_raw_fd()];
    let control = [ControlMessage::ScmRights(&rights)];
    let data = [IoSlice::new(&[0])];
    sendmsg::<()>(socket.as_raw_fd(), &data, &control, MsgFlags::MSG_NOSIGNAL, None).map(drop)
}

pub(crate) fn receive(socket: BorrowedFd<'_>) -> nix::Result<OwnedFd> {
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    // The kernel truncates the control data when the process has no free descriptor.
    let mut controls = message.cmsgs().map_err(|_| Errno::EMFILE)?;
    let Some(ControlMessageOwned::ScmRights(fds)) = controls.next() else {
        return Err(Errno::ECONNRESET);
    };
    // SAFETY: the kernel has just installed these, and nothing else knows their numbers.
    let mut files: Vec<_> = fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    files.pop().ok_or(Errno::ECONNRESET)
}
