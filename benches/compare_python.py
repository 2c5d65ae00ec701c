#!/usr/bin/env python3
"""Times allreduce and a DDP step from Python: the package beside mpi4py, and the back end "rcx"
beside Gloo. Exits with 2 if something could not be measured."""

import argparse
import contextlib
import json
import os
from pathlib import Path

from comparison import ROOT, output_of, release_build, run_comparison, sizes
from cpu_entries import Layout, cluster
from report import hardware, size_label, table, write_block

Times = dict[str, dict[str, float]]


def layout(text: str) -> Layout:
    hosts, per_host = map(int, text.split("x"))
    if hosts < 1 or hosts * per_host < 2:
        raise ValueError(text)
    return Layout(hosts, per_host)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    cores = max(2, min(8, len(os.sched_getaffinity(0))))
    parser.add_argument(
        "layouts",
        nargs="*",
        type=layout,
        default=[Layout(1, cores), Layout(2, cores // 2)],
        help="HOSTSxRANKS, such as 2x4; default: a rank on each core, on one host and on two",
    )
    parser.add_argument("--sizes", type=sizes, default="64,64K,4M", help="default: 64,64K,4M")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn; default: 0.3")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    parser.add_argument("--write", action="store_true", help="put it into docs/performance.md")
    return parser.parse_args()


def measure(chosen: argparse.Namespace, rcx: Path, python: Path, ranks: Layout) -> Times:
    command = [*ranks.head(), str(rcx), "run", "-n", str(ranks.ranks), "--mpi", "pmi"]
    # Gloo works on threads of its own, and hosts that are namespaces would take the same cores.
    command += ["--bind", "none"]
    if ranks.hosts > 1:
        command += ["--hosts", ranks.host_list()]
    command += [str(python), f"{ROOT}/benches/python_bench.py"]
    command += map(str, [chosen.rounds, chosen.seconds, *chosen.sizes])
    with cluster(ranks.hosts) if ranks.hosts > 1 else contextlib.nullcontext():
        # Gloo prints there too.
        lines = output_of(command, {}, 1800).splitlines()
    times: Times = json.loads(next(line for line in lines if line.startswith("{")))
    return times


def row(title: list[str], times: dict[str, float]) -> list[str]:
    cells = []
    for ours, peer in ('"rcx"', "Gloo"), ("rcx", "mpi4py"):
        if ours in times:
            cells += [f"{times[name] * 1e6:,.1f}" for name in (ours, peer)]
            cells.append(f"{times[peer] / times[ours]:.2f}x")
    return title + cells + [""] * (6 - len(cells))


def main() -> None:
    chosen = options()
    rcx = (chosen.rcx or release_build()).resolve()
    peers = output_of([f"{ROOT}/benches/install-peers", "python"], {}, 1800).rstrip("\n")
    rows = [["Hosts x ranks", "Call", '`"rcx"`, µs', "Gloo, µs", "Speed-up"]]
    rows[0] += ["Package, µs", "mpi4py, µs", "Speed-up"]
    overheads = []
    for ranks in chosen.layouts:
        times = measure(chosen, rcx, Path(peers) / "python/bin/python", ranks)
        place = f"{ranks.hosts} x {ranks.per_host}"
        rows += [row([place, size_label(size)], times[str(size)]) for size in chosen.sizes]
        rows.append(row([place, "DDP step"], times["ddp"]))
        overheads.append(times["overhead"])
    alone = " and ".join(f"{time * 1e6:.2f} µs with {name}" for name, time in overheads[0].items())
    text = f"{table(rows)}\n\nOn one rank, a whole call of the package takes {alone}.\n"
    text += f"{hardware()}, `--rounds {chosen.rounds}`."
    print(text)
    if chosen.write:
        write_block("python", text)


if __name__ == "__main__":
    run_comparison(main)
