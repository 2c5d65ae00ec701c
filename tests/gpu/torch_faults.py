"""Jobs in which rank 1 goes wrong."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_calls import data, place, same, total


def straggler() -> None:
    model = DistributedDataParallel(torch.nn.Linear(100, 10).cuda())
    for step in range(5):
        if step == 3 and dist.get_rank() == 1:
            signal.pause()
        model(torch.ones(1, 100, device="cuda")).sum().backward()
        torch.cuda.synchronize()


def mismatch() -> None:
    dist.barrier()
    dist.all_reduce(torch.ones(4094 if dist.get_rank() == 1 else 4096, device="cuda"))
    torch.cuda.synchronize()


def killed() -> None:
    """Rank 1 dies before an allreduce. Rank 0 outlives SIGTERM, as trainers do, and must not step."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    weights, gradient = torch.zeros(4096, device="cuda"), torch.ones(4096, device="cuda")
    dist.all_reduce(gradient)
    weights += gradient
    torch.cuda.synchronize()
    if dist.get_rank() == 1:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(gradient)
    weights += gradient
    stepped = torch.cuda.current_stream().record_event()
    time.sleep(0.8)
    print("the step ran" if stepped.query() else "the stream is held", flush=True)
    signal.pause()


def abort() -> None:
    """An abort frees the GPU from a call that rank 1 never makes, and other groups go on."""
    rank, size = place()
    group, tensor = dist.new_group(), data(rank, 70_001)
    on_cpu = dist.new_group(backend="gloo")
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    if rank != 1:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        time.sleep(0.5)
        assert not work.is_completed()
    dist.barrier(on_cpu)
    start = time.monotonic()
    dist.distributed_c10d._abort_process_group(group)
    torch.cuda.synchronize()
    assert time.monotonic() - start < 2

    tensor = data(rank, 70_001)
    dist.all_reduce(tensor)
    same(tensor, total(range(size), 70_001))


CASES = [straggler, mismatch, killed, abort]
