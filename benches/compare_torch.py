#!/usr/bin/env python3
"""Times PyTorch's DDP and FSDP2 steps on rcx and on NCCL, here, with the python on the PATH.

The jobs take turns, and NCCL's best setting counts. The part `observing` times NCCL with and without
rcx's profiler plug-in. Ranks that share a GPU need NCCL 2.30 or later, and tests/gpu/with-mps in
front of this command. Exits with 2 if something could not be measured.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles

from comparison import RCX, ROOT, BenchError, output_of, release_build, run_comparison
from gpu_settings import ACROSS_HOSTS, Setting
from report import table, write_block

KINDS = {"ddp": "DDP", "fsdp2": "FSDP2"}
# The hosts, and the ranks on each.
LAYOUTS = {"1x4": (1, 4), "2x2": (2, 2)}
PARTS = [*LAYOUTS, "observing"]
OBSERVED = "observed"


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--nccl",
        type=Path,
        default=os.environ.get("RCX_TEST_NCCL"),
        help="a libnccl.so.2; default: $RCX_TEST_NCCL, or else PyTorch's own",
    )
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    parser.add_argument("--write", action="store_true", help="put it into docs/performance.md")
    chosen = parser.parse_args()
    if chosen.rounds < 1 or not set(chosen.parts) <= set(PARTS):
        parser.error(f"it takes at least 1 round, and parts from {', '.join(PARTS)}")
    if chosen.write and len(LAYOUTS.keys() & chosen.parts) == 1:
        parser.error("the layouts share a table, so --write needs both")
    return chosen


def on_nccl(library: Path | None, setting: Setting, runtime: str = "none") -> list[str]:
    """Returns the flags for `rcx run`."""
    variables = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"} | setting.environment()
    variables |= {"LD_PRELOAD": str(library.resolve())} if library else {}
    return ["--runtime", runtime, *(f"-x{name}={value}" for name, value in variables.items())]


def take_turn(name: str, job: subprocess.Popen[str], kind: str) -> float:
    assert job.stdin and job.stdout
    with suppress(BrokenPipeError):
        print(kind, file=job.stdin, flush=True)
    for line in job.stdout:
        if line.startswith("milliseconds "):
            _, time, state = line.split()
            if (state == OBSERVED) != (name == OBSERVED):
                raise BenchError(f"the job for {name} is {state} by rcx's profiler plug-in")
            print(f"{kind}, {name}: {float(time):.4g} ms", file=sys.stderr)
            return float(time)
    raise BenchError(f"the job for {name} ended with {job.wait()}")


def race(
    run: list[str], contestants: dict[str, list[str]], kinds: Iterable[str], rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Returns each round's milliseconds, by kind of step and contestant."""
    times = {}
    with ExitStack() as stack:
        jobs = {}
        for name, flags in contestants.items():
            command = [*run, "--timeout", "10m", "--stall-timeout", "30s", "--bind", "none", *flags]
            command += ["python", f"{ROOT}/benches/train_step.py"]
            pipe = subprocess.PIPE
            job = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            jobs[name] = stack.enter_context(job)
        for kind in kinds:
            # The first round overlaps the start of later jobs.
            turns = [
                {name: take_turn(name, jobs[name], kind) for name in order}
                for order in islice(cycle([list(jobs), list(jobs)[::-1]]), rounds + 1)
            ][1:]
            times[kind] = {name: [it[name] for it in turns] for name in jobs}
    return times


def rows_for(chosen: argparse.Namespace, gpus: int, hosts: int, per_host: int) -> list[list[str]]:
    run = [str(chosen.rcx), "run", "-n", str(hosts * per_host)]
    settings = [Setting(8), Setting(16), Setting(24)]
    if hosts > 1:
        names = ",".join(f"{number + 1}of{hosts}" for number in range(hosts))
        run += ["--rsh", f"{ROOT}/tests/gpu/made-up-host", "--hosts", names]
        settings = ACROSS_HOSTS
    elif gpus >= per_host:
        # With its default blocks, NCCL hangs where four ranks share a card, and 32 would fill it.
        settings += [Setting(32), Setting()]
    contestants = {RCX: ["--runtime", "rcx"]}
    contestants |= {str(it): on_nccl(chosen.nccl, it) for it in settings}
    rows = []
    for kind, times in race(run, contestants, KINDS, chosen.rounds).items():
        medians = {name: median(it) for name, it in times.items()}
        ours, usual = medians.pop(RCX), medians.get(str(Setting()))
        best, setting = min((time, name) for name, time in medians.items())
        figures = [f"{ours:.1f}", f"{best:.1f}", f"{best / ours:.2f}x"]
        against_defaults = f"{usual / ours:.2f}x" if usual else ""
        rows.append([f"{hosts} x {per_host}", KINDS[kind], *figures, setting, against_defaults])
    return rows


def observing_cost(chosen: argparse.Namespace) -> str:
    """What rcx's profiler plug-in adds to NCCL. That is near the noise, so it gets more rounds."""
    kinds = KINDS | {"call": "An allreduce of 4 KiB", "replay": "A graph of one"}
    kinds["chain"] = "A graph of 64, each after 0.2 ms of work"
    contestants = {
        "alone": on_nccl(chosen.nccl, Setting(16)),
        OBSERVED: [*on_nccl(chosen.nccl, Setting(16), "auto"), "-xRCX_NCCL_KERNEL_EVENTS=1"],
    }
    run = [str(chosen.rcx), "run", "-n", "4"]
    rows = [["Step", "NCCL alone, µs", "Observed, µs", "Added", "Middle half of the rounds"]]
    for kind, times in race(run, contestants, kinds, 4 * chosen.rounds).items():
        low, middle, high = quantiles(b / a - 1 for a, b in zip(*times.values()))
        figures = [f"{median(it) * 1000:,.1f}" for it in times.values()]
        rows.append([kinds[kind], *figures, f"{middle:+.2%}", f"{low:+.2%} to {high:+.2%}"])
    return table(rows)


def main() -> None:
    chosen = options()
    chosen.rcx = chosen.rcx or release_build()
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    gpus = output_of(query, {}, 60).splitlines()

    def publish(block: str, figures: str) -> None:
        text = f"{figures}\n\n{len(gpus)} x {gpus[0]}, `--rounds {chosen.rounds}`."
        print(text, flush=True)
        if chosen.write:
            write_block(block, text)

    parts = chosen.parts or PARTS
    layouts = [LAYOUTS[it] for it in parts if it in LAYOUTS]
    rows = [row for layout in layouts for row in rows_for(chosen, len(gpus), *layout)]
    if rows:
        header = ["Hosts x ranks", "Step", "rcx, ms", "NCCL, ms", "Speed-up", "NCCL's setting"]
        publish("gpu-steps", table([[*header, "Against its defaults"], *rows]))
    if "observing" in parts:
        publish("gpu-observing", observing_cost(chosen))


if __name__ == "__main__":
    run_comparison(main)
