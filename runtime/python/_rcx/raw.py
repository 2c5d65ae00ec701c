"""A communicator that takes addresses. The array API and the PyTorch back end are built on it.

It starts on the host alone. Its first collective on a GPU makes a second communicator of the same
ranks there, so a program may select its GPU at any time before that.
"""

from __future__ import annotations

import array
import os
import weakref
from collections.abc import Sequence
from itertools import accumulate

from .library import in_use, load, microseconds, native
from .request import ENDED, Request

# The numbers in capi/src/python/calls.rs.
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, GATHER, SCATTER = range(8)
ALL_TO_ALL_V, SEND, RECEIVE, RECEIVE_AT_MOST = range(8, 12)
SUM, PROD, MAX, MIN, AVG = range(5)
ANY_SOURCE = -1
# The runtime's types, by the names that NumPy and PyTorch give them.
TYPE_CODES = {
    name: code
    for code, name in enumerate(
        [
            "int8",
            "uint8",
            "int32",
            "uint32",
            "int64",
            "uint64",
            "float16",
            "float32",
            "float64",
            "bfloat16",
            "float8_e4m3fn",
            "float8_e5m2",
            "float8_e4m3fnuz",
            "float8_e5m2fnuz",
        ]
    )
}
BYTE = TYPE_CODES["uint8"]
ID_BYTES = 128


def unique_id() -> bytes:
    """Returns an ID for `join`. It holds a secret, and this process must run until all join."""
    load()
    buffer = bytearray(ID_BYTES)
    native.unique_id(buffer)
    return bytes(buffer)


class RawCommunicator:
    def __init__(self, handle: object, timeout: float | None) -> None:
        self.host = handle
        self.rank: int = native.rank(handle)
        self.size: int = native.size(handle)
        self.timeout = timeout
        self.gpu: int | None = None
        self._handles = [handle]
        in_use.add(handle)
        self._barrier_byte = bytearray(1)
        # At exit the library closes what is left, and skips that if the program has failed.
        self._finalizer = weakref.finalize(self, _close, self._handles, os.getpid())
        self._finalizer.atexit = False

    @classmethod
    def world(cls, timeout: float | None) -> RawCommunicator:
        load()
        return cls(native.world(microseconds(timeout)), timeout)

    @classmethod
    def join(cls, id: bytes, rank: int, size: int, timeout: float | None) -> RawCommunicator:
        if memoryview(id).nbytes != ID_BYTES:
            raise ValueError(f"pass the {ID_BYTES} bytes that rcx.unique_id() returned on one rank")
        if not 0 <= rank < size < 2**31:
            raise ValueError(f"there is no rank {rank} of {size}; ranks are numbered from 0")
        load()
        return cls(native.join(id, rank, size, -1, microseconds(timeout)), timeout)

    def on_gpu(self, gpu: int) -> object:
        """Returns the handle for calls on a GPU. The first call is a collective."""
        if self.gpu is None:
            id = bytearray(unique_id() if self.rank == 0 else ID_BYTES)
            address = native.address(id)
            native.call(self.host, BROADCAST, BYTE, SUM, address, address, ID_BYTES, 0, 0, False)
            handle = native.join(id, self.rank, self.size, gpu, microseconds(self.timeout))
            in_use.add(handle)
            self._handles.append(handle)
            self.gpu = gpu
        elif gpu != self.gpu:
            raise ValueError(
                f"the array is on GPU {gpu}, but this rank of the communicator uses GPU "
                f"{self.gpu}; move the array there, or make a communicator for each GPU"
            )
        return self._handles[1]

    def barrier(self, is_async: bool) -> Request:
        byte = native.address(self._barrier_byte)
        handle = native.call(self.host, ALL_REDUCE, BYTE, MAX, byte, byte, 1, 0, 0, is_async)
        return Request(handle, self) if is_async else ENDED

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        for handle in self._handles:
            native.set_timeout(handle, microseconds(seconds))

    def check(self) -> None:
        for handle in self._handles:
            native.check(handle)

    def abort(self) -> None:
        for handle in self._handles:
            native.abort(handle)

    def close(self) -> None:
        self._finalizer()


def _close(handles: list[object], owner: int) -> None:
    if os.getpid() == owner:
        try:
            for handle in reversed(handles):
                native.close(handle)
        finally:
            for handle in handles:
                native.abort(handle)
                in_use.discard(handle)


def pieces(send_counts: Sequence[int], receive_counts: Sequence[int]) -> array.array[int]:
    """Returns the table of an ALL_TO_ALL_V whose pieces follow each other in rank order."""
    sends = zip(accumulate(send_counts, initial=0), send_counts)
    receives = zip(accumulate(receive_counts, initial=0), receive_counts)
    return array.array("Q", [number for a, b in zip(sends, receives) for number in a + b])
