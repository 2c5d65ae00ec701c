#!/usr/bin/env python3
"""Times `rcx run --sync` beside rsync, to SSH hosts that are made of namespaces.

It needs root. Exits with 2 if something could not be measured.
"""

import argparse
import os
import random
import shlex
import shutil
import statistics
from pathlib import Path

from comparison import ROOT, output_of, release_build, run_comparison
from launch_bed import Cluster, cluster_of, host_list, run_once
from report import hardware, table, write_block

FILES_PER_FOLDER = 50
RANK = ["sh", "-c", "echo rank $RANK pid $$"]
PATIENCE = 1800


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    return parser.parse_args()


class Race:
    """One project on the head, which each tool copies to a folder of its own on every host."""

    def __init__(self, rcx: str, cluster: Cluster, hosts: int, files: int) -> None:
        self.cluster, self.hosts = cluster, hosts
        self.project = cluster.state / "node0/home/project"
        shutil.rmtree(self.project, ignore_errors=True)
        chance = random.Random(files)
        for number in range(files):
            folder = self.project / f"package{number // FILES_PER_FOLDER}"
            folder.mkdir(parents=True, exist_ok=True)
            text = chance.randbytes(chance.randrange(100, 4000)).hex()
            (folder / f"module{number}.py").write_text(text)
        launch = [rcx, "run", "-n", str(hosts), "--hosts", host_list(hosts)]
        # All hosts at once, whole files, and the quickest of OpenSSH's usual algorithms.
        ssh = "ssh -c aes128-gcm@openssh.com -o KexAlgorithms=curve25519-sha256"
        rsync = f"rsync -aW --delete -e '{ssh}' ./ {{}}:rsync/"
        copy = f"seq -f host%g {hosts} | xargs -P {hosts} -I {{}} {rsync}"
        self.lines = {
            "plain": shlex.join([*launch, *RANK]),
            "rcx": f"{shlex.join(launch)} --sync --wdir ~/rcx {shlex.join(RANK)}",
            "rsync": f"{copy} && {shlex.join([*launch, *RANK])}",
        }

    def copies(self, tool: str) -> list[Path]:
        return [self.cluster.state / f"node{it + 1}/home/{tool}" for it in range(self.hosts)]

    def seconds(self, tool: str) -> float:
        os.sync()
        line = f"cd ~/project && {self.lines[tool]}"
        return run_once([*self.cluster.on_head, "sh", "-c", line], self.hosts, 0, PATIENCE).seconds

    def first(self, tool: str) -> float:
        for copy in self.copies(tool):
            shutil.rmtree(copy, ignore_errors=True)
        for digests in self.cluster.state.glob("node0/home/.cache/rcx/*/digests"):
            digests.unlink()
        return self.seconds(tool)

    def edit(self) -> None:
        with (self.project / "package0/module0.py").open("a") as file:
            file.write("# edited\n")

    def check(self) -> None:
        for copy in self.copies("rcx") + self.copies("rsync"):
            compare = ["diff", "-rq", "-x", ".rcx-sync", str(self.project), str(copy)]
            output_of(compare, {}, PATIENCE)


def rows(race: Race, files: int, rounds: int) -> list[list[str]]:
    first: dict[str, list[float]] = {"rcx": [], "rsync": []}
    edited: dict[str, list[float]] = {"plain": [], "rcx": [], "rsync": []}
    # This copies rcx itself, which no round should pay for.
    race.seconds("plain")
    for number in range(rounds):
        for tool in sorted(first, reverse=number % 2 == 1):
            first[tool].append(race.first(tool))
        race.seconds("rcx")
        race.edit()
        for tool in sorted(edited, reverse=number % 2 == 1):
            edited[tool].append(race.seconds(tool))
    race.check()
    plain = statistics.median(edited["plain"])

    def row(title: str, runs: dict[str, list[float]]) -> list[str]:
        ours, theirs = (statistics.median(runs[it]) for it in ("rcx", "rsync"))
        return [title, *(f"{it:.2f}" for it in (plain, ours, theirs)), f"{theirs / ours:.2f}x"]

    return [row(f"{files:,} files, first copy", first), row("... one edited", edited)]


def main() -> None:
    chosen = options()
    if not shutil.which("rsync"):
        # It is the system's package, because the hosts' login shells must find it too.
        output_of([str(ROOT / "scripts/apt-install"), "rsync"], {}, PATIENCE)
    rcx = str((chosen.rcx or release_build()).resolve())
    # rcx and sshd refuse directories that the group can write to.
    os.umask(0o022)
    os.chdir("/")
    lines = [["Launch to exit, s", "No copy", "rcx --sync", "rsync, then rcx", "Speed-up"]]
    with cluster_of(chosen.hosts) as cluster:
        for files in chosen.files:
            lines += rows(Race(rcx, cluster, chosen.hosts, files), files, chosen.rounds)
    method = f"To {chosen.hosts} hosts, on {hardware()}, with `--rounds {chosen.rounds}`"
    markdown = f"{method}:\n\n{table(lines)}"
    print(markdown)
    if chosen.write:
        write_block("sync", markdown)


if __name__ == "__main__":
    run_comparison(main)
