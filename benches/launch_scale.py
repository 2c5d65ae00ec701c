"""What rcx costs as a job grows, and while it idles."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison import ROOT, BenchError, output_of
from launch_bed import LINE, Bed, Cluster, host_list, run_once
from report import table

IDLE_SECONDS = 5
# Reaches a "host" by starting a shell here.
HERE = ["--rsh", "sh -c 'exec sh'"]


def field(pid: int, file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    if not found:
        raise BenchError(f"process {pid} has ended early")
    return int(found[1])


def peak_megabytes(pid: int) -> float:
    return field(pid, "status", "VmHWM") * 1024 / 1e6


def parent(pid: int) -> int:
    return field(pid, "status", "PPid")


def cpu_seconds(pids: list[int]) -> float:
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def sockets(pid: int) -> int:
    """The connections to other ranks: each is a socket, or shared memory."""
    files = Path(f"/proc/{pid}/fd").iterdir()
    count = sum(os.readlink(file).startswith("socket:") for file in files)
    return count + Path(f"/proc/{pid}/maps").read_text().count("memfd:rcx-link")


@dataclass
class Job:
    head: int
    ranks: list[int]

    def agents(self) -> list[int]:
        return sorted({parent(rank) for rank in self.ranks})


@contextmanager
def idle_job(command: list[str], ranks: int) -> Iterator[Job]:
    """A job whose ranks have all printed their line."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as head:
        try:
            lines = [head.stdout.readline() for _ in range(ranks) if head.stdout]
            if not all(lines):
                raise BenchError(f"{' '.join(command)[:300]} ended early")
            yield Job(head.pid, [int(line.split()[-1]) for line in lines])
        finally:
            head.terminate()


@dataclass
class Cost:
    size: float
    seconds: float
    megabytes: float
    remark: str = ""


def job_cost(bed: Bed, ranks: int, start: list[str], flags: list[str]) -> Cost:
    command = [*start, bed.rcx, "run", "-n", str(ranks), *flags, bed.program("rcx")]
    seconds = statistics.median(run_once([*command, "sum"], ranks).seconds for _ in range(3))
    with idle_job([*command, "idle"], ranks) as job:
        agents = job.agents()
        everything = [job.head, *agents, *map(parent, agents), *job.ranks]
        memory = sum(field(pid, "smaps_rollup", "Pss") for pid in everything) * 1024 / 1e6
        most = max(map(sockets, job.ranks))
        remark = f"head {peak_megabytes(job.head):.0f} MB; up to {most} sockets and links a rank"
    return Cost(ranks, seconds, memory, remark)


def watched(command: list[str]) -> tuple[float, float, float, bytes]:
    """The seconds, the head's peak memory and its seconds on a core, and the output's start."""
    with tempfile.TemporaryFile(dir="/dev/shm") as output:
        start, peak, busy = time.perf_counter(), 0.0, 0.0
        head = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output)
        while head.poll() is None:
            try:
                peak, busy = peak_megabytes(head.pid), max(busy, cpu_seconds([head.pid]))
            except (BenchError, OSError):
                pass
            time.sleep(0.001 + (time.perf_counter() - start) / 200)
        seconds = time.perf_counter() - start
        if head.returncode != 0:
            raise BenchError(f"{' '.join(command)[:300]} exited with {head.returncode}")
        output.seek(0)
        return seconds, peak, busy, output.read(20 << 20)


def output_cost(bed: Bed, megabytes: int) -> Cost:
    lines = megabytes * 10**6 // len(LINE) // 2
    command = [bed.rcx, "run", "-n", "2", "--tag", bed.program(), "lines", str(lines)]
    run = min((run_once(command, 2, lines) for _ in range(2)), key=lambda run: run.seconds)
    if run.whole != 1:
        raise BenchError("rcx tore or lost lines")
    return Cost(megabytes, run.seconds, watched(command)[1], "the head alone")


def simulator() -> list[str]:
    """Builds the program that simulates the ranks of one host."""
    # Cargo reads its configuration from the directory that it starts in.
    build = ["env", "-C", str(ROOT), "cargo", "build", "-p", "rcx-runtime"]
    build += ["--example", "simulated_rank", "--features", "simulation"]
    messages = output_of([*build, "--message-format=json"], {}, 3600).splitlines()
    for message in map(json.loads, messages):
        if message.get("executable"):
            return [message["executable"]]
    raise BenchError("cargo built no simulated rank")


def simulated_cost(bed: Bed, program: list[str], hosts: int) -> Cost:
    ranks = 8 * hosts
    flags = ["--hosts", f"h[1-{hosts}]", "--per-host", "8", *HERE]
    # With all hosts on one machine, any process can wait minutes for the kernel's locks.
    flags += ["--host-timeout", "10m"]
    seconds, peak, busy, output = watched([bed.rcx, "run", *flags, *program])
    served = dict(re.findall(rb"rank (\d+) served (\d+)", output))
    if len(served) != ranks:
        raise BenchError(f"only {len(served)} of {ranks} simulated ranks met")
    direct = sum(map(int, served.values()))
    remark = f"the head alone, busy for {busy:.1f} s; the rendezvous sent {direct} tables"
    return Cost(ranks, seconds, peak, remark)


def rendezvous_cost(program: list[str], hosts: int) -> Cost:
    """One process is the rendezvous on one thread, and all hosts on another."""
    seconds, peak, _, output = watched([*program, str(hosts)])
    tables = int(output.split()[-1])
    return Cost(16 * hosts, seconds, peak, f"{hosts:,} hosts; it sent {tables} tables")


def growth(titles: tuple[str, str], small: Cost, large: Cost) -> list[list[str]]:
    def cells(title: str, cost: Cost) -> list[str]:
        return [title, f"{cost.seconds:.2f}", f"{cost.megabytes:,.0f}"]

    tenfold = 10 * small.size / large.size
    factors = (large.seconds / small.seconds, large.megabytes / small.megabytes)
    both = ", ".join(f"{factor * tenfold:.1f}x" for factor in factors)
    return [
        [*cells(titles[0], small), "", small.remark],
        [*cells(titles[1], large), both, large.remark],
    ]


def local_growth(bed: Bed) -> list[list[str]]:
    print("growth on one host", file=sys.stderr)
    ranks = (job_cost(bed, count, [], []) for count in (102, 1024))
    rows = growth(("102 ranks on one host", "1,024 ranks on one host"), *ranks)
    output = (output_cost(bed, megabytes) for megabytes in (100, 1000))
    return rows + growth(("100 MB of tagged lines", "1 GB of tagged lines"), *output)


def ssh_growth(bed: Bed, cluster: Cluster) -> list[list[str]]:
    print("growth over SSH", file=sys.stderr)
    costs = (
        job_cost(bed, 4 * hosts, cluster.on_head, ["--hosts", host_list(hosts)])
        for hosts in (6, 64)
    )
    return growth(("24 ranks on 6 SSH hosts", "256 ranks on 64 SSH hosts"), *costs)


def simulated_growth(bed: Bed, program: list[str]) -> list[list[str]]:
    print("simulated ranks", file=sys.stderr)
    simulated_cost(bed, program, 1)
    costs = (simulated_cost(bed, program, hosts) for hosts in (205, 2048))
    titles = ("1,640 simulated ranks, 205 agents", "16,384 simulated ranks, 2,048 agents")
    return growth(titles, *costs) + rendezvous_growth(program)


def rendezvous_growth(program: list[str]) -> list[list[str]]:
    titles = ("The rendezvous alone, 10,000 ranks", "The rendezvous alone, 100,000 ranks")
    return growth(titles, *(rendezvous_cost(program, hosts) for hosts in (625, 6250)))


def growth_table(rows: list[list[str]]) -> str:
    return table([["Job", "Seconds", "MB", "Both, for 10x the size", "Remarks"], *rows])


def idle_costs(bed: Bed, cluster: Cluster) -> str:
    print("an idle job", file=sys.stderr)
    command = [
        *cluster.on_head,
        bed.rcx,
        "run",
        "-n",
        "8",
        "--hosts",
        "host1",
        bed.program("rcx"),
        "idle",
    ]
    with idle_job(command, 8) as job:
        (agent,) = job.agents()
        groups = [[agent, parent(agent), parent(parent(agent))], job.ranks, [job.head]]
        time.sleep(1)
        before = list(map(cpu_seconds, groups))
        time.sleep(IDLE_SECONDS)
        own, ranks, head = (
            (cpu_seconds(pids) - was) / IDLE_SECONDS for pids, was in zip(groups, before)
        )
        memory = peak_megabytes(agent)
    return (
        f"An idle job of 8 ranks costs its host {own + ranks:.2%} of a core: {own:.2%} for the agent "
        f"and sshd,\nand {ranks:.2%} for the library's threads. The head takes {head:.2%}. The "
        f"agent's peak is {memory:.1f} MB."
    )


def blocked_peak(command: list[str], hosts: int) -> float:
    """The head's peak while nobody reads the endless lines that all ranks write to both streams."""
    with tempfile.TemporaryDirectory(dir="/tmp") as notes:
        line = "head -c 60000 /dev/zero | tee /dev/fd/2; : >$0/$RANK; exec tee /dev/fd/2 </dev/zero"
        command = [*command, "--per-host", "1", "--grace", "0", "sh", "-c", line, notes]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as head:
            while len(os.listdir(notes)) < hosts and head.poll() is None:
                time.sleep(0.1)
            time.sleep(1.5)
            return peak_megabytes(head.pid)


def blocked_costs(bed: Bed, cluster: Cluster) -> str:
    print("a blocked reader", file=sys.stderr)
    over_ssh = blocked_peak([*cluster.on_head, bed.rcx, "run", "--hosts", host_list(64)], 64)
    many = blocked_peak([bed.rcx, "run", "--hosts", "h[1-1024]", *HERE], 1024)
    return (
        f"With a blocked reader and endless lines on both streams of every rank, the head peaks at\n"
        f"{over_ssh:.0f} MB for 64 SSH hosts, and at {many:.0f} MB for 1,024 hosts through `--rsh`."
    )
