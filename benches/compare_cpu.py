#!/usr/bin/env python3
"""Times collectives on host memory with rcx, Open MPI, MPICH and Gloo, on this machine.

Each peer runs at several settings, and its best counts at each size. Exits with 1 if rcx is behind
at any size, unless the figures are written, and with 2 if something could not be measured.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from comparison import RCX, BenchError, release_build, run_comparison, sizes
from cpu_entries import PEERS, Layout, Libraries, cluster
from report import hardware, plot, size_label, table, write_block
from turns import Runner, Team, race, speed_up

OPS = ["allreduce", "inplace", "allgather", "reducescatter", "alltoall", "broadcast"]
SIZES = "8,128,1K,8K,64K,256K,1M,4M,16M,64M"
PAIR = Layout(1, 2)


@dataclass(frozen=True)
class Case:
    op: str
    layout: Layout

    @property
    def title(self) -> str:
        hosts, ranks = self.layout.hosts, self.layout.per_host
        place = f"{ranks} ranks" if hosts == 1 else f"{hosts} hosts of {ranks}"
        if hosts == 1 and self.layout.is_crowded:
            place += " sharing cores"
        return f"{'allreduce in place' if self.op == 'inplace' else self.op}, {place}"


CASES = [Case(op, PAIR) for op in OPS]
CASES += [Case("allreduce", Layout(*it)) for it in [(1, 4), (1, 8)]]
CASES += [Case("allreduce", it) for it in [Layout(1, 16)] if not it.is_crowded]
CASES += [Case("allreduce", Layout(*it)) for it in [(2, 1), (2, 2)]]


@dataclass
class Findings:
    rows: list[list[str]]
    speed_ups: dict[int, float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speed_ups.values())


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ops",
        nargs="*",
        metavar="OP",
        help=f"{', '.join(OPS)}; or buffers or types, which compare rcx with itself",
    )
    parser.add_argument(
        "-n", dest="ranks", type=numbers, default="2", help="on each host, as in 4,8,16; default: 2"
    )
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all of them"
    )
    parser.add_argument("--hosts", type=int, default=1, help="more than 1 takes root")
    parser.add_argument("--sizes", type=sizes, default=SIZES, help=f"default: {SIZES}")
    parser.add_argument("--rounds", type=int, default=21, help="default: 21")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    parser.add_argument("--write", action="store_true", help="all cases, into the pages of results")
    parser.add_argument(
        "--write-cores", action="store_true", help="the cases given, into the tables for many cores"
    )
    chosen = parser.parse_args()
    if unknown := set(chosen.ops) - {*OPS, "buffers", "types"}:
        parser.error(f"there is no op {min(unknown)}; use {', '.join(OPS)}, buffers or types")
    if min(*chosen.ranks, chosen.hosts, chosen.rounds) < 1 or min(chosen.ranks) * chosen.hosts < 2:
        parser.error("it takes at least 2 ranks and 1 round")
    if chosen.write and (chosen.ops or chosen.peers != list(PEERS)):
        parser.error("--write measures every op beside every peer, so name none")
    return chosen


def duration(runner: Runner) -> str:
    time = runner.microseconds
    return f"{time:,.{2 if time < 10 else 1 if time < 100 else 0}f}"


def beside_peers(teams: list[Team], op: str, chosen: argparse.Namespace) -> Findings:
    peers = [PEERS[name] for name in chosen.peers]
    heading = ["Size", *(f"{name}, µs" for name in [RCX, *peers]), "Speed-up", "Fastest peer"]
    findings = Findings([heading], {})
    for size in chosen.sizes:
        own, *rivals = runners = [Runner(team, op) for team in teams]
        race(runners, size, chosen.rounds)
        # Settings that dropped out ran at other moments, so they compare only through rcx.
        rivals.sort(key=lambda rival: (-len(rival.times), speed_up(own, rival)))
        bests = [next(it for it in rivals if it.team.entry.name == name) for name in peers]
        findings.speed_ups[size] = ratio = speed_up(own, rivals[0])
        fastest = f"{rivals[0].team.entry.name}, {rivals[0].team.entry.setting}"
        times = map(duration, [own, *bests])
        findings.rows.append([size_label(size), *times, f"{ratio:.2f}x", fastest])
    return findings


def buffers(teams: list[Team], chosen: argparse.Namespace) -> list[list[str]]:
    rows = [["Size", "Ordinary, µs", "ncclMemAlloc, µs", "Floor, µs", "ncclMemAlloc / floor"]]
    for size in [size for size in chosen.sizes if size >= 64 << 10]:
        ordinary, floor = Runner(teams[0], "allreduce"), Runner(teams[1], "copy")
        library = Runner(teams[2], "allreduce", memory="library")
        race(runners := [ordinary, library, floor], size, chosen.rounds)
        rows.append([size_label(size), *map(duration, runners), f"{speed_up(floor, library):.2f}"])
    return rows


def types(teams: list[Team], chosen: argparse.Namespace) -> list[list[str]]:
    rows = [["Size", "f32, µs", "bf16, share of f32's speed", "f16, share of f32's speed"]]
    for size in [size for size in chosen.sizes if size >= 1 << 10]:
        names = ["f32", "bf16", "f16"]
        runners = [Runner(team, "allreduce", name) for team, name in zip(teams, names)]
        race(runners, size, chosen.rounds)
        shares = [f"{speed_up(it, runners[0]):.0%}" for it in runners[1:]]
        rows.append([size_label(size), duration(runners[0]), *shares])
    return rows


def bf16_rounding() -> str:
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text().split():
        return "This CPU rounds to bf16 with an instruction of AVX-512."
    return "This CPU has no instruction that rounds to bf16, so rcx rounds in software."


def working_rivals(libraries: Libraries, layout: Layout, stack: contextlib.ExitStack) -> list[Team]:
    """Starts the peers. A setting that fails here, as a single copy may in a container, is named and
    left out, as long as its library has another."""
    entries, teams = libraries.rivals(layout), []
    for entry in entries:
        try:
            team = Team(entry, layout.ranks, stack)
            for order in [f"prepare allreduce f32 ordinary {1 << 20}", "time 1", "release"]:
                team.order(order)
            teams.append(team)
        except BenchError as error:
            print(f"leaving out {entry.name}, {entry.setting}: {error}", file=sys.stderr)
    if missing := {it.name for it in entries} - {it.entry.name for it in teams}:
        raise BenchError(f"{min(missing)} runs at none of its settings; leave it out with --peers")
    return teams


def measure(
    cases: list[Case], libraries: Libraries, chosen: argparse.Namespace
) -> dict[Case, Findings]:
    found = {}
    for layout in dict.fromkeys(case.layout for case in cases):
        with contextlib.ExitStack() as stack:
            if layout.hosts > 1:
                stack.enter_context(cluster(layout.hosts))
            teams = [Team(libraries.rcx(layout), layout.ranks, stack)]
            teams += working_rivals(libraries, layout, stack)
            for case in [case for case in cases if case.layout == layout]:
                found[case] = findings = beside_peers(teams, case.op, chosen)
                print(f"{case.title}: {findings.mean:.2f}x\n\n{table(findings.rows)}\n", flush=True)
    return found


def beside_itself(
    names: list[str], layout: Layout, libraries: Libraries, chosen: argparse.Namespace
) -> dict[str, str]:
    tables = {}
    with contextlib.ExitStack() as stack:
        if layout.hosts > 1:
            stack.enter_context(cluster(layout.hosts))
        teams = [Team(libraries.rcx(layout), layout.ranks, stack) for _ in range(3)]
        for name in names:
            tables[name] = table((buffers if name == "buffers" else types)(teams, chosen))
            print(f"{tables[name]}\n", flush=True)
    return tables


def write_cases(block: str, found: dict[Case, Findings], versions: str, plots: list[str]) -> None:
    summary = [["f32", "Geometric mean", "Worst", "At"]]
    for case, it in found.items():
        worst = min(it.speed_ups, key=it.speed_ups.__getitem__)
        ratios = [f"{ratio:.2f}x" for ratio in (it.mean, it.speed_ups[worst])]
        summary.append([case.title, *ratios, size_label(worst)])
    write_block(
        block, "\n\n".join([f"On {hardware()}, beside {versions}:", table(summary), *plots])
    )
    details = [f"#### {case.title}\n\n{table(it.rows)}" for case, it in found.items()]
    write_block(f"{block}-times", "\n\n".join(details))


def write(found: dict[Case, Findings], own: dict[str, str], versions: str) -> None:
    series = {case.title: it.speed_ups for case, it in found.items()}
    sums = {title: it for title, it in series.items() if title.startswith("allreduce")}
    others = {title: it for title, it in series.items() if title not in sums}
    title = "Speed-up over the fastest of Open MPI, MPICH and Gloo"
    pictures = [plot("cpu-allreduce", title, sums), plot("cpu-others", title, others)]
    write_cases("cpu", found, versions, pictures)
    write_block("cpu-buffers", own["buffers"])
    write_block("cpu-types", f"{own['types']}\n\n{bf16_rounding()}")


def main() -> int:
    chosen = options()
    layouts = [PAIR] if chosen.write else [Layout(chosen.hosts, it) for it in chosen.ranks]
    ops = chosen.ops or ["allreduce"]
    cases = CASES if chosen.write else [Case(op, it) for it in layouts for op in ops if op in OPS]
    names = [name for name in ("buffers", "types") if chosen.write or name in ops]
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(chosen.rcx or release_build(), Path(folder), chosen.peers)
        print(f"On {hardware()}, beside {libraries.versions()}\n", flush=True)
        own = beside_itself(names, layouts[0], libraries, chosen) if names else {}
        found = measure(cases, libraries, chosen)
    if chosen.write:
        write(found, own, libraries.versions())
        return 0
    if chosen.write_cores:
        write_cases("cpu-cores", found, libraries.versions(), [])
        return 0
    return int(any(ratio < 1 for it in found.values() for ratio in it.speed_ups.values()))


if __name__ == "__main__":
    run_comparison(main)
