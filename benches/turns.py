"""Keeps the ranks of several libraries running, and has them take short turns at one call.

On a virtual machine the cores move, and times swing severalfold from one second to the next. Turns
of milliseconds give all libraries the same conditions. cpu_bench.c describes the orders.
"""

import contextlib
import os
import shlex
import socket
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from comparison import RCX, BenchError

SOCKET = "{socket}"
SECONDS_TO_ANSWER = 120
SECONDS_TO_LEAVE = 5
TURN_SECONDS = 0.008
# After these rounds, a peer's setting that takes this many times the best one's time drops out.
HEATS, HOPELESS = 3, 1.5
# Large calls get fewer rounds.
MOST_SECONDS = 2.0
FEWEST_ROUNDS = 5


@dataclass
class Entry:
    """One library at one setting. Its commands start all ranks, and have SOCKET in them."""

    name: str
    setting: str
    commands: list[list[str]]
    environment: dict[str, str] = field(default_factory=dict)


class Team:
    """An entry's running ranks."""

    def __init__(self, entry: Entry, ranks: int, stack: contextlib.ExitStack) -> None:
        self.entry = entry
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.log = folder / "log"
        self.processes: list[subprocess.Popen[bytes]] = []
        self.lines: list[TextIO] = []
        stack.callback(self.dismiss)
        with socket.socket(socket.AF_UNIX) as listener, self.log.open("w") as log:
            listener.bind(str(folder / "orders"))
            listener.listen(ranks)
            for command in entry.commands:
                words = [listener.getsockname() if word == SOCKET else word for word in command]
                environment = os.environ | entry.environment
                self.processes.append(
                    subprocess.Popen(
                        words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                    )
                )
            for _ in range(ranks):
                self.lines.append(self.admit(listener))

    def admit(self, listener: socket.socket) -> TextIO:
        listener.settimeout(1)
        for _ in range(SECONDS_TO_ANSWER):
            with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                connection.settimeout(SECONDS_TO_ANSWER)
                return connection.makefile("rw")
            if any(process.poll() is not None for process in self.processes):
                break
        raise self.failure("did not start")

    def order(self, words: str) -> float:
        """The seconds of the slowest rank."""
        try:
            for line in self.lines:
                print(words, file=line, flush=True)
            return max([float(line.readline()) for line in self.lines])
        except (OSError, ValueError) as error:
            raise self.failure(f'failed at "{words}"') from error

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{shlex.join(self.entry.commands[0])} {what}\n{self.log.read_text()}")

    def dismiss(self) -> None:
        for line in self.lines:
            with contextlib.suppress(OSError):
                line.close()
        for process in self.processes:
            try:
                process.wait(SECONDS_TO_LEAVE)
            except subprocess.TimeoutExpired:
                # A launcher that is asked to end takes its ranks along.
                process.terminate()


@dataclass
class Runner:
    """A team, and the call that it makes."""

    team: Team
    op: str
    data_type: str = "f32"
    memory: str = "ordinary"
    calls: int = 1
    times: list[float] = field(default_factory=list)

    @property
    def is_peer(self) -> bool:
        return self.team.entry.name != RCX

    @property
    def microseconds(self) -> float:
        return statistics.median(self.times) * 1e6

    def prepare(self, size: int) -> None:
        self.team.order(f"prepare {self.op} {self.data_type} {self.memory} {size}")
        # Ranks that have just woken are slow, so a short batch only bounds the next one's length.
        while (seconds := self.team.order(f"time {self.calls}")) < TURN_SECONDS / 4:
            self.calls *= min(16, int(TURN_SECONDS / 2 / max(seconds, 1e-9)))
        self.times = [seconds / self.calls]

    def take_turn(self) -> float:
        self.calls = max(1, round(TURN_SECONDS / min(self.times)))
        seconds = self.team.order(f"time {self.calls}")
        self.times.append(seconds / self.calls)
        return seconds


def race(runners: list[Runner], size: int, rounds: int) -> None:
    """Gives each runner its times at one size."""
    for runner in runners:
        runner.prepare(size)
    running, spent = runners, 0.0
    for number in range(rounds):
        # Each round starts with another runner, so that none always follows the same one.
        first = number % len(running)
        spent += sum(runner.take_turn() for runner in running[first:] + running[:first])
        best = min((min(it.times) for it in running if it.is_peer), default=0)
        limit = best * HOPELESS * (1 if number + 1 >= HEATS else 2)
        if number < HEATS:
            running = [it for it in running if not it.is_peer or min(it.times) <= limit]
        if spent > MOST_SECONDS and number + 1 >= FEWEST_ROUNDS:
            break
    for runner in runners:
        runner.team.order("release")
        del runner.times[0]


def speed_up(runner: Runner, other: Runner) -> float:
    """How many times faster the first is: the median over the rounds that both ran."""
    return statistics.median(theirs / ours for ours, theirs in zip(runner.times, other.times))
