"""The handle on a call that runs in the background."""

from __future__ import annotations

import contextlib

from .errors import Error
from .library import in_use, microseconds, native

_sweep_at = 0


class Request:
    """A call that may still be running. Leave its arrays alone until it has ended.

    For a call on a GPU it tells only that the call is on its stream: work that uses the arrays must
    follow that stream. Dropping a request or an array does not disturb its call.
    """

    __slots__ = ("_arrays", "_handle")

    def __init__(self, handle: object = None, arrays: object = None) -> None:
        self._handle = handle
        self._arrays = arrays
        if handle is not None:
            if len(in_use) >= _sweep_at:
                sweep()
            in_use.add(self)

    def test(self) -> bool:
        """Returns whether the call has ended, or raises its error. It does not wait."""
        return self._ends_within(0)

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the call has ended, and raises its error if it has failed.

        After `timeout` seconds it raises TimeoutError. That, or a KeyboardInterrupt, ends only
        the wait: the call goes on.
        """
        if not self._ends_within(-1 if timeout is None else microseconds(timeout)):
            raise TimeoutError(f"the call has not ended within {timeout} s, and goes on")

    @property
    def source(self) -> int | None:
        """The rank from which a receive in host memory got its message, once it has ended."""
        source: int | None = None if self._handle is None else native.received(self._handle)
        return source

    def _ends_within(self, limit: int) -> bool:
        if self._handle is None:
            return True
        if not native.wait(self._handle, limit):
            return False
        self._release()
        return bool(native.test(self._handle))

    def _release(self) -> None:
        in_use.discard(self)
        self._arrays = None


# What a blocking call returns.
ENDED = Request()


def sweep() -> None:
    """Frees the arrays of requests that have ended without a wait."""
    global _sweep_at
    for request in in_use.copy():
        # A forked child cannot wait for its parent's requests.
        with contextlib.suppress(Error):
            if isinstance(request, Request) and native.wait(request._handle, 0):
                request._release()
    _sweep_at = 2 * len(in_use) + 2
