"""PyTorch's handles on calls, and the thread that completes their futures."""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count, takewhile
from typing import Any

import torch
import torch.distributed as dist

from ..errors import Error, StalledError
from ..raw import RawCommunicator
from ..request import Request

Step = Callable[[], object]

_numbers = count()
_this_thread = threading.local()
_completers: weakref.WeakSet[Completer] = weakref.WeakSet()


def seconds(timeout: timedelta | float | None) -> float | None:
    """PyTorch passes zero or less where no limit was given."""
    limit = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or 0.0
    return limit if limit > 0 else None


class Work(dist.Work):  # type: ignore[misc]
    """A call that has ended. Its subclasses are the calls that may not have."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class HostWork(Work):
    """Requests on host memory, and the steps that then put their results into the tensors.

    `limit` bounds a wait that gives no limit of its own. `unfinished` is the group's list of
    collectives that have steps left, so that results are written in the order of the calls.
    """

    def __init__(
        self,
        tensors: list[torch.Tensor],
        requests: Sequence[Request],
        steps: list[Step],
        completer: Completer | None,
        limit: float | None,
        unfinished: Sequence[HostWork] = (),
    ) -> None:
        super().__init__(tensors)
        self._number = next(_numbers)
        self._unfinished = unfinished
        self._requests = requests
        self._steps = steps
        self._completer = completer
        self._limit = limit
        self._lock = threading.RLock()
        self._error: Exception | None = None
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait_for_requests(seconds(timeout) or self._limit)
        for earlier in takewhile(lambda it: it._number < self._number, self._unfinished[:]):
            earlier.finish()
        self._run_steps()
        if self._error is not None:
            raise self._error
        return True

    def finish(self) -> None:
        """Waits, but leaves a failure for `wait` to raise."""
        with contextlib.suppress(Error):
            self._wait_for_requests(self._limit)
            self._run_steps()

    def _wait_for_requests(self, limit: float | None) -> None:
        start = time.monotonic()
        for request in self._requests:
            try:
                request.wait(limit and max(0.0, start + limit - time.monotonic()))
            except TimeoutError:
                raise StalledError(f"the timeout of {limit} s has passed in a wait") from None

    def _run_steps(self) -> None:
        with self._lock:
            try:
                while self._steps and self._error is None:
                    self._steps[0]()
                    del self._steps[0]
            except Exception as error:  # noqa: BLE001 - every wait raises it
                self._error = error

    def is_completed(self) -> bool:
        with contextlib.suppress(Exception):
            return all(request.test() for request in self._requests) and self.wait()
        return True

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:  # noqa: BLE001
            return error
        return None

    def source_rank(self) -> int:
        source = self._requests[0].source
        if source is None:
            raise RuntimeError("only a receive that has ended has a source; wait for it first")
        return source

    _source_rank = source_rank

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            promise = torch.futures.Future()
            # C++ takes a future's exception for its value, but sees one that a callback raises.
            self._future = promise.then(lambda ended: ended.value())

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:  # noqa: BLE001 - the future carries it
                promise.set_exception(error)
            else:
                promise.set_result(self._tensors)

        if self._completer is None and not self.is_completed():
            # Messages end in any order, so each needs its own thread.
            Completer.run_alone(complete)
        elif self._completer is None or hasattr(_this_thread, "completes") or self.is_completed():
            # A future's callback may wait for this one, and would block the thread that it needs.
            complete()
        else:
            self._completer.submit(complete)
        return self._future


class GpuWork(Work):
    """A call on `stream`. Waiting for it makes the current stream wait, as with NCCL."""

    def __init__(self, tensors: list[torch.Tensor], stream: Any, raw: RawCommunicator) -> None:
        super().__init__(tensors)
        self._stream = stream
        self._event = stream.record_event()
        self._raw = raw

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        limit, start = seconds(timeout), time.monotonic()
        while limit is not None and not self._event.query():
            if time.monotonic() > start + limit:
                raise StalledError(f"the timeout of {limit} s has passed in a wait")
            time.sleep(0.001)
        self._raw.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def exception(self) -> BaseException | None:
        try:
            self._raw.check()
        except RuntimeError as error:
            return error
        return None

    def get_future(self) -> Any:
        # A future with a device makes its users' streams wait for the stream that completed it.
        future = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._tensors)
        return future


class Completer:
    """A thread that completes futures in order. DDP waits for those without calling `wait`."""

    def __init__(self) -> None:
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @classmethod
    def run_alone(cls, step: Step) -> None:
        """Runs a step on a thread of its own."""
        completer = cls()
        completer.submit(step)
        completer.stop()

    def submit(self, step: Step) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="rcx futures", daemon=True)
                self._thread.start()
                _completers.add(self)
        self._steps.put(step)

    def stop(self) -> None:
        self._steps.put(None)

    def _run(self) -> None:
        _this_thread.completes = True
        while step := self._steps.get():
            step()
            del step


@atexit.register
def _join_completers() -> None:
    """A thread that is inside PyTorch when the interpreter shuts down aborts the process. One that
    still waits for a peer does no harm, so the wait is short."""
    deadline = time.monotonic() + 1
    for completer in list(_completers):
        completer.stop()
        if completer._thread is not None:
            completer._thread.join(max(0.0, deadline - time.monotonic()))
