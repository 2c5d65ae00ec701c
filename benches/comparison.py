"""Runs rcx and its peers in turns, and prints their median times and the ratios."""

import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from report import UNITS, size_label, table

ROOT = Path(__file__).resolve().parent.parent
RCX = "rcx"
SECONDS_PER_SIZE = 60


class BenchError(Exception):
    """A run that gave no figures."""


@dataclass
class Contestant:
    """One library at one setting.

    The command of rcx prints the JSON of `rcx bench`. A peer's prints a line for each size, which
    starts with the bytes and the microseconds.
    """

    name: str
    setting: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def run(self, sizes: int) -> list[tuple[int, float]]:
        """The bytes and the microseconds of each size."""
        output = output_of(self.command, self.environment, SECONDS_PER_SIZE * sizes)
        if self.name == RCX:
            rows = [(row["bytes"], row["time_us"]) for row in json.loads(output)["results"]]
        else:
            lines = re.findall(r"^(\d+) (\d+\.\d+)\b", output, re.MULTILINE)
            rows = [(int(size), float(time)) for size, time in lines]
        if len(rows) != sizes:
            raise BenchError(f"{shlex.join(self.command)} timed {len(rows)} of {sizes} sizes")
        return rows


def output_of(command: list[str], environment: dict[str, str], seconds: float) -> str:
    """Runs a command to its end, or asks it to end so that a launcher takes its ranks along."""
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired as error:
        process.terminate()
        raise BenchError(f"{shlex.join(command)} took over {seconds} s") from error
    if process.returncode != 0:
        raise BenchError(f"{shlex.join(command)} exited with {process.returncode}")
    return output


def release_build() -> Path:
    """Builds rcx from this checkout."""
    build = ["cargo", "build", "--release", "--manifest-path", str(ROOT / "Cargo.toml")]
    output_of(build, {}, 3600)
    return Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / RCX


def sizes(text: str) -> list[int]:
    """Reads a list such as 8,64K,16M."""
    parts = [re.fullmatch(r"([1-9]\d*)([KMG]?)", part.upper()) for part in text.split(",")]
    if not all(parts):
        raise ValueError(text)
    return sorted({int(part[1]) * UNITS[part[2]] for part in parts if part})


def compare(contestants: list[Contestant], size_count: int, rounds: int) -> bool:
    """Prints the table, and tells whether rcx was at least level with every peer at every size."""
    times: dict[int, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        # Each round starts with another contestant, so that none always follows the same one.
        first = number % len(contestants)
        for contestant in contestants[first:] + contestants[:first]:
            for size, time in contestant.run(size_count):
                times[size][contestant.name, contestant.setting].append(time)

    names = list(dict.fromkeys(contestant.name for contestant in contestants))
    rows = [["Size", *(f"{name}, µs" for name in names), "Speed-up", "Fastest peer"]]
    ratios = []
    for size, runs in sorted(times.items()):
        medians = {who: statistics.median(samples) for who, samples in runs.items()}
        if {name for name, _ in medians} != set(names):
            raise BenchError(f"not every library timed {size} bytes, so they do not compare")
        best = {name: min(t for who, t in medians.items() if who[0] == name) for name in names}
        peer = min((who for who in medians if who[0] != RCX), key=medians.__getitem__)
        ratios.append(medians[peer] / best[RCX])
        cells = [f"{best[name]:,.2f}" for name in names]
        rows.append([size_label(size), *cells, f"{ratios[-1]:.2f}x", ", ".join(peer)])
    print(table(rows))
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}x")
    behind = [size_label(size) for size, ratio in zip(sorted(times), ratios) if ratio < 1]
    if behind:
        print(f"rcx is behind at {', '.join(behind)}.")
    return not behind
