#!/usr/bin/env python3
"""Times collectives in device memory with rcx and NCCL, on this machine.

One program, nccl_bench.c, is linked to each library in turn. On one host both get the same blocks.
Elsewhere NCCL runs at several settings, and its best median counts. Ranks that share a GPU need
NCCL 2.30 or later, and tests/gpu/with-mps in front of this command. Exits with 2 if something could
not be measured.
"""

import argparse
import os
import tempfile
from pathlib import Path

from comparison import ROOT, BenchError, output_of, release_build, run_comparison
from gpu_blocks import at_equal_blocks
from gpu_routes import across_hosts, without_peer_access
from gpu_runs import MOST_SHARED_BLOCKS, Bench, K, M, Run, blocks, cells
from report import size_label, table, write_block

ALLREDUCE_SIZES = [K, 64 * K, M, 16 * M, 256 * M]
# Each public file with its ranks, whether it works in place, and a size inside its range.
FILES = [
    ("lyd-allreduce_ring_Simple_gpu4_ch2_ins1.xml", 4, "inplace", 16 * M),
    ("msccl-ar_ll.xml", 8, "inplace", 64 * K),
    ("rccl-allreduce-1step-4n-ll-1pass.xml", 4, "inplace", 4 * K),
    ("rccl-allreduce-allpairs-8n-ll-32tb-op.xml.gz", 8, "allreduce", 16 * K),
    ("rccl-allreduce-allpairs-8n-simple-op.xml.gz", 8, "allreduce", 4 * M),
]
FILE_BLOCKS = 8
PARTS = ["hosts", "no-p2p", "collectives", "turns", "init", "files"]


def turns(bench: Bench, rank_counts: list[int], _: bool) -> str:
    no_mps = {"CUDA_MPS_PIPE_DIRECTORY": str(bench.folder / "no-mps"), "CUDA_VISIBLE_DEVICES": "0"}
    rows = [["Ranks", "Size", "rcx, µs", "NCCL, µs", "Speed-up"]]
    cases = [f"allreduce:{size}" for size in ALLREDUCE_SIZES]
    for ranks in rank_counts:
        most = blocks(MOST_SHARED_BLOCKS // max(ranks, 4))
        runs = {"rcx": Run(bench.rcx, cases, no_mps), "NCCL": Run(bench.nccl, cases, no_mps | most)}
        times = bench.medians(ranks, runs)
        for size, case in zip(ALLREDUCE_SIZES, cases):
            row = cells(times["rcx"][case], times["NCCL"][case])
            rows.append([str(ranks), size_label(size), *row])
    return f"Allreduce without MPS:\n\n{table(rows)}"


def init(bench: Bench, rank_counts: list[int], _: bool) -> str:
    rows = [["Ranks", "rcx, ms", "NCCL, ms", "Speed-up", "rcx with a cold cache, ms"]]
    for ranks in rank_counts:
        # The first fills the driver's cache, and NCCL starts soonest with few blocks.
        runs = {"cold": Run(bench.rcx, [], {"CUDA_CACHE_DISABLE": "1"})}
        runs |= {"warming": Run(bench.rcx, []), "rcx": Run(bench.rcx, [])}
        runs["NCCL"] = Run(bench.nccl, [], blocks(2))
        times = {name: it["init"] / 1e3 for name, it in bench.medians(ranks, runs).items()}
        rows.append([str(ranks), *cells(times["rcx"], times["NCCL"]), f"{times['cold']:,.0f}"])
    return f"From the unique ID to the first result:\n\n{table(rows)}"


def files(bench: Bench, rank_counts: list[int], _: bool) -> str:
    corpus = Path(os.environ.get("RCX_CORPUS", ROOT / "../shared/corpus")) / "msccl"
    rows = [["File", "Ranks", "Size", "rcx, µs", "NCCL, µs", "Speed-up"]]
    for name, ranks, call, size in (it for it in FILES if it[1] in rank_counts):
        if not (corpus / name).exists():
            raise BenchError(f"{corpus / name} is missing; set RCX_CORPUS, or leave out `files`")
        directory = Path(tempfile.mkdtemp(dir=bench.folder))
        (directory / name).write_bytes((corpus / name).read_bytes())
        case, forced = f"{call}:{size}", {"RCX_ALGO_DIR": str(directory), "RCX_ALGO": name}
        runs = {"rcx": Run(bench.rcx, [case], forced | blocks(FILE_BLOCKS))}
        runs["NCCL"] = Run(bench.nccl, [case], blocks(FILE_BLOCKS))
        times = bench.medians(ranks, runs)
        row = cells(times["rcx"][case], times["NCCL"][case])
        rows.append([name.split(".")[0], str(ranks), size_label(size), *row])
    return (
        f"Public MSCCL files, beside NCCL's own choice, on {FILE_BLOCKS} blocks:\n\n{table(rows)}"
    )


def numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    nccl = os.environ.get("RCX_TEST_NCCL")
    parser.add_argument(
        "--nccl", type=Path, default=nccl, required=not nccl, help="default: $RCX_TEST_NCCL"
    )
    parser.add_argument("-n", dest="ranks", type=numbers, default="2,4,8", help="default: 2,4,8")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    parser.add_argument("--write", action="store_true", help="put it into the pages of results")
    chosen = parser.parse_args()
    if min(chosen.ranks) < 2 or chosen.rounds < 1 or not set(chosen.parts) <= set(PARTS):
        parser.error(f"it takes at least 2 ranks and 1 round, and parts from {', '.join(PARTS)}")
    return chosen


def prepare(chosen: argparse.Namespace, folder: Path) -> Bench:
    source, library = f"{ROOT}/benches/nccl_bench.c", chosen.nccl.resolve()
    common = ["-O2", "-pthread", source, "-ldl", "-o"]
    rcx = str((chosen.rcx or release_build()).resolve())
    output_of([rcx, "cc", *common, str(folder / "rcx")], {}, 120)
    linking = [str(library), f"-Wl,--disable-new-dtags,-rpath,{library.parent}"]
    compiler = [os.environ.get("CC", "cc"), f"-I{ROOT}/runtime/capi/include"]
    output_of([*compiler, *common, str(folder / "nccl"), *linking], {}, 120)
    gpus = output_of(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], {}, 60)
    return Bench(folder / "rcx", folder / "nccl", gpus.splitlines(), chosen.rounds, folder)


def main() -> None:
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        bench = prepare(chosen, Path(folder))
        measures = [across_hosts, without_peer_access, at_equal_blocks, turns, init, files]
        for name, measure in zip(PARTS, measures):
            if name in (chosen.parts or PARTS):
                method = f"{len(bench.gpus)} x {bench.gpus[0]}, `--rounds {bench.rounds}`."
                text = f"{measure(bench, chosen.ranks, chosen.write)}\n\n{method}"
                print(text, flush=True)
                if chosen.write:
                    write_block(f"gpu-{name}", text)


if __name__ == "__main__":
    run_comparison(main)
