"""Steps on PyTorch's own NCCL, eager or in a CUDA graph, in which rank 1 goes wrong.

Without --runtime, rcx sees only what its profiler plug-in records.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist

# About 20 ms at 2 GHz.
CYCLES = 40_000_000
SECONDS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "graph"])
    parser.add_argument("fault", choices=["none", "absent", "gpu", "mismatch", "slow", "uneven"])
    chosen = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    fault = chosen.fault if dist.get_rank() == 1 else "none"
    gradient = torch.zeros(4096, device=device)
    is_over = torch.zeros(1, device=device)
    dist.all_reduce(gradient)
    if chosen.fault == "uneven":
        # These grouped broadcasts, with few calls after them, hang the destruction of the
        # communicator in NCCL 2.29.2 to 2.30.7 if a plug-in asks for kernel events.
        parts = [torch.zeros(100 + rank, device=device) for rank in range(dist.get_world_size())]
        dist.all_gather(parts, parts[dist.get_rank()].clone())
        dist.all_reduce(gradient)
        dist.destroy_process_group()
        print("destroyed")
        return

    def work() -> None:
        torch.cuda._sleep(CYCLES * (13 if fault == "slow" else 10) // 10)
        dist.all_reduce(gradient[:4094] if fault == "mismatch" else gradient)

    graph = torch.cuda.CUDAGraph()
    if chosen.mode == "graph":
        with torch.cuda.graph(graph):
            work()
    step = graph.replay if chosen.mode == "graph" else work

    start, steps = time.monotonic(), 0
    while not is_over.item():
        for _ in range(10):
            step()
        steps += 10
        if fault == "absent":
            signal.pause()
        if fault == "gpu":
            torch.cuda._sleep(CYCLES * 3000)
        # This does not wait for the GPU, so the next call is made even if that hangs.
        is_over.fill_(float(time.monotonic() - start > SECONDS))
        dist.all_reduce(is_over)
    if dist.get_rank() == 0:
        print(f"{(time.monotonic() - start) / steps * 1e6:.1f} us a step")
    # A communicator cannot end while a graph holds its calls.
    graph.reset()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
