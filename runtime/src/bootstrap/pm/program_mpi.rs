//! Finds the MPI library that the program may have loaded, so that the PMIx client can share
//! libpmix with it.

use std::ffi::{CStr, c_int, c_void};

/// An MPI session, held so that Open MPI 5 is the first in the process to initialise PMIx. Open MPI
/// fails to start if it is not, and the launcher accepts no second connection from a rank.
#[derive(Clone, Copy)]
pub(super) struct Session(usize);

impl Session {
    /// Returns `None` unless the program has Open MPI 5 or later, and has not initialised it.
    pub(super) fn open() -> Option<Self> {
        type Init = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut usize) -> c_int;
        let (no_info, on_error) = (find(c"ompi_mpi_info_null")?, find(c"ompi_mpi_errors_return")?);
        let init = find(c"MPI_Session_init").filter(|_| !query(c"MPI_Initialized"))?;
        let mut session = 0;
        // SAFETY: `Init` is the signature in Open MPI, whose predefined handles are the addresses
        // of those two objects.
        let status = unsafe {
            std::mem::transmute::<*mut c_void, Init>(init)(no_info, on_error, &mut session)
        };
        (status == 0).then_some(Self(session))
    }

    pub(super) fn close(mut self) {
        type Finalize = unsafe extern "C" fn(*mut usize) -> c_int;
        if let Some(finalize) = find(c"MPI_Session_finalize") {
            // SAFETY: `Finalize` is the signature in Open MPI, which created the session.
            unsafe { std::mem::transmute::<*mut c_void, Finalize>(finalize)(&mut self.0) };
        }
    }
}

pub(super) fn has_ended() -> bool {
    query(c"MPI_Finalized")
}

fn query(name: &CStr) -> bool {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut answer = 0;
    if let Some(function) = find(name) {
        // SAFETY: `MPI_Initialized` and `MPI_Finalized` have this signature in every MPI, and may
        // be called at any time.
        unsafe { std::mem::transmute::<*mut c_void, Query>(function)(&mut answer) };
    }
    answer != 0
}

fn find(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string, and `dlsym` only looks it up.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }).filter(|it| !it.is_null())
}
