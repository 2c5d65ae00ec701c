//! Recognises the calls in which a rank waits for other ranks, or for a GPU that may be waiting
//! for them.

use std::path::Path;

use crate::protocol::Frame;

/// How the file names of communication libraries start.
const COMMUNICATION: [&str; 5] = ["libmpi", "libnccl", "librccl", "librcx.so", "libgloo"];
const JAX: [&str; 3] = ["libjax", "xla_extension", "_jax."];
const GPU_DRIVERS: [&str; 2] = ["libcuda.so", "libamdhip64"];
/// How their functions' names start, since they may be linked into another binary.
const FUNCTIONS: [&str; 8] =
    ["MPI_", "PMPI_", "mpi_", "pmpi_", "nccl", "c10d::", "gloo::", "xla::"];
/// The same among Python's packages. The backward pass is where DDP and FSDP communicate.
const PACKAGES: [&str; 7] = [
    "/_rcx/",
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/jax/",
    "/horovod/",
    "/deepspeed/comm/",
];

fn is_among(file: &Path, names: &[&str]) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    names.iter().any(|it| name.starts_with(it.as_bytes()))
}

/// Whether a process that has loaded this file is likely to be the rank's program.
pub fn communicates(file: &Path) -> bool {
    is_among(file, &COMMUNICATION) || is_among(file, &JAX) || is_among(file, &["libtorch_cpu"])
}

/// The index of the native frame at which the thread entered such a library.
pub fn native_entry(frames: &[Frame]) -> Option<usize> {
    frames.iter().rposition(|Frame { file, function, in_program, .. }| {
        // The program's own functions may well be called `mpi_setup` or `nccl_test`.
        let prefixes = if *in_program { &FUNCTIONS[..2] } else { &FUNCTIONS };
        let is_library = |names| !in_program && is_among(file.as_ref(), names);
        is_library(&COMMUNICATION[..])
            || is_library(&JAX[..])
            || is_library(&GPU_DRIVERS[..])
            || prefixes.iter().any(|it| function.starts_with(it))
    })
}

/// The Python call that the thread waits in, as the program wrote it where that can be seen.
pub fn python_call(frames: &[Frame]) -> Option<String> {
    let is_waiting =
        |it: &&Frame| !it.in_program && PACKAGES.iter().any(|name| it.file.contains(name));
    let inside = frames.iter().take_while(is_waiting);
    let is_public = |it: &&Frame| !it.function.starts_with('_') && !it.function.contains("wrapper");
    let call = inside.clone().filter(is_public).last().or(inside.clone().next())?;
    // A closure goes by the function that made it, such as `pmap`.
    call.function.split(".<locals>").next().map(String::from)
}

/// What the library's manual calls a native frame's function. If the frame has no name, or one that
/// only the library's authors know, the library's own name stands for it.
pub fn name(Frame { file, function, .. }: &Frame) -> String {
    let library = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
    if is_among(file.as_ref(), &JAX) {
        "JAX".into()
    } else if function == "ompi_mpi_finalize" {
        // Open MPI's function ends with a jump there, and so has no frame.
        "MPI_Finalize".into()
    } else if function.starts_with("0x") {
        library.into()
    } else {
        // MPI's functions have two names for one address.
        function.strip_prefix('P').filter(|it| it.starts_with("MPI_")).unwrap_or(function).into()
    }
}
