"""Times DDP steps of a transformer whenever rank 0 reads a line. compare_torch.py starts it."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Few and wide layers, so that the GPU sets the pace and not Python.
LAYERS, WIDTH, SEQUENCE, SEQUENCES, STEPS = 3, 2048, 512, 16, 10


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    on_cpu = dist.new_group(backend="gloo")
    is_first = dist.get_rank() == 0

    def has_turn() -> bool:
        """Waits without using the GPU, which another job has meanwhile."""
        answer = [is_first and sys.stdin.readline() != ""]
        dist.broadcast_object_list(answer, group=on_cpu)
        return answer[0]

    torch.manual_seed(dist.get_rank())
    layer = nn.TransformerEncoderLayer(
        WIDTH, 16, 4 * WIDTH, dropout=0, batch_first=True, device=device
    )
    encoder = nn.TransformerEncoder(layer, LAYERS)
    inputs, targets = torch.randn(2, SEQUENCES, SEQUENCE, WIDTH, device=device)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)

    def step(model: nn.Module, sequences: int = SEQUENCES) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(inputs[:sequences]), targets[:sequences])
        loss.backward()
        optimizer.step()

    # Loads the kernels while the other jobs do the same.
    step(encoder, 1)
    model = None
    while has_turn():
        model = model or DistributedDataParallel(encoder, gradient_as_bucket_view=True)
        for _ in range(2):
            step(model)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step(model)
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / STEPS

        sums = [None] * dist.get_world_size()
        own = sum(it.double().sum().item() for it in encoder.parameters())
        dist.all_gather_object(sums, own, group=on_cpu)
        if any(it != own for it in sums):
            raise SystemExit("the ranks' weights differ")
        torch.cuda.empty_cache()
        if is_first:
            print(f"milliseconds {seconds * 1000}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
