//! Loads NVIDIA's management library at run time, and binds the few functions that detection and
//! telemetry call.
//!
//! The crate `nvml-wrapper` does not serve: it lacks the query for remapped rows, never reports the
//! type of an NVLink's far end, and unloads the library.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

use libloading::Library;

use super::BusId;

type Handle = *mut c_void;

/// `nvmlPciInfo_t`
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

/// `nvmlProcessInfo_v2_t`. Some drivers write a longer one from version 3 of the query.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

/// NVML, initialised until this is dropped. NVML counts its inits, so the program may use it too.
pub(super) struct Nvml {
    /// The library is never unloaded, because it may have started threads.
    library: ManuallyDrop<Library>,
}

#[derive(Clone, Copy)]
pub(super) struct Device<'a> {
    nvml: &'a Nvml,
    handle: Handle,
}

/// The far end of an active NVLink.
pub(super) struct FarEnd {
    /// This is `None` if the driver does not say.
    pub is_switch: Option<bool>,
    pub bus_id: Option<BusId>,
}

/// Calls a function of the library, which must have these parameters. Evaluates to its status, or
/// to `None` if this driver lacks it.
macro_rules! call {
    ($nvml:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let symbol: &[u8] = concat!(stringify!($name), "\0").as_bytes();
        $nvml.library.get::<Function>(symbol).ok().map(|function| function($($value),*))
    }};
}

const SUCCESS: Option<c_int> = Some(0);
const FAR_END_IS_SWITCH: c_uint = 2;
const CORRECTED: c_uint = 0;
const UNCORRECTED: c_uint = 1;
const SINCE_DRIVER_LOAD: c_uint = 0;
const DIE_SENSOR: c_uint = 0;
const MOST_PROCESSES: usize = 1024;
pub(super) const MAX_LINKS: u32 = 36;

impl Nvml {
    /// Loads and initialises NVML. The error holds NVML's status if the library loads but its init
    /// fails.
    pub fn open(name: &std::ffi::OsStr) -> Result<Self, Option<c_int>> {
        // SAFETY: the library is the driver's, and is made to be loaded into any process.
        let library: Library = unsafe { Library::new(name) }.map_err(|_| None)?;
        // Dropping would call `nvmlShutdown` after a failed init.
        let nvml = ManuallyDrop::new(Self { library: ManuallyDrop::new(library) });
        // SAFETY: the signature is that of nvml.h.
        match unsafe { call!(nvml, nvmlInit_v2()) } {
            SUCCESS => Ok(ManuallyDrop::into_inner(nvml)),
            status => Err(status),
        }
    }

    /// Returns the GPUs that this process may open.
    pub fn devices(&self) -> Vec<Device<'_>> {
        let mut count: c_uint = 0;
        // SAFETY: the signature is that of nvml.h, and the pointer is to a live value.
        unsafe { call!(self, nvmlDeviceGetCount_v2(&mut count => *mut c_uint)) };
        let device = |index: c_uint| {
            let mut handle: Handle = std::ptr::null_mut();
            // SAFETY: the signature is that of nvml.h, and the pointer is to a live value.
            let status = unsafe {
                call!(self, nvmlDeviceGetHandleByIndex_v2(index => c_uint, &mut handle => *mut Handle))
            };
            (status == SUCCESS).then_some(Device { nvml: self, handle })
        };
        (0..count).filter_map(device).collect()
    }

    /// Returns the GPU at this address, without touching any other, which might hang.
    pub fn device_at(&self, bus_id: BusId) -> Option<Device<'_>> {
        let (text, mut handle) = (CString::new(bus_id.to_string()).ok()?, std::ptr::null_mut());
        // SAFETY: the signature is that of nvml.h, and both pointers are to live values.
        let status = unsafe {
            call!(self, nvmlDeviceGetHandleByPciBusId_v2(
                text.as_ptr() => *const c_char, &mut handle => *mut Handle
            ))
        };
        (status == SUCCESS).then_some(Device { nvml: self, handle })
    }

    pub fn driver_version(&self) -> Option<String> {
        let mut text = [0u8; 96];
        // SAFETY: the signature is that of nvml.h, and the length is the buffer's.
        let status = unsafe {
            call!(self, nvmlSystemGetDriverVersion(text.as_mut_ptr() => *mut u8, 96 => c_uint))
        };
        until_nul(&text).filter(|_| status == SUCCESS).map(str::to_owned)
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: the signature is that of nvml.h, and no `Device` outlives this borrow.
        unsafe { call!(self, nvmlShutdown()) };
    }
}

/// Asks a device for one value: `ask!(device, name(inputs) -> Type)`.
macro_rules! ask {
    ($device:expr, $name:ident($($input:expr),*) -> $type:ty) => {{
        let mut answer: $type = Default::default();
        // SAFETY: the handle is NVML's own and NVML is running. Each use below names a function
        // that nvml.h declares with a handle, unsigned inputs and a pointer to one such value.
        let status = unsafe {
            call!($device.nvml, $name(
                $device.handle => Handle, $($input => c_uint,)* &mut answer => *mut $type
            ))
        };
        (status == SUCCESS).then_some(answer)
    }};
}

/// Asks a device for a string.
macro_rules! ask_text {
    ($device:expr, $name:ident) => {{
        let mut text = [0u8; 96];
        // SAFETY: the handle is NVML's own and NVML is initialised. Each use below names a function
        // that takes a handle, a buffer and the buffer's length.
        let status = unsafe {
            call!($device.nvml, $name(
                $device.handle => Handle, text.as_mut_ptr().cast() => *mut c_char, 96 => c_uint
            ))
        };
        until_nul(&text).filter(|_| status == SUCCESS).map(str::to_owned)
    }};
}

/// Asks a device for two numbers.
macro_rules! ask_pair {
    ($device:expr, $name:ident) => {{
        let (mut first, mut second): (c_uint, c_uint) = (0, 0);
        // SAFETY: the handle is NVML's own and NVML is initialised. Each use below names a function
        // that takes a handle and two pointers to 32-bit integers.
        let status = unsafe {
            call!($device.nvml, $name(
                $device.handle => Handle, &mut first => *mut c_uint, &mut second => *mut c_uint
            ))
        };
        (status == SUCCESS).then_some((first, second))
    }};
}

impl Device<'_> {
    pub fn name(self) -> Option<String> {
        ask_text!(self, nvmlDeviceGetName)
    }

    pub fn uuid(self) -> Option<String> {
        ask_text!(self, nvmlDeviceGetUUID)
    }

    pub fn bus_id(self) -> Option<BusId> {
        ask!(self, nvmlDeviceGetPciInfo_v3() -> PciInfo)?.bus_id()
    }

    /// Returns the major and the minor version.
    pub fn compute_capability(self) -> Option<(u32, u32)> {
        ask_pair!(self, nvmlDeviceGetCudaComputeCapability)
    }

    pub fn far_end(self, link: u32) -> Option<FarEnd> {
        ask!(self, nvmlDeviceGetNvLinkState(link) -> c_uint).filter(|&active| active != 0)?;
        let kind: Option<c_uint> = ask!(self, nvmlDeviceGetNvLinkRemoteDeviceType(link) -> c_uint);
        let pci: Option<PciInfo> = ask!(self, nvmlDeviceGetNvLinkRemotePciInfo_v2(link) -> PciInfo);
        Some(FarEnd {
            is_switch: kind.filter(|&kind| kind != 0xff).map(|kind| kind == FAR_END_IS_SWITCH),
            bus_id: pci.and_then(|pci| pci.bus_id()),
        })
    }

    /// Returns the MIG instances, or `None` unless the card is in MIG mode.
    pub fn instances(self) -> Option<Vec<Self>> {
        ask_pair!(self, nvmlDeviceGetMigMode).filter(|&(current, _pending)| current != 0)?;
        let most: c_uint = ask!(self, nvmlDeviceGetMaxMigDeviceCount() -> c_uint)?;
        let handle = |index: u32| ask!(self, nvmlDeviceGetMigDeviceHandleByIndex(index) -> Handle);
        Some((0..most).filter_map(handle).map(|handle| Self { handle, ..self }).collect())
    }
}

/// The queries for telemetry.
impl Device<'_> {
    /// Returns the counts of corrected and of uncorrected errors.
    pub fn ecc_errors(self) -> Option<(u64, u64)> {
        let count = |kind| ask!(self, nvmlDeviceGetTotalEccErrors(kind, SINCE_DRIVER_LOAD) -> u64);
        Some((count(CORRECTED)?, count(UNCORRECTED)?))
    }

    /// Returns whether a row remapping is pending, and whether one has failed.
    pub fn row_repair(self) -> Option<(bool, bool)> {
        let [mut corrected, mut uncorrected, mut pending, mut failed]: [c_uint; 4] = [0; 4];
        // SAFETY: the signature is that of nvml.h, and the pointers are to live values.
        let status = unsafe {
            call!(self.nvml, nvmlDeviceGetRemappedRows(
                self.handle => Handle, &mut corrected => *mut c_uint, &mut uncorrected => *mut c_uint,
                &mut pending => *mut c_uint, &mut failed => *mut c_uint
            ))
        };
        (status == SUCCESS).then_some((pending != 0, failed != 0))
    }

    /// Returns a bit for each reason why the clocks are low.
    pub fn clock_reasons(self) -> Option<u64> {
        ask!(self, nvmlDeviceGetCurrentClocksEventReasons() -> u64)
            .or_else(|| ask!(self, nvmlDeviceGetCurrentClocksThrottleReasons() -> u64))
    }

    pub fn celsius(self) -> Option<u32> {
        ask!(self, nvmlDeviceGetTemperature(DIE_SENSOR) -> c_uint)
    }

    /// Returns the PCIe lanes in use, and the most that the card and the system allow.
    pub fn pcie_width(self) -> Option<(u32, u32)> {
        let current = ask!(self, nvmlDeviceGetCurrPcieLinkWidth() -> c_uint)?;
        Some((current, ask!(self, nvmlDeviceGetMaxPcieLinkWidth() -> c_uint)?))
    }

    /// Returns how many NVLinks are active, and how many the card has.
    pub fn nvlinks(self) -> (u32, u32) {
        let state = |link: u32| ask!(self, nvmlDeviceGetNvLinkState(link) -> c_uint);
        (0..MAX_LINKS).filter_map(state).fold((0, 0), |(up, all), it| (up + it.min(1), all + 1))
    }

    /// Returns each compute process, with the bytes that it holds.
    pub fn processes(self) -> Option<Vec<(u32, Option<u64>)>> {
        let mut list = vec![ProcessInfo::default(); MOST_PROCESSES];
        let mut count = list.len() as c_uint;
        // SAFETY: the signature is that of nvml.h, and `count` says how much room the list has.
        let status = unsafe {
            call!(self.nvml, nvmlDeviceGetComputeRunningProcesses_v2(
                self.handle => Handle, &mut count => *mut c_uint, list.as_mut_ptr() => *mut ProcessInfo
            ))
        };
        let describe = |it: &ProcessInfo| (it.pid, Some(it.bytes).filter(|&it| it != u64::MAX));
        (status == SUCCESS).then(|| list.iter().take(count as usize).map(describe).collect())
    }
}

impl PciInfo {
    fn bus_id(&self) -> Option<BusId> {
        BusId::parse(until_nul(&self.bus_id)?)
    }
}

fn until_nul(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}
