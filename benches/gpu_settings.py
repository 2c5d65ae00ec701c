"""The settings at which NCCL is tried, since each comparison takes its best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """GPU blocks, and NCCL's helper threads and sockets for each connection. 0 is its default."""

    blocks: int = 0
    threads: int = 0
    sockets_per_thread: int = 0

    def environment(self) -> dict[str, str]:
        values = {
            "NCCL_MIN_CTAS": self.blocks,
            "NCCL_MAX_CTAS": self.blocks,
            "NCCL_SOCKET_NTHREADS": self.threads,
            "NCCL_NSOCKS_PERTHREAD": self.sockets_per_thread,
        }
        return {name: str(value) for name, value in values.items() if value}

    def __str__(self) -> str:
        blocks = f"{self.blocks} blocks" if self.blocks else "default"
        return blocks + (f", {self.threads}x{self.sockets_per_thread}" if self.threads else "")


ACROSS_HOSTS = [
    Setting(),
    Setting(2, 2, 1),
    Setting(4, 2, 1),
    Setting(4, 4, 1),
    Setting(8),
    Setting(8, 2, 1),
]
# With its default, NCCL has hung on a shared GPU.
THROUGH_HOST_MEMORY = [Setting(2), Setting(4), Setting(8)]
