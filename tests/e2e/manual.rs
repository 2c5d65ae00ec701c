//! The commands and links in the README, docs/ and benches/results.md.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::support::{Cluster, RCX, REPOSITORY, Run};

/// Stands for rcx, and shortens what would measure for minutes. A tuning that short may not repeat.
const BRIEF_RCX: &str = r#"#!/bin/bash
case $1 in
bench | tune)
    arguments=()
    while (($#)); do
        if [[ $1 =~ ^(-b|-e|--sizes)$ ]]; then shift 2; else arguments+=("${1/#16/2}"); shift; fi
    done
    "$REAL_RCX" "${arguments[@]}" -b 1K -e 1K --batch-time 1ms ||
        [[ $? == 1 && ${arguments[*]} == *--check* ]] ;;
*) exec "$REAL_RCX" "$@" ;;
esac
"#;
/// Stands for a tool that is not rcx's, and runs the rest of its command line from `sh` or `python`.
const WRAPPER: &str =
    "#!/bin/sh\nwhile [ $1 != sh -a $1 != python ]; do shift; done; exec \"$@\"\n";

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(REPOSITORY);
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|it| it.unwrap().path());
    let others = ["README.md", "benches/results.md"].map(|it| root.join(it));
    let paths = docs.filter(|it| it.is_file()).chain(others);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn shell_blocks(text: &str) -> impl Iterator<Item = &str> {
    text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap())
}

fn uses_rcx(line: &str) -> bool {
    line.split(' ').find(|word| !word.contains('=')) == Some("rcx")
}

#[test]
fn every_rcx_command_in_the_manual_succeeds() {
    let cluster = Cluster::up(1);
    let (folder, root) = (cluster.shared(), Path::new(REPOSITORY));
    // Every name that a page makes up is that one host.
    cluster.sh(0, "printf 'Host *\\nHostName host1\\n' >>~/.ssh/config");
    for name in ["bin", "data", "models", "examples/pytorch", "examples/train"] {
        fs::create_dir_all(folder.join(name)).unwrap();
    }
    let scripts =
        [("rcx", BRIEF_RCX), ("docker", WRAPPER), ("kubectl", WRAPPER), ("nsys", WRAPPER)];
    for (name, text) in scripts {
        fs::write(folder.join("bin").join(name), text).unwrap();
        fs::set_permissions(folder.join("bin").join(name), PermissionsExt::from_mode(0o755))
            .unwrap();
    }
    symlink("/usr/bin/python3", folder.join("bin/python")).unwrap();
    // Other tests run the real examples, which take longer.
    let library = fs::read_to_string(root.join("docs/library.md")).unwrap();
    let sum = library.split("```c\n").nth(1).unwrap().split("```").next().unwrap();
    let hosts = "gpu1 slots=8\ngpu2 slots=8\n";
    let files =
        [("sum.c", sum), ("examples/train/train.c", sum), ("file", hosts), ("hosts.txt", hosts)];
    for (name, text) in
        files.into_iter().chain([("train.py", ""), ("examples/pytorch/train.py", "")])
    {
        fs::write(folder.join(name), text).unwrap();
    }
    let mut first = cluster.on(0, RCX);
    first.args(["cc", "sum.c", "-o", "train"]).finish().success();

    let mut count = 0;
    for (path, text) in pages() {
        let lines = shell_blocks(&text).flat_map(str::lines);
        for line in lines.filter(|it| uses_rcx(it) || it.starts_with("mkdir ")) {
            eprintln!("{}: {line}", path.display());
            let mut shell = cluster.on(0, "bash");
            shell.args([
                "-ec",
                &format!("REAL_RCX=$0; export REAL_RCX PATH=$PWD/bin:$PATH; {line}"),
                RCX,
            ]);
            shell.finish().success();
            count += 1;
        }
    }
    assert!(count > 30, "{count}");
}

#[test]
fn every_script_and_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    for (path, text) in pages() {
        for word in shell_blocks(&text).flat_map(str::split_whitespace) {
            let is_ours = ["scripts/", "benches/", "tests/"].iter().any(|it| word.starts_with(it));
            assert!(!is_ours || Path::new(REPOSITORY).join(word).exists(), "{path:?}: {word}");
        }
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|it| !it.starts_with("https://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(target.exists(), "{path:?}: {link}");
            let has_section = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(section.is_empty() || has_section(), "{path:?}: {link}");
        }
    }
}
