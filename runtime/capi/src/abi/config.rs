//! Reads the configuration structures that programs pass: for a communicator, for one collective,
//! and for encryption.
//!
//! NCCL appends fields to each in new releases, so a field exists only if the structure's own
//! `size` covers it.

use std::ffi::{c_char, c_int, c_void};

use rcx_runtime::raw::{Config, settings};
use rcx_runtime::{Error, Result};

use super::require;

const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;
const NO_ENCRYPTION: c_int = 0;

/// The fields with which each of NCCL's versioned structures begins.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct StructHeader {
    pub(super) size: usize,
    magic: u32,
    version: u32,
}

impl StructHeader {
    /// Fails unless the program started the structure from the macro named `initializer`.
    ///
    /// # Safety
    /// `structure` is null or points at one of NCCL's versioned structures.
    pub(super) unsafe fn of<T>(structure: *const T, initializer: &str) -> Result<Self> {
        require(structure)?;
        // SAFETY: the pointer is not null, and every version of the structure has these fields.
        let header = unsafe { structure.cast::<Self>().read() };
        if header.magic != MAGIC {
            let message = format!("the config is not initialised; start from {initializer}");
            return Err(Error::argument(message));
        }
        Ok(header)
    }
}

/// `ncclConfig_t`, up to the last field that rcx reads.
#[repr(C)]
pub(super) struct NcclConfig {
    header: StructHeader,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
}

/// `ncclCollConfig_t` of NCCL 2.32.
#[repr(C)]
pub(super) struct NcclCollConfig {
    header: StructHeader,
    extensions: *const c_void,
    /// `minCTAs`, `maxCTAs`, `nvlsCTAs` and `cgaClusterSize`.
    cta_limits: [c_int; 4],
    algorithm_selection: *const c_char,
    force_algorithm_selection: c_int,
    cta_policy: c_int,
    profiler_tag: u64,
    launch_completion_event: *const c_void,
}

/// The start of `ncclEncryptionConfig_t`.
#[repr(C)]
struct NcclEncryptionConfig {
    header: StructHeader,
    mode: c_int,
}

/// Returns a communicator's configuration. As in NCCL, the environment overrides `given`, and
/// `inherited` supplies what both leave unset.
///
/// # Safety
/// `given` is null or points at an `ncclConfig_t` of any version.
pub(super) unsafe fn read(given: *const NcclConfig, inherited: Config) -> Result<Config> {
    let (mut blocking, mut max_ctas) = (UNSET, UNSET);
    if !given.is_null() {
        // SAFETY: every version has the fields up to `blocking`, and the size covers the others.
        unsafe {
            let header = StructHeader::of(given, "NCCL_CONFIG_INITIALIZER")?;
            blocking = (*given).blocking;
            if header.size >= size_of::<NcclConfig>() {
                max_ctas = (*given).max_ctas;
            }
        }
    }
    let blocking_override =
        settings::parsed("NCCL_COMM_BLOCKING", "a number", |it| it.parse().ok())?;
    // NCCL ignores any other number.
    let blocking_override = blocking_override.filter(|it: &c_int| matches!(it, 0 | 1));
    let max_ctas_override = settings::max_ctas()?.map(u32::cast_signed);
    let is_blocking = match blocking_override.unwrap_or(blocking) {
        UNSET => inherited.is_blocking,
        value @ (0 | 1) => value == 1,
        value => return Err(Error::argument(format!("blocking is {value}; use 0 or 1"))),
    };
    let most_blocks = match max_ctas_override.unwrap_or(max_ctas) {
        UNSET => inherited.most_blocks,
        value @ 1.. => Some(value as u32),
        value => return Err(Error::argument(format!("maxCTAs is {value}; use 1 or more"))),
    };
    Ok(Config { is_blocking, most_blocks })
}

/// Checks the configuration of one collective. Its tuning fields name NCCL's own kernels and cannot
/// change a result, so rcx ignores them. An event that was never recorded would break the order of
/// the program's streams, so that is refused.
///
/// # Safety
/// `given` is null or points at an `ncclCollConfig_t` of any version.
#[inline]
pub(super) unsafe fn check_collective(given: *const NcclCollConfig) -> Result<()> {
    if given.is_null() {
        return Ok(());
    }
    // SAFETY: the event is read only if the structure's size covers it.
    let has_event = unsafe {
        StructHeader::of(given, "NCCL_COLLCONFIG_INITIALIZER")?.size >= size_of::<NcclCollConfig>()
            && !(*given).launch_completion_event.is_null()
    };
    if has_event {
        return Err(Error::usage(
            "rcx does not record launchCompletionEvent, which is new in NCCL 2.32; leave it null",
        ));
    }
    Ok(())
}

export! {
    fn ncclSetEncryption(config: *const NcclEncryptionConfig) {
        // SAFETY: NCCL's header requires this structure, and its first version has `mode`.
        let mode = unsafe {
            StructHeader::of(config, "NCCL_ENCRYPTION_CONFIG_INITIALIZER")?;
            (*config).mode
        };
        match mode {
            NO_ENCRYPTION => Ok(()),
            _ => Err(Error::usage(
                "rcx does not encrypt its traffic; set no key, or keep NCCL with --runtime watch",
            )),
        }
    }
}
