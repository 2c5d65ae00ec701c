"""Runs nccl_bench.c with each library, and takes medians."""

import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from comparison import output_of
from gpu_settings import Setting

K, M = 1 << 10, 1 << 20
# NCCL hangs if the blocks of ranks that share a GPU do not all fit on it at once.
MOST_SHARED_BLOCKS = 128

Times = dict[str, float]


@dataclass
class Run:
    program: Path
    cases: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Bench:
    rcx: Path
    nccl: Path
    gpus: list[str]
    rounds: int
    folder: Path

    def medians(self, ranks: int | str, runs: dict[str, Run]) -> dict[str, Times]:
        """The microseconds of each run's cases. The runs take turns."""
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(self.rounds):
            for name, run in runs.items():
                print(f"{ranks} ranks, {name}:", end="", file=sys.stderr, flush=True)
                command = [str(run.program), str(ranks), *run.cases]
                environment = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"} | run.environment
                lines = map(str.split, output_of(command, environment, 40).splitlines())
                for case, time in (it for it in lines if it and it[0] in ["init", *run.cases]):
                    samples[name][case].append(float(time))
                    print(f" {float(time):.1f}", end="", file=sys.stderr)
                print(file=sys.stderr)
        return {
            name: {case: statistics.median(times) for case, times in cases.items()}
            for name, cases in samples.items()
        }


def blocks(count: int) -> dict[str, str]:
    return Setting(count).environment()


def cells(ours: float, theirs: float) -> list[str]:
    return [f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.2f}x"]
