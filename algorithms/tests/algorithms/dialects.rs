//! The many ways in which a right file may be written.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rcx_algorithms::{Buffer, Collective, Defect, Generator, Protocol};

use crate::support::{ALLREDUCE, floats, generated, load, swap, xml};

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = swap("name='größe'");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(clean.as_bytes()).unwrap();
    let prologue = "<?xml version=\"1.0\"?>\n<!-- a -- comment --->\n<!DOCTYPE algo>\n";
    let variants: [Vec<u8>; 9] = [
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('"', "'").replace("/>", " ></step>").into(),
        clean.replace("cnt=\"1\"", "algostep=\"7\" cnt = \" 1 \"").into(),
        format!("{prologue}{clean}<!-- end -->").into(),
        [b"<!-- \xe9 -->", clean.as_bytes()].concat(),
        utf16(&format!("\u{feff}{clean}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{clean}"), u16::to_be_bytes),
        gzip.finish().unwrap(),
    ];
    let unmarked: Vec<u8> = utf16(&clean, u16::to_le_bytes);
    assert!(load(unmarked).unwrap_err().to_string().contains("UTF-16 without a byte-order mark"));
    let expected = load(clean).unwrap();
    for variant in variants {
        let file = load(variant).unwrap();
        assert_eq!((file.header(), file.schedule()), (expected.header(), expected.schedule()));
    }
}

#[test]
fn absent_attributes_take_the_defaults_of_the_executor_that_allows_them() {
    let header = |attributes| load(swap(attributes)).unwrap().header().clone();
    let plain = header("");
    assert_eq!(
        (plain.out_of_place, plain.bytes, plain.protocol),
        (true, 0..=128 << 20, Protocol::Simple)
    );
    assert_eq!(header("minBytes='8' maxBytes='0'").bytes, 8..=u64::MAX);
    assert_eq!(header("maxBytes='1152921504606846976'").bytes, 0..=1 << 60);
    assert_eq!(header("proto='LL'").protocol, Protocol::LL);

    let text = generated(Generator::Ring, Collective::ReduceScatter, 3, 0).to_string();
    let file = load(text.replace("coll=\"reducescatter", "coll=\"reduce_scatter")).unwrap();
    assert_eq!(file.header().collective, Some(Collective::ReduceScatter));
}

#[test]
fn nops_carry_dependencies_and_may_be_empty() {
    let rank = |peer| {
        format!(
            "{peer} {peer}: s i0 -, r - s0 | -1 -1: cpy i0 o0 | \
             -1 -1: nop - - x0, nop - - x0 @0.1, nop - - @1.0, re s0 o0, nop - - @2.1"
        )
    };
    assert_eq!(load(xml(ALLREDUCE, &[&rank(1), &rank(0)])).unwrap().shape().most_sequences, 3);
}

#[test]
fn the_depth_is_the_least_with_which_the_file_finishes() {
    for depth in [1, 2, 5, 32] {
        let (sends, receives) = ("s i0 -,".repeat(depth), "r - s0,".repeat(depth - 1));
        let rank = |peer| format!("{peer} {peer}: {sends}{receives}rrc i0 o0");
        assert_eq!(
            load(xml(ALLREDUCE, &[&rank(1), &rank(0)])).unwrap().shape().depth,
            depth as u32
        );
    }
}

#[test]
fn taccls_copies_come_before_every_step() {
    let header = "coll='allgather' nchunksperloop='2' inplace='0'";
    let text = xml(header, &["1 -1: s o0 - | -1 1: r - o1", "0 -1: s o1 - | -1 0: r - o0"]);
    assert_eq!(load(text.clone()).unwrap_err().kind, Defect::WrongResult);
    let mut parts = text.split("</gpu>");
    let mut with_copy =
        |rank| format!("{}<copy i_off='0' o_off='{rank}'/></gpu>", parts.next().unwrap());
    load(with_copy(0) + &with_copy(1) + "</algo>").unwrap();
}

#[test]
fn ranks_that_sum_in_different_orders_draw_a_warning() {
    let rank = |me: usize| {
        let (next, last) = ((me + 1) % 3, (me + 2) % 3);
        format!("{next} {next}: s i0 -, rrc i0 o0 | {last} {last}: s i0 -, rrc o0 o0 @0.1")
    };
    let file = load(xml(ALLREDUCE, &[&rank(0), &rank(1), &rank(2)])).unwrap();
    assert!(file.warnings()[0].starts_with("dir/my.xml: ranks 0 and 1 sum chunk 0 in different"));
    assert!(load(swap("")).unwrap().warnings().is_empty());
}

#[test]
fn a_size_range_that_no_call_can_meet_draws_a_warning() {
    let file = load(swap("minBytes='268435456'")).unwrap();
    assert!(file.warnings()[0].contains("minBytes is above maxBytes, which is 134217728"));
}

#[test]
fn a_rooted_file_serves_only_the_root_that_its_steps_imply() {
    for collective in Collective::ALL.into_iter().filter(|it| it.has_root()) {
        let file = load(generated(Generator::Pairwise, collective, 4, 2).to_string()).unwrap();
        let fits = |root| file.fits(&rcx_algorithms::Request { root, ..floats(collective, 8) });
        assert_eq!([0, 1, 2, 3].map(fits), [false, false, true, false], "{collective}");
    }
}

#[test]
fn a_gather_may_count_one_block_or_all_in_its_chunks_per_loop() {
    for (chunks, most_bytes) in [(2, 200), (4, 100)] {
        let header = format!("coll='gather' nchunksperloop='{chunks}' inplace='0' maxBytes='100'");
        let file =
            load(xml(&header, &["1 -1: s i0 - x2", "-1 0: r - o0 x2, cpy i0 o2 x2"])).unwrap();
        assert_eq!((file.shape().chunks_per_block, file.bytes()), (2, 0..=most_bytes));
    }
}

#[test]
fn only_the_root_touches_a_buffer_that_other_callers_may_lack() {
    for (collective, ranks) in [
        ("broadcast", ["1 -1: s i0 -", "2 0: rcs - i0", "-1 1: r - i0"]),
        ("reduce", ["-1 1: rrc i0 i0", "0 2: rrc i0 i0, s i0 -", "1 -1: s o0 -"]),
        ("gather", ["-1 1: r - o1 x2", "0 2: r - o2, s o1 - x2", "1 -1: s o2 -"]),
        ("scatter", ["1 -1: s i1 - x2", "2 0: r - i1 x2, s i2 -", "-1 1: r - i2"]),
    ] {
        let header = format!("coll='{collective}' nchunksperloop='1' inplace='1'");
        let file = load(xml(&header, &ranks)).unwrap();
        let has_input = file.header().collective.unwrap().has_input(false);
        let absent = if has_input { Buffer::Output } else { Buffer::Input };
        for step in
            [1, 2].iter().flat_map(|&rank| &file.plan(rank).sequences).flat_map(|it| &it.steps)
        {
            assert!(
                step.action.places().all(|place| place.buffer != absent),
                "{collective}: {step}"
            );
            assert!(step.action.target().is_none_or(|it| it.buffer != Buffer::Input));
        }
    }
}

#[test]
fn a_file_whose_messages_depend_on_the_placement_runs_in_only_one() {
    let header = "coll='allreduce' nchunksperloop='1' inplace='1' outofplace='1'";
    let ranks = ["1 1: s i0 -, s o0 -, rrc i0 o0", "0 0: s i0 -, rrc i0 o0, r - s0"];
    let shape = load(xml(header, &ranks)).unwrap().shape();
    assert_eq!((shape.in_place, shape.out_of_place), (false, true));
}

#[test]
fn a_file_without_a_result_gets_the_other_proofs_and_fits_no_call() {
    for purpose in ["custom", "send", "recv", "alltoallv"] {
        let header = format!("coll='{purpose}' nchunksperloop='4' inplace='0'");
        let file = load(xml(&header, &["1 -1: s i1 - x2", "-1 0: r - o0 x2"])).unwrap();
        let sizes =
            |rank| [Buffer::Input, Buffer::Output].map(|it| file.schedule().chunks_in(rank, it));
        assert_eq!((sizes(0), sizes(1)), ([3, 0], [0, 2]));
        assert!(Collective::ALL.iter().all(|&it| !file.fits(&floats(it, 4))));

        let shift = ["1 1: s i0 -, r - i1", "0 0: s i0 -, r - i1"];
        let in_place = load(xml(&header.replace("inplace='0", "inplace='1"), &shift)).unwrap();
        assert_eq!(in_place.schedule().chunks_in(0, Buffer::Output), 2);

        let stuck = xml(&header, &["1 1: r - o0, s i0 -", "0 0: r - o0, s i0 -"]);
        assert_eq!(load(stuck).unwrap_err().kind, Defect::Deadlock);
    }
}

#[test]
fn a_root_that_gets_its_own_data_back_is_still_found() {
    let ring = ["1 2: rcs - o0", "2 0: rcs - o0", "0 1: s i0 -, r - o0"];
    let file = load(xml("coll='broadcast' nchunksperloop='1' inplace='0'", &ring)).unwrap();
    assert_eq!(file.schedule().root, 2);
}
