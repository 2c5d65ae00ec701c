"""Parallel training must give the weights that one process gets from the whole batches."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

# An odd width, so that shards are uneven.
WIDTH, BATCH, STEPS = 771, 64, 12


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(4)
    ]
    return nn.Sequential(*layers).cuda()


def weights(model: nn.Module) -> torch.Tensor:
    whole = [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]
    return torch.cat([it.detach().flatten() for it in whole])


def train(model: nn.Module, rank: int, size: int) -> torch.Tensor:
    torch.manual_seed(1)
    samples = TensorDataset(*torch.randn(2, STEPS * BATCH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    # Its worker is a fork of a process that has communicators.
    for inputs, targets in DataLoader(samples, BATCH, num_workers=1):
        optimizer.zero_grad()
        nn.functional.mse_loss(
            model(inputs[rank::size].cuda()), targets[rank::size].cuda()
        ).backward()
        optimizer.step()
    return weights(model)


def matches_one_process(parallel: Callable[[nn.Sequential], nn.Module]) -> None:
    expected = train(new_model(), 0, 1)
    found = train(parallel(new_model()), dist.get_rank(), dist.get_world_size())
    # Sums in another order differ in their last bits, and a lost share by a good part of the way.
    way = (expected - weights(new_model())).norm().item()
    error = (found - expected).norm().item() / way
    if dist.get_rank() == 0:
        print(f"the weights differ by {error:.1e} of the way that they have moved")
    assert error < 1e-4, error


def sharded(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    return model


def ddp() -> None:
    matches_one_process(lambda model: DistributedDataParallel(model, bucket_cap_mb=2))


def fsdp2() -> None:
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    matches_one_process(lambda model: sharded(model, mesh))


def hsdp() -> None:
    shape = (2, dist.get_world_size() // 2)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicas", "shards"))
    matches_one_process(lambda model: sharded(model, mesh))


CASES = [ddp, fsdp2, hsdp]
