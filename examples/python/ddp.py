"""The same fit with PyTorch's DDP, on the back end that the argument names.

rcx run -n 4 examples/python/ddp.py rcx
rcx run -n 4 --runtime rcx examples/python/ddp.py gloo
"""

import sys

import torch
import torch.distributed as dist

dist.init_process_group(sys.argv[1])
torch.manual_seed(dist.get_rank())
inputs = torch.randn(1000, 2)
targets = inputs @ torch.tensor([[3.0], [-2.0]])

line = torch.nn.Linear(2, 1, bias=False)
model = torch.nn.parallel.DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks found {[round(it, 3) for it in line.weight[0].tolist()]}")
dist.destroy_process_group()
