"""Orders a call on a GPU after the work that made its arrays, and keeps them until it has run.

An array library does both by itself only for its own current stream. This uses the driver's
events, which work for every library's streams.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

from .errors import Error
from .library import in_use

_HIP_LIBRARIES = "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"
_HIP_NAMES = {
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuEventDestroy_v2": "hipEventDestroy",
    "cuEventQuery": "hipEventQuery",
    # It ignores the flags, which are always 0.
    "cuEventRecordWithFlags": "hipEventRecord",
    "cuStreamGetCaptureInfo_v2": "hipStreamGetCaptureInfo_v2",
    "cuStreamWaitEvent": "hipStreamWaitEvent",
}
# Both drivers use these numbers.
_NO_TIMING = 2
_NOT_READY = 600


class _Driver:
    """CUDA or HIP, whichever the program's arrays have loaded."""

    def __init__(self) -> None:
        self._is_hip = False
        for name in _HIP_LIBRARIES:
            with contextlib.suppress(OSError):
                self._library, self._is_hip = ctypes.CDLL(name, os.RTLD_NOLOAD), True
                break
        else:
            self._library = ctypes.CDLL("libcuda.so.1")
        self._contexts: dict[int, c_void_p] = {}
        # For each GPU and stream, the events of its calls in order, and those calls' memory.
        self.held: dict[tuple[int, int], deque[tuple[c_void_p, object]]] = {}
        self.lock = threading.RLock()
        in_use.add(self)

    def status(self, name: str, *arguments: object) -> int:
        if not self._is_hip:
            return int(getattr(self._library, name)(*arguments))
        status = int(getattr(self._library, _HIP_NAMES.get(name, name))(*arguments))
        if status:
            # PyTorch would take HIP's last error for its own.
            self._library.hipGetLastError()
        return status

    def call(self, name: str, *arguments: object) -> None:
        if status := self.status(name, *arguments):
            raise Error(f"the GPU driver's {name} failed with error {status}")

    @contextlib.contextmanager
    def on(self, gpu: int) -> Iterator[None]:
        before: c_int | c_void_p
        if self._is_hip:
            before, select = c_int(), "hipSetDevice"
            self.call("hipGetDevice", byref(before))
            self.call(select, gpu)
        else:
            before, select = c_void_p(), "cuCtxSetCurrent"
            if gpu not in self._contexts:
                context = c_void_p()
                self.call("cuDevicePrimaryCtxRetain", byref(context), gpu)
                self._contexts[gpu] = context
            self.call("cuCtxGetCurrent", byref(before))
            self.call(select, self._contexts[gpu])
        try:
            yield
        finally:
            self.call(select, before)

    def is_capturing(self, stream: int) -> bool:
        state, id = c_int(), ctypes.c_uint64()
        arguments = c_void_p(stream), byref(state), byref(id), None, None, None
        return not self.status("cuStreamGetCaptureInfo_v2", *arguments) and bool(state.value)

    def record(self, stream: int) -> c_void_p:
        event = c_void_p()
        self.call("cuEventCreate", byref(event), _NO_TIMING)
        self.call("cuEventRecordWithFlags", event, c_void_p(stream), 0)
        return event


_driver = functools.cache(_Driver)


def wait_for(gpu: int, stream: int, producer: int) -> None:
    """Makes `stream` wait for what is on `producer` now."""
    driver = _driver()
    with driver.on(gpu):
        # A graph cannot wait for work outside it.
        if driver.is_capturing(producer) or not driver.is_capturing(stream):
            event = driver.record(producer)
            driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            driver.call("cuEventDestroy_v2", event)


def hold(gpu: int, stream: int, memory: object) -> bool:
    """Keeps `memory` until what is on `stream` now has run, or returns False during a capture."""
    driver = _driver()
    with driver.on(gpu), driver.lock:
        if driver.is_capturing(stream):
            return False
        driver.held.setdefault((gpu, stream), deque()).append((driver.record(stream), memory))
        release()
    return True


def release() -> None:
    """Lets go of the memory of calls that have run."""
    if not _driver.cache_info().currsize:
        return
    driver = _driver()
    with driver.lock:
        for place, calls in list(driver.held.items()):
            while calls and driver.status("cuEventQuery", calls[0][0]) != _NOT_READY:
                driver.status("cuEventDestroy_v2", calls.popleft()[0])
            if not calls:
                driver.held.pop(place, None)
