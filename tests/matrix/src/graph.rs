//! Captures a rank's streams into a graph. The library never does that, so its driver table lacks
//! these functions, and they are looked up here.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_NOW};
use rcx_kernels::gpu::{Event, Gpu, Stream, Vendor};

type Handle = *mut c_void;

/// The capture mode in which other threads may go on using the driver.
const THREAD_LOCAL: usize = 1;

pub struct Capture<'a> {
    gpu: Gpu,
    streams: &'a [Stream; 2],
    event: Event,
}

/// An instantiated graph. It is never destroyed, since a job is short.
pub struct Graph(usize);

impl<'a> Capture<'a> {
    pub fn begin(gpu: Gpu, streams: &'a [Stream; 2]) -> Result<Self> {
        let capture = Self { gpu, streams, event: gpu.event()? };
        // SAFETY: the stream is alive.
        unsafe {
            call(
                gpu,
                ["cuStreamBeginCapture_v2", "hipStreamBeginCapture"],
                [streams[0].as_raw() as usize, THREAD_LOCAL, 0],
            )
        }?;
        capture.order(0, 1).map(|()| capture)
    }

    pub fn end(self) -> Result<Graph> {
        self.order(1, 0)?;
        let (mut graph, mut instance): (Handle, Handle) = (null_mut(), null_mut());
        let stream = self.streams[0].as_raw() as usize;
        // SAFETY: the stream is being captured, and each call writes one handle.
        unsafe {
            call(
                self.gpu,
                ["cuStreamEndCapture", "hipStreamEndCapture"],
                [stream, &raw mut graph as usize, 0],
            )?;
            call(
                self.gpu,
                ["cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"],
                [&raw mut instance as usize, graph as usize, 0],
            )?;
        }
        Ok(Graph(instance as usize))
    }

    fn order(&self, first: usize, second: usize) -> Result<()> {
        self.streams[first].as_ref().record(&self.event, false)?;
        Ok(self.streams[second].as_ref().wait_for(&self.event, false)?)
    }
}

impl Graph {
    pub fn launch(&self, gpu: Gpu, stream: &Stream) -> Result<()> {
        // SAFETY: the graph and the stream are alive.
        unsafe {
            call(gpu, ["cuGraphLaunch", "hipGraphLaunch"], [self.0, stream.as_raw() as usize, 0])
        }
    }
}

/// Calls CUDA's function or HIP's, in the library that the GPU was opened with.
///
/// # Safety
/// The function takes up to three integers or pointers, and the arguments are valid for it.
unsafe fn call(gpu: Gpu, [cuda, hip]: [&str; 2], [a, b, c]: [usize; 3]) -> Result<()> {
    let (name, files): (_, &[&str]) = match gpu.vendor() {
        Vendor::Amd => (hip, &["libamdhip64.so.7", "libamdhip64.so.6"]),
        _ => (cuda, &["libcuda.so.1"]),
    };
    let _entered = gpu.enter()?;
    // SAFETY: the library is loaded already, and the function takes these three words or fewer.
    let status = unsafe {
        let open = |file| Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD).ok();
        let library = files.iter().find_map(open).context("the GPU's driver is not loaded")?;
        library.get::<unsafe extern "C" fn(usize, usize, usize) -> c_int>(name.as_bytes())?(a, b, c)
    };
    ensure!(status == 0, "{name} failed with error {status}");
    Ok(())
}
