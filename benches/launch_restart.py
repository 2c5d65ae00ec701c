"""Times the way from a killed rank to the next attempt's processes, with rcx and with torchrun."""

import os
import select
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from comparison import RCX, BenchError
from launch_bed import CLUSTER, PATIENCE, Bed, Cluster, host_list
from report import table

# The processes are idle, so that only the launcher is timed.
SCRIPT = "echo $RANK $$; exec sleep 1000"
# It is in a file, since torchrun would rewrite the $$ in an argument.
RANK = ["sh", "idle.sh"]
RANKS_PER_HOST = 8
# The launchers get this long to fall idle before the kill.
SETTLE = 0.5
# The processes of one launch.
Commands = list[list[str]]


def await_ranks(output: int, ranks: int) -> dict[int, int]:
    """The pids of the next attempt's ranks, once all have started."""
    text = b""
    while text.count(b"\n") < ranks:
        if not select.select([output], [], [], PATIENCE)[0] or not (more := os.read(output, 4096)):
            raise BenchError(f"not all of {ranks} ranks started: {text!r}")
        text += more
    pids = {int(rank): int(pid) for rank, pid in map(bytes.split, text.splitlines())}
    if set(pids) != set(range(ranks)):
        raise BenchError(f"the wrong ranks started: {text!r}")
    return pids


def restart_times(commands: Commands, ranks: int, kills: int) -> list[float]:
    """Launches the job once, and kills its last rank `kills` times."""
    with ExitStack() as stack:
        output, shared = os.pipe()
        stack.callback(os.close, output)
        for command in commands:
            launcher = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=shared, stderr=subprocess.DEVNULL
            )
            stack.enter_context(launcher)
            stack.callback(launcher.terminate)
        os.close(shared)
        times, pids = [], await_ranks(output, ranks)
        for _ in range(kills):
            time.sleep(SETTLE)
            start = time.perf_counter()
            os.kill(pids[ranks - 1], signal.SIGKILL)
            old, pids = pids, await_ranks(output, ranks)
            times.append(time.perf_counter() - start)
            if any(os.path.exists(f"/proc/{pid}") for pid in old.values()):
                raise BenchError(f"{commands[0][0]} left a rank of the last attempt running")
        return times


def torchrun(bed: Bed, *flags: str) -> list[str]:
    usual = [f"--nproc-per-node={RANKS_PER_HOST}", "--max-restarts=100", "--no-python"]
    return [str(bed.peers / "torch/bin/torchrun"), *usual, *flags, *RANK]


def race(title: str, ranks: int, launches: dict[str, Commands], rounds: int) -> list[str]:
    times: dict[str, list[float]] = {name: [] for name in launches}
    for name, commands in launches.items():
        # torchrun takes seconds to start and to end, so one launch serves all rounds. rcx would
        # pause between restarts that follow each other so soon, so it gets a launch for each.
        for kills in [1] * rounds if name == RCX else [rounds]:
            times[name] += restart_times(commands, ranks, kills)
    own, usual, tuned = (statistics.median(each) * 1000 for each in times.values())
    cells = [
        title,
        *(f"{it:,.1f}" for it in (own, usual, tuned)),
        f"{min(usual, tuned) / own:.2f}x",
    ]
    print(" | ".join(cells), file=sys.stderr)
    return cells


def restart_table(bed: Bed, cluster: Cluster, rounds: int) -> str:
    (bed.folder / RANK[1]).write_text(SCRIPT)
    rcx = [bed.rcx, "run", "--restarts=1", f"--per-host={RANKS_PER_HOST}"]
    quick = "--monitor-interval=0.01"
    local = {
        RCX: [[*rcx, *RANK]],
        "default": [torchrun(bed, "--standalone", "--local-addr=127.0.0.1")],
        "tuned": [torchrun(bed, quick, "--master-addr=127.0.0.1")],
    }

    def on_two_hosts(*flags: str) -> Commands:
        # Only this rendezvous tells the other host of a restart.
        meeting = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=host1", "--rdzv-id=job"]
        on = ["env", f"CLUSTER_DIR={cluster.state}", CLUSTER, "on"]
        return [[*on, host, *torchrun(bed, *meeting, *flags)] for host in "12"]

    remote = {
        RCX: [[*cluster.on_head, *rcx, "--hosts", host_list(2), *RANK]],
        "default": on_two_hosts(),
        "tuned": on_two_hosts(quick),
    }
    header = ["Killed rank to next attempt, ms", RCX, "torchrun", "... tuned", "Speed-up"]
    return table(
        [
            header,
            race(f"{RANKS_PER_HOST} local ranks", RANKS_PER_HOST, local, rounds),
            race(f"2 SSH hosts of {RANKS_PER_HOST}", 2 * RANKS_PER_HOST, remote, rounds),
        ]
    )
