//! Loads and launches the kernel that `device/kernel.cc` defines, for the runtime's GPU executor.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use super::abi::KernelArgs;
use super::driver::{self, Handle, Launch, LaunchAttribute, Vendor};
use super::image::{can_start_early, image_for};
use super::{Gpu, Result, StreamRef, hip};

/// The kernel, ready to run on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: usize,
    can_start_early: bool,
    has_sync_domains: bool,
    pub threads_per_cta: u32,
    pub warps_per_cta: u32,
    pub multiprocessors: u32,
    /// How many CTAs the GPU can run at once.
    pub resident_ctas: u32,
}

impl Kernel {
    /// Loads the kernel once for each context and never unloads it, since loading and unloading
    /// both wait for running kernels.
    pub fn load(gpu: &Gpu) -> Result<Self> {
        static LOADED: Mutex<BTreeMap<u64, Kernel>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = loaded.get(&gpu.context_id) {
            return Ok(*kernel);
        }
        let kernel = Self::load_anew(gpu)?;
        loaded.insert(gpu.context_id, kernel);
        Ok(kernel)
    }

    fn load_anew(gpu: &Gpu) -> Result<Self> {
        let (driver, image) = (gpu.driver, image_for(gpu)?);
        let attempt = match driver.vendor {
            Vendor::Nvidia => "load rcx's kernel, which needs compute capability 7.0 or later",
            Vendor::Amd => "load rcx's kernel",
        };
        // SAFETY: the image is complete and static, the name is NUL-terminated, and each call
        // writes only the handle or int at `out`.
        let (function, threads, per_multiprocessor) = unsafe {
            let module: Handle =
                gpu.get(attempt, |out| (driver.load_module)(out, image.as_ptr()))?;
            let function: Handle = gpu.get(attempt, |out| {
                (driver.module_function)(out, module, c"rcx_kernel".as_ptr())
            })?;
            let threads = gpu.get(attempt, |out| {
                (driver.function_attribute)(out, driver::MAX_THREADS_PER_BLOCK, function)
            })?;
            (
                function,
                threads,
                gpu.get(attempt, |out| (driver.occupancy)(out, function, threads, 0))?,
            )
        };
        let multiprocessors = gpu.attribute(driver::MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            function: function as usize,
            can_start_early: can_start_early(gpu)?,
            has_sync_domains: gpu.generation().is_some_and(|it| it >= 9),
            threads_per_cta: threads as u32,
            warps_per_cta: threads as u32 / gpu.attribute(driver::WARP_SIZE)?,
            multiprocessors,
            resident_ctas: per_multiprocessor as u32 * multiprocessors,
        })
    }

    /// `is_eager` says that the stream is not being captured. Only then may the launch overlap the
    /// previous one, since early drivers cannot capture such a launch.
    ///
    /// # Safety
    /// The stream is on the kernel's GPU. The argument follows the rules in [`super::abi`], and all
    /// that it points to stays valid until it has run.
    pub unsafe fn launch(
        &self,
        args: &KernelArgs,
        stream: StreamRef,
        is_eager: bool,
    ) -> Result<()> {
        let (bytes, end) = match stream.gpu.driver.vendor {
            // Passing only the bytes in use keeps the launch of a single call cheap.
            Vendor::Nvidia => (args.bytes_in_use(), driver::LAUNCH_END),
            // HIP reads the whole argument, from a graph's copy of it too.
            Vendor::Amd => (size_of::<KernelArgs>(), hip::LAUNCH_END),
        };
        let arguments = [
            driver::LAUNCH_BUFFER,
            &raw const *args as usize,
            driver::LAUNCH_BUFFER_SIZE,
            &raw const bytes as usize,
            end,
        ];
        let attribute = |id, value| LaunchAttribute { id, value: [value, 0, 0, 0, 0, 0, 0, 0] };
        let both = [
            // As in NCCL. The fences of the program's kernels then do not wait for this one's
            // stores to other GPUs.
            attribute(driver::MEM_SYNC_DOMAIN, driver::REMOTE_DOMAIN),
            attribute(driver::PROGRAMMATIC_STREAM_SERIALIZATION, 1),
        ];
        let overlaps = is_eager && self.can_start_early;
        let attributes = &both[usize::from(!self.has_sync_domains)..1 + usize::from(overlaps)];
        let shape = Launch {
            blocks: [args.ctas(), 1, 1],
            threads: [self.threads_per_cta, 1, 1],
            shared_bytes: 0,
            stream: stream.handle,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        };
        let (function, launch) = (self.function as Handle, stream.gpu.driver.launch);
        stream.gpu.call("launch rcx's kernel on the stream", || {
            // SAFETY: the function is never unloaded, and the driver copies `shape` and `args`
            // before it returns. The memory that `args` points to stays valid until the kernel has
            // run.
            unsafe { launch(&shape, function, null_mut(), arguments.as_ptr()) }
        })
    }
}
