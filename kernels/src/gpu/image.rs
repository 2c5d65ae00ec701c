//! The compiled kernel that suits a GPU. `device/build` writes the files.

use super::driver::Vendor;
use super::{Error, Gpu, Result, hip};

/// The driver compiles it for the GPU at hand.
const PTX: &str = concat!(include_str!("../../device/kernels.ptx"), "\0");

const CODE_OBJECTS: [(&str, &[u8]); 3] = [
    ("gfx90a", include_bytes!("../../device/gfx90a.co")),
    ("gfx942", include_bytes!("../../device/gfx942.co")),
    ("gfx950", include_bytes!("../../device/gfx950.co")),
];

/// What to give the driver, which may go on reading it for as long as the process lives.
pub(super) fn image_for(gpu: &Gpu) -> Result<&'static [u8]> {
    if gpu.driver.vendor == Vendor::Nvidia {
        return Ok(PTX.as_bytes());
    }
    let architecture = hip::architecture(gpu)?;
    match CODE_OBJECTS.iter().find(|(name, _)| *name == architecture) {
        // On the heap the ELF file is aligned, and HIP does not try to open the file that holds it.
        Some((_, code)) => Ok(code.to_vec().leak()),
        None => {
            let supported = CODE_OBJECTS.map(|(name, _)| name).join(", ");
            Err(Error::NoKernel { architecture, supported })
        }
    }
}
