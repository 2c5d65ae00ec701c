//! No topology file or variable makes detection panic, hang or take much memory.

use rcx_algorithms::Memory;
use rcx_fuzz::{fuzz, fuzz_text};

use super::*;

const FILES: [&str; 3] = [
    include_str!("../../../../configs/topologies/bridged-4.xml"),
    include_str!("../../../../configs/topologies/nvswitch-8.xml"),
    include_str!("../../../../configs/topologies/xgmi-8.xml"),
];

#[test]
fn topology_files() {
    let machine = Machine::new();
    fuzz(1500, &FILES, |bytes| {
        let path = machine.write("topology.xml", bytes);
        let Ok(description) = Description::read(&path) else { return false };
        let host = description.host(&Variables::default());
        let localities: Vec<RankLocality> =
            (0..host.gpus.len()).map(|at| RankLocality::new(&host, Some(at))).collect();
        directory_name(&vec![0; localities.len()], &localities, Memory::Device);
        machine.detect(&[("NCCL_TOPO_FILE", path.to_str().unwrap())]);
        true
    });
}

#[test]
fn lists_of_gpus_and_of_cpus() {
    let machine = Machine::new();
    let files =
        [FILES[1], FILES[2]].map(|it| Description::read(&machine.write("a.xml", it)).unwrap());
    fuzz_text(
        1500,
        &["0,1,7", "3,GPU-8a9f,-1", "0-3,8", "000000ff,ffff0000", "0000:3b:00.0"],
        |text| {
            let shows_a_gpu = |(file, name): (&Description, _)| {
                !file.host(&variables(&[(name, text)])).gpus.is_empty()
            };
            let lists = files.iter().zip(["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]);
            (lists.filter(|&it| shows_a_gpu(it)).count() > 0)
                | cpu_list::parse(text).is_some()
                | cpu_list::parse_mask(text).is_some()
                | BusId::parse(text).is_some()
        },
    );
}
