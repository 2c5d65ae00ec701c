//! Tests the reading of topology files.

use super::*;

const TWO_GPUS: &str = r#"<!------ dashes -- and all ------>
<system version="1">
  <cpu numaid="0" affinity="0,00000005">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="">
      <pci busid="0000:2B:00.0"><gpu dev="1" sm="90">
        <nvlink target="0000:1b:00.0" count="4" tclass="0x030200"/>
        <nvlink target="fffffff:ffff:ff" count="2" tclass="0x068000"/>
      </gpu></pci>
    </pci>
    <nic><net name="ib0" speed="200000"/></nic>
  </cpu>
  <cpu numaid="1" affinity="1,0000000a">
    <pci busid="0000:3b:00.0" class="0x030200"><gpu dev="0" sm="90"/></pci>
    <pci busid="0000:05:00.0" class="0x030000" vendor="0x1a03"/>
  </cpu>
</system>
"#;

fn load(content: impl AsRef<[u8]>) -> Result<HostTopology> {
    let machine = Machine::new();
    Ok(Description::read(&machine.write("host.xml", content))?.host(&Variables::default()))
}

#[test]
fn a_file_gives_cpus_interfaces_and_gpus_in_their_own_order() {
    let host = load(TWO_GPUS).unwrap();
    assert_eq!(buses(&host), ["3b", "2b"]);
    assert_eq!(links(&host.gpus[1]), ["0000:1b:00.0 x4"]);
    assert_eq!(host.gpus[1].switch_links, 2);
    let near = host.cores.iter().filter(|core| Some(core.numa_node) == host.gpus[0].numa_node);
    let near: Vec<u32> = near.map(|core| core.cpus[0]).collect();
    assert_eq!(near, [1, 3, 32]);
    assert_eq!(host.interfaces[0].megabits_per_second, Some(200_000));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let marked = format!("\u{feff}{}", TWO_GPUS.replace('\n', "\r\n"));
    let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [marked.as_bytes(), &little, &big] {
        assert_eq!(load(bytes), load(TWO_GPUS));
    }
    let unmarked = load(&little[2..]).unwrap_err().to_string();
    assert!(unmarked.contains("UTF-16 without a byte-order mark"), "{unmarked}");
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_fault() {
    let edited = |from, to| TWO_GPUS.replacen(from, to, 1);
    for (text, expected) in [
        (String::new(), "there is no <system> element"),
        ("<algo/>".into(), "line 1: the root element is <algo>"),
        (edited("</system>", ""), "ends before </system>"),
        (edited("</nic>", "</net>"), "line 10: "),
        (edited("0000:3b:00.0", "3b"), "line 13: busid of <pci> must be a PCI address"),
        (edited("numaid=\"1\"", ""), "line 12: <cpu> needs the attribute numaid"),
        (edited("0,00000005", "0-3"), "line 3: affinity of <cpu> must be a mask"),
        (edited("count=\"4\"", "count=\"four\""), "line 6: count of <nvlink> must be a number"),
        (edited("<nic>", "<gpu/><nic>"), "line 10: <gpu> is outside <pci>"),
        (edited("3b:00.0", "2b:00.0").replace("dev=\"1\"", "dev=\"0\""), "described twice"),
        (format!("<system>{}", "<pci busid='0:0.0'>".repeat(5000)), "more than 4096"),
        (" ".repeat(5 << 20), "over the limit of 4 MiB"),
    ] {
        let message = load(text).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("host.xml"), "{message}");
    }
}

#[test]
fn an_overlay_corrects_what_was_detected_and_adds_no_gpu() {
    let machine = Machine { cpus: vec![0, 1, 2, 4], ..nvidia::with_nvml(&[]) };
    let file = machine.write("host.xml", TWO_GPUS.replace("0x1a03", "0x10de"));
    let host = machine.detect(&[("NCCL_TOPO_FILE", file.to_str().unwrap())]);
    let nodes: Vec<_> = host.gpus.iter().map(|gpu| gpu.numa_node).collect();
    assert_eq!(nodes, [None, None, Some(0), Some(1)]);
    assert_eq!(links(&host.gpus[2]), ["0000:1b:00.0 x4"], "the file's links win");
    assert_eq!(links(&host.gpus[3]), ["0000:2b:00.0 x10"], "where it has none, detected ones stay");
    let cores: Vec<_> = host.cores.iter().map(|core| (core.cpus[0], core.numa_node)).collect();
    assert_eq!(cores, [(0, 0), (2, 0), (4, 0), (1, 1)]);

    machine.write(DEFAULT_OVERLAY, TWO_GPUS);
    assert_eq!(machine.detect(&[]), host);
}

#[test]
fn an_overlay_that_cannot_be_read_is_reported_and_left_out() {
    let machine = Machine::new();
    let host = machine.detect(&[("NCCL_TOPO_FILE", machine.path("absent.xml").to_str().unwrap())]);
    assert!(host.notes[0].contains("NCCL_TOPO_FILE") && host.notes[0].contains("absent.xml"));
    assert_eq!(host.cores.len(), 8);
}

#[test]
fn a_file_of_bare_addresses_serves_as_an_overlay_and_says_so() {
    let text = r#"<system><cpu numaid="1"><pci busid="0000:1b:00.0"/></cpu></system>"#;
    let alone = load(text).unwrap();
    assert!(alone.gpus.is_empty() && alone.notes[0].contains("NCCL_TOPO_FILE"));
    let machine = nvidia::with_nvml(&[]);
    machine.write(DEFAULT_OVERLAY, text);
    assert_eq!(machine.detect(&[]).gpus[1].numa_node, Some(1));
}
