#!/usr/bin/env python3
"""Times a PyTorch DDP step on rcx and on NCCL, on this machine, with the python on the PATH.

The jobs take turns, and NCCL's best setting counts. Ranks that share a GPU need NCCL 2.30 or later,
and tests/gpu/with-mps in front of this command. Exits with 1 if rcx is more than 2% behind, and with
2 if something could not be measured.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from comparison import RCX, ROOT, BenchError, output_of, release_build

# Smaller differences do not repeat from run to run.
NOISE = 1.02


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="a libnccl.so.2; default: PyTorch's own")
    parser.add_argument("-n", dest="ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    chosen = parser.parse_args()
    if chosen.ranks < 2 or chosen.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    return chosen


def contestants(chosen: argparse.Namespace) -> dict[str, list[str]]:
    """The flags for `rcx run`."""
    nccl = ["-x", "NCCL_MULTI_RANK_GPU_ENABLE=1"]
    nccl += ["-x", f"LD_PRELOAD={chosen.nccl.resolve()}"] if chosen.nccl else []
    flags = {RCX: ["--runtime", "rcx"]}
    # By default NCCL hangs if more than two ranks share a GPU.
    if chosen.ranks <= 2 * len(output_of(["nvidia-smi", "-L"], {}, 60).splitlines()):
        flags["NCCL, default"] = nccl
    for blocks in (8, 16, 32):
        limits = ["-x", f"NCCL_MIN_CTAS={blocks}", "-x", f"NCCL_MAX_CTAS={blocks}"]
        flags[f"NCCL, {blocks} blocks"] = nccl + limits
    flags["the same, watched"] = [*nccl, *limits, "--runtime", "watch"]
    return flags


def take_turn(name: str, job: subprocess.Popen[str]) -> float:
    assert job.stdin and job.stdout
    print(file=job.stdin, flush=True)
    for line in job.stdout:
        if line.startswith("milliseconds "):
            return float(line.split()[1])
    raise BenchError(f"the job for {name} ended with {job.wait()}")


def main() -> int:
    chosen = options()
    run = [str(chosen.rcx or release_build()), "run", "-n", str(chosen.ranks), "--timeout", "10m"]
    with ExitStack() as stack:
        jobs = {}
        for name, flags in contestants(chosen).items():
            command = [*run, *flags, "python", f"{ROOT}/benches/ddp_step.py"]
            job = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            jobs[name] = stack.enter_context(job)
        # The first round overlaps the start of later jobs.
        rounds = [
            {name: take_turn(name, job) for name, job in jobs.items()}
            for _ in range(chosen.rounds + 1)
        ][1:]

    print(f"A DDP step on {chosen.ranks} ranks, in ms: the median, the least and the most")
    medians = {}
    for name in jobs:
        times = [it[name] for it in rounds]
        medians[name] = statistics.median(times)
        print(f"{name:18} {medians[name]:7.2f} {min(times):7.2f} {max(times):7.2f}")
    own = medians.pop(RCX)
    print(f"speed-up: {min(medians.values()) / own:.2f}x")
    return 0 if own <= min(medians.values()) * NOISE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, BrokenPipeError) as error:
        print(f"compare_torch: {error}", file=sys.stderr)
        sys.exit(2)
