"""A job as it is written for NCCL, which runs the named cases in turn. torch.sh starts it."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
import torch_calls
import torch_faults
import torch_training

CASES: dict[str, Callable[[], None]] = {
    case.__name__: case for case in torch_calls.CASES + torch_training.CASES + torch_faults.CASES
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument(
        "--lazy", action="store_true", help="make communicators at their first call"
    )
    parser.add_argument("--timeout", type=float, default=120, help="the watchdog's, in seconds")
    chosen = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # Many programs leave the first GPU unselected.
    if device.index > 0:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl",
        device_id=None if chosen.lazy else device,
        timeout=timedelta(seconds=chosen.timeout),
    )
    failures = 0
    for name in chosen.cases:
        try:
            CASES[name]()
            torch.cuda.synchronize()
        except Exception:  # noqa: BLE001 - the other cases should still run
            failures += 1
            print(f"{name} failed on rank {dist.get_rank()}: {traceback.format_exc()}")
        else:
            if dist.get_rank() == 0:
                print(f"{name} passed")
    dist.destroy_process_group()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
