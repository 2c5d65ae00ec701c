//! Tests the detection of NVIDIA GPUs.

use std::process::Command;

use super::*;

pub fn with_nvml(features: &[&str]) -> Machine {
    let machine = Machine::new();
    let defines = ["SWITCHED", "OLD_DRIVER", "MIG", "MIXED", "BROKEN"]
        .map(|name| format!("-D{name}={}", u8::from(features.contains(&name))));
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"])
        .arg(machine.path("libnvidia-ml.so.1"))
        .arg(machine.write("nvml.c", include_str!("nvml.c")))
        .args(defines)
        .status();
    assert!(built.unwrap().success());
    machine
}

#[test]
fn cards_come_in_bus_order_with_their_active_links() {
    let machine = with_nvml(&[]);
    machine.write("sys/bus/pci/devices/0000:0b:00.0/numa_node", "-1\n");
    machine.write("sys/bus/pci/devices/0000:2b:00.0/numa_node", "1\n");
    let host = machine.detect(&[]);
    assert_eq!(buses(&host), ["0b", "1b", "2b", "3b"]);
    assert_eq!(selectors(&host), ["0", "1", "2", "3"]);
    let gpu = &host.gpus[2];
    assert_eq!(gpu.model.as_deref(), Some("NVIDIA A100"));
    assert_eq!(gpu.architecture.as_deref(), Some("sm_80"));
    assert_eq!(gpu.uuid.as_deref(), Some("GPU-ab2-0000"));
    assert_eq!((host.gpus[0].numa_node, gpu.numa_node), (None, Some(1)));
    assert_eq!((links(gpu), gpu.switch_links), (vec!["0000:3b:00.0 x10".to_owned()], 0));
}

#[test]
fn switches_are_recognised_with_new_and_old_drivers() {
    for features in [&["SWITCHED"][..], &["SWITCHED", "OLD_DRIVER"]] {
        let machine = with_nvml(features);
        machine.write("sys/bus/pci/devices/0000:c0:00.0/class", "0x068000\n");
        let gpus = machine.detect(&[]).gpus;
        assert_eq!((gpus.len(), gpus[0].switch_links, gpus[0].links.len()), (4, 10, 0));
    }
}

#[test]
fn cuda_visible_devices_filters_and_reorders_and_its_entries_are_passed_on() {
    let machine = with_nvml(&[]);
    let seen = |list| machine.detect(&[("CUDA_VISIBLE_DEVICES", list)]);
    let host = seen("3, GPU-ab1,0");
    assert_eq!(buses(&host), ["3b", "1b", "0b"]);
    assert_eq!(host.show_only(&[1, 0]), [("CUDA_VISIBLE_DEVICES", Some("GPU-ab1,3".into()))]);
    for (list, left, notes) in
        [("", 0, 0), ("0,2,-1,1", 2, 0), ("1,4,0", 1, 1), ("GPU-ab", 0, 1), ("1,0,1", 0, 1)]
    {
        let host = seen(list);
        assert_eq!((host.gpus.len(), host.notes.len()), (left, notes), "{list}");
    }
}

#[test]
fn unlike_cards_are_selected_by_uuid_unless_the_order_is_that_of_the_bus() {
    let machine = with_nvml(&["MIXED"]);
    let host = machine.detect(&[]);
    assert_eq!(buses(&host), ["3b", "0b", "1b", "2b"]);
    assert_eq!(selectors(&host)[..2], ["GPU-ab3-0000", "GPU-ab0-0000"]);
    let host = machine.detect(&[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]);
    assert_eq!((buses(&host)[3].as_str(), selectors(&host)[3]), ("3b", "3"));
}

#[test]
fn a_card_in_mig_mode_is_its_instances() {
    let machine = with_nvml(&["MIG"]);
    let host = machine.detect(&[]);
    assert_eq!(selectors(&host)[..3], ["MIG-ab101-0000", "MIG-ab104-0000", "GPU-ab1-0000"]);
    let partitions: Vec<_> = host.gpus.iter().map(|gpu| gpu.partition).collect();
    assert_eq!(partitions, [Some(0), Some(1), None, None, None]);
    let host = machine.detect(&[("CUDA_VISIBLE_DEVICES", "MIG-ab104-0000,1")]);
    assert_eq!((host.gpus[0].partition, buses(&host)[1].as_str()), (Some(1), "1b"));
}

#[test]
fn without_a_working_nvml_the_drivers_files_give_the_cards_that_can_be_opened() {
    for (machine, cause) in [(Machine::new(), "is missing"), (with_nvml(&["BROKEN"]), "error 18")] {
        for minor in 0..3 {
            machine.write(
                &format!("proc/driver/nvidia/gpus/0000:{minor}b:00.0/information"),
                format!(
                    "Model: \t\t Tesla T4\nGPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n"
                ),
            );
        }
        machine.write("dev/nvidia0", "");
        machine.write("dev/nvidia2", "");
        let host = machine.detect(&[]);
        assert_eq!(buses(&host), ["0b", "2b"]);
        assert_eq!(host.gpus[1].model.as_deref(), Some("Tesla T4"));
        assert!(host.notes[0].contains(cause), "{:?}", host.notes);
    }
}
