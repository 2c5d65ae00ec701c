"""A silent Gloo job in which one rank, the victim, misbehaves: gloo_trouble.py MODE VICTIM STEP

The modes checkpoint, evaluate and uneven are healthy, and the job then ends by itself.
"""

import atexit
import os
import signal
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist

SECONDS = 4


class Batches:
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> None:
        time.sleep(1000)


def sleep() -> None:
    time.sleep(1000)


def poll() -> None:
    while not os.path.exists("never"):
        time.sleep(0.5)


def lock() -> None:
    threading.Event().wait()


def loader() -> None:
    next(iter(torch.utils.data.DataLoader(Batches(), num_workers=1)))


def stop() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def fail() -> None:
    atexit.register(time.sleep, 1.5)
    raise ValueError("bad batch")


def fail_and_linger() -> None:
    atexit.register(time.sleep, 1000)
    raise ValueError("bad batch")


def checkpoint() -> None:
    end, piece = time.monotonic() + SECONDS, bytes(1 << 16)
    with tempfile.TemporaryFile(buffering=0) as file:
        while time.monotonic() < end:
            file.write(piece)
            time.sleep(0.02)


def evaluate() -> None:
    end, model, batch = time.monotonic() + SECONDS, torch.nn.Linear(512, 512), torch.ones(64, 512)
    while time.monotonic() < end:
        model(batch)


def uneven() -> None:
    time.sleep(0.1)


def main() -> None:
    mode, victim, chosen_step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo")
    try:
        for step in range(10 * SECONDS):
            if dist.get_rank() == victim and (step == chosen_step or mode == "uneven"):
                globals()[mode]()
            dist.all_reduce(torch.ones(10))
    finally:
        dist.destroy_process_group()


main()
