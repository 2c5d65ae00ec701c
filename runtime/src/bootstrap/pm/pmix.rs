//! A PMIx client, through the libpmix that the program or its launcher uses.
//!
//! libpmix counts its inits, so the program's MPI may start before or after. rcx finalizes only
//! when the process exits, because Open MPI's launchers accept no second connection from a rank.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{fs, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::pmix_types::kind::{BOOL, STRING, UINT32};
use super::pmix_types::{ALL_RANKS, Data, GLOBAL_SCOPE, Info, Process, SUCCESS, Value};
use super::program_mpi::{self, Session};
use super::timed_socket::Deadline;
use super::{RankAndSize, ancestry};
use crate::base::os::spawn_thread;
use crate::base::settings;
use crate::{Error, ErrorKind, Result};

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"rcx.id";
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(10);

/// The client and its owner's PID, which is needed because a forked child runs the exit hook too.
static IN_USE: OnceLock<(u32, Client)> = OnceLock::new();

#[derive(Clone, Copy)]
pub(super) struct Pmix {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
}

#[derive(Clone, Copy)]
pub(super) struct Client {
    pmix: Pmix,
    own: Process,
    session: Option<Session>,
    pub(super) place: RankAndSize,
}

impl Pmix {
    /// Loads libpmix, preferring the copy that the program's MPI has loaded or is likeliest to load
    /// later.
    pub(super) fn load() -> Result<Self> {
        if let Some(chosen) = settings::path(&["RCX_PMIX_LIBRARY"]) {
            return Self::open(chosen, 0);
        }
        let beside_mpi = settings::path(&["OMPI_LIBDIR_LOC"]).map(|folder| folder.join(LIBRARY));
        let mut launchers = beside_mpi.into_iter().chain(ancestry::ancestors().filter_map(mapped));
        Self::open(LIBRARY.into(), libc::RTLD_NOLOAD)
            .or_else(|error| launchers.find_map(|path| Self::open(path, 0).ok()).ok_or(error))
            .or_else(|_| Self::open(LIBRARY.into(), 0))
    }

    fn open(path: PathBuf, flags: c_int) -> Result<Self> {
        // SAFETY: these are the standard's signatures, and the library is never unloaded.
        let load = || unsafe {
            // The plug-ins of older versions expect its symbols to be global.
            let library = Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL | flags)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
            })
        };
        load().map_err(|cause: libloading::Error| {
            let message = format!(
                "cannot load libpmix: {cause}; install it, or set RCX_PMIX_LIBRARY to its path"
            );
            Error::new(ErrorKind::System, message)
        })
    }

    pub(super) fn connect(self, deadline: Deadline) -> Result<Client> {
        if program_mpi::has_ended() {
            return Err(Error::usage(
                "the program's MPI has closed PMIx; call rcxCommInitWorld once before MPI_Finalize",
            ));
        }
        in_background(deadline, "the launcher's PMIx server", move || {
            let session = Session::open();
            let mut own = Process::new("", 0);
            // SAFETY: `own` is writable, and the array of options is empty.
            check("PMIx_Init", unsafe { (self.init)(&mut own, ptr::null_mut(), 0) })?;
            let size = self.get(Process { rank: ALL_RANKS, ..own }, c"pmix.job.size")?;
            let size = size.parse().map_err(|_| Error::usage("PMIx gave no size for the job"))?;
            Ok(Client { pmix: self, own, session, place: RankAndSize { rank: own.rank, size } })
        })
    }

    /// Returns a string or a number from the PMIx store, as text.
    fn get(self, owner: Process, key: &CStr) -> Result<String> {
        let mut value = ptr::null_mut();
        // SAFETY: on success `PMIx_Get` stores a value whose kind names the union's member. The
        // value and its string come from `malloc`, and the caller must free them.
        unsafe {
            check("PMIx_Get", (self.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value))?;
            let text = match value.as_ref() {
                Some(Value { kind: UINT32, data }) => data.number.to_string(),
                Some(Value { kind: STRING, data }) if !data.pointer.is_null() => {
                    let text = CStr::from_ptr(data.pointer.cast()).to_string_lossy().into_owned();
                    libc::free(data.pointer.cast_mut());
                    text
                }
                _ => String::new(),
            };
            libc::free(value.cast());
            Ok(text)
        }
    }
}

impl Client {
    /// Returns the value that rank 0 passes.
    pub(super) fn broadcast(self, text: Option<String>, deadline: Deadline) -> Result<String> {
        let Self { pmix, own, .. } = self;
        let text = in_background(deadline, "them at the launcher's PMIx fence", move || {
            if let Some(text) = text.and_then(|it| CString::new(it).ok()) {
                let mut value =
                    Value { kind: STRING, data: Data { pointer: text.as_ptr().cast() } };
                // SAFETY: the library is initialised, and copies the key and the value.
                unsafe {
                    check("PMIx_Put", (pmix.put)(GLOBAL_SCOPE, KEY.as_ptr(), &mut value))?;
                    check("PMIx_Commit", (pmix.commit)())?;
                }
            }
            let collect = Info::new("pmix.collect", BOOL, Data { flag: true });
            let everyone = Process { rank: ALL_RANKS, ..own };
            // SAFETY: each array has the one element that its count says.
            check("PMIx_Fence", unsafe { (pmix.fence)(&everyone, 1, &collect, 1) })?;
            pmix.get(Process { rank: 0, ..own }, KEY)
        })?;
        IN_USE.get_or_init(|| (std::process::id(), self));
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::atexit(finalize_at_exit) };
        Ok(text)
    }
}

/// Returns the path of the libpmix that another process has loaded.
fn mapped(pid: u32) -> Option<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
    let mut paths = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    paths.find(|path| path.contains(LIBRARY)).map(PathBuf::from)
}

/// Runs `work` on a thread of its own, because PMIx calls have no time limit, and because the
/// thread that libpmix starts must inherit a mask that blocks signals.
fn in_background<T: Send + 'static>(
    deadline: Deadline,
    awaited: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    spawn_thread("rcx/pmix", move || drop(sender.send(work())))?;
    receiver.recv_timeout(deadline.left()).unwrap_or_else(|_| Err(deadline.missed(awaited)))
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == SUCCESS {
        return Ok(());
    }
    let message = format!(
        "{call} failed with status {status}; check that the launcher and all ranks still run, set \
         RCX_PMIX_LIBRARY to the launcher's own libpmix, or unset its variables to run alone"
    );
    Err(Error::new(ErrorKind::System, message))
}

/// Finalizes PMIx. mpirun fails the job when a client exits without that.
extern "C" fn finalize_at_exit() {
    if let Some(&(_, client)) = IN_USE.get().filter(|(owner, _)| *owner == std::process::id()) {
        let finalize = move || {
            // SAFETY: this matches rcx's one `PMIx_Init`, and the array of options is empty.
            unsafe { (client.pmix.finalize)(ptr::null(), 0) };
            client.session.into_iter().for_each(Session::close);
            Ok(())
        };
        let _ = in_background(Deadline::after(Some(FINALIZE_TIMEOUT)), "PMIx", finalize);
    }
}
