//! The compiled kernel that suits a GPU. `device/build` writes the files.

use std::sync::LazyLock;

use super::driver::{COMPUTE_CAPABILITY_MAJOR, Vendor};
use super::{Error, Gpu, Result, hip};

/// The driver compiles it for the GPU at hand.
const PTX: &str = concat!(include_str!("../../device/kernels.ptx"), "\0");

static PTX_FOR_SM_90: LazyLock<String> = LazyLock::new(|| {
    PTX.replacen(".version 7.7\n.target sm_70", ".version 7.8\n.target sm_90", 1)
        .replace("// sm_90: ", "")
});

const CODE_OBJECTS: [(&str, &[u8]); 3] = [
    ("gfx90a", include_bytes!("../../device/gfx90a.co")),
    ("gfx942", include_bytes!("../../device/gfx942.co")),
    ("gfx950", include_bytes!("../../device/gfx950.co")),
];

/// Whether the kernel itself waits for the one before it, so that its launch may overlap that one.
pub(super) fn can_start_early(gpu: &Gpu) -> Result<bool> {
    Ok(gpu.driver.vendor == Vendor::Nvidia && gpu.attribute(COMPUTE_CAPABILITY_MAJOR)? >= 9)
}

/// What to give the driver, which may go on reading it for as long as the process lives.
pub(super) fn image_for(gpu: &Gpu) -> Result<&'static [u8]> {
    if gpu.driver.vendor == Vendor::Nvidia {
        return Ok(if can_start_early(gpu)? { &PTX_FOR_SM_90 } else { PTX }.as_bytes());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_may_start_early_waits_for_the_one_before() {
        let has = |line: &str| PTX_FOR_SM_90.lines().any(|it| it.trim() == line);
        assert!(has(".target sm_90") && has("griddepcontrol.wait;"));
    }
}
