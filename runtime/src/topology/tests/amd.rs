use super::*;

/// Nodes 8 to 11, so that sorting their names as text would be wrong, in a ring.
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
        (&[(hip, ""), (cuda, "2")], &["2"]),
    ] {
        assert_eq!(selectors(&machine.detect(set)), physical, "{set:?}");
    }
    let host = machine.detect(&[(rocr, "2,3"), (hip, "1")]);
    assert_eq!(host.show_only(&[0]), [(rocr, Some("3".into())), (hip, None), (cuda, None)]);
}
