#!/usr/bin/env python3
"""Times a collective on f32 in device memory with rcx and NCCL, on this machine.

NCCL runs at several settings, and its best median counts at each size. Ranks that share a GPU need
NCCL 2.30 or later, and tests/gpu/with-mps in front of this command. Exits with 1 if rcx is behind
at any size, and with 2 if something could not be measured.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from comparison import RCX, ROOT, BenchError, Contestant, compare, output_of, release_build, sizes

COLLECTIVES = ["allreduce", "allgather", "reducescatter", "alltoall", "broadcast"]
# NCCL hangs if the blocks of ranks that share a GPU do not all fit on it at once.
MOST_SHARED_BLOCKS = 128
MOST_CHANNELS = 64


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collective", nargs="?", choices=COLLECTIVES, default="allreduce")
    parser.add_argument("--nccl", type=Path, required=True, help="the path of libnccl.so.2")
    parser.add_argument("-n", dest="ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--sizes", type=sizes, default="1K,256M", help="default: 1K,256M")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    chosen = parser.parse_args()
    if chosen.ranks < 2 or chosen.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    return chosen


def nccl(folder: Path, chosen: argparse.Namespace) -> list[Contestant]:
    program, library = str(folder / "nccl_bench"), chosen.nccl.resolve()
    build = [os.environ.get("CC", "cc"), "-O2", "-pthread", f"-I{ROOT}/runtime/include"]
    build += ["-o", program, f"{ROOT}/benches/nccl_bench.c", str(library), "-ldl"]
    output_of([*build, f"-Wl,--disable-new-dtags,-rpath,{library.parent}"], {}, 120)
    command = [program, str(chosen.ranks), chosen.collective, *map(str, chosen.sizes)]

    gpus = output_of(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], {}, 60)
    sharers = -(-chosen.ranks // max(1, len(gpus.splitlines())))
    most = min(MOST_CHANNELS, MOST_SHARED_BLOCKS // sharers)
    settings = {f"{count} blocks": blocks(count) for count in (most, most // 2)}
    settings["2 blocks"] = blocks(2)
    if sharers == 1:
        settings["default"] = {}
    common = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    print(f"{chosen.collective} of f32, {chosen.ranks} ranks, on {gpus}", flush=True)
    return [Contestant("NCCL", name, command, common | it) for name, it in settings.items()]


def blocks(count: int) -> dict[str, str]:
    return {"NCCL_MIN_CTAS": str(count), "NCCL_MAX_CTAS": str(count)}


def rcx(chosen: argparse.Namespace) -> Contestant:
    binary = (chosen.rcx or release_build()).resolve()
    command = [str(binary), "bench", chosen.collective, "-n", str(chosen.ranks), "--json"]
    command += ["--memory", "device", "--sizes", ",".join(map(str, chosen.sizes))]
    # The peer's program broadcasts within one buffer.
    if chosen.collective == "broadcast":
        command.append("--in-place")
    return Contestant(RCX, "default", command)


def main() -> int:
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        contestants = [rcx(chosen), *nccl(Path(folder), chosen)]
        return 0 if compare(contestants, len(chosen.sizes), chosen.rounds) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        print(f"compare_gpu: {error}", file=sys.stderr)
        sys.exit(2)
