//! Exports RCCL's functions with which a program loads an MSCCL file and runs it by its handle,
//! bypassing selection.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use rcx_algorithms::FileAlgorithm;
use rcx_runtime::raw::{lock, log};
use rcx_runtime::{Collective, CollectiveCall, Error, Operation, Result, Stream};

use super::calls::{Arguments, reduction};
use super::handles::Handle;
use super::{require, store};

static LOADED: Mutex<BTreeMap<c_int, FileAlgorithm>> = Mutex::new(BTreeMap::new());

pub(super) fn loaded(algorithm: c_int) -> Result<FileAlgorithm> {
    lock(&LOADED).get(&algorithm).cloned().ok_or_else(|| {
        Error::argument(format!(
            "algorithm {algorithm} did not come from mscclLoadAlgo, or was unloaded"
        ))
    })
}

export! {
    // The whole file is proven and kept, so the rank does not matter.
    fn mscclLoadAlgo(path: *const c_char, algorithm: *mut c_int, rank: c_int) {
        static NEXT: AtomicI32 = AtomicI32::new(0);
        require(path).and(require(algorithm))?;
        // SAFETY: `path` is not null, and RCCL's API requires a C string.
        let path = unsafe { CStr::from_ptr(path) };
        let file = FileAlgorithm::load(Path::new(OsStr::from_bytes(path.to_bytes())))?;
        if rank == 0 {
            file.warnings().iter().for_each(log::warn_once);
        }
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&LOADED).insert(number, file);
        // SAFETY: `algorithm` is an output parameter, so it is writable.
        unsafe { store(algorithm, number) }
    }

    fn mscclUnloadAlgo(algorithm: c_int) {
        loaded(algorithm).map(|_| drop(lock(&LOADED).remove(&algorithm)))
    }

    // A file's steps name their peers and their sizes, so the arrays and the peer go unused.
    fn mscclRunAlgo(
        input: *const u8, _input_counts: *const usize, _input_offsets: *const usize,
        output: *mut u8, _output_counts: *const usize, _output_offsets: *const usize,
        count: usize, data_type: c_int, root: c_int, _peer: c_int, op: c_int, algorithm: c_int,
        handle: Handle, stream: Stream,
    ) {
        let arguments = Arguments { input, output, count, data_type, handle, stream };
        // SAFETY: RCCL's API requires buffers that hold the file's chunks until the call completes.
        unsafe {
            arguments.submit_with(|entry, data_type| {
                let file = loaded(algorithm)?;
                let collective = file.header().collective.unwrap_or(Collective::AllReduce);
                let mut details = CollectiveCall { root: root as u32, ..CollectiveCall::new(collective) };
                if collective.reduces() {
                    details.reduction = reduction(entry, op, data_type)?;
                }
                let call = arguments.call(Operation::Collective(details), data_type);
                entry.comm.prepare_with(file, call, false)
            })
        }
    }
}
