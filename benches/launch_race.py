"""Times launches with rcx, Hydra, Open MPI and torchrun, in turns."""

import statistics
import sys
import time
from dataclasses import dataclass

from comparison import RCX, ROOT, BenchError
from launch_bed import LINE, Bed, Cluster, Run, host_list, run_once
from report import table

PEERS = ["Hydra", "Open MPI", "torchrun"]
LEAST_ROUNDS, MOST_ROUNDS = 3, 25
# Further rounds of one case start only within this many seconds.
SECONDS_PER_CASE = 3
# A peer that is this many times behind the best peer runs only once, since it cannot decide.
HOPELESS = 1.5
# Open MPI sometimes never exits.
PEER_LIMIT = 25
LOG_LINES = 200_000


@dataclass
class Case:
    title: str
    ranks: int
    commands: dict[str, list[str]]
    lines: int = 0


def launchers(bed: Bed, ranks: int, hosts: int = 0, tags: bool = False) -> dict[str, list[str]]:
    """Each launcher's command line, up to the program."""
    count = ["-n", str(ranks)]
    rcx = [bed.rcx, "run", *count, *["--tag"] * tags]
    hydra = [str(bed.peers / "mpich/bin/mpiexec.hydra"), *count, *["-prepend-rank"] * tags]
    open_mpi = [str(bed.peers / "openmpi/bin/mpirun"), "--allow-run-as-root", *count]
    open_mpi += ["--oversubscribe", "--bind-to", "none", *["--output", "tag"] * tags]
    open_mpi += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    open_mpi += ["--mca", "mpi_yield_when_idle", "1"]
    if hosts:
        names = host_list(hosts)
        return {
            RCX: [*rcx, "--hosts", names],
            "Hydra": [*hydra, "-launcher", "ssh", "-hosts", names],
            "Open MPI": [*open_mpi, "--map-by", "node", "--host", names],
        }
    torchrun = [str(bed.peers / "torch/bin/torchrun"), f"--nproc-per-node={ranks}"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "--monitor-interval=0.01"]
    torchrun += ["--tee=1", f"--log-dir={bed.folder / 'logs'}"] * tags
    return {RCX: rcx, "Hydra": hydra, "Open MPI": open_mpi, "torchrun": torchrun}


def plain(
    bed: Bed, title: str, ranks: int, cluster: Cluster | None = None, hosts: int = 0, lines: int = 0
) -> Case:
    program = [bed.program(), *(["lines", str(lines)] if lines else ["start"])]
    commands = {
        name: [
            *(cluster.on_head if cluster else []),
            *line,
            *["--no-python"] * (name == "torchrun"),
            *program,
        ]
        for name, line in launchers(bed, ranks, hosts, tags=lines > 0).items()
    }
    return Case(title, ranks, commands, lines)


def with_sum(bed: Bed, ranks: int) -> Case:
    commands = launchers(bed, ranks)
    for name, library in [(RCX, "rcx"), ("Hydra", "mpich"), ("Open MPI", "openmpi")]:
        commands[name] += [bed.program(library), "sum"]
    commands["torchrun"].append(str(ROOT / "benches/launch_rank.py"))
    settings = ["FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_NET_DEVICES=lo", "GLOO_SOCKET_IFNAME=lo"]
    if ranks > 2:
        settings.append("MPIR_CVAR_ENABLE_HEAVY_YIELD=1")
        settings.append("MPIR_CVAR_DEFAULT_THREAD_LEVEL=MPI_THREAD_MULTIPLE")
    for name in ["Hydra", "torchrun"]:
        commands[name] = ["env", *settings, *commands[name]]
    return Case(f"With init and an allreduce, {ranks} ranks", ranks, commands)


def median(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def race(case: Case) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in case.commands}
    names, start = list(runs), time.monotonic()
    for number in range(MOST_ROUNDS):
        if number >= LEAST_ROUNDS and time.monotonic() > start + SECONDS_PER_CASE:
            break
        # Each round starts with another, so that none always follows the same one.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            try:
                runs[name].append(run_once(case.commands[name], case.ranks, case.lines, PEER_LIMIT))
            except BenchError as error:
                if name == RCX:
                    raise
                print(f"{name} failed: {error}", file=sys.stderr)
        if number == 0:
            best = min((median(runs[name]) for name in PEERS if runs.get(name)), default=0)
            if not best:
                raise BenchError(f"no peer finished: {case.title}")
            names = [
                it for it in names if it == RCX or runs[it] and median(runs[it]) < HOPELESS * best
            ]
            start = time.monotonic()
    if any(run.whole != 1 for run in runs[RCX]):
        raise BenchError(f"rcx tore or lost lines: {case.title}")
    return runs


def row(title: str, runs: dict[str, list[Run]]) -> list[str]:
    def cell(name: str) -> str:
        if not runs.get(name):
            return "failed" if name in runs else ""
        torn = 1 - min(run.whole for run in runs[name])
        milliseconds = median(runs[name]) * 1000
        return f"{milliseconds:,.{int(milliseconds < 100)}f}" + f" ({torn:.1%} torn)" * (torn > 0)

    best = min(median(runs[name]) for name in PEERS if runs.get(name))
    cells = [title, *map(cell, [RCX, *PEERS]), f"{best / median(runs[RCX]):.2f}x"]
    print(" | ".join(cells), file=sys.stderr)
    return cells


def logs_title(where: str) -> str:
    return f"{4 * LOG_LINES * len(LINE) // 10**6} MB of tagged lines, 4 ranks{where}"


def local_rows(bed: Bed) -> list[list[str]]:
    cases = [plain(bed, f"{ranks} local ranks", ranks) for ranks in (16, 256)]
    cases += [with_sum(bed, ranks) for ranks in (2, 16)]
    cases.append(plain(bed, logs_title(""), 4, lines=LOG_LINES))
    return [row(case.title, race(case)) for case in cases]


def ssh_rows(bed: Bed, cluster: Cluster) -> list[list[str]]:
    rows = []
    for hosts in (16, 64):
        case = plain(bed, f"{hosts} SSH hosts", hosts, cluster, hosts)
        cluster.forget_rcx()
        first = run_once(case.commands[RCX], hosts)
        runs = race(case)
        cluster.use_key_exchange("curve25519-sha256")
        rows += [row(case.title, runs), row("... all with curve25519", race(case))]
        cluster.use_key_exchange(None)
        rows.append(row("... rcx's first launch, which copies it", runs | {RCX: [first]}))
    case = plain(bed, logs_title(" on 2 SSH hosts"), 4, cluster, 2, LOG_LINES)
    return [*rows, row(case.title, race(case))]


def launch_table(rows: list[list[str]]) -> str:
    return table([["Launch to exit, ms", RCX, *PEERS, "Speed-up"], *rows])
