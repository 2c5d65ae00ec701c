"""One rank of compare_python.py: python_bench.py ROUNDS SECONDS SIZE...

Every library runs in the same processes, in turns. Rank 0 prints the median times as JSON.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import rcx
import torch
import torch.distributed as dist
from mpi4py import MPI

Call = Callable[[], object]

rounds, seconds = int(sys.argv[1]), float(sys.argv[2])
torch.set_num_threads(1)
world = rcx.world()
dist.init_process_group("gloo")
groups = {"Gloo": dist.group.WORLD, '"rcx"': dist.new_group(backend="rcx")}


def batch(call: Call, calls: int) -> float:
    """Returns the slowest rank's time for one call."""
    world.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    elapsed = np.array([(time.perf_counter() - start) / calls])
    world.all_reduce(elapsed, "max")
    return float(elapsed[0])


def race(calls: dict[str, Call]) -> dict[str, float]:
    counts = {name: max(2, int(seconds / batch(call, 3))) for name, call in calls.items()}
    turns = [{name: batch(calls[name], counts[name]) for name in calls} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def allreduce(size: int) -> dict[str, float]:
    values = np.zeros(max(1, size // 4), "float32")
    tensor = torch.from_numpy(values)
    calls: dict[str, Call] = {
        name: functools.partial(dist.all_reduce, tensor, group=group)
        for name, group in groups.items()
    }
    calls["rcx"] = functools.partial(world.all_reduce, values)
    calls["mpi4py"] = functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, values)
    pattern = np.arange(len(values)) % 251
    for name, call in calls.items():
        values[:] = pattern + world.rank
        call()
        if (values != world.size * pattern + world.size * (world.size - 1) // 2).any():
            sys.exit(f"python_bench: {name} gave a wrong result")
    values[:] = 0
    return race(calls)


def ddp() -> dict[str, float]:
    """A step on 32 MiB of weights and one sample, so that communication takes most of it."""

    def step(model: Any, sample: torch.Tensor) -> None:
        model.zero_grad(set_to_none=False)
        model(sample).sum().backward()

    calls: dict[str, Call] = {}
    gradients = []
    for name, group in groups.items():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
        model = torch.nn.parallel.DistributedDataParallel(
            layers, process_group=group, gradient_as_bucket_view=True
        )
        calls[name] = functools.partial(step, model, torch.full((1, 1024), 1.0 + world.rank))
        calls[name]()
        gradients.append(layers[0].weight.grad.clone())
    torch.testing.assert_close(*gradients)
    return race(calls)


def overhead() -> dict[str, float]:
    """A whole call on a communicator of one rank, which bounds what the package adds to any."""
    alone = world.split(world.rank)
    assert alone is not None
    arrays = {"NumPy": np.zeros(16, "float32"), "PyTorch": torch.zeros(16)}
    return race({name: functools.partial(alone.all_reduce, it) for name, it in arrays.items()})


results = {size: allreduce(int(size)) for size in sys.argv[3:]}
results |= {"ddp": ddp(), "overhead": overhead()}
if world.rank == 0:
    print(json.dumps(results))
dist.destroy_process_group()
