"""What `launch_rank sum` does, for torchrun and Gloo."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
total = torch.tensor([rank])
dist.all_reduce(total)
if total.item() != size * (size - 1) // 2:
    raise SystemExit("the sum is wrong")
os.write(1, f"rank {rank} pid {os.getpid()}\n".encode())
dist.destroy_process_group()
