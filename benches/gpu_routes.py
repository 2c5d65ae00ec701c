"""The comparisons in which data leaves the GPU: between hosts, and without peer access."""

import os
from statistics import geometric_mean

from comparison import ROOT, output_of
from gpu_runs import Bench, K, M, Run, blocks, cells
from gpu_settings import ACROSS_HOSTS, THROUGH_HOST_MEMORY, Setting
from report import size_label, table

CALLS = [("allreduce", size) for size in (K, 32 * K, M, 32 * M)]
CALLS += [(name, 32 * M) for name in ("reducescatter", "allgather", "alltoall", "ring")]
CASES = [f"{name}:{size}" for name, size in CALLS]
# NCCL's default on these routes is no less than this.
FEWEST_BLOCKS = 2


def compare(
    bench: Bench,
    layouts: list[str],
    settings: list[Setting],
    for_both: dict[str, str],
    for_nccl: dict[str, str],
) -> str:
    rows = [["Ranks", "Call", "Size", "rcx, µs", "NCCL, µs", "Speed-up", "NCCL's setting"]]
    rows[0].append("On no more blocks")
    ratios: list[tuple[float, float]] = []
    for layout in layouts:
        runs = {
            str(it): Run(bench.nccl, CASES, for_both | for_nccl | it.environment())
            for it in settings
        }
        runs["rcx"] = Run(bench.rcx, CASES, for_both)
        runs["rcx limited"] = Run(bench.rcx, CASES, for_both | blocks(FEWEST_BLOCKS))
        times = bench.medians(layout, runs)
        for (name, size), case in zip(CALLS, CASES):
            best = min(settings, key=lambda it: times[str(it)][case])
            ours, theirs = times["rcx"][case], times[str(best)][case]
            # By default rcx takes 4 blocks on these routes.
            limited = ours if best.blocks > FEWEST_BLOCKS else times["rcx limited"][case]
            ratios.append((theirs / ours, theirs / limited))
            row = [layout, name, size_label(size), *cells(ours, theirs)]
            rows.append([*row, str(best), f"{theirs / limited:.2f}x"])
    for title, (usual, fair) in [
        ("geometric mean", [geometric_mean(column) for column in zip(*ratios)]),
        ("worst", [min(column) for column in zip(*ratios)]),
    ]:
        rows.append(["", title, "", "", "", f"{usual:.2f}x", "", f"{fair:.2f}x"])
    return table(rows)


def across_hosts(bench: Bench, rank_counts: list[int], _: bool) -> str:
    return compare(bench, [f"2x{ranks // 2}" for ranks in rank_counts], ACROSS_HOSTS, {}, {})


def without_peer_access(bench: Bench, rank_counts: list[int], _: bool) -> str:
    library = str(bench.folder / "no_ipc.so")
    source = f"{ROOT}/benches/no_ipc.c"
    output_of([os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], {}, 120)
    for_nccl = {"NCCL_CUMEM_ENABLE": "0", "LD_PRELOAD": library}
    layouts = [str(ranks) for ranks in rank_counts]
    return compare(bench, layouts, THROUGH_HOST_MEMORY, {"NCCL_P2P_DISABLE": "1"}, for_nccl)
