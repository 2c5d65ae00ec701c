//! Loading, comparing and shipping directories.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use rcx_algorithms::{AlgoSet, Defect, Error, Memory, NodeMap, Preferences, Selector};
use sha2::{Digest, Sha256};

use crate::support::{ALLREDUCE, swap, xml};

pub fn directory(files: &[(&str, &str)]) -> Result<AlgoSet, Error> {
    let files = files.iter().map(|(name, text)| (name.to_string(), text.as_bytes().to_vec()));
    AlgoSet::from_files("dir", files.collect())
}

fn selector(directory: &AlgoSet, ranks: u32) -> Result<Selector, Error> {
    let (nodes, directories) = (NodeMap::uniform(1, ranks), vec![directory.clone()]);
    Selector::new(nodes, Memory::Host, false, directories, Preferences::default())
}

#[test]
fn only_xml_files_and_the_index_are_read() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["README", "old.xml.bak", "._b.xml", "index.txt"] {
        fs::write(folder.path().join(name), "Not an algorithm.").unwrap();
    }
    fs::create_dir(folder.path().join("nested.xml")).unwrap();
    fs::write(folder.path().join("b.xml"), swap("")).unwrap();
    std::os::unix::fs::symlink("b.xml", folder.path().join("A.XML")).unwrap();

    let loaded = AlgoSet::load(folder.path()).unwrap();
    assert_eq!(loaded.headers().map(|it| it.0).collect::<Vec<_>>(), ["A.XML", "b.xml"]);

    std::os::unix::fs::symlink("gone.xml", folder.path().join("c.xml")).unwrap();
    assert!(AlgoSet::load(folder.path()).unwrap_err().path.ends_with("c.xml"));
    let missing = AlgoSet::load(&folder.path().join("gone")).unwrap_err();
    assert!(missing.kind == Defect::Unreadable && missing.path.ends_with("gone"), "{missing}");
}

#[test]
fn a_communicator_proves_only_the_files_of_its_size_and_an_export_proves_all() {
    let wrong = swap("").replace("rrc", "r");
    let loaded = directory(&[("two.xml", &wrong)]).unwrap();
    selector(&loaded, 3).unwrap();
    assert_eq!(selector(&loaded, 2).unwrap_err().path, "dir/two.xml");
    assert_eq!(loaded.export().unwrap_err().kind, Defect::WrongResult);
}

#[test]
fn the_digest_follows_names_contents_and_rules_but_not_order_or_place() {
    let (first, second) = (swap(""), swap("maxBytes='64'"));
    let digest = |files: &[(&str, &str)]| directory(files).unwrap().digest();
    let base = digest(&[("a.xml", &first), ("b.xml", &second)]);
    assert_eq!(base, digest(&[("b.xml", &second), ("notes", "x"), ("a.xml", &first)]));
    assert_ne!(base, digest(&[("a.xml", &second), ("b.xml", &first)]));
    assert_ne!(base, digest(&[("a.xml", &first), ("c.xml", &second)]));
    let index = "rcx-index 1\nallreduce 2 host 0 - ring model";
    assert_ne!(base, digest(&[("a.xml", &first), ("b.xml", &second), ("index.txt", index)]));
}

/// A correct allreduce of three ranks, each of which adds its next neighbour's input first.
pub fn differently_ordered() -> String {
    let rank = |me: usize| {
        let (next, last) = ((me + 1) % 3, (me + 2) % 3);
        format!(
            "{next} {next}: s i0 -, s i0 -, r - s0, rrc i0 o0 | {last} {last}: s i0 -, s i0 -, r - s1, rrc o0 o0 @0.3"
        )
    };
    xml(ALLREDUCE, &[&rank(0), &rank(1), &rank(2)])
}

#[test]
fn an_export_spares_the_proof_of_exactly_the_files_that_were_proven() {
    let original = directory(&[("a.xml", &differently_ordered())]).unwrap();
    let export = original.export().unwrap();
    assert_eq!(export.warnings.len(), 1);

    let shipped = AlgoSet::from_files("cache", export.files.clone()).unwrap();
    assert_eq!(shipped.digest(), original.digest());
    assert_eq!(shipped.files().unwrap()[0].schedule(), original.files().unwrap()[0].schedule());
    assert_eq!(shipped.files().unwrap()[0].shape().depth, 2);
    // Only a proof produces the warning, so it shows whether one ran.
    assert_eq!(selector(&original, 3).unwrap().warnings(), export.warnings);
    assert_eq!(selector(&shipped, 3).unwrap().warnings(), [""; 0]);

    let mut edited = export.files;
    edited[0].1 = String::from_utf8_lossy(&edited[0].1).replace("rrc", "r").into();
    let edited = AlgoSet::from_files("cache", edited).unwrap();
    assert_eq!(selector(&edited, 3).unwrap_err().kind, Defect::WrongResult);
}

#[test]
fn a_proof_cache_in_the_users_directory_spares_no_proof() {
    let export = directory(&[("a.xml", &differently_ordered())]).unwrap().export().unwrap();
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in &export.files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let warnings = |set: Result<AlgoSet, Error>| selector(&set.unwrap(), 3).unwrap().warnings();
    assert_eq!(warnings(AlgoSet::load(folder.path())).len(), 1);
    assert_eq!(warnings(AlgoSet::load_exported(folder.path())).len(), 0);
}

#[test]
fn an_edited_proof_cache_is_ignored() {
    let hex = |text: &str| format!("{:x}", Sha256::digest(text));
    let (right, wrong) = (swap(""), swap("").replace("rrc", "r"));
    let export = directory(&[("a.xml", &right)]).unwrap().export().unwrap();
    let note = str::from_utf8(&export.files.last().unwrap().1).unwrap();
    let with = |text: &str, from: &str, to: &str| {
        assert!(note.contains(from), "{note}");
        directory(&[("a.xml", text), ("rcx-proofs", &note.replace(from, to))]).unwrap().files()
    };
    assert_eq!(with(&wrong, &hex(&right), &hex(&wrong)).unwrap_err().kind, Defect::WrongResult);
    assert_eq!(with(&right, " 0 1 ", " 0 7 ").unwrap()[0].shape().depth, 1);
}

#[test]
fn a_file_whose_name_is_not_utf8_is_not_reported_as_missing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(OsStr::from_bytes(b"gr\xf6\xdfe.xml")), swap("")).unwrap();
    assert!(AlgoSet::load(folder.path()).unwrap_err().reason.contains("rename it"));
}

#[test]
fn an_index_means_the_same_however_it_was_saved_or_annotated() {
    let clean = "rcx-index 1\nallreduce 2 host 0 8 ring model\nallreduce 2 host 9 - #2.xml model\n";
    let read = |text: &str| {
        directory(&[("index.txt", text), ("#2.xml", &swap(""))]).unwrap().index().clone()
    };
    assert_eq!(read(clean).rules.len(), 2);
    for (from, to) in
        [("\n", "\r"), (" ", "\u{a0}"), ("\n", " # was tree # model\n"), ("host", "Host")]
    {
        assert_eq!(read(&clean.replace(from, to)), read(clean), "{to:?}");
    }
}

#[test]
fn an_index_reads_back_as_it_is_written() {
    let text = "\u{feff}# mine\r\nrcx-index 1\r\n\r\n\
                allreduce 2 host 0 64K my file.xml measured\r\n\
                reduce_scatter\t8 device 1M - ring/ll model\r\n";
    let index =
        directory(&[("index.txt", text), ("my file.xml", &swap(""))]).unwrap().index().clone();
    assert_eq!(index.rules[0].bytes, 0..=65536);
    assert_eq!(index.rules[1].bytes, 1 << 20..=u64::MAX);
    let again = directory(&[("index.txt", &index.to_string()), ("my file.xml", &swap(""))]);
    assert_eq!(again.unwrap().index(), &index);
}

#[test]
fn a_bad_index_is_refused_with_its_line_and_cause() {
    let endless = format!("rcx-index 1{}", "\nallreduce 2 host 0 - ring model".repeat(70_000));
    for (text, reason) in [
        (&*endless, "70000 rules, where the limit is"),
        ("rcx-index 1\nallreduce 2 host 0 - ring model fast", "\"fast\" is neither measured"),
        ("rcx-index 2", "upgrade rcx"),
        ("allreduce 2 host 0 - ring model", "its first line must be \"rcx-index 1\""),
        ("rcx-index 1\nallreduce 2 host 0 -", "line 2: a rule has these columns"),
        ("rcx-index 1\nallreduce 2 disk 0 - ring model", "neither host nor device"),
        ("rcx-index 1\nallreduce 2 host 9 8 ring model", "is empty"),
        ("rcx-index 1\nallreduce 2 host 0 1T ring model", "not a size"),
        ("rcx-index 1\nallreduce 2 host 0 - star model", "not an algorithm"),
        ("rcx-index 1\nallreduce 2 host 0 - b.xml model", "b.xml, which is not in the directory"),
        ("rcx-index 1\nallreduce 4 host 0 - a.xml model", "is for allreduce on 2 ranks"),
    ] {
        let error = directory(&[("index.txt", text), ("a.xml", &swap(""))]).unwrap_err();
        assert!(error.path == "dir/index.txt" && error.reason.contains(reason), "{error}");
    }
}
