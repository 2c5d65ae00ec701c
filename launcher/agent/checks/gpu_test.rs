//! Tests one GPU with timed copies and a run of rcx's kernel, and checks the results of both. `run`
//! is called in the agent, and `report` in the worker process.

use std::error::Error;
use std::slice;
use std::time::Instant;

use rcx_kernels::gpu::{self, Buffer, Gpu, Stream};
use rcx_runtime::{
    Call, Collective, CollectiveCall, Communicator, DataType, Factor, Operation, Reduction,
};

use super::pattern;
use super::worker::{WorkerSocket, WorkerTask};
use crate::protocol::EnvChanges;
use crate::protocol::checks::CheckConfig;
use crate::protocol::readings::{Copies, GpuTest, KernelRun};

const BYTES: usize = 64 << 20;
const DEEP_BYTES: usize = 512 << 20;
const TIMINGS: usize = 3;
const FACTOR: f32 = 3.0;
/// The kernel's input repeats after this prime number of elements.
const KERNEL_PERIOD: usize = 65_521;

/// The error says whether the driver is missing, and why the GPU did not open.
type Opened = Result<(), (bool, String)>;

pub fn run(config: &CheckConfig, mut changes: EnvChanges) -> GpuTest {
    let failed = |cause| GpuTest::Ran { copies: Err(cause), kernel: None };
    let limit = config.gpu_timeout;
    changes.extend(super::allreduce::library_settings(config));
    let bytes = if config.is_deep { DEEP_BYTES } else { BYTES };
    let mut child = match WorkerSocket::start(config, changes, &WorkerTask::GpuTest { bytes }) {
        Ok(child) => child,
        Err(error) => return failed(format!("cannot start a process: {error}")),
    };
    match child.receive::<Opened>("opening the GPU", limit) {
        Ok(Ok(())) => {}
        Ok(Err((true, cause))) => return GpuTest::NoDriver(cause),
        Ok(Err((false, cause))) | Err(cause) => return failed(cause),
    }
    match child.receive("a copy", limit) {
        Ok(copies) => {
            GpuTest::Ran { copies, kernel: Some(child.receive("the kernel", limit).flatten()) }
        }
        Err(cause) => failed(cause),
    }
}

pub fn report(parent: &WorkerSocket, bytes: usize) {
    let opened = Gpu::select(0).and_then(|gpu| Ok((gpu, gpu.stream()?)));
    let explain =
        |error: &gpu::Error| (matches!(error, gpu::Error::NoDriver(_)), error.to_string());
    parent.send(&opened.as_ref().map(drop).map_err(explain));
    let Ok((gpu, stream)) = opened else { return };
    parent.send(&copy(gpu, &stream, bytes).map_err(|error| error.to_string()));
    parent.send(&run_kernel(gpu, &stream, bytes / 8).map_err(|error| error.to_string()));
}

/// Copies the pattern to the GPU, within it and back, and times each direction.
fn copy(gpu: Gpu, stream: &Stream, bytes: usize) -> gpu::Result<Copies> {
    let (host, first, second) =
        (gpu.allocate_pinned(bytes)?, gpu.allocate(bytes)?, gpu.allocate(bytes)?);
    let rate = |to: &Buffer, from: &Buffer| {
        (0..TIMINGS).try_fold(0.0, |best: f64, _| {
            let start = Instant::now();
            // SAFETY: both buffers have `bytes` bytes, and outlive the `synchronize` below.
            unsafe { stream.as_ref().copy(to.as_ptr(), from.as_ptr(), bytes) }?;
            stream.synchronize()?;
            Ok(best.max(bytes as f64 / start.elapsed().as_secs_f64()))
        })
    };
    let on_host = |visit: &mut dyn FnMut(&mut [u8])| {
        // SAFETY: `host` is `bytes` bytes of pinned memory, and no copy is in flight while the
        // slice exists.
        visit(unsafe { slice::from_raw_parts_mut(host.as_ptr(), bytes) })
    };
    on_host(&mut |memory| pattern::fill(memory, 0));
    let (up, across) = (rate(&first, &host)?, rate(&second, &first)?);
    on_host(&mut |memory| memory.fill(0));
    let (down, mut wrong_bytes) = (rate(&host, &second)?, 0);
    on_host(&mut |memory| wrong_bytes = pattern::wrong_bytes(memory, 0));
    Ok(Copies { bytes_per_second: [up, across, down], wrong_bytes })
}

/// An allreduce of one rank that scales its input, so that the GPU has to compute each element.
fn run_kernel(gpu: Gpu, stream: &Stream, bytes: usize) -> Result<KernelRun, Box<dyn Error>> {
    let repeats = bytes.div_ceil(KERNEL_PERIOD * size_of::<f32>());
    let scaled = |factor: f32| {
        let period = (1..=KERNEL_PERIOD).flat_map(|it| (it as f32 * factor).to_le_bytes());
        period.collect::<Vec<u8>>().repeat(repeats)
    };
    let (mut data, expected) = (scaled(1.0), scaled(FACTOR));
    let (input, output) = (gpu.allocate(data.len())?, gpu.allocate(data.len())?);
    input.upload(0, &data, stream)?;
    output.fill(0, data.len(), stream)?;

    let alone = Communicator::new_all(1)?.remove(0);
    let factor = Factor::Value(u64::from(FACTOR.to_bits()).to_le_bytes());
    let reduction = Reduction::PreMulSum(factor);
    let call = CollectiveCall { reduction, ..CollectiveCall::new(Collective::AllReduce) };
    let count = repeats * KERNEL_PERIOD;
    // SAFETY: both buffers hold `count` elements, and the download waits for the stream.
    unsafe {
        alone.submit(Call {
            operation: Operation::Collective(call),
            data_type: DataType::F32,
            input: input.as_ptr(),
            output: output.as_ptr(),
            count,
            stream: rcx_runtime::Stream(stream.as_raw()),
        })
    }?;
    output.download(0, &mut data, stream)?;
    alone.check()?;
    let differing = || data.chunks(4).zip(expected.chunks(4)).filter(|(a, b)| a != b).count();
    let wrong = if data == expected { 0 } else { differing() as u64 };
    Ok(KernelRun { elements: count as u64, wrong })
}
