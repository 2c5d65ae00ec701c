"""cpu_bench.c for Gloo, through PyTorch: gloo_bench.py SOCKET RANKS FIRST COUNT.

It forks the ranks FIRST to FIRST + COUNT - 1, so that a host imports PyTorch once.
"""

import multiprocessing
import socket
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

PERIOD = 251


def pattern(count: int, base: int, scale: int = 1, phase: int = 0) -> torch.Tensor:
    tile = (base + scale * ((phase + torch.arange(PERIOD)) % PERIOD)).float()
    return tile.repeat(count // PERIOD + 1)[:count]


def prepare(op: str, size: int, rank: int, ranks: int) -> Callable[[], object]:
    """Checks one call, and gives the way to make more."""
    blocks = ranks if op in ("allgather", "alltoall", "reducescatter") else 1
    block = max(1, size // blocks // 4)
    given, result = pattern(block * blocks, rank + 1), torch.zeros(block * blocks)
    phase = rank * block if op in ("alltoall", "reducescatter") else 0
    if op in ("allgather", "alltoall"):
        expected = torch.cat([pattern(block, peer + 1, 1, phase) for peer in range(ranks)])
    elif op == "broadcast":
        expected = pattern(block, 1)
    else:
        expected = pattern(block, ranks * (ranks + 1) // 2, ranks, phase)
    own, share = given[:block], result[:block]
    # Gloo reduces in place only, and is not charged for a copy.
    calls: dict[str, tuple[Callable[[], object], torch.Tensor]] = {
        "allreduce": (lambda: dist.all_reduce(given), given),
        "inplace": (lambda: dist.all_reduce(given), given),
        "broadcast": (lambda: dist.broadcast(given, 0), given),
        "allgather": (lambda: dist.all_gather_into_tensor(result, own), result),
        "alltoall": (lambda: dist.all_to_all_single(result, given), result),
        "reducescatter": (lambda: dist.reduce_scatter_tensor(share, given), share),
    }
    call, output = calls[op]
    call()
    if not torch.equal(output, expected):
        sys.exit(f"gloo_bench: rank {rank}: wrong result")
    given.zero_()
    return call


def batch(call: Callable[[], object], calls: int) -> float:
    for _ in range(calls // 4):
        call()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return time.perf_counter() - start


def obey(path: str, rank: int, ranks: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=ranks)
    call: Callable[[], object] = dist.barrier
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(path)
        for order in line.makefile():
            word, *rest = order.split()
            seconds = batch(call, int(rest[0])) if word == "time" else 0
            if word != "time":
                call = prepare(rest[0], int(rest[3]), rank, ranks) if rest else dist.barrier
            line.sendall(f"{seconds:.9f}\n".encode())
    dist.destroy_process_group()


def main() -> int:
    ranks, first, count = map(int, sys.argv[2:])
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=obey, args=(sys.argv[1], rank, ranks))
        for rank in range(first, first + count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))


if __name__ == "__main__":
    sys.exit(main())
