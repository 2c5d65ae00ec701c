//! Reads `ncclConfig_t`, which has grown with every few versions of NCCL.

use std::ffi::c_int;

use rcx_runtime::raw::{Config, settings};
use rcx_runtime::{Error, Result};

const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

/// The start of the structure. Only the first `size` bytes exist.
#[repr(C)]
pub(super) struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
}

/// What the caller leaves unset comes from `inherited`. As in NCCL, the environment wins.
///
/// # Safety
/// `given` is null or points at an `ncclConfig_t` of any version.
pub(super) unsafe fn read(given: *const NcclConfig, inherited: Config) -> Result<Config> {
    let (mut blocking, mut max_ctas) = (UNSET, UNSET);
    if !given.is_null() {
        // SAFETY: every version has the fields up to `blocking`, and the size vouches for more.
        unsafe {
            if (*given).magic != MAGIC {
                return Err(Error::argument(
                    "the config is not initialised; start from NCCL_CONFIG_INITIALIZER",
                ));
            }
            blocking = (*given).blocking;
            if (*given).size >= size_of::<NcclConfig>() {
                max_ctas = (*given).max_ctas;
            }
        }
    }
    let number = |name| settings::parsed(name, "a number", |text| text.parse::<c_int>().ok());
    let is_blocking = match number("NCCL_COMM_BLOCKING")?.unwrap_or(blocking) {
        UNSET => inherited.is_blocking,
        value @ (0 | 1) => value == 1,
        value => return Err(Error::argument(format!("blocking is {value}; use 0 or 1"))),
    };
    let most_blocks = match number("NCCL_MAX_CTAS")?.unwrap_or(max_ctas) {
        UNSET => inherited.most_blocks,
        value @ 1.. => Some(value as u32),
        value => return Err(Error::argument(format!("maxCTAs is {value}; use 1 or more"))),
    };
    Ok(Config { is_blocking, most_blocks })
}
