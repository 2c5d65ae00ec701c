//! Host lists in every launcher's spelling, and the mistakes that are refused.

use super::*;

fn summary(hosts: &[Host]) -> String {
    let one = |host: &Host| {
        let user = host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let slots = host.slots.map(|slots| format!("*{slots}")).unwrap_or_default();
        format!("{user}{host}{slots}")
    };
    hosts.iter().map(one).collect::<Vec<_>>().join(" ")
}

fn file(text: &str) -> String {
    parse("list", text, true).map_or_else(|error| error.to_string(), |hosts| summary(&hosts))
}

#[test]
fn every_launchers_spelling_is_read() {
    let cases = [
        ("a slots=4 max_slots=8\nme@b slots=2", "a*4 me@b*2"),
        ("a:4 user=me\nb:2", "me@a*4 b*2"),
        ("a\na\nb\na", "a*3 b*1"),
        ("a 4 b 2", "a*4 b*2"),
        ("a slots=2\na\nA:3", "a*6"),
        ("a:4,b[1-3]", "a*4 b1 b2 b3"),
        ("n[01-03,7],r[0-1]_b[0-1]:2", "n01 n02 n03 n7 r0_b0*2 r0_b1*2 r1_b0*2 r1_b1*2"),
        ("w.1.example slots=2\nw.2.example slots=2", "w.1.example*2 w.2.example*2"),
        ("[fd00::1]:4\nfd00::2\nme@[fe80::1%eth0]", "fd00::1*4 fd00::2 me@fe80::1%eth0"),
        ("a port=2201\nssh://me@a:2202 slots=3", "a (port 2201) me@a (port 2202)*3"),
        ("10.0.0.[1-2]:2048", "10.0.0.1*2048 10.0.0.2*2048"),
        ("# hosts\n\n\ta\tSLOTS = 4 # fast\n\"b\";\"2\"\nc: 1,\n", "a*4 b*2 c*1"),
    ];
    for (text, expected) in cases {
        assert_eq!(file(text), expected, "{text}");
    }
}

#[test]
fn what_is_ambiguous_is_refused_with_its_line() {
    let cases = [
        ("b:2222", "may be a port or a count"),
        ("10.0.0.1 node1", "cannot tell what \"node1\" is"),
        ("b slots 4", "cannot tell what \"slots\" is"),
        ("hostname,slots", "is not a host name"),
        ("b:4 slots=2", "given twice"),
        ("b slots=two", "is not a count"),
        ("b slots=", "is not a count"),
        ("b slots=-1", "is not a count"),
        ("b gpus=8", "is not one of slots"),
        ("b slots=4 max_slots=2", "less than slots"),
        ("slots=4", "must come after a host name"),
        ("n[1-", "is not closed"),
        ("n[3-1]", "is not a range"),
        ("you@a", "both me and you"),
    ];
    for (line, expected) in cases {
        let message = file(&format!("me@a\n{line}"));
        assert!(message.starts_with("list:2: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn a_name_can_be_neither_an_option_nor_a_shell_word() {
    for name in ["-v", "-l@a", "a$b", "`a`", "a|b", "a&", "(a)", "a*", "a%h", "::1%$a", "a\x1b[1]"]
    {
        assert!(from_text("--hosts", name).is_err(), "{name}");
    }
}

#[test]
fn the_limits_are_exact() {
    assert_eq!(from_text("x", "n[1-65536]:16").unwrap().len(), MAX_HOSTS);
    for list in ["n[0-65536]", "n[1-65536],m", "n[1-999999][1-999999]"] {
        assert!(file(list).contains("limit of 65536 hosts"), "{list}");
    }
    assert!(file("n[1-65536]:16,n1").contains("limit of 1048576 ranks"));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let text = "a slots=2\r\nb:3\r\n";
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let marked = format!("\u{feff}{text}");
    let forms: [Vec<u8>; 5] = [
        marked.clone().into(),
        text.replace('\n', "").into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        [b"# caf\xe9\n", text.as_bytes()].concat(),
    ];
    let read = |bytes: Vec<u8>| {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, bytes).unwrap();
        from_file(saved.path())
    };
    for bytes in forms {
        assert_eq!(summary(&read(bytes).unwrap()), "a*2 b*3");
    }
    let unmarked = read(utf16(text, u16::to_le_bytes)).unwrap_err().to_string();
    assert!(unmarked.contains("UTF-16 without a byte-order mark"), "{unmarked}");
}
