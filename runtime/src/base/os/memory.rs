//! Shared memory for the transports, the CPU executor and the recorder. It is a memfd, so nothing
//! outlives the processes that map it.

use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::sys::resource::{Resource, getrlimit};

use crate::{Error, ErrorKind, Result};

/// Widens the addresses to the pages that hold them.
pub(crate) fn whole_pages(addresses: Range<usize>) -> Range<usize> {
    // SAFETY: the call has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    addresses.start / page * page..addresses.end.next_multiple_of(page)
}

#[derive(Debug)]
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the mapping is process-wide, so any thread may use it and unmap it.
unsafe impl Send for SharedMemory {}
// SAFETY: `&self` never accesses the mapped bytes. It gives out raw pointers, and the code that
// dereferences them orders its own accesses.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Returns zeroed memory, and the descriptor through which other processes map it.
    pub(crate) fn create(label: &CStr, bytes: usize) -> Result<(Self, OwnedFd)> {
        let failed = |cause| Error::system(&format!("make {bytes} bytes of shared memory"), cause);
        // The limit on files applies to a memfd too, and the kernel would enforce it with a signal.
        if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| limit < bytes as u64) {
            return Err(failed(Errno::EFBIG));
        }
        let file = memfd_create(label, MFdFlags::MFD_CLOEXEC).map_err(failed)?;
        nix::unistd::ftruncate(&file, bytes as libc::off_t).map_err(failed)?;
        Ok((Self::map(&file, bytes)?, file))
    }

    /// Returns zeroed memory of `bytes`, whose first `repeated` bytes appear again after its end.
    /// Both are whole pages.
    pub(crate) fn create_circular(label: &CStr, bytes: usize, repeated: usize) -> Result<Self> {
        let (this, file) = Self::create(label, bytes + repeated)?;
        let end = NonZeroUsize::new(this.start.addr().get() + bytes);
        let length = NonZeroUsize::new(repeated).expect("something is repeated");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: this replaces the last pages of a mapping that nothing uses yet.
        let mapped = unsafe { mmap(end, length, access, flags, &file, 0) };
        mapped.map(|_| this).map_err(|cause| Error::system("map shared memory twice", cause))
    }

    pub(crate) fn map(file: impl AsFd, bytes: usize) -> Result<Self> {
        let failed = |cause| Error::system(&format!("map {bytes} bytes of shared memory"), cause);
        let actual = nix::sys::stat::fstat(&file).map_err(failed)?.st_size;
        let length =
            NonZeroUsize::new(bytes).filter(|_| actual as usize == bytes).ok_or_else(|| {
                let message = format!(
                    "shared memory has {actual} bytes instead of {bytes}; use one version of rcx \
                 for the whole job"
                );
                Error::new(ErrorKind::Internal, message)
            })?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) };
        Ok(Self { start: start.map_err(failed)?.cast(), bytes })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Keeps the mapping out of forked children.
    pub(crate) fn hide_from_children(&self) -> nix::Result<()> {
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        unsafe { madvise(self.start.cast(), self.bytes, MmapAdvise::MADV_DONTFORK) }
    }

    /// Frees the pages even while other processes map them. Those processes then read zeros.
    pub(crate) fn release_pages(self) {
        // SAFETY: the range is this mapping, which ends here.
        let _ = unsafe { madvise(self.start.cast(), self.bytes, MmapAdvise::MADV_REMOVE) };
    }

    /// Returns the address at `offset`. The mapping starts on a page boundary.
    pub(crate) fn at<T>(&self, offset: usize) -> *mut T {
        debug_assert!(offset + size_of::<T>() <= self.bytes);
        self.start.as_ptr().wrapping_add(offset).cast()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and it is unmapped only here. The pointers from `at`
        // are valid only while `self` lives.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}
