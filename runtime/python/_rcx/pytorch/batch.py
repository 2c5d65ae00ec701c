"""The library calls that make up one PyTorch call, with the copies that its tensors need."""

from __future__ import annotations

import torch

from .. import raw
from ..arrays import tensor_type
from ..library import native
from ..request import Request
from .work import Step


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether a dense tensor's values lie in its memory, in order. A subclass may only wrap
    other tensors."""
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def put(target: torch.Tensor, source: torch.Tensor) -> None:
    """Writes a result as the library does: unseen by autograd, from any thread."""
    with torch.inference_mode(target.is_inference()):
        target.data.copy_(source.view(target.shape))


class Batch:
    """Runs or starts calls in order. `steps` must run once all of `requests` have ended.

    With a `gpu` the calls go on `stream`. Without one, tensors on a GPU pass through host memory.
    """

    def __init__(
        self, communicator: raw.RawCommunicator, is_async: bool, gpu: int | None, stream: int
    ) -> None:
        self.rank, self.size = communicator.rank, communicator.size
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.requests: list[Request] = []
        self.steps: list[Step] = []
        # The caller's tensors that the calls use.
        self.used: list[torch.Tensor] = []
        self._handle = communicator.host if gpu is None else communicator.on_gpu(gpu)
        self._is_async = is_async
        self._stream = stream

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor if the library can use its memory, and else a copy."""
        if tensor.layout != torch.strided:
            raise ValueError(f"this call takes dense tensors, not {tensor.layout}; use to_dense()")
        self.used.append(tensor)
        if tensor.device == self.device and is_plain(tensor):
            return tensor
        return self.empty(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def output(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `input`, and a copy is written back at the end."""
        buffer = self.input(tensor)
        if buffer is not tensor:
            self.put_later(tensor, buffer)
        return buffer

    def flat(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Returns a copy of the tensors, one after another."""
        return torch.cat([self.input(tensor).detach().view(-1) for tensor in tensors])

    def flat_output(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Returns a buffer whose parts are written to the tensors at the end."""
        counts = [tensor.numel() for tensor in tensors]
        buffer = self.empty(sum(counts), tensors[0].dtype)
        for tensor, part in zip(tensors, buffer.split(counts)):
            self.put_later(tensor, part)
        return buffer

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def put_later(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self.used.append(target)
        self.steps.append(lambda: put(target, source))

    def call(
        self,
        operation: int,
        source: torch.Tensor,
        target: torch.Tensor,
        count: int,
        op: int = raw.SUM,
        root: int = 0,
    ) -> None:
        """Both tensors come from this batch's methods. `count` is the elements in one block."""
        if source is not target and self._overlap(operation, source, target):
            source = source.detach().clone()
        _, code, width, _ = tensor_type(source)
        request = native.call(
            self._handle,
            operation,
            code,
            op,
            source.data_ptr(),
            target.data_ptr(),
            count * width,
            root,
            self._stream,
            self._is_async,
        )
        if request is not None:
            self.requests.append(Request(request, _memory(source, target)))

    def post(self, operation: int, buffer: torch.Tensor, peer: int, tag: int) -> None:
        """Starts a message. As in Gloo, its two ends agree only on bytes."""
        address, size = buffer.data_ptr(), buffer.nbytes
        request = native.post(self._handle, operation, raw.BYTE, address, size, peer, tag, True)
        self.requests.append(Request(request, _memory(buffer)))

    def synchronize(self) -> None:
        """Waits for the calls so far, so that their results can be read."""
        for request in self.requests:
            request.wait()

    def _overlap(self, operation: int, source: torch.Tensor, target: torch.Tensor) -> bool:
        """Returns whether the buffers overlap in a way that the library refuses."""
        offset = source.data_ptr() - target.data_ptr()
        in_place = 0
        if operation in (raw.ALL_GATHER, raw.GATHER):
            in_place = self.rank * source.nbytes
        elif operation in (raw.REDUCE_SCATTER, raw.SCATTER):
            in_place = -self.rank * target.nbytes
        return bool(offset != in_place and -source.nbytes < offset < target.nbytes)


def _memory(*tensors: torch.Tensor) -> list[object]:
    """A tensor may be given other memory while its call runs, so a request holds the storage."""
    return [tensor.untyped_storage() for tensor in tensors]
