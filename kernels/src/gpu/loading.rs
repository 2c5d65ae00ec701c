//! Loads the vendor's driver library into the function table, and chooses between CUDA and HIP.

use std::ffi::{OsStr, c_int};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_NOW};

use super::driver::{Driver, SUCCESS};
use super::{Error, Result, hip};

const CUDA_LIBRARY: &str = "libcuda.so.1";

static CHOSEN: OnceLock<Driver> = OnceLock::new();

/// Whether an earlier call has found or loaded a driver. It costs one atomic load.
#[inline]
pub fn is_driver_known() -> bool {
    Driver::known().is_some()
}

/// Finds the driver if the program has loaded it. That searches the library path, so it is slow.
pub fn look_for_driver() {
    Driver::loaded();
}

impl Driver {
    #[inline]
    pub fn known() -> Option<&'static Self> {
        CHOSEN.get()
    }

    /// The driver, if the program has loaded it. CUDA may not be initialised.
    pub fn loaded() -> Option<&'static Self> {
        if let Some(driver) = Self::known() {
            return Some(driver);
        }
        let cuda = cuda(libc::RTLD_NOLOAD).ok();
        // An MPI library may load both. CUDA counts GPUs only once the program has started it.
        // SAFETY: the call writes only a temporary int.
        let is_used = |it: &Self| unsafe { (it.device_count)(&mut 0) } == SUCCESS;
        let driver = match cuda {
            Some(cuda) if is_used(&cuda) => cuda,
            cuda => hip(hip::LIBRARIES, libc::RTLD_NOLOAD).and_then(start).ok().or(cuda)?,
        };
        Some(CHOSEN.get_or_init(|| driver))
    }

    /// Loads and initialises the driver: the program's, or else the first that has a GPU.
    pub fn started() -> Result<&'static Self> {
        if let Some(driver) = Self::loaded() {
            return driver.start().map(|()| driver);
        }
        let driver = cuda(0).and_then(start).or_else(|nvidia| {
            let names = hip::LIBRARIES.map(Into::into).into_iter();
            let amd = hip(names.chain(hip::installed_libraries()), 0).and_then(start);
            amd.map_err(|amd| match (nvidia, amd) {
                (Error::NoDriver(nvidia), Error::NoDriver(amd)) => {
                    Error::NoDriver(format!("{nvidia}; {amd}"))
                }
                // Report the error of the driver that is installed.
                (Error::NoDriver(_), refused) | (refused, _) => refused,
            })
        })?;
        Ok(CHOSEN.get_or_init(|| driver))
    }

    fn start(&self) -> Result<()> {
        // SAFETY: the call takes no pointers, and both drivers allow repeated initialisation.
        self.check("start the GPU driver", unsafe { (self.init)(0) })
    }
}

fn start(driver: Driver) -> Result<Driver> {
    driver.start().map(|()| driver)
}

fn cuda(flags: c_int) -> Result<Driver> {
    Driver::cuda(open(CUDA_LIBRARY, flags)?)
        .map_err(|error| Error::NoDriver(format!("CUDA is older than 12.0 ({error})")))
}

/// Fills the table from the first of the HIP libraries that loads.
fn hip(names: impl IntoIterator<Item = impl AsRef<OsStr>>, flags: c_int) -> Result<Driver> {
    let mut attempts = names.into_iter().map(|name| open(name, flags));
    let first = attempts.next().expect("there are names");
    let library = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
    hip::driver(library).map_err(Error::NoDriver)
}

fn open(name: impl AsRef<OsStr>, flags: c_int) -> Result<Library> {
    // SAFETY: the drivers' initialisers are sound to run in any program.
    unsafe { Library::open(Some(name), RTLD_NOW | flags) }
        .map_err(|error| Error::NoDriver(error.to_string()))
}
