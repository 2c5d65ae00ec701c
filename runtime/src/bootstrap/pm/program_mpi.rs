//! The MPI library that the program may have loaded, as far as sharing PMIx with it requires.

use std::ffi::{CStr, c_int, c_void};

/// An MPI session, held so that Open MPI 5 is the first in the process to start PMIx. It fails to
/// start if another was, and the launcher takes no second connection from a rank.
#[derive(Clone, Copy)]
pub(super) struct Session(usize);

impl Session {
    /// `None` unless the program has Open MPI 5 or later, and has not started it.
    pub(super) fn open() -> Option<Self> {
        type Init = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut usize) -> c_int;
        let (no_info, on_error) = (find(c"ompi_mpi_info_null")?, find(c"ompi_mpi_errors_return")?);
        let init = find(c"MPI_Session_init").filter(|_| !ask(c"MPI_Initialized"))?;
        let mut session = 0;
        // SAFETY: this is its signature in Open MPI, whose handles are those objects' addresses.
        let status = unsafe {
            std::mem::transmute::<*mut c_void, Init>(init)(no_info, on_error, &mut session)
        };
        (status == 0).then_some(Self(session))
    }

    pub(super) fn close(mut self) {
        type Finalize = unsafe extern "C" fn(*mut usize) -> c_int;
        if let Some(finalize) = find(c"MPI_Session_finalize") {
            // SAFETY: this is its signature in Open MPI, which made the session.
            unsafe { std::mem::transmute::<*mut c_void, Finalize>(finalize)(&mut self.0) };
        }
    }
}

pub(super) fn has_ended() -> bool {
    ask(c"MPI_Finalized")
}

fn ask(question: &CStr) -> bool {
    type Question = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut answer = 0;
    if let Some(function) = find(question) {
        // SAFETY: both questions have this signature in every MPI, and may be asked at any time.
        unsafe { std::mem::transmute::<*mut c_void, Question>(function)(&mut answer) };
    }
    answer != 0
}

fn find(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: it only looks the name up.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }).filter(|it| !it.is_null())
}
