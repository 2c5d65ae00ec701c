//! librcx.so against the symbol table and the header of the NCCL release that
//! `scripts/install-nccl` pins. Python binds every imported name at load time, so one missing name
//! breaks `import torch`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{RCX, REPOSITORY, Run, rcx, scratch};

/// RCCL's functions. Each also has a twin whose name starts with `p`.
const RCCL_FUNCTIONS: [&str; 7] = [
    "ncclAllToAll",
    "ncclAllToAllv",
    "ncclAlltoAllv",
    "ncclAllReduceWithBias",
    "mscclLoadAlgo",
    "mscclRunAlgo",
    "mscclUnloadAlgo",
];

const OTHER_FUNCTIONS: [&str; 4] = [
    "rcxCommInitWorld",
    "rcxPythonBind",
    "rcxWatchBegin",
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcE\
     EES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE",
];

/// What NCCL's headers need from CUDA's.
const CUDA_TYPES: &str = "#pragma once\n#include <stddef.h>\ntypedef int CUmemLocationType;\n\
    typedef struct Stream* cudaStream_t;\ntypedef struct Event* cudaEvent_t;\n";

static NCCL: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut install = Command::new(Path::new(REPOSITORY).join("scripts/install-nccl"));
    install.finish().success().stdout.trim().into()
});

static LIBRARY_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = rcx().args(["cc", "--show"]).finish().success().stdout;
    flags.split_whitespace().find_map(|flag| flag.strip_prefix("-L")).unwrap().into()
});

fn exports(library: &Path) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--just-symbols"]).arg(library);
    nm.finish().success().stdout.lines().map(String::from).collect()
}

#[test]
fn the_library_exports_every_name_of_nccl_and_rccl_and_nothing_else() {
    let mut expected = exports(&NCCL.join("lib/libnccl.so.2"));
    expected.extend(RCCL_FUNCTIONS.iter().flat_map(|name| [name.to_string(), format!("p{name}")]));
    expected.extend(OTHER_FUNCTIONS.map(String::from));
    expected.extend((3..=6).map(|version| format!("ncclProfiler_v{version}")));
    let exported = exports(&LIBRARY_FOLDER.join("librcx.so"));
    let missing: Vec<_> = expected.difference(&exported).collect();
    let surplus: Vec<_> = exported.difference(&expected).collect();
    assert!(missing.is_empty() && surplus.is_empty(), "missing {missing:?}, surplus {surplus:?}");

    let header = Path::new(REPOSITORY).join("runtime/capi/include/nccl.h");
    let header = fs::read_to_string(header).unwrap();
    for declaration in header.lines().filter(|line| line.starts_with("RCX_API(")) {
        let name = declaration.split(", ").nth(1).unwrap();
        assert!(exported.contains(name), "{name} is declared but not exported");
    }
}

#[test]
fn a_program_that_links_the_rust_crate_defines_no_name_of_nccl() {
    let symbols = Command::new("nm").args(["--just-symbols", RCX]).finish().success().stdout;
    assert!(symbols.contains("rcx_runtime"));
    assert_eq!(symbols.lines().find(|name| name.starts_with("nccl")), None);
}

#[test]
fn watch_intercepts_every_function_of_nccl_that_moves_data_between_ranks() {
    let watched = exports(&LIBRARY_FOLDER.join("preload/librcx-watch.so"));
    let header = fs::read_to_string(NCCL.join("include/nccl.h")).unwrap();
    // Only those functions take a stream. The one-sided ones have no matching call on the peer.
    let names: Vec<&str> = (header.split("\nncclResult_t ").skip(1))
        .filter_map(|rest| rest.split_once(';')?.0.split_once('('))
        .filter(|(_, parameters)| parameters.contains("cudaStream_t"))
        .map(|(name, _)| name.trim())
        .filter(|name| name.starts_with("nccl") && !name.ends_with("Signal"))
        .collect();
    assert!(names.contains(&"ncclAllReduceConfig"), "{names:?}");
    for name in names {
        assert!(watched.contains(name), "{name} is not intercepted");
    }
}

#[test]
fn a_program_built_with_nccls_header_gets_what_pytorch_and_jax_need() {
    let folder = scratch();
    for header in ["cuda_runtime.h", "cuda_fp16.h", "cuda.h"] {
        fs::write(folder.path().join(header), CUDA_TYPES).unwrap();
    }
    let program = folder.path().join("frameworks");
    let mut cc = Command::new("cc");
    // NCCL's headers for the device-side API draw warnings in C that no flag turns off singly.
    cc.args(["-w", "-isystem"]).arg(folder.path());
    cc.arg("-isystem").arg(NCCL.join("include")).arg("-o").arg(&program);
    cc.arg(format!("{REPOSITORY}/tests/programs/frameworks.c"));
    cc.arg(LIBRARY_FOLDER.join("librcx.so")).finish().success();

    let mut job = rcx();
    // NCCL ignores both values.
    job.env("NCCL_MAX_CTAS", "0").env("NCCL_COMM_BLOCKING", "-1");
    let job = job.args(["run", "-n", "2", "--runtime", "rcx"]).arg(program).finish().success();
    assert_eq!(job.stdout, "passed\npassed\n");
}
