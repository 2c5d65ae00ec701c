#!/usr/bin/env python3
"""Counts what calls cost on Soft-RoCE beside Open MPI with UCX, and times the proxy's own work.

The counts need root and what tests/rdma/vm needs. Exits with 1 if the proxy misses a target, and
with 2 if something could not be measured.
"""

import argparse
import os
import re
import shlex
import tempfile
from pathlib import Path

from comparison import ROOT, BenchError, output_of, release_build, run_comparison
from report import hardware, size_label, table, write_block

PARTS = ["counts", "proxy"]
SOURCES = [str(ROOT / "benches/rdma_counts.c"), str(ROOT / "tests/programs/verbs_spy.c")]
FLAGS = ["-O2", "-rdynamic", "-fno-builtin", "-U_FORTIFY_SOURCE", "-ldl"]
# The call, its memory, its bytes and how often it is made; see rdma_counts.c.
CASES = [
    ("sendrecv", "ordinary", 8, 128),
    ("allreduce", "ordinary", 8, 128),
    ("sendrecv", "allocated", 64 << 10, 16),
    ("allreduce", "allocated", 64 << 10, 16),
    ("sendrecv", "registered", 16 << 20, 1),
    ("allreduce", "registered", 16 << 20, 1),
    ("allreduce", "ordinary", 16 << 20, 1),
]
ARGUMENTS = [":".join(map(str, case)) for case in CASES]
UCX = {
    "UCX_TLS": "rc_verbs,ud_verbs,self",
    "UCX_NET_DEVICES": "rxe0:1",
    "UCX_IB_GID_INDEX": "1",
    # UCX's own copy loop would escape the count.
    "UCX_BUILTIN_MEMCPY_MIN": "inf",
}
# The paths of runtime/src/proxy/speed.rs.
PATHS = {"one part": "Pinned memory", "two parts": "GPUDirect"}
LEAST_GIGABITS, MOST_MICROSECONDS = 400, 2


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    return parser.parse_args()


def script(program: Path, mpi: Path, mpi_program: Path) -> str:
    """What the virtual machine runs: a rank on each of its hosts, with one library and the other."""
    own = ["RCX_NET=verbs", "NCCL_IB_HCA=rxe0", "WORLD_SIZE=2", "MASTER_ADDR=host1"]
    own += ["MASTER_PORT=29500", str(program), *ARGUMENTS]
    peer = [str(mpi / "bin/mpirun"), "--allow-run-as-root", "--prefix", str(mpi)]
    peer += ["--host", "host1,host2", "--bind-to", "none", "--mca", "pml", "ucx"]
    peer += [
        "--mca",
        "pml_ucx_tls",
        "any",
        "--mca",
        "pml_ucx_devices",
        "any",
        "--mca",
        "btl",
        "self",
    ]
    peer += [word for name, value in UCX.items() for word in ("-x", f"{name}={value}")]
    peer += [str(mpi_program), *ARGUMENTS]
    return f"""set -e
        "$CLUSTER" on 2 env RANK=1 {shlex.join(own)} &
        "$CLUSTER" on 1 env RANK=0 {shlex.join(own)}
        wait $!
        "$CLUSTER" on 1 {shlex.join(peer)}"""


def counts(rcx: Path) -> str:
    install = [str(ROOT / "benches/install-peers"), "openmpi"]
    mpi = Path(output_of(install, {}, 3600).rstrip("\n")) / "openmpi"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        own, peer = Path(folder, "rcx"), Path(folder, "mpi")
        environment = {"RCX_CACHE_DIR": f"{folder}/cache", "OMPI_CC": os.environ.get("CC", "cc")}
        output_of([str(rcx), "cc", *SOURCES, *FLAGS, "-o", str(own)], environment, 300)
        build = [str(mpi / "bin/mpicc"), "-DWITH_MPI", *SOURCES, *FLAGS, "-o", str(peer)]
        output_of(build, environment, 300)
        machine = [str(ROOT / "tests/rdma/vm"), "bash", "-c", script(own, mpi, peer)]
        lines = [line.split() for line in output_of(machine, environment, 1000).splitlines()]
    rows = [["Call", "Buffers", "Work requests", "Completions", "Bytes copied", "Bytes sent"]]
    for argument, (call, memory, size, _) in zip(ARGUMENTS, CASES):
        both = [[float(word) for word in line[1:]] for line in lines if line[:1] == [argument]]
        if len(both) != 2:
            raise BenchError(f"a library gave no counts for {argument}")
        cells = [" / ".join(f"{it:,.1f}".removesuffix(".0") for it in pair) for pair in zip(*both)]
        rows.append([f"{call} of {size_label(size)}", memory, *cells])
    versions = [
        output_of([str(mpi / "bin" / program), flag], {}, 60)
        for program, flag in [("mpirun", "--version"), ("ucx_info", "-v")]
    ]
    open_mpi, ucx = (re.findall(r"\d+\.\d+\.\d+", text)[0] for text in versions)
    return (
        f"Each cell has rcx's count / that of Open MPI {open_mpi} with UCX {ucx}:\n\n{table(rows)}"
    )


def proxy() -> tuple[str, bool]:
    """Returns the result in words, and whether it meets the targets."""
    test = ["env", "-C", str(ROOT), "cargo", "test", "--release", "-p", "rcx-runtime", "--lib"]
    printed = output_of([*test, "proxy::speed", "--", "--ignored", "--nocapture"], {}, 3600)
    rows, meets_targets = [["Slots", "µs for a small message", "Gb/s at 512 KiB"]], True
    for path, name in PATHS.items():
        found = re.search(rf"{path}: ([\d.]+) µs for a small message; (\d+) Gb/s", printed)
        if not found:
            raise BenchError(f"the proxy's benchmark printed no figures for {path}:\n{printed}")
        rows.append([name, found[1], f"{int(found[2]):,}"])
        meets_targets &= float(found[1]) < MOST_MICROSECONDS and int(found[2]) >= LEAST_GIGABITS
    return f"One thread, on {hardware()}:\n\n{table(rows)}", meets_targets


def main() -> int:
    chosen = options()
    parts = chosen.only or PARTS
    blocks, meets_targets = {}, True
    if "counts" in parts:
        blocks["rdma-counts"] = counts((chosen.rcx or release_build()).resolve())
    if "proxy" in parts:
        blocks["proxy"], meets_targets = proxy()
    for name, markdown in blocks.items():
        print(markdown, end="\n\n")
        if chosen.write:
            write_block(name, markdown)
    return 0 if meets_targets else 1


if __name__ == "__main__":
    run_comparison(main)
