//! Each kind of bad file, and what its refusal says.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rcx_algorithms::{Collective, Defect, Generator, limits};

use crate::support::{ALLREDUCE, generated, load, swap, xml};

#[track_caller]
fn refused(text: impl Into<Vec<u8>>, kind: Defect, reason: &str) {
    let error = load(text).unwrap_err();
    assert!(error.kind == kind && error.reason.contains(reason), "{error}");
    assert!(error.to_string().starts_with("dir/my.xml: "), "{error}");
}

/// Returns an allreduce whose second rank is correct.
fn with_rank_0(sequences: &str) -> String {
    xml(ALLREDUCE, &[sequences, "0 0: s i0 -, rrc i0 o0"])
}

#[test]
fn broken_xml_is_refused_with_its_line() {
    let good = swap("");
    for (text, reason) in [
        (String::new(), "there is no <algo> element"),
        ("version https://git-lfs".to_owned(), "it starts with \"version https://git-lfs\""),
        ("<system/>".to_owned(), "line 1: found <system> where <algo> belongs"),
        (good[..good.find("</tb>").unwrap()].to_owned(), "the file ends early"),
        (good.clone() + "\nTraceback", "line 16: stray text \"Traceback\""),
        (good.clone() + &good, "<algo> does not belong here"),
        (good.replace("coll=", "kind="), "the attribute coll is missing"),
        (good.replace("allreduce", "barrier"), "coll is \"barrier\""),
        (swap("proto='Fast'"), "must be Simple, LL or LL128"),
        (swap("outofplace='0'"), "both 0"),
        (swap("ngpus='2'"), "ngpus is given twice"),
        (good.replace("ngpus=\"2", "ngpus=\"3"), "rank 2 is missing"),
        (good.replace("gpu id=\"1", "gpu id=\"0"), "rank 0 appears twice"),
        (good.replace("gpu id=\"1", "gpu id=\"2"), "below ngpus"),
        (good.replace("step s=\"1", "step s=\"2"), "thread block 0: step 1 is missing"),
        (good.replace("rrc", "ra"), "line 5: rank 0: thread block 0: step 1: type is \"ra\""),
        (good.replace("allreduce", "allgather"), "needs a multiple of the 2 ranks"),
    ] {
        refused(text, Defect::Malformed, reason);
    }
}

#[test]
fn steps_that_leave_their_buffers_or_have_no_partner_are_refused() {
    for (sequences, reason) in [
        ("1 1: s i0 -, rrc i0 o1", "step 1 uses output chunk 1, but that buffer has 1 chunks"),
        ("1 1: s s3 - x2, rrc i0 o0", "step 0 uses scratch chunk 4"),
        ("1 1: s - -, rrc i0 o0", "srcoff is \"-1\""),
        ("1 1: s i0 - x0, rrc i0 o0", "cnt is \"0\""),
        ("-1 1: s i0 -, rrc i0 o0", "it sends, but its thread block has send=\"-1\""),
        ("0 1: s i0 -, rrc i0 o0", "talks to rank 0"),
        ("1 2: s i0 -, rrc i0 o0", "talks to rank 2"),
        ("1 1: s i0 - @1.0, rrc i0 o0", "thread block 1, step 0, which does not exist"),
        ("1 1: s i0 -, s i0 -, rrc i0 o0", "step 1 sends a message that no step receives"),
        ("1 1: rrc i0 o0", "rank 1, thread block 0, step 1 waits for a message that no step sends"),
        (
            "1 1: s s0 - x2, rrc i0 o0",
            "sends 2 chunks, but rank 1, thread block 0, step 1 receives 1",
        ),
        ("1 1: s i0 -, rrc i0 o0 | 1 -1: s i0 -", "shares its end with thread block 0"),
    ] {
        refused(with_rank_0(sequences), Defect::Malformed, reason);
    }
}

#[test]
fn a_deadlock_is_reported_as_its_cycle() {
    refused(
        xml(ALLREDUCE, &["1 1: rrc i0 o0, s i0 -", "0 0: rrc i0 o0, s i0 -"]),
        Defect::Deadlock,
        "rank 0, thread block 0, step 0 waits for a message from rank 1, thread block 0, step 1; \
         rank 1, thread block 0, step 0 waits for a message from rank 0, thread block 0, step 1",
    );
    refused(
        with_rank_0("1 1: s i0 - @0.1, rrc i0 o0"),
        Defect::Deadlock,
        "step 0 waits for rank 0",
    );
    let crossed = "1 -1: s i0 - @1.0 | -1 1: rrc i0 o0 @0.0";
    refused(with_rank_0(crossed), Defect::Deadlock, "waits for rank 0, thread block 1, step 0");
}

#[test]
fn unordered_steps_race_if_one_of_them_writes() {
    for (sequences, reason) in [
        ("1 1: s i0 -, r - s0 | -1 -1: cpy i0 o0, re s0 o0", "scratch chunk 0"),
        ("1 1: s i0 -, rrc i0 o0 | -1 -1: cpy i0 o0", "writes output chunk 0 while"),
        ("1 1: s i0 -, rrc i0 o0 | -1 -1: cpy o0 s0 @0.0", "output chunk 0"),
        ("1 1: s i0 -, rrc i0 o0, cpy s0 s1 x2", "writes over chunks that it has yet to read"),
    ] {
        refused(with_rank_0(sequences), Defect::Race, reason);
    }
    let apart = with_rank_0("1 -1: s i0 - | -1 1: rrc i0 o0");
    load(apart.clone()).unwrap();
    refused(apart.replace("inplace=\"0", "inplace=\"1"), Defect::Race, "in place: rank 0");
}

#[test]
fn a_message_that_comes_back_orders_two_thread_blocks() {
    let header = "coll='allreduce' nchunksperloop='1' inplace='1'";
    load(xml(header, &["1 -1: s i0 - | -1 1: r - i0", "0 0: rrcs i0 i0"])).unwrap();
}

#[test]
fn a_wrong_result_names_the_chunk_and_the_flaw() {
    for (sequences, reason) in [
        (
            "1 1: s i0 -, r - o0",
            "chunk 0 on rank 0 lacks rank 0's input (written by thread block 0, step 1)",
        ),
        ("1 1: s i0 -, rrc i0 o0, re i0 o0", "has rank 0's input twice"),
        ("1 1: s i0 -, rrc s0 o0", "holds data that nothing has written"),
        ("1 1: s i0 -, rrc i0 s0", "no step of any thread block writes it"),
        (
            "1 1: s i0 -, rrc i0 i0, cpy i0 o0",
            "out of place: rank 0, thread block 0, step 1 overwrites input",
        ),
    ] {
        refused(with_rank_0(sequences), Defect::WrongResult, reason);
    }
    let header = "coll='allgather' nchunksperloop='2' inplace='0'";
    let swapped = "1 1: s i0 -, r - o0, cpy i0 o1";
    refused(
        xml(header, &[swapped, "0 0: s i0 -, r - o0, cpy i0 o1"]),
        Defect::WrongResult,
        "has rank 1's input chunk 0 where rank 0's input chunk 0 belongs",
    );
    let reducing = swap("").replace("allreduce", "broadcast");
    refused(reducing, Defect::WrongResult, "broadcast has no operator");
}

#[test]
fn files_past_a_limit_are_refused_before_the_work_is_done() {
    let good = swap("");
    for (attribute, value) in [
        ("nchunksperloop=\"1", "nchunksperloop=\"1000000000"),
        ("s_chunks=\"4", "s_chunks=\"1000000000"),
        ("cnt=\"1", "cnt=\"99999999999999999999999"),
        ("srcoff=\"0", "srcoff=\"4294967295"),
        ("ngpus=\"2", "ngpus=\"1000000"),
        ("tb id=\"0", "tb id=\"1024"),
        ("chan=\"0", "chan=\"65536"),
    ] {
        refused(good.replace(attribute, value), Defect::TooLarge, "the limit is");
    }
    let wide = xml("coll='allreduce' nchunksperloop='65536' inplace='1'", &[""; 1024]);
    refused(wide, Defect::TooLarge, "chunks in the buffers of all ranks");

    let flood =
        |peer| format!("{peer} {peer}: {}{}rrc i0 o0", "s i0 -,".repeat(33), "r - s0,".repeat(32));
    refused(xml(ALLREDUCE, &[&flood(1), &flood(0)]), Defect::TooLarge, "wait on one connection");

    let megabyte = {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&[b' '; 1 << 20]).unwrap();
        encoder.finish().unwrap()
    };
    refused(megabyte.repeat(4096), Defect::TooLarge, &limits::FILE_BYTES.to_string());
}

#[test]
fn a_wrong_rooted_file_with_large_buffers_is_not_proven_again_for_every_root() {
    let header = "coll='broadcast' nchunksperloop='4096' inplace='1'";
    refused(xml(header, &[""; 512]), Defect::WrongResult, "root (too large to try every rank)");
    refused(xml(header, &[""; 4]), Defect::WrongResult, "taking rank 0 as the root: ");
}

#[test]
fn too_many_steps_that_only_messages_order_are_refused_but_a_race_is_named_first() {
    let file = |echo: &str| {
        let rank = |me: usize| {
            let (peer, own, other) = (me ^ 1, me % 2, 1 - me % 2);
            let idle = format!("| -1 -1: {}nop - -", "nop - -,".repeat(64));
            format!(
                "{peer} -1 {own}: s s0 - | -1 {peer} {own}: r - s0 | {peer} {peer} {other}: {echo} {idle}"
            )
        };
        let ranks: Vec<String> = (0..1024).map(rank).collect();
        let ranks: Vec<&str> = ranks.iter().map(String::as_str).collect();
        xml("coll='custom' nchunksperloop='1' inplace='0'", &ranks)
    };
    refused(file("rcs - s1"), Defect::TooLarge, "only messages order");
    refused(file("s s1 -, r - s1"), Defect::Race, "rank 0");
}

#[test]
fn no_damage_to_a_file_makes_the_loader_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut refusals = 0;
    for collective in Collective::ALL {
        let text = generated(Generator::Pairwise, collective, 3, 0).to_string().into_bytes();
        let digits: Vec<_> = (0..text.len()).filter(|&at| text[at].is_ascii_digit()).collect();
        for _ in 0..400 {
            let mut damaged = text.clone();
            for _ in 0..random.usize(1..4) {
                match random.u8(..4) {
                    0 => damaged[random.usize(..text.len())] = random.u8(..),
                    _ => damaged[digits[random.usize(..digits.len())]] = random.u8(b'0'..=b'3'),
                }
            }
            refusals += usize::from(load(damaged).is_err());
        }
    }
    assert!((1000..3000).contains(&refusals), "{refusals}");
}
