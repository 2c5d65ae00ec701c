//! The Rust API on device memory, with the stand-in driver.

use std::env;
use std::path::Path;
use std::process::Command;

use rcx_kernels::gpu::Gpu;
use rcx_runtime::{
    Call, Collective, CollectiveCall, CommConfig, DataType, DeviceBuffer, Operation, Stream, start,
};

/// Runs `test` again in a process that finds the stand-in. Returns its stderr, or `None` in that
/// process itself.
fn rerun_on_stand_in(test: &str) -> Option<String> {
    let driver = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    if env::var_os("LD_LIBRARY_PATH").is_some_and(|path| path == driver) {
        return None;
    }
    let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/gpu/stand-in/build");
    assert!(Command::new(build).arg(&driver).status().unwrap().success());
    let mut rerun = Command::new(env::current_exe().unwrap());
    rerun.args(["--exact", test]).env("LD_LIBRARY_PATH", driver).env("RCX_DEBUG", "info");
    let output = rerun.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
    Some(stderr)
}

#[test]
fn ranks_reduce_on_the_gpus_that_their_configurations_name() {
    let name = "gpu::ranks_reduce_on_the_gpus_that_their_configurations_name";
    if let Some(log) = rerun_on_stand_in(name) {
        return assert!(log.contains("up to 3 "), "{log}");
    }
    let config = CommConfig::default().max_ctas(3.try_into().unwrap());
    assert!(config.gpu(99).world().run().is_err());
    let gpus = [1, 0];
    let ranks = CommConfig::all(gpus.map(|gpu| config.gpu(gpu))).run().unwrap();
    assert_eq!([ranks[0].gpu(), ranks[1].gpu()], gpus.map(Some));
    assert!(ranks[0].gpu_bytes() > 0);

    let plain = Gpu::open(1).unwrap().allocate(4).unwrap();
    let shareable = Gpu::open(1).unwrap().allocate_shareable(4).unwrap();
    assert!(ranks[0].register(shareable.as_ptr(), 4).is_some());
    assert!(ranks[0].register(shareable.as_ptr(), shareable.bytes() + (1 << 40)).is_none());
    assert!(ranks[0].register(plain.as_ptr(), 4).is_some());
    assert!(ranks[0].register([0].as_ptr(), 1).is_none());

    let buffers = gpus.map(|gpu| DeviceBuffer::new(gpu, 4).unwrap());
    let streams = gpus.map(|gpu| Gpu::open(gpu).unwrap().stream().unwrap());
    let copy = |rank: usize, to: *mut u8, from: *const u8| {
        // SAFETY: both have 4 bytes, and the copy ends before this returns.
        unsafe { streams[rank].as_ref().copy(to, from, 4) }.unwrap();
        streams[rank].synchronize().unwrap();
    };
    let call = |rank: usize| {
        copy(rank, buffers[rank].as_ptr(), [1, 2, 3, rank as u8].as_ptr());
        let call = Call {
            operation: Operation::Collective(CollectiveCall::new(Collective::AllReduce)),
            data_type: DataType::U8,
            input: buffers[rank].as_ptr(),
            output: buffers[rank].as_ptr(),
            count: 4,
            stream: Stream(streams[rank].as_raw()),
        };
        // SAFETY: the buffer has 4 bytes, and is next used on the same stream.
        unsafe { ranks[rank].prepare(call) }
    };
    // SAFETY: the result is waited for at once and not leaked, and the buffers outlive the calls.
    unsafe { start([call(0), call(1)]) }.unwrap().wait().unwrap();
    for (rank, buffer) in buffers.iter().enumerate() {
        let mut sum = [0; 4];
        copy(rank, sum.as_mut_ptr(), buffer.as_ptr());
        assert_eq!(sum, [2, 4, 6, 1]);
    }
}
