"""One rank of a PyTorch group: its communicator, and where and when each call runs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .. import raw
from ..arrays import tensor_type
from ..errors import Error, LostPeerError, StalledError
from ..library import native
from ..request import Request
from . import ddp
from .batch import Batch, is_plain
from .reductions import library_op
from .work import Completer, GpuWork, HostWork, Step, Work, seconds

_ID_KEY = "rcx/id"
# PyTorch's tags are not negative, so no program's message has this one.
_MONITOR_TAG = -1

_is_profiling = torch.autograd._profiler_enabled


def _join(store: Any, rank: int, size: int, timeout: timedelta) -> raw.RawCommunicator:
    if rank == 0:
        store.set(_ID_KEY, raw.unique_id())
    try:
        store.wait([_ID_KEY], timeout)
        communicator = raw.RawCommunicator.join(store.get(_ID_KEY), rank, size, seconds(timeout))
    finally:
        # A later group may get the same store, and must not find this ID there.
        if rank == 0:
            with contextlib.suppress(RuntimeError):
                store.delete_key(_ID_KEY)
    communicator.barrier(False)
    return communicator


class Group:
    """Under the name "gloo", tensors on a GPU pass through host memory. So, as in Gloo, ranks may
    share a GPU or use several."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, name: str) -> None:
        ddp.adapt()
        self.raw = _join(store, rank, size, timeout)
        self.calls = 0
        self._name = name
        self._stages_gpus = name == "gloo"
        self._completer = Completer()
        # The started collectives that have steps left.
        self._unfinished: list[HostWork] = []
        self._side_stream: Any = None

    def __del__(self) -> None:
        if hasattr(self, "_completer"):
            self._completer.stop()

    def run(
        self,
        title: str,
        options: Any,
        inputs: list[Tensor],
        result: list[Tensor],
        body: Callable[..., None],
        *args: Any,
    ) -> Work:
        """Runs `body(batch, *args)` on the inputs' device, or starts it if the options say so."""
        self.calls += 1
        limit, is_async = seconds(options.timeout), options.asyncOp
        if inputs[0].is_cuda and not self._stages_gpus:
            return self._run_on_gpu(result, inputs[0].device, is_async, body, args)
        is_queued = is_async or limit is not None
        if self._unfinished and not is_queued:
            self._finish_earlier()
        batch = Batch(self.raw, is_queued, None, 0)
        self._fill(batch, title, inputs, lambda: body(batch, *args))
        if batch.requests:
            return self._track(batch, result, limit, is_async)
        for step in batch.steps:
            step()
        return Work(result)

    def all_reduce_at_once(self, tensor: Tensor, options: Any) -> bool:
        """Runs the commonest call without a batch. Returns false if this is another."""
        if getattr(options, "asyncOp", True) or not tensor.is_cpu or tensor.is_sparse:
            return False
        op = library_op(options.reduceOp, tensor)
        if op is None or not is_plain(tensor):
            return False
        if seconds(options.timeout) is not None or _is_profiling():
            return False
        self.calls += 1
        if self._unfinished:
            self._finish_earlier()
        address, (_, code, width, _) = tensor.data_ptr(), tensor_type(tensor)
        count = tensor.numel() * width
        native.call(self.raw.host, raw.ALL_REDUCE, code, op, address, address, count, 0, 0, False)
        return True

    def barrier(self, options: Any) -> Work:
        """Ends once every rank has called it, and this rank's earlier collectives have ended."""
        self.calls += 1
        if self.raw.gpu is not None:
            torch.cuda.current_stream(self.raw.gpu).synchronize()
            if self._side_stream is not None:
                self._side_stream.synchronize()
            self.raw.check()
        limit, is_async = seconds(options.timeout), options.asyncOp
        batch, is_queued = Batch(self.raw, is_async, None, 0), is_async or limit is not None
        self._fill(batch, "barrier", [], lambda: batch.requests.append(self.raw.barrier(is_queued)))
        batch.steps += [work.wait for work in self._unfinished]
        return self._track(batch, [], limit, is_async)

    def message(
        self, title: str, operation: int, tensors: list[Tensor], peer: int, tag: int
    ) -> Work:
        """Tags and receives from any rank need the host, so a GPU's tensor passes through it."""
        if len(tensors) != 1:
            raise ValueError(f"a message is one tensor, not {len(tensors)}")
        batch = Batch(self.raw, True, None, 0)
        buffer = batch.input(tensors[0]) if operation == raw.SEND else batch.output(tensors[0])
        self._fill(batch, title, tensors, lambda: batch.post(operation, buffer, peer, tag))
        # The library times only a wait for a rank that it can name.
        limit = self.raw.timeout if peer == raw.ANY_SOURCE else None
        return HostWork(tensors, batch.requests, batch.steps, None, limit)

    def monitored_barrier(self, limit: float | None) -> None:
        """Rank 0 hears from every rank, and names all that have not come within the limit."""

        def post(operation: int, peer: int) -> Request:
            host = self.raw.host
            return Request(native.post(host, operation, raw.BYTE, 0, 0, peer, _MONITOR_TAG, True))

        if self.raw.rank != 0:
            for request in post(raw.SEND, 0), post(raw.RECEIVE, 0):
                request.wait()
            return
        peers, start, absent = range(1, self.raw.size), time.monotonic(), []
        for peer, request in [(peer, post(raw.RECEIVE, peer)) for peer in peers]:
            try:
                request.wait(limit and max(0.0, start + limit - time.monotonic()))
            except TimeoutError:
                absent.append(peer)
        if absent:
            self.raw.abort()
            raise StalledError(f"ranks {absent} did not reach the barrier within {limit} s")
        for request in [post(raw.SEND, peer) for peer in peers]:
            request.wait()

    def close(self) -> None:
        with contextlib.suppress(Error):
            for work in self._unfinished:
                work.wait()
        self._completer.stop()
        # Every call on the host has raised its own failure. One on a GPU may not have.
        reported = (LostPeerError, StalledError) if self.raw.gpu is None else ()
        with contextlib.suppress(*reported):
            self.raw.close()

    def _finish_earlier(self) -> None:
        """A blocking call follows the started ones, and may read what they write."""
        for work in self._unfinished[:]:
            work.finish()
        self._drop_finished()

    def _drop_finished(self) -> None:
        while self._unfinished and self._unfinished[0].is_completed():
            del self._unfinished[:1]

    def _fill(self, batch: Batch, title: str, inputs: list[Tensor], make_calls: Step) -> None:
        """Makes the calls. PyTorch's profiler shows them until they end, not until the wait."""
        if not _is_profiling():
            make_calls()
            return
        record = torch.autograd._record_function_with_args_enter(f"{self._name}:{title}", *inputs)
        make_calls()
        promise = torch.futures.Future()
        ended = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, promise)

        def watch() -> None:
            with contextlib.suppress(Error):
                batch.synchronize()
            promise.set_result(None)

        Completer.run_alone(watch)
        batch.steps.append(ended.wait)

    def _track(
        self, batch: Batch, result: list[Tensor], limit: float | None, is_async: bool
    ) -> Work:
        work = HostWork(
            result, batch.requests, batch.steps, self._completer, limit, self._unfinished
        )
        if not is_async:
            try:
                work.wait()
            except BaseException:
                # The caller cannot wait again, so the call must not go on.
                self.raw.abort()
                raise
        self._drop_finished()
        if is_async and batch.steps:
            self._unfinished.append(work)
        return work

    def _run_on_gpu(
        self,
        result: list[Tensor],
        device: torch.device,
        is_async: bool,
        body: Callable[..., None],
        args: tuple[Any, ...],
    ) -> Work:
        self.raw.on_gpu(device.index)
        stream = current = torch.cuda.current_stream(device)
        if is_async:
            if self._side_stream is None:
                self._side_stream = torch.cuda.Stream(device)
            stream = self._side_stream
            stream.wait_stream(current)
        with torch.cuda.stream(stream):
            batch = Batch(self.raw, False, device.index, stream.cuda_stream)
            body(batch, *args)
            for step in batch.steps:
                step()
        if is_async:
            # The allocator must not hand out their memory while the other stream uses it.
            for tensor in batch.used:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        return GpuWork(result, stream, self.raw)
