//! Passes descriptors to a new rank through a few slots at the bottom of the agent's table.
//!
//! A child that copies the whole table closes all earlier ranks' descriptors at its exec, so starting
//! a host's ranks would take time in the square of their number. This child copies only the bottom.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;

/// For the three standard streams and a PMI socket.
const COUNT: usize = 4;

pub struct Slots {
    /// What a free slot holds.
    null: OwnedFd,
    slots: Vec<OwnedFd>,
    /// The number that the child is to give each slot that is in use.
    numbers: Vec<RawFd>,
    /// The child needs nothing from here up. `None` before Linux 5.9, and in some containers.
    end: Option<u32>,
}

fn close_range(first: u32, flags: u32) -> nix::Result<()> {
    // SAFETY: it takes no pointers. Callers close nothing, or only in a table of their own.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) }).map(drop)
}

fn replace(slot: &mut OwnedFd, file: RawFd) -> nix::Result<()> {
    // SAFETY: it takes no pointers, and the descriptor that it replaces is the caller's alone.
    Errno::result(unsafe { libc::dup3(file, slot.as_raw_fd(), libc::O_CLOEXEC) }).map(drop)
}

impl Slots {
    /// Call this before the first rank starts. Ranks inherit what the agent itself has inherited.
    pub fn open() -> io::Result<Self> {
        let null = OwnedFd::from(File::options().read(true).write(true).open("/dev/null")?);
        let slots = (0..COUNT).map(|_| null.try_clone()).collect::<io::Result<_>>()?;
        let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let highest = open.filter_map(|it| it.file_name().to_str()?.parse::<u32>().ok()).max();
        let end = highest.map(|it| it + 1).filter(|_| close_range(u32::MAX, 0).is_ok());
        Ok(Self { null, slots, numbers: Vec::new(), end })
    }

    /// The next child gets `file`, or else /dev/null, under this number.
    pub fn put(&mut self, file: Option<RawFd>, number: RawFd) -> io::Result<()> {
        if let Some(file) = file {
            replace(&mut self.slots[self.numbers.len()], file)?;
        }
        self.numbers.push(number);
        Ok(())
    }

    pub fn clone_flags(&self) -> CloneFlags {
        if self.end.is_some() { CloneFlags::CLONE_FILES } else { CloneFlags::empty() }
    }

    /// Runs in a child that was made with [`Self::clone_flags`]. It makes only system calls.
    pub fn take_in_child(&self) -> nix::Result<()> {
        self.end.map_or(Ok(()), |end| close_range(end, libc::CLOSE_RANGE_UNSHARE))?;
        for (slot, &number) in self.slots.iter().zip(&self.numbers) {
            // SAFETY: the table is now the child's own, and no code of the agent's uses it again.
            Errno::result(unsafe { libc::dup2(slot.as_raw_fd(), number) })?;
        }
        Ok(())
    }

    /// Closes the agent's copies, which would keep the rank's pipes from ending.
    pub fn clear(&mut self) -> io::Result<()> {
        for (slot, _) in self.slots.iter_mut().zip(self.numbers.drain(..)) {
            replace(slot, self.null.as_raw_fd())?;
        }
        Ok(())
    }
}
