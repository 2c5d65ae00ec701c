#!/usr/bin/env python3
"""Times PyTorch's DDP and FSDP2 steps on rcx and on NCCL, here, with the python on the PATH.

The jobs take turns, and NCCL's best setting counts. Ranks that share a GPU need NCCL 2.30 or later,
and tests/gpu/with-mps in front of this command. Exits with 2 if something could not be measured.
"""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from comparison import RCX, ROOT, BenchError, output_of, release_build, run_comparison
from gpu_settings import ACROSS_HOSTS, Setting
from report import table, write_block

KINDS = {"ddp": "DDP", "fsdp2": "FSDP2"}
# The hosts, and the ranks on each.
LAYOUTS = {"1x4": (1, 4), "2x2": (2, 2)}


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", help=f"of {', '.join(LAYOUTS)}; default: all")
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
    if chosen.rounds < 1 or not set(chosen.layouts) <= set(LAYOUTS):
        parser.error(f"it takes at least 1 round, and layouts from {', '.join(LAYOUTS)}")
    return chosen


def contestants(hosts: int, library: Path | None) -> dict[str, list[str]]:
    """Returns the flags for `rcx run`."""
    common = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    common |= {"LD_PRELOAD": str(library.resolve())} if library else {}
    flags = {RCX: ["--runtime", "rcx"]}
    # With its default blocks, NCCL hangs where four ranks share a card.
    for setting in ACROSS_HOSTS if hosts > 1 else map(Setting, (8, 16)):
        variables = common | setting.environment()
        flags[str(setting)] = [f"-x{name}={value}" for name, value in variables.items()]
    return flags


def take_turn(name: str, job: subprocess.Popen[str], kind: str) -> float:
    assert job.stdin and job.stdout
    with suppress(BrokenPipeError):
        print(kind, file=job.stdin, flush=True)
    for line in job.stdout:
        if line.startswith("milliseconds "):
            print(f"{KINDS[kind]}, {name}: {float(line.split()[1]):.1f} ms", file=sys.stderr)
            return float(line.split()[1])
    raise BenchError(f"the job for {name} ended with {job.wait()}")


def rows_for(chosen: argparse.Namespace, rcx: Path, hosts: int, per_host: int) -> list[list[str]]:
    run = [str(rcx), "run", "-n", str(hosts * per_host), "--timeout", "10m", "--bind", "none"]
    if hosts > 1:
        names = ",".join(f"{number + 1}of{hosts}" for number in range(hosts))
        run += ["--rsh", f"{ROOT}/tests/gpu/made-up-host", "--hosts", names]
    rows = []
    with ExitStack() as stack:
        jobs = {}
        for name, flags in contestants(hosts, chosen.nccl).items():
            command = [*run, *flags, "python", f"{ROOT}/benches/train_step.py"]
            pipe = subprocess.PIPE
            job = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            jobs[name] = stack.enter_context(job)
        for kind, title in KINDS.items():
            # The first round overlaps the start of later jobs.
            rounds = [
                {name: take_turn(name, job, kind) for name, job in jobs.items()}
                for _ in range(chosen.rounds + 1)
            ][1:]
            medians = {name: statistics.median(it[name] for it in rounds) for name in jobs}
            ours, usual = medians.pop(RCX), medians.get(str(Setting()))
            best, setting = min((time, name) for name, time in medians.items())
            figures = [f"{ours:.1f}", f"{best:.1f}", f"{best / ours:.2f}x"]
            against_defaults = f"{usual / ours:.2f}x" if usual else ""
            rows.append([f"{hosts} x {per_host}", title, *figures, setting, against_defaults])
    return rows


def main() -> None:
    chosen = options()
    rcx = chosen.rcx or release_build()
    rows = [["Hosts x ranks", "Step", "rcx, ms", "NCCL, ms", "Speed-up", "NCCL's setting"]]
    rows[0].append("Against its defaults")
    for layout in chosen.layouts or LAYOUTS:
        rows += rows_for(chosen, rcx, *LAYOUTS[layout])
    gpus = output_of(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], {}, 60)
    names = gpus.splitlines()
    text = f"{table(rows)}\n\n{len(names)} x {names[0]}, `--rounds {chosen.rounds}`."
    print(text)
    if chosen.write:
        write_block("gpu-steps", text)


if __name__ == "__main__":
    run_comparison(main)
