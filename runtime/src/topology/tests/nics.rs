//! Tests which RDMA adapters are nearest to each GPU.

use std::os::unix::fs::symlink;

use super::*;

/// Each GPU's adapters, as in `0 1+2`.
fn nearest(host: &HostTopology) -> String {
    let of_gpu =
        |gpu| Vec::from_iter(host.nic_choice(gpu).nearest().iter().map(usize::to_string)).join("+");
    Vec::from_iter((0..host.gpus.len()).map(of_gpu)).join(" ")
}

#[test]
fn a_gpu_takes_the_adapter_on_its_switch_and_an_overlay_corrects_that() {
    let machine = nvidia::with_nvml(&[]);
    let gpus = Vec::from_iter(machine.detect(&[]).gpus.iter().map(|it| it.bus_id.to_string()));
    let plug = |bus_id: &str, switch: u32| {
        let bridges = format!("0000:00:0{switch}.0/0000:a{switch}:00.0/0000:b{switch}:00.0");
        let folder = format!("sys/devices/pci0000:00/{bridges}/{bus_id}");
        machine.write(&format!("{folder}/numa_node"), "0");
        let link = machine.path(&format!("sys/bus/pci/devices/{bus_id}"));
        let _ = fs::remove_dir_all(&link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(machine.path(&folder), &link).unwrap();
        link
    };
    (0..).zip(&gpus).for_each(|(index, gpu)| drop(plug(gpu, 1 + index / 2)));
    for (name, bus_id, switch) in [("mlx5_1", "0000:c1:00.0", 1), ("mlx5_0", "0000:c2:00.0", 2)] {
        let adapter = format!("sys/class/infiniband/{name}");
        machine.write(&format!("{adapter}/ports/1/state"), "4: ACTIVE");
        symlink(plug(bus_id, switch), machine.path(&format!("{adapter}/device"))).unwrap();
    }
    let host = machine.detect(&[]);
    assert_eq!((&*host.nics[0].name, &*nearest(&host)), ("mlx5_1", "0 0 1 1"));

    let overlay = format!(
        "<system><cpu numaid='0'><pci busid='ffff:ff:01.0'><pci busid='{}'/><pci busid='0000:c2:00.0'/>\
         </pci><pci busid='0000:c1:00.0'/></cpu></system>",
        gpus[0]
    );
    machine.write(DEFAULT_OVERLAY, overlay);
    assert_eq!(nearest(&machine.detect(&[])), "1 0 1 1");
}

#[test]
#[ignore = "needs RCX_CORPUS"]
fn real_machines_of_the_corpus_get_their_rails() {
    let corpus = PathBuf::from(std::env::var_os("RCX_CORPUS").unwrap());
    let files = [
        "azure-ndv5-topo",
        "azure-ndv4-topo",
        "aws-p4d-24xl-topo",
        "nebius-nccl-topo-h100-v1",
        "rccl-topo_16p1h",
    ];
    let found = files.map(|name| {
        let description = Description::read(&corpus.join(format!("topology/{name}.xml"))).unwrap();
        nearest(&description.host(&Variables::default()))
    });
    let (one_each, two_for_two) = ("0 1 2 3 4 5 6 7", "0+1 0+1 2+3 2+3 4+5 4+5 6+7 6+7");
    let two_for_four = "2+3 2+3 2+3 2+3 0+1 0+1 0+1 0+1 6+7 6+7 6+7 6+7 4+5 4+5 4+5 4+5";
    assert_eq!(found, [one_each, two_for_two, "0 0 1 1 2 2 3 3", one_each, two_for_four]);
}
