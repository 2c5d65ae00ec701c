"""Data-parallel training as it is written for torchrun. Nothing here knows about rcx.

rcx run -n 4 examples/pytorch/train.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(steps: int, device: torch.device) -> torch.nn.Module:
    """Fits a line to points of which each rank draws its own."""
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    slope = torch.tensor([[1.0], [-2.0], [3.0], [0.5]], device=device)
    for step in range(1, steps + 1):
        inputs = torch.randn(32, 4, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ slope)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step in (1, steps):
            print(f"step {step}: loss {loss.item():.4f}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a line on all ranks together.")
    parser.add_argument("--steps", type=int, default=100)
    steps: int = parser.parse_args().steps

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model = train(steps, device)
    own = torch.cat([weights.detach().flatten() for weights in model.parameters()])
    everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, own)
    if not all(torch.equal(own, other) for other in everyones):
        raise SystemExit("the ranks' weights differ")
    if dist.get_rank() == 0:
        print(f"weights are identical on {len(everyones)} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
