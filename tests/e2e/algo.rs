//! `rcx algo`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::{Finished, RCX, Run, rcx, scratch};

fn algo(folder: &Path, arguments: &str) -> Finished {
    rcx().current_dir(folder).arg("algo").args(arguments.split(' ')).finish()
}

#[test]
fn check_gives_every_file_its_verdict_and_fails_if_one_is_bad() {
    let folder = scratch();
    let at = folder.path();
    algo(at, "gen tree broadcast -n 5 --per-host 3,2 --root 4 --max-bytes 1K -o tree.xml")
        .success();
    assert_eq!(
        algo(at, "check tree.xml").success().stdout,
        "tree.xml: ok: broadcast on 5 ranks with root 4, in and out of place, 0 to 1024 bytes, \
         counts in multiples of 1, bulk, depth 1\n"
    );
    algo(at, "check .").success();

    let ring = algo(at, "gen ring -n 3").success().stdout;
    fs::write(at.join("cut.xml"), &ring[..ring.len() / 2]).unwrap();
    fs::write(at.join("lossy.xml"), ring.replacen("rrs", "rrcs", 1)).unwrap();
    let checked = algo(at, "check . absent.xml").exits(1);
    assert!(checked.stdout.starts_with("./tree.xml: ok"));
    checked.says("cut.xml: malformed: line").says("lossy.xml: ").says("absent.xml: unreadable");
}

#[test]
fn check_fails_on_a_bad_index_and_on_a_directory_with_nothing_to_check() {
    let folder = scratch();
    algo(folder.path(), "check .").exits(1).says("no .xml file");
    let index = "rcx-index 1\nallreduce 2 host 0 - gone.xml model\n";
    fs::write(folder.path().join("index.txt"), index).unwrap();
    algo(folder.path(), "check .").exits(1).says("gone.xml, which is not in the directory");
}

#[test]
fn oversized_files_are_refused_quickly_and_within_256_megabytes() {
    let folder = scratch();
    let ring = algo(folder.path(), "gen ring -n 2").success().stdout;
    let billion = ring.replace("nchunksperloop=\"2", "nchunksperloop=\"1000000000");
    fs::write(folder.path().join("billion.xml"), billion).unwrap();
    fs::File::create(folder.path().join("huge.xml")).unwrap().set_len(8 << 30).unwrap();
    for name in ["billion.xml", "huge.xml"] {
        let start = Instant::now();
        let mut limited = Command::new("prlimit");
        limited.args(["--data=256000000", RCX, "algo", "check"]).arg(folder.path().join(name));
        limited.finish().exits(1).says("too large").says("the limit is");
        assert!(start.elapsed() < Duration::from_secs(10), "the promise is a second");
    }
}

#[test]
fn gen_refuses_what_it_cannot_write_and_says_what_would_work() {
    let folder = scratch();
    for (arguments, message) in [
        ("star -n 4", "use ring, tree"),
        ("ring barrier -n 4", "not a collective"),
        ("tree alltoall -n 4", "use pairwise, pivot"),
        ("hierarchical -n 4", "--per-host"),
        ("ring -n 4 --per-host 3,3", "adds up to 6"),
        ("ring -n 4 --root 1", "has no root"),
        ("ring reduce -n 4 --root 4", "below 4"),
        ("ring -n 4 --min-bytes 2K --max-bytes 1K", "above --max-bytes"),
        ("ring -n 1024", "use fewer ranks"),
        ("ring -n 4 -o absent/ring.xml", "cannot write absent/ring.xml"),
    ] {
        let refused = algo(folder.path(), &format!("gen {arguments}")).exits(2).says(message);
        assert_eq!(refused.stdout, "");
    }
}

#[test]
fn list_names_what_is_built_in_and_where_a_directorys_ranges_come_from() {
    let folder = scratch();
    let overview = algo(folder.path(), "list").success().stdout;
    assert!(
        ["two-shot", "halving-doubling", "gpu-mi250-16"].iter().all(|it| overview.contains(it))
    );
    let listing = algo(folder.path(), "list cpu-4x4").success().stdout;
    assert!(listing.contains(" bytes: allreduce-hierarchical.xml (model)\n"), "{listing}");
    algo(folder.path(), "list cpu-9x9").exits(2).says("cpu-9x9: unreadable");
}

#[test]
fn show_prints_steps_and_bytes_per_link_and_draws_every_step_and_message() {
    let folder = scratch();
    algo(folder.path(), "gen ring -n 3 -o a<&>b.xml").success();
    let shown = algo(folder.path(), "show a<&>b.xml --size 3K --svg ring.svg").success().stdout;
    assert!(shown.contains("1  rrs   receive from rank 2, reduce with input[1], send to rank 1\n"));
    let links = "    0     1       4  4096\n    1     2       4  4096\n    2     0       4  4096\n";
    assert!(shown.ends_with(links), "{shown}");

    let svg = fs::read_to_string(folder.path().join("ring.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("a&lt;&amp;&gt;b.xml"));
    assert_eq!((svg.matches("<title>").count(), svg.matches("<line").count()), (15, 12));

    algo(folder.path(), "show bundled/gpu-pcie-4/allgather-ring.xml").success();
    algo(folder.path(), "show bundled/gpu-pcie-4/absent.xml").exits(2).says("unreadable");
}
