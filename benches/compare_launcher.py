#!/usr/bin/env python3
"""Times launches beside Hydra, Open MPI and torchrun, and measures how rcx's costs grow.

It needs root, for the SSH hosts. Exits with 2 if something could not be measured.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import launch_race
import launch_restart
import launch_scale
from comparison import ROOT, output_of, release_build, run_comparison
from launch_bed import Bed, cluster_of
from report import hardware, write_block

PARTS = ["local", "ssh", "restart", "idle", "growth", "simulated"]
RESTART_ROUNDS = 7


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    chosen = parser.parse_args()
    if chosen.write and chosen.only:
        parser.error("--write needs all parts")
    return chosen


def measure(bed: Bed, parts: list[str]) -> dict[str, str]:
    """The blocks of docs/performance.md."""
    launches, growth, idle, blocked = [], [], "", ""
    simulator = launch_scale.simulator() if "simulated" in parts else None
    if "local" in parts:
        launches += launch_race.local_rows(bed)
    with ExitStack() as stack:
        if {"ssh", "idle", "growth"} & set(parts):
            cluster = stack.enter_context(cluster_of(64))
        if "ssh" in parts:
            launches += launch_race.ssh_rows(bed, cluster)
        if "idle" in parts:
            idle = launch_scale.idle_costs(bed, cluster)
            blocked = launch_scale.blocked_costs(bed, cluster)
        if "growth" in parts:
            growth += launch_scale.local_growth(bed) + launch_scale.ssh_growth(bed, cluster)
    restarts = ""
    if "restart" in parts:
        with cluster_of(2) as cluster:
            restarts = launch_restart.restart_table(bed, cluster, RESTART_ROUNDS)
    if simulator:
        growth += launch_scale.simulated_growth(bed, simulator)
    return {
        "launcher": f"On {hardware()}:\n\n{launch_race.launch_table(launches)}\n\n{idle}",
        "restart": restarts,
        "scale": f"{launch_scale.growth_table(growth)}\n\n{blocked}",
    }


def main() -> None:
    chosen = options()
    install = [str(ROOT / "benches/install-peers"), "openmpi", "mpich", "torch"]
    peers = Path(output_of(install, {}, 3600).rstrip("\n"))
    rcx = (chosen.rcx or release_build()).resolve()
    # rcx and sshd refuse directories that the group can write to.
    os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # Open MPI looks for its daemon on the PATH.
        os.environ["PATH"] = f"{peers / 'openmpi/bin'}:{os.environ['PATH']}"
        os.chdir(folder)
        blocks = measure(Bed(str(rcx), peers, Path(folder)), chosen.only or PARTS)
    for name, markdown in blocks.items():
        print(markdown.strip(), end="\n\n")
        if chosen.write:
            write_block(name, markdown)


if __name__ == "__main__":
    run_comparison(main)
