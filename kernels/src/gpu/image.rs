//! Selects the embedded kernel image for a GPU, for the kernel loader. `device/build` writes the
//! files.

use std::io::Read;

use flate2::read::GzDecoder;

use super::driver::{COMPUTE_CAPABILITY_MAJOR, Vendor};
use super::{Error, Gpu, Result, hip};

/// By major compute capability. A cubin loads at once, on any GPU with that major number.
const CUBINS: [(u32, &[u8]); 3] = [
    (8, include_bytes!("../../device/images/sm_80.cubin.gz")),
    (9, include_bytes!("../../device/images/sm_90.cubin.gz")),
    (10, include_bytes!("../../device/images/sm_100.cubin.gz")),
];

/// PTX for other GPUs, by the least major compute capability. The driver takes seconds to compile
/// it.
const PTX: [(u32, &[u8]); 2] = [
    (9, include_bytes!("../../device/images/sm_90.ptx.gz")),
    (0, include_bytes!("../../device/images/sm_70.ptx.gz")),
];

const CODE_OBJECTS: [(&str, &[u8]); 3] = [
    ("gfx90a", include_bytes!("../../device/images/gfx90a.co.gz")),
    ("gfx942", include_bytes!("../../device/images/gfx942.co.gz")),
    ("gfx950", include_bytes!("../../device/images/gfx950.co.gz")),
];

/// Whether the kernel itself waits for the one before it, so that its launch may overlap that one.
pub(super) fn can_start_early(gpu: &Gpu) -> Result<bool> {
    Ok(gpu.driver.vendor == Vendor::Nvidia && gpu.attribute(COMPUTE_CAPABILITY_MAJOR)? >= 9)
}

/// Returns the image to load. It is static, since the driver may go on reading it at any time.
pub(super) fn image_for(gpu: &Gpu) -> Result<&'static [u8]> {
    if gpu.driver.vendor == Vendor::Nvidia {
        let major = gpu.attribute(COMPUTE_CAPABILITY_MAJOR)?;
        let cubin = CUBINS.iter().find(|(it, _)| major == *it);
        let ptx = PTX.iter().find(|(least, _)| major >= *least);
        let (_, image) = cubin.or(ptx).expect("the last PTX suits all");
        return Ok(unpack(image).leak());
    }
    let architecture = hip::architecture(gpu)?;
    match CODE_OBJECTS.iter().find(|(name, _)| *name == architecture) {
        Some((_, code)) => Ok(unpack(code).leak()),
        None => {
            let supported = CODE_OBJECTS.map(|(name, _)| name).join(", ");
            Err(Error::NoKernel { architecture, supported })
        }
    }
}

/// Decompresses an image, and adds the NUL that must end PTX.
fn unpack(packed: &[u8]) -> Vec<u8> {
    let mut image = Vec::new();
    GzDecoder::new(packed).read_to_end(&mut image).expect("the build packed it");
    image.push(0);
    image
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instructions(packed: &[u8]) -> Vec<String> {
        let ptx = String::from_utf8(unpack(packed)).unwrap();
        ptx.lines().filter_map(|line| line.split_whitespace().next()).map(str::to_owned).collect()
    }

    #[test]
    fn a_kernel_that_may_start_early_waits_for_the_one_before() {
        assert!(instructions(PTX[0].1).contains(&"griddepcontrol.wait;".into()));
    }

    /// clang widens a scope that it does not know, which costs a microsecond, and has dropped orders.
    #[test]
    fn flags_have_the_scope_of_their_memory() {
        for (_, ptx) in PTX {
            let mut ordered = instructions(ptx);
            ordered.retain(|it| {
                [".acquire", ".release", ".relaxed", "fence."]
                    .iter()
                    .any(|order| it.contains(order))
            });
            let kinds =
                ordered.iter().map(|it| it.split('.').take(4).collect::<Vec<_>>().join("."));
            assert_eq!(
                Vec::from_iter(std::collections::BTreeSet::from_iter(kinds)),
                [
                    "fence.acq_rel.sys;",
                    "fence.sc.sys;",
                    "ld.acquire.cta.shared",
                    "ld.acquire.sys.global",
                    "ld.relaxed.sys.global",
                    "st.relaxed.sys.global",
                    "st.release.cta.shared",
                    "st.release.sys.global",
                ]
            );
        }
    }

    #[test]
    fn the_count_of_ended_ctas_acquires_and_releases() {
        for (_, ptx) in PTX {
            assert!(instructions(ptx).contains(&"atom.acq_rel.gpu.global.add.u32".into()));
        }
    }
}
