//! Each crate's top-level modules form layers: a module may use only those listed before it.

use std::fs;
use std::path::Path;

use crate::support::REPOSITORY;

/// A crate's root file, and its top-level modules from the lowest up.
#[rustfmt::skip]
const CRATES: &[(&str, &[&str])] = &[
    ("launcher/main.rs", &[
        "base", "protocol", "spec", "install", "files", "workload", "remote", "agent", "supervise",
        "registry", "head", "tools", "cli",
    ]),
    ("runtime/src/lib.rs", &[
        "base", "types", "topology", "recorder", "bootstrap", "transport", "control", "cpu",
        "proxy", "gpu", "comm", "raw",
    ]),
];

#[test]
fn modules_use_only_the_layers_below_them() {
    let mut faults = Vec::new();
    for (root, layers) in CRATES {
        let root = Path::new(REPOSITORY).join(root);
        for module in submodules(&without_tests(&root)) {
            let Some(level) = layers.iter().position(|it| *it == module) else {
                panic!("{}: the module {module} is in no layer", root.display())
            };
            check(&root.with_file_name(module), 1, &layers[level + 1..], &mut faults);
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Checks `module`, which is `depth` levels below the crate's root, and its submodules.
fn check(module: &Path, depth: usize, forbidden: &[&str], faults: &mut Vec<String>) {
    let file = Some(module.with_extension("rs")).filter(|it| it.exists());
    let file = file.unwrap_or_else(|| module.join("mod.rs"));
    let code = without_tests(&file).replace(&"super::".repeat(depth), "crate::");
    for used in code.split("crate::").skip(1).flat_map(first_segments) {
        if forbidden.contains(&used) {
            faults.push(format!("{} uses {used}, which is a higher layer", file.display()));
        }
    }
    for name in submodules(&code) {
        check(&module.join(name), depth + 1, forbidden, faults);
    }
}

/// A file's code without comments, test-only submodules and its closing `mod tests { .. }`.
fn without_tests(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let text = text.replace("#[cfg(test)]\n", "//");
    text.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

fn submodules(code: &str) -> impl Iterator<Item = &str> {
    code.lines().filter_map(|line| Some(line.strip_suffix(';')?.split_once("mod ")?.1))
}

/// `a` for `a::x`, and `a` and `b` for `{a::{x, y}, b}`.
fn first_segments(path: &str) -> Vec<&str> {
    let mut starts = vec![path];
    let mut depth = 0;
    for (at, character) in path.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => starts.push(path[at + 1..].trim_start()),
            _ => {}
        }
    }
    let is_separator = |it: char| !it.is_alphanumeric() && it != '_';
    starts.into_iter().filter_map(|it| it.split(is_separator).next()).collect()
}
