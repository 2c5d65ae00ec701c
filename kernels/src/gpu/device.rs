//! One GPU, and the driver context through which this process uses it. The other modules make their
//! driver calls through it.

use std::cell::Cell;
use std::ffi::{CStr, c_int};

use super::driver::{self, Driver, Handle, Status, Vendor};
use super::{Result, hip};

type Wrapper = fn(&mut dyn FnMut());

thread_local! {
    static AROUND_RELEASE: Cell<Wrapper> = const { Cell::new(|release| release()) };
}

/// From now on, `wrapper` runs each of this thread's driver calls that free something, at a moment
/// of its choice. Dropping one value may make many such calls.
pub fn wrap_releases(wrapper: Wrapper) {
    AROUND_RELEASE.set(wrapper);
}

/// A GPU in use. Its methods work on any thread, and leave the thread's own selection alone.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub(super) driver: &'static Driver,
    context: usize,
    /// A device reset keeps the handle, but gives the context another id.
    pub(super) context_id: u64,
    ordinal: c_int,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        (self.context, self.context_id) == (other.context, other.context_id)
    }
}

impl Gpu {
    /// The calling thread's GPU. It loads no driver, and neither starts CUDA nor creates a context.
    /// In a program that has loaded HIP, every thread has one.
    pub fn current() -> Option<Self> {
        let driver = Driver::loaded()?;
        let context = current_context(driver).ok().filter(|context| !context.is_null())?;
        // SAFETY: `out` points to a live int, which is all that the driver writes.
        let ordinal = driver.get("find the GPU", |out| unsafe { (driver.context_device)(out) });
        Self::new(driver, context, ordinal.ok()?).ok()
    }

    /// The GPUs that this process can see. It loads and starts the driver.
    pub fn count() -> Result<u32> {
        let driver = Driver::started()?;
        // SAFETY: `out` points to a live int, which is all that the driver writes.
        let count = driver.get("count the GPUs", |out| unsafe { (driver.device_count)(out) })?;
        Ok(count as u32)
    }

    /// The visible GPU with this number, in the context that the CUDA runtime uses too.
    pub fn open(ordinal: u32) -> Result<Self> {
        let (driver, ordinal) = (Driver::started()?, ordinal as c_int);
        let context: Handle = driver.get(&format!("open GPU {ordinal}"), |out| {
            // SAFETY: `out` points to a live handle, and the driver rejects an invalid ordinal.
            unsafe { (driver.retain_context)(out, ordinal) }
        })?;
        Self::new(driver, context, ordinal)
    }

    fn new(driver: &'static Driver, context: Handle, ordinal: c_int) -> Result<Self> {
        let context_id = id_of(driver, context)?;
        Ok(Self { driver, context: context as usize, context_id, ordinal })
    }

    /// Opens a GPU and makes it the calling thread's, as `cudaSetDevice` does.
    pub fn select(ordinal: u32) -> Result<Self> {
        let gpu = Self::open(ordinal)?;
        gpu.make_current().map(|()| gpu)
    }

    /// Makes this the calling thread's GPU until the returned guard is dropped.
    pub fn enter(&self) -> Result<Entered> {
        let previous = current_context(self.driver)?;
        let switches = previous != self.context();
        if switches {
            self.make_current()?;
        }
        let previous = switches.then_some(previous);
        Ok(Entered { driver: self.driver, previous })
    }

    fn make_current(&self) -> Result<()> {
        // SAFETY: the handle came from the driver, and rcx never releases a context.
        self.driver.check("select the GPU", unsafe { (self.driver.set_context)(self.context()) })
    }

    /// Its number among the visible GPUs.
    pub fn ordinal(&self) -> u32 {
        self.ordinal as u32
    }

    pub fn vendor(&self) -> Vendor {
        self.driver.vendor
    }

    /// Whether its 8-bit floats are the fnuz formats, which lack infinities and negative zero.
    pub fn has_fnuz_floats(&self) -> Result<bool> {
        Ok(self.vendor() == Vendor::Amd
            && matches!(
                hip::architecture(self)?.as_str(),
                "gfx90a" | "gfx940" | "gfx941" | "gfx942"
            ))
    }

    /// Its PCI address, such as `0000:3b:00.0`.
    pub fn bus_id(&self) -> Result<String> {
        let text: [u8; 32] = self.driver.get("read the GPU's bus id", |out| {
            // SAFETY: `out` points to 32 bytes, of which the driver writes at most 31.
            unsafe { (self.driver.device_bus_id)(<*mut [u8; 32]>::cast(out), 31, self.ordinal) }
        })?;
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Ok(text.to_string_lossy().to_lowercase())
    }

    /// Returns the UUID, which is the same in every process and differs between a GPU's partitions.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        // SAFETY: `out` points to the 16 bytes that the driver writes.
        self.get("read the GPU's UUID", |out| unsafe {
            (self.driver.device_uuid)(out, self.ordinal)
        })
    }

    /// Whether this process's kernels run beside those of other processes on the GPU, through MPS.
    /// False if the driver is too old to say. On AMD's GPUs they always do.
    pub fn is_under_mps(&self) -> bool {
        self.attribute(driver::MPS_ENABLED).is_ok_and(|enabled| enabled != 0)
    }

    /// Lets kernels here use memory that this process allocated on `peer`.
    pub fn enable_access_to(&self, peer: &Self) -> Result<()> {
        self.call(&format!("give GPU {} access to GPU {}", self.ordinal, peer.ordinal), || {
            // SAFETY: the peer's context came from the driver, and rcx never releases a context.
            match unsafe { (self.driver.enable_peer_access)(peer.context(), 0) } {
                driver::PEER_ACCESS_ALREADY_ENABLED => driver::SUCCESS,
                status => status,
            }
        })
    }

    /// Runs `action` although a stream is being captured, which by default forbids allocating,
    /// freeing and waiting on every thread.
    pub fn despite_capture<T>(&self, action: impl FnOnce() -> T) -> T {
        let mut mode = driver::CAPTURE_RELAXED;
        // SAFETY: the driver only swaps the local `mode` with this thread's capture mode.
        let mut swap = || unsafe { (self.driver.exchange_capture_mode)(&mut mode) };
        swap();
        let result = action();
        swap();
        result
    }

    pub(super) fn context(&self) -> Handle {
        self.context as Handle
    }

    pub(super) fn attribute(&self, attribute: c_int) -> Result<u32> {
        let value = self.driver.get("describe the GPU", |out| {
            // SAFETY: `out` points to a live int, which is all that the driver writes.
            unsafe { (self.driver.device_attribute)(out, attribute, self.ordinal) }
        })?;
        Ok(value as u32)
    }

    /// Calls the driver in this GPU's context.
    pub(super) fn call(&self, attempt: &str, call: impl FnOnce() -> Status) -> Result<()> {
        self.get(attempt, |_| call())
    }

    pub(super) fn get<T: Default>(
        &self,
        attempt: &str,
        call: impl FnOnce(*mut T) -> Status,
    ) -> Result<T> {
        let _entered = self.enter()?;
        self.driver.get(attempt, call)
    }

    /// Whether the program has reset or destroyed the context. That ends its events, streams and
    /// allocations, whose handles and addresses may now be those of the program's own.
    pub(super) fn was_reset(&self) -> bool {
        id_of(self.driver, self.context()) != Ok(self.context_id)
    }

    /// Frees a resource of the context. Errors are ignored: they mean that the context or the driver
    /// is gone, and the resource with it.
    pub(super) fn release(&self, mut call: impl FnMut() -> Status) {
        AROUND_RELEASE.get()(&mut || {
            if !self.was_reset() {
                _ = self.despite_capture(|| self.call("release it", &mut call));
            }
        });
    }

    /// Frees virtual memory, which belongs to no context and so outlasts a reset.
    pub(super) fn release_virtual(&self, mut call: impl FnMut() -> Status) {
        AROUND_RELEASE.get()(&mut || {
            let _entered = (!self.was_reset()).then(|| self.enter());
            self.despite_capture(&mut call);
        });
    }
}

/// Restores the thread's earlier GPU when dropped.
#[must_use]
pub struct Entered {
    driver: &'static Driver,
    previous: Option<Handle>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: `previous` was this thread's context before `enter`, or null for none.
            unsafe { (self.driver.set_context)(previous) };
        }
    }
}

fn id_of(driver: &Driver, context: Handle) -> Result<u64> {
    // SAFETY: the context came from the driver, which writes only the `u64` at `out`.
    driver.get("use the GPU", |out| unsafe { (driver.context_id)(context, out) })
}

fn current_context(driver: &Driver) -> Result<Handle> {
    // SAFETY: `out` points to a live handle, which is all that the driver writes.
    driver.get("find the thread's GPU", |out| unsafe { (driver.current_context)(out) })
}
