"""Times training steps of a transformer of 100 million bf16 parameters. compare_torch.py starts it.

Whenever rank 0 reads a line, the ranks run a few steps of that kind: "ddp", "fsdp2", or one of CALLS,
which only reduce 4 KiB.
"""

import copy
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH, SEQUENCE, SEQUENCES, STEPS = 8, 1024, 512, 16, 6
# The steps in a turn, and if a step is a graph: its calls, and the GPU's cycles before each.
CALLS = {"call": (2000, 0, 0), "replay": (1000, 1, 0), "chain": (8, 64, 400_000)}


def parallel(encoder: nn.TransformerEncoder, kind: str) -> nn.Module:
    if kind == "ddp":
        return DistributedDataParallel(encoder, gradient_as_bucket_view=True)
    for part in [*encoder.layers, encoder]:
        fully_shard(part)
    return encoder


def checksum(model: nn.Module) -> float:
    whole = (it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters())
    return float(torch.stack([it.detach().double().sum() for it in whole]).sum())


@cache
def small_calls(kind: str) -> tuple[Callable[[], object], torch.Tensor]:
    values = torch.zeros(1024, device="cuda")

    def call() -> None:
        dist.all_reduce(values, dist.ReduceOp.MAX)

    call()
    _, calls, cycles = CALLS[kind]
    if not calls:
        return call, values
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            if cycles:
                torch.cuda._sleep(cycles)
            call()
    return graph.replay, values


def seconds_of_calls(kind: str) -> float:
    (step, values), steps = small_calls(kind), CALLS[kind][0]
    step()
    values.fill_(dist.get_rank())
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / steps
    if not values.eq(dist.get_world_size() - 1).all():
        raise SystemExit("the allreduce gave a wrong result")
    return seconds


def main() -> None:
    device = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    on_cpu = dist.new_group(backend="gloo")
    is_first = dist.get_rank() == 0

    def next_turn() -> str:
        """Waits without using the GPU, which another job has meanwhile."""
        answer = [sys.stdin.readline().strip() if is_first else ""]
        dist.broadcast_object_list(answer, group=on_cpu)
        return answer[0]

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, batch_first=True, device=device)
    encoder = nn.TransformerEncoder(layer, LAYERS).bfloat16()
    torch.manual_seed(dist.get_rank())
    inputs, targets = torch.randn(2, SEQUENCES, SEQUENCE, WIDTH, device=device).bfloat16()

    @cache
    def trainer(kind: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = parallel(copy.deepcopy(encoder), kind)
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def seconds_per_step(kind: str, steps: int) -> float:
        model, optimizer = trainer(kind)
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def checked_seconds_per_step(kind: str) -> float:
        seconds_per_step(kind, 2)
        seconds = seconds_per_step(kind, STEPS)
        own, sums = checksum(trainer(kind)[0]), [None] * dist.get_world_size()
        dist.all_gather_object(sums, own, group=on_cpu)
        if any(it != own for it in sums):
            raise SystemExit("the ranks' weights differ, or are not numbers")
        torch.cuda.empty_cache()
        return seconds

    # Loads the kernels while the other jobs do the same.
    encoder(inputs[:1]).sum().backward()
    while kind := next_turn():
        seconds = seconds_of_calls(kind) if kind in CALLS else checked_seconds_per_step(kind)
        if is_first:
            is_observed = b"libnccl-profiler.so" in Path("/proc/self/maps").read_bytes()
            print(f"milliseconds {seconds * 1000} {'observed' if is_observed else 'unobserved'}")
    # A communicator cannot end while a graph holds its calls.
    small_calls.cache_clear()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
