//! Tests the detection of AMD GPUs, on made-up KFD trees.

use super::*;

/// Returns four GPUs in a ring. They are KFD nodes 8 to 11, so sorting the names as text fails.
fn four_gpus() -> Machine {
    let machine = Machine::new();
    let nodes = "sys/class/kfd/kfd/topology/nodes";
    machine.write("dev/kfd", "");
    machine.write(&format!("{nodes}/1/properties"), "cpu_cores_count 8\nsimd_count 0\n");
    for gpu in 0..4u64 {
        let node = format!("{nodes}/{}", 8 + gpu);
        let (location, id, minor) = ((0x40 - 0x10 * gpu) << 8, u64::MAX - gpu, 128 + gpu);
        machine.write(
            &format!("{node}/properties"),
            format!(
                "simd_count 416\ngfx_target_version 90010\nlocation_id {location}\n\
                 unique_id {id}\ndrm_render_minor {minor}\n"
            ),
        );
        machine.write(&format!("dev/dri/renderD{minor}"), "");
        machine.write(&format!("{node}/io_links/0/properties"), "type 2\nnode_to 1\nweight 20\n");
        for (hops, weight) in [(1, 15), (2, 30), (3, 15)] {
            let to = 8 + (gpu + hops) % 4;
            machine.write(
                &format!("{node}/io_links/{hops}/properties"),
                format!(
                    "type 11\nnode_to {to}\nweight {weight}\nmin_bandwidth 50\nmax_bandwidth 100"
                ),
            );
        }
    }
    machine
}

#[test]
fn gpus_come_in_node_order_with_their_direct_links() {
    let host = four_gpus().detect(&[]);
    assert_eq!(buses(&host), ["40", "30", "20", "10"]);
    let gpu = &host.gpus[0];
    assert_eq!(gpu.architecture.as_deref(), Some("gfx90a"));
    assert_eq!(gpu.uuid.as_deref(), Some("GPU-ffffffffffffffff"));
    assert_eq!((gpu.numa_node, gpu.partition), (Some(1), None));
    assert_eq!(links(gpu), ["0000:10:00.0 x2", "0000:30:00.0 x2"]);
}

#[test]
fn a_container_has_only_the_gpus_it_can_open_and_numbers_them_from_zero() {
    let machine = four_gpus();
    fs::remove_file(machine.path("dev/dri/renderD128")).unwrap();
    fs::remove_file(machine.path("sys/class/kfd/kfd/topology/nodes/11/properties")).unwrap();
    let host = machine.detect(&[]);
    assert_eq!((buses(&host), selectors(&host)), (vec!["30".into(), "20".into()], vec!["0", "1"]));
    assert_eq!(links(&host.gpus[0]), ["0000:20:00.0 x2"]);

    fs::remove_dir_all(machine.path("dev/dri")).unwrap();
    let host = machine.detect(&[]);
    assert!(host.gpus.is_empty() && host.notes[0].contains("join the group"));
}

#[test]
fn hips_list_indexes_into_what_rocrs_leaves() {
    let (rocr, hip, cuda) = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES");
    let machine = four_gpus();
    for (set, physical) in [
        (&[(rocr, "2,3"), (hip, "1")][..], &["3"][..]),
        (&[(rocr, "3"), (hip, "3")], &[]),
        (&[(rocr, "gpu-FFFFFFFFFFFFFFFE,0")], &["1", "0"]),
        (&[(rocr, "1,1,2")], &["1"]),
        (&[(rocr, "")], &[]),
        (&[(hip, "1,1,2")], &["1", "2"]),
        (&[(hip, "0"), (cuda, "2")], &["0"]),
        (&[(hip, ""), (cuda, "2")], &[]),
        (&[(cuda, "2")], &["2"]),
    ] {
        assert_eq!(selectors(&machine.detect(set)), physical, "{set:?}");
    }
    let host = machine.detect(&[(rocr, "2,3"), (hip, "1")]);
    assert_eq!(host.show_only(&[0]), [(rocr, Some("3".into())), (hip, None), (cuda, None)]);
}

#[test]
fn a_gpus_condition_is_read_from_the_drivers_files() {
    let machine = four_gpus();
    for (file, content) in [
        ("ras/umc_err_count", "ue: 2\nce: 5\nde: 1\n"),
        ("current_link_width", "8\n"),
        ("max_link_width", "16\n"),
        ("hwmon/hwmon3/temp2_input", "101000\n"),
        ("hwmon/hwmon3/temp2_crit", "100000\n"),
    ] {
        machine.write(&format!("sys/bus/pci/devices/0000:40:00.0/{file}"), content);
    }
    machine.write("sys/class/kfd/kfd/topology/nodes/8/gpu_id", "57300\n");
    machine.write("sys/class/kfd/kfd/proc/41/vram_57300", "4096\n");
    machine.write("sys/class/kfd/kfd/proc/42/vram_57300", "0\n");
    machine.write("proc/41/comm", "python\n");
    let gpus = machine.detect(&[]).gpus;
    let monitor = GpuTelemetry::under(machine.root.path(), "".as_ref(), Vendor::Amd);

    let errors = monitor.memory_errors(&gpus[0]).unwrap();
    assert_eq!((errors.corrected, errors.uncorrected), (5, 2));
    assert_eq!(monitor.pcie_lanes(&gpus[0]), Some(Lanes { up: 8, all: 16 }));
    assert_eq!(monitor.links(&gpus[0]), Some(Lanes { up: 4, all: 4 }));
    let hot = Throttling { celsius: Some(101), cause: Some("heat".into()) };
    assert_eq!(monitor.throttling(&gpus[0]), Some(hot));
    let python = GpuProcess { pid: 41, name: Some("python".into()), bytes: Some(4096) };
    assert_eq!(monitor.processes(&gpus[0]), Some(vec![python]));
    assert_eq!((monitor.memory_errors(&gpus[1]), monitor.throttling(&gpus[1])), (None, None));
}
