"""The comparison on one host, with both libraries limited to the same GPU blocks."""

from collections import defaultdict
from statistics import geometric_mean

from gpu_runs import Bench, K, M, Run, blocks, cells
from report import plot, size_label, table

# What a model can spare, and rcx's default.
BLOCKS = [8, 16]
COLLECTIVES = ["allreduce", "reducescatter", "allgather", "alltoall"]
# Each case is a call, its size, and the options of nccl_bench.c.
GROUPS = {
    "1 and 64 KiB": [("allreduce", K, "")] + [(name, 64 * K, "") for name in COLLECTIVES],
    "1 and 4 MiB": [("allreduce", 4 * M, "")] + [(name, M, "") for name in COLLECTIVES],
    "32 to 256 MiB": [
        *((name, 128 * M, "") for name in COLLECTIVES),
        ("allreduce", 32 * M, ":avg"),
        ("allreduce", 256 * M, ":f32"),
        ("reducescatter", 32 * M, ":f32:avg"),
        ("ring", 32 * M, ""),
    ],
    "64 MiB, registered": [(name, 64 * M, ":registered") for name in COLLECTIVES[:3]],
}
CALLS = [(group, *call) for group, calls in GROUPS.items() for call in calls]
CASES = [f"{name}:{size}{options}" for _, name, size, options in CALLS]


def at_equal_blocks(bench: Bench, rank_counts: list[int], draws: bool) -> str:
    rows = [["Ranks", "Call", "Size"]]
    for count in BLOCKS:
        rows[0] += [f"{count} blocks: rcx, µs", "NCCL, µs", "Speed-up"]
    ratios: dict[tuple[str, int], list[tuple[float, str]]] = defaultdict(list)
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for ranks in rank_counts:
        programs = {"rcx": bench.rcx, "NCCL": bench.nccl}
        runs = {
            f"{library} {count}": Run(program, CASES, blocks(count))
            for count in BLOCKS
            for library, program in programs.items()
        }
        times = bench.medians(ranks, runs)
        for (group, name, size, options), case in zip(CALLS, CASES):
            title = name + options.replace(":", ", ")
            rows.append([str(ranks), title, size_label(size)])
            for count in BLOCKS:
                ours, theirs = (times[f"{library} {count}"][case] for library in programs)
                rows[-1] += cells(ours, theirs)
                where = f"{title} of {size_label(size)} on {ranks}"
                ratios[group, count].append((theirs / ours, where))
                if (title, count) == ("allreduce", BLOCKS[0]):
                    series[f"{ranks} ranks"][size] = theirs / ours

    summary = [["Calls", "Blocks", "Geometric mean", "Worst", "At"]]
    for (group, count), found in ratios.items():
        mean, (worst, where) = geometric_mean(it[0] for it in found), min(found)
        summary.append([group, str(count), f"{mean:.2f}x", f"{worst:.2f}x", where])
    title = f"Allreduce on {BLOCKS[0]} blocks: speed-up over NCCL"
    in_order = {name: dict(sorted(points.items())) for name, points in series.items()}
    picture = [plot("gpu", title, in_order)] if draws else []
    return "\n\n".join([*picture, table(summary), table(rows)])
