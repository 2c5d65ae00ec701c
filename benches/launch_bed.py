"""What the launcher's measurements share: the ranks' programs, SSH hosts, and one checked run."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison import ROOT, BenchError, output_of

CLUSTER = str(ROOT / "tests/cluster/cluster")
LINE = b"x" * 99 + b"\n"
PATIENCE = 120


@dataclass
class Bed:
    rcx: str
    peers: Path
    folder: Path

    def program(self, library: str = "plain") -> str:
        """launch_rank.c for "plain", "rcx", "mpich" or "openmpi"."""
        program, prefix = self.folder / f"rank-{library}", self.peers / library
        compiler = os.environ.get("CC", "cc")
        build = {"plain": [compiler], "rcx": [self.rcx, "cc", "-DWITH_RCX"]}.get(
            library, [str(prefix / "bin/mpicc"), "-DWITH_MPI", f"-Wl,-rpath,{prefix}/lib"]
        )
        if not program.exists():
            build += ["-O2", "-o", str(program), str(ROOT / "benches/launch_rank.c")]
            output_of(build, {"OMPI_CC": compiler, "MPICH_CC": compiler}, PATIENCE)
        return str(program)


class Cluster:
    """Hosts made of namespaces, each with its own sshd and home."""

    def __init__(self, state: Path) -> None:
        self.state = state
        self.on_head = ["env", f"CLUSTER_DIR={state}", CLUSTER, "exec"]
        self.plain_config = (state / "skel/.ssh/config").read_text()

    def homes(self) -> list[Path]:
        return list(self.state.glob("node*/home"))

    def use_key_exchange(self, name: str | None) -> None:
        """On every host, since Open MPI also launches from one to another."""
        for home in self.homes():
            setting = f"KexAlgorithms {name}\n" if name else ""
            (home / ".ssh/config").write_text(self.plain_config + setting)

    def forget_rcx(self) -> None:
        for home in self.homes():
            shutil.rmtree(home / ".cache", ignore_errors=True)


@contextmanager
def cluster_of(hosts: int) -> Iterator[Cluster]:
    # Each host has a /var/tmp of its own, so $TMPDIR may not be a place that all can see.
    state = tempfile.mkdtemp(prefix="rcx-cluster-", dir="/tmp")
    command = [CLUSTER, "hold", str(hosts), state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise BenchError("the SSH hosts did not start; they need root and OpenSSH's server")
        yield Cluster(Path(state))


def host_list(count: int) -> str:
    return ",".join(f"host{number}" for number in range(1, count + 1))


@dataclass
class Run:
    seconds: float
    # Of the lines that the ranks printed, the share that came out whole and tagged.
    whole: float = 1


def run_once(command: list[str], ranks: int, lines: int = 0, limit: float = PATIENCE) -> Run:
    """From launch to exit. Every rank must have been heard, and have exited with 0."""
    with tempfile.TemporaryFile(dir="/dev/shm") as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        # A wait with a time limit polls, which would round the time up.
        alarms = [
            threading.Timer(limit, process.terminate),
            threading.Timer(limit + 5, process.kill),
        ]
        for alarm in alarms:
            alarm.start()
        code = process.wait()
        seconds = time.perf_counter() - start
        for alarm in alarms:
            alarm.cancel()
        output.seek(0)
        errors.seek(0)
        text, said = output.read(), errors.read()[-1000:].decode(errors="replace")
    heard = {int(rank) for rank in re.findall(rb"rank (\d+) pid", text)}
    if code != 0 or heard != set(range(ranks)):
        fault = f"exited with {code} after {seconds:.1f} s and {len(heard)} of {ranks} ranks"
        raise BenchError(f"{' '.join(command)[:300]} {fault}\n{said}")
    if not lines:
        return Run(seconds)
    # The launchers' tags end in these ways.
    whole = sum(text.count(end + LINE) for end in (b"] ", b": ", b"]:"))
    return Run(seconds, whole / (ranks * lines))
