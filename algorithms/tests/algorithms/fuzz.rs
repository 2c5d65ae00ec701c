//! No file or setting makes a parser panic, hang or take much memory.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rcx_algorithms::{AlgoSet, FileAlgorithm, Index, Preferences, parse_size};
use rcx_fuzz::{fuzz, fuzz_text};

const FILES: [&str; 4] = [
    include_str!("../../bundled/gpu-full-2/allreduce-pairwise.xml"),
    include_str!("../../bundled/gpu-full-2/alltoall-pairwise.xml"),
    include_str!("../../bundled/gpu-pcie-4/allgather-ring.xml"),
    include_str!("../../bundled/cpu-2x2/allreduce-hierarchical.xml"),
];

fn loads(bytes: &[u8]) -> bool {
    FileAlgorithm::from_bytes("file.xml", bytes.into()).is_ok()
}

#[test]
fn msccl_files() {
    fuzz(4000, &FILES, loads);
}

#[test]
fn compressed_and_utf_16_msccl_files() {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(FILES[0].as_bytes()).unwrap();
    let wide = "\u{feff}".encode_utf16().chain(FILES[0].encode_utf16());
    fuzz(1000, &[packed.finish().unwrap(), wide.flat_map(u16::to_le_bytes).collect()], loads);
}

#[test]
fn indexes() {
    let examples = [
        include_str!("../../bundled/gpu-full-2/index.txt"),
        "rcx-index 1\nallreduce 2 host 0 1K file.xml model\nallreduce 2 host 2K - ring model\n",
    ];
    fuzz(3000, &examples, |index| {
        let files = [(Index::FILE_NAME.into(), index.into()), ("file.xml".into(), FILES[0].into())];
        AlgoSet::from_files("directory", files.into()).is_ok()
    });
}

#[test]
fn preferences_and_sizes() {
    let examples =
        ["ring,tree", "allreduce:ring;^tree", "^LL128", "allgather:LL,Simple", "1", "64K"];
    fuzz_text(3000, &examples, |text| {
        let heeds = |variable: &str| {
            Preferences::from_variables(|name| (name == variable).then(|| text.into())).1.is_empty()
        };
        Preferences::VARIABLES.map(heeds).contains(&true) | parse_size(text).is_ok()
    });
}
