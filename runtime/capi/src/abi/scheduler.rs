//! Loads the plug-in that `MSCCL_SCHEDULER` names, and asks it before each call whether to run an
//! MSCCL file that it has loaded.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use libloading::Library;
use rcx_algorithms::FileAlgorithm;
use rcx_runtime::raw::{forks, lock, settings};
use rcx_runtime::{Call, Collective, Error, Operation, Pieces, Result};

use super::msccl::loaded;

/// The plug-in's symbol `mscclScheduler`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interface {
    name: *const c_char,
    init: Option<unsafe extern "C" fn() -> c_int>,
    select: Option<unsafe extern "C" fn(*mut SchedulerParam) -> c_int>,
    teardown: Option<unsafe extern "C" fn() -> c_int>,
}

/// `mscclSchedulerParam`.
#[repr(C)]
struct SchedulerParam {
    input: *const u8,
    input_counts: *const usize,
    input_offsets: *const usize,
    output: *mut u8,
    output_counts: *const usize,
    output_offsets: *const usize,
    count: usize,
    data_type: c_int,
    root: c_int,
    peer: c_int,
    op: c_int,
    function: c_int,
    rank: c_int,
    ranks: c_int,
    is_scheduled: u8,
    algorithm: c_int,
    earlier_calls: u64,
}

const _: () = assert!(
    size_of::<SchedulerParam>() == 104 && std::mem::offset_of!(SchedulerParam, algorithm) == 88
);

/// The loaded plug-in. It is initialised with the process's first communicator, and torn down with
/// the last.
pub(super) struct Scheduler {
    path: String,
    /// A mutex guards it, because plug-ins are not thread-safe.
    select: Mutex<unsafe extern "C" fn(*mut SchedulerParam) -> c_int>,
    teardown: unsafe extern "C" fn() -> c_int,
    forks: u32,
    _library: Library,
}

impl Scheduler {
    /// Returns the process's plug-in, or `None` if the user has named none.
    pub(super) fn shared() -> Result<Option<Arc<Self>>> {
        static RUNNING: Mutex<Weak<Scheduler>> = Mutex::new(Weak::new());
        let named = settings::path(&["MSCCL_SCHEDULER"]);
        let Some(path) = named.filter(|_| settings::preferences().0.files_enabled()) else {
            return Ok(None);
        };
        let mut running = lock(&RUNNING);
        let scheduler = running.upgrade().map_or_else(|| Self::load(&path).map(Arc::new), Ok)?;
        *running = Arc::downgrade(&scheduler);
        Ok(Some(scheduler))
    }

    fn load(path: &Path) -> Result<Self> {
        let refuse = |problem: String| {
            Error::argument(format!(
                "MSCCL_SCHEDULER: {problem}; name a working plug-in, or unset it"
            ))
        };
        // SAFETY: the user named this library as a plug-in, whose symbol has this layout.
        let (interface, library) = unsafe {
            let library = Library::new(path).map_err(|cause| refuse(cause.to_string()))?;
            let symbol = library.get::<*const Interface>(b"mscclScheduler");
            (**symbol.map_err(|cause| refuse(cause.to_string()))?, library)
        };
        let path = path.display().to_string();
        let Interface { init: Some(init), select: Some(select), teardown: Some(teardown), .. } =
            interface
        else {
            return Err(refuse(format!("{path} leaves a function null")));
        };
        // SAFETY: `init` takes no arguments, and its library is loaded.
        match unsafe { init() } {
            0 => Ok(Self {
                path,
                select: Mutex::new(select),
                teardown,
                forks: forks(),
                _library: library,
            }),
            code => Err(refuse(format!("the init of {path} returned {code}"))),
        }
    }

    /// Returns the file that the plug-in selects for the call, if any. `op` is the program's
    /// `ncclRedOp_t`.
    pub(super) fn select(
        &self,
        call: &Call,
        op: c_int,
        (rank, ranks): (u32, u32),
        earlier_calls: u64,
    ) -> Result<Option<FileAlgorithm>> {
        let (function, root, peer, pieces) = match &call.operation {
            Operation::Collective(it) => (function(it.collective), it.root, 0, &[][..]),
            Operation::Send { peer } => (5, 0, *peer, &[][..]),
            Operation::Receive { peer } => (6, 0, *peer, &[][..]),
            Operation::AllToAllV(pieces) => (10, 0, 0, &pieces[..]),
        };
        let fields: [fn(&Pieces) -> usize; 4] = [
            |it| it.input_count,
            |it| it.input_offset,
            |it| it.output_count,
            |it| it.output_offset,
        ];
        let arrays: [Vec<usize>; 4] = fields.map(|field| pieces.iter().map(field).collect());
        let [input_counts, input_offsets, output_counts, output_offsets] =
            arrays.each_ref().map(|it| if it.is_empty() { ptr::null() } else { it.as_ptr() });
        let mut param = SchedulerParam {
            input: call.input,
            input_counts,
            input_offsets,
            output: call.output,
            output_counts,
            output_offsets,
            count: call.count,
            data_type: call.data_type as c_int,
            root: root as c_int,
            peer: peer as c_int,
            op,
            function,
            rank: rank as c_int,
            ranks: ranks as c_int,
            is_scheduled: 0,
            algorithm: 0,
            earlier_calls,
        };
        // SAFETY: the library is loaded, and the parameters and their arrays outlive the call.
        match unsafe { lock(&self.select)(&mut param) } {
            0 => (param.is_scheduled != 0).then(|| loaded(param.algorithm)).transpose(),
            code => Err(Error::usage(format!("the selectAlgo of {} returned {code}", self.path))),
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if self.forks == forks() {
            // SAFETY: the library is still loaded, and this is the only teardown after its init.
            unsafe { (self.teardown)() };
        }
    }
}

/// Returns the collective's `mscclFunc_t`.
fn function(collective: Collective) -> c_int {
    match collective {
        Collective::Reduce => 0,
        Collective::Broadcast => 1,
        Collective::AllReduce => 2,
        Collective::ReduceScatter => 3,
        Collective::AllGather => 4,
        Collective::Gather => 7,
        Collective::Scatter => 8,
        Collective::AllToAll => 9,
    }
}
