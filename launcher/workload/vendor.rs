//! A communicator of the host's own NCCL or RCCL, through which `rcx bench --compare` makes the
//! same calls as through rcx.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr;

use libloading::Library;
use rcx_kernels::gpu::{Gpu, Vendor};
use rcx_runtime::{Call, Collective, Communicator, DataType, Operation, Reduction};

use super::failed;
use crate::base::error::{Error, Result};

type Pointer = *mut c_void;
type Status = c_int;
/// The buffers, the count and the type come first, and the communicator and the stream last.
type Plain = unsafe extern "C" fn(*const u8, *mut u8, usize, c_int, Pointer, Pointer) -> Status;
/// With an operation or a root.
type WithOne =
    unsafe extern "C" fn(*const u8, *mut u8, usize, c_int, c_int, Pointer, Pointer) -> Status;
type WithBoth = unsafe extern "C" fn(
    *const u8,
    *mut u8,
    usize,
    c_int,
    c_int,
    c_int,
    Pointer,
    Pointer,
) -> Status;
type Message = unsafe extern "C" fn(*const u8, usize, c_int, c_int, Pointer, Pointer) -> Status;
type Bracket = unsafe extern "C" fn() -> Status;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// The library that `--compare` names.
#[derive(Clone)]
pub enum LibraryChoice {
    /// The one for the rank's GPU, on the loader's path.
    Installed,
    File(PathBuf),
}

impl LibraryChoice {
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        match &*text.to_lowercase() {
            "nccl" | "rccl" => Ok(Self::Installed),
            _ if text.contains('/') => Ok(Self::File(text.into())),
            _ => Err("use nccl, rccl, or the library's path with a slash in it".into()),
        }
    }
}

/// How the library makes the one collective that is measured.
#[derive(Clone, Copy)]
enum Entry {
    Plain(Plain),
    WithOperation(WithOne),
    WithRoot(WithOne),
    WithBoth(WithBoth),
    /// Before 2.28, NCCL has no alltoall, gather or scatter, and programs use a group.
    Messages {
        start: Bracket,
        send: Message,
        receive: Message,
        end: Bracket,
    },
}

pub struct VendorComm {
    /// It is never unloaded, since its threads may outlive the communicator.
    library: ManuallyDrop<Library>,
    /// "NCCL" or "RCCL".
    pub name: &'static str,
    pub version: String,
    has_fnuz_floats: bool,
    entry: Option<Entry>,
    comm: Pointer,
    rank: u32,
    ranks: u32,
}

impl VendorComm {
    /// Every rank of `world` calls this, with its GPU selected.
    pub fn open(
        choice: &LibraryChoice,
        world: &Communicator,
        gpu: &Gpu,
        collective: Collective,
    ) -> Result<Self> {
        let (name, installed) = match gpu.vendor() {
            Vendor::Nvidia => ("NCCL", "libnccl.so.2"),
            Vendor::Amd => ("RCCL", "librccl.so.1"),
        };
        let path = match choice {
            LibraryChoice::Installed => installed.into(),
            LibraryChoice::File(path) => path.clone(),
        };
        // SAFETY: the user has named this library, so its initialisers may run.
        let library = unsafe { Library::new(path) }.map_err(|cause| {
            Error::usage(format!(
                "rank {} cannot load {name}: {cause}; put its directory on LD_LIBRARY_PATH, or \
                 give its path to --compare",
                world.rank()
            ))
        })?;
        let mut this = Self {
            library: ManuallyDrop::new(library),
            name,
            version: String::new(),
            has_fnuz_floats: gpu.has_fnuz_floats().map_err(failed)?,
            entry: None,
            comm: ptr::null_mut(),
            rank: world.rank(),
            ranks: world.size(),
        };
        let (mut version, mut id, mut comm) = (0, UniqueId([0; 128]), ptr::null_mut());
        // SAFETY: the types are those of nccl.h, and the pointers are to these variables.
        unsafe {
            type Init = unsafe extern "C" fn(*mut Pointer, c_int, UniqueId, c_int) -> Status;
            type Get<T> = unsafe extern "C" fn(*mut T) -> Status;
            this.check(this.function::<Get<c_int>>("ncclGetVersion")?(&mut version))?;
            this.version = version_text(version);
            this.entry = Some(this.find_entry(collective)?);
            if this.rank == 0 {
                this.check(this.function::<Get<UniqueId>>("ncclGetUniqueId")?(&mut id))?;
            }
            world.broadcast(&mut id.0, 0).run().map_err(failed)?;
            let init = this.function::<Init>("ncclCommInitRank")?;
            this.check(init(&mut comm, this.ranks as c_int, id, this.rank as c_int))?;
        }
        this.comm = comm;
        Ok(this)
    }

    /// # Safety
    /// `T` is the function's type.
    unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller gives the type, and the library is never unloaded.
        let found = unsafe { self.library.get::<T>(name.as_bytes()) };
        found.map(|it| *it).map_err(|cause| {
            Error::usage(format!("--compare needs {} 2.7 or later: {cause}", self.name))
        })
    }

    fn find_entry(&self, collective: Collective) -> Result<Entry> {
        // SAFETY: the types are those of nccl.h, and for `ncclAllToAll` of rccl.h.
        unsafe {
            let own = match collective {
                Collective::AllReduce => self.function("ncclAllReduce").map(Entry::WithOperation),
                Collective::ReduceScatter => {
                    self.function("ncclReduceScatter").map(Entry::WithOperation)
                }
                Collective::Reduce => self.function("ncclReduce").map(Entry::WithBoth),
                Collective::Broadcast => self.function("ncclBroadcast").map(Entry::WithRoot),
                Collective::AllGather => self.function("ncclAllGather").map(Entry::Plain),
                Collective::Gather => self.function("ncclGather").map(Entry::WithRoot),
                Collective::Scatter => self.function("ncclScatter").map(Entry::WithRoot),
                Collective::AllToAll => (self.function("ncclAlltoAll"))
                    .or_else(|_| self.function("ncclAllToAll"))
                    .map(Entry::Plain),
            };
            match collective {
                Collective::AllToAll | Collective::Gather | Collective::Scatter if own.is_err() => {
                    Ok(Entry::Messages {
                        start: self.function("ncclGroupStart")?,
                        send: self.function("ncclSend")?,
                        receive: self.function("ncclRecv")?,
                        end: self.function("ncclGroupEnd")?,
                    })
                }
                _ => own,
            }
        }
    }

    /// Enqueues the collective that this was opened for.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit(&self, call: &Call) -> Result<()> {
        let (Operation::Collective(it), Some(entry)) = (&call.operation, self.entry) else {
            unreachable!("a workload is a collective, and `open` has found its entry");
        };
        let Call { input, output, count, .. } = *call;
        let (comm, stream) = (self.comm, call.stream.0.cast());
        let (data_type, root) = (self.type_number(call.data_type)?, it.root as c_int);
        let operation = Reduction::BUILT_IN.iter().position(|&known| known == it.reduction);
        let operation = operation.expect("a case's reduction is built in") as c_int;
        // SAFETY: the buffers have the blocks that the collective needs, until the stream has run it.
        unsafe {
            self.check(match entry {
                Entry::Plain(run) => run(input, output, count, data_type, comm, stream),
                Entry::WithOperation(run) => {
                    run(input, output, count, data_type, operation, comm, stream)
                }
                Entry::WithRoot(run) => run(input, output, count, data_type, root, comm, stream),
                Entry::WithBoth(run) => {
                    run(input, output, count, data_type, operation, root, comm, stream)
                }
                Entry::Messages { start, send, receive, end } => {
                    self.check(start())?;
                    for peer in 0..self.ranks {
                        let block = peer as usize * count * call.data_type.size();
                        let (is_root, is_peer_root) = (self.rank == it.root, peer == it.root);
                        let (from, to) = match it.collective {
                            Collective::Gather => {
                                (is_peer_root.then_some(0), is_root.then_some(block))
                            }
                            Collective::Scatter => {
                                (is_root.then_some(block), is_peer_root.then_some(0))
                            }
                            _ => (Some(block), Some(block)),
                        };
                        for (run, buffer, offset) in [(send, input, from), (receive, output, to)] {
                            if let Some(start) = offset.map(|it| buffer.add(it)) {
                                self.check(run(
                                    start,
                                    count,
                                    data_type,
                                    peer as c_int,
                                    comm,
                                    stream,
                                ))?;
                            }
                        }
                    }
                    end()
                }
            })
        }
    }

    /// NCCL's two numbers for 8-bit floats mean the format that the GPU has.
    pub fn type_number(&self, data_type: DataType) -> Result<c_int> {
        match (data_type, self.has_fnuz_floats) {
            (DataType::F8E4M3Fnuz, true) => Ok(DataType::F8E4M3 as c_int),
            (DataType::F8E5M2Fnuz, true) => Ok(DataType::F8E5M2 as c_int),
            (DataType::F8E4M3Fnuz | DataType::F8E5M2Fnuz, false)
            | (DataType::F8E4M3 | DataType::F8E5M2, true) => Err(Error::usage(format!(
                "{} has no {data_type} on this GPU; choose another --type",
                self.name
            ))),
            _ => Ok(data_type as c_int),
        }
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the type is that of nccl.h, and nothing uses the communicator afterwards.
        self.check(unsafe {
            self.function::<unsafe extern "C" fn(Pointer) -> Status>("ncclCommDestroy")?(self.comm)
        })
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the type is that of nccl.h, and it returns a static string for any number.
        let text = unsafe {
            type Describe = unsafe extern "C" fn(Status) -> *const c_char;
            CStr::from_ptr(self.function::<Describe>("ncclGetErrorString")?(status))
        };
        let Self { name, version, rank, .. } = self;
        Err(failed(format!(
            "{name} {version} failed on rank {rank}: {}; NCCL_DEBUG=WARN shows why",
            text.to_string_lossy()
        )))
    }
}

/// Up to 2.8, the minor number had one digit.
fn version_text(code: c_int) -> String {
    let unit = if code < 10_000 { 1000 } else { 10_000 };
    format!("{}.{}.{}", code / unit, code % unit / 100, code % 100)
}
