"""The public API on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Optional

from . import raw
from .arrays import OPS, ElementType, Exported, Place, View, memory_of, stream_handle, view
from .errors import StalledError
from .library import microseconds, native
from .raw import RawCommunicator
from .request import ENDED, Request, sweep

# A NumPy, PyTorch or CuPy array, or any object with the buffer protocol or DLPack.
Array = Any
# A PyTorch or CuPy stream, or a handle. None stands for the current stream of the array's library.
Stream = Optional[Any]
Op = Literal["sum", "prod", "max", "min", "avg"]

_REDUCTIONS = frozenset({raw.ALL_REDUCE, raw.REDUCE, raw.REDUCE_SCATTER})

_world: Communicator | None = None


def world(*, gpu: int | None = None, timeout: float | None = None) -> Communicator:
    """Returns the communicator of all the job's ranks. Alone, a program is a job of one rank.

    The first call waits for the other ranks, and later ones return the same object until it is
    closed. `gpu` and `timeout` are as for `join`.
    """
    global _world
    if _world is None:
        _world = Communicator(RawCommunicator.world(timeout))
    elif timeout is not None:
        _world._raw.set_timeout(timeout)
    return _world._on(gpu)


def join(
    id: bytes, rank: int, size: int, *, gpu: int | None = None, timeout: float | None = None
) -> Communicator:
    """Waits until `size` ranks have passed the same result of `unique_id`.

    With `gpu`, that GPU is set up now instead of in the first collective on it. A wait of `timeout`
    seconds for a peer, now or in any call, fails the communicator with StalledError.
    """
    return Communicator(RawCommunicator.join(id, rank, size, timeout))._on(gpu)


class Communicator:
    """One rank's handle on a set of ranks, which all make the same collectives in the same order.

    Arrays are contiguous and are never copied. Their shapes do not matter: an array with a block
    for each rank is cut into equal parts, in rank order.

    A call on host memory blocks, unless `async_op` is true. A call on GPU memory is enqueued on
    `stream`. Each returns a Request.
    """

    def __init__(self, communicator: RawCommunicator) -> None:
        self._raw = communicator
        self._host = communicator.host
        # The memory of calls in CUDA graphs, which may be replayed at any time.
        self._captured: list[object] = []

    @property
    def rank(self) -> int:
        return self._raw.rank

    @property
    def size(self) -> int:
        return self._raw.size

    def all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Reduces the ranks' arrays into `out`, or in place. All ranks get the same bits."""
        source = view(array, out is None, stream)
        target = source if out is None else self._like(source, out, True, 1, stream)
        return self._call(raw.ALL_REDUCE, source, target, source, op, 0, async_op, stream)

    def reduce(
        self,
        array: Array,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Array | None = None,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Reduces the ranks' arrays into the root's `out`, or in place there."""
        is_root = root == self._raw.rank
        source = view(array, is_root and out is None, stream)
        target = self._like(source, out, True, 1, stream) if is_root and out is not None else source
        return self._call(raw.REDUCE, source, target, source, op, root, async_op, stream)

    def broadcast(
        self, array: Array, root: int = 0, *, async_op: bool = False, stream: Stream = None
    ) -> Request:
        """Copies the root's array into the other ranks' arrays."""
        block = view(array, root != self._raw.rank, stream)
        return self._call(raw.BROADCAST, block, block, block, None, root, async_op, stream)

    def all_gather(
        self, array: Array, out: Array, *, async_op: bool = False, stream: Stream = None
    ) -> Request:
        """Copies rank r's array into block r of every rank's `out`."""
        source = view(array, False, stream)
        target = self._like(source, out, True, self._raw.size, stream)
        return self._call(raw.ALL_GATHER, source, target, source, None, 0, async_op, stream)

    def reduce_scatter(
        self,
        array: Array,
        out: Array,
        op: Op = "sum",
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Reduces block r of the ranks' arrays into rank r's `out`."""
        target = view(out, True, stream)
        source = self._like(target, array, False, self._raw.size, stream)
        return self._call(raw.REDUCE_SCATTER, source, target, target, op, 0, async_op, stream)

    def gather(
        self,
        array: Array,
        out: Array | None = None,
        root: int = 0,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Copies rank r's array into block r of the root's `out`. The others need no `out`."""
        source = target = view(array, False, stream)
        if root == self._raw.rank:
            target = self._like(source, out, True, self._raw.size, stream)
        return self._call(raw.GATHER, source, target, source, None, root, async_op, stream)

    def scatter(
        self,
        array: Array | None,
        out: Array,
        root: int = 0,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Copies block r of the root's array into rank r's `out`. The others need no array."""
        source = target = view(out, True, stream)
        if root == self._raw.rank:
            source = self._like(target, array, False, self._raw.size, stream)
        return self._call(raw.SCATTER, source, target, target, None, root, async_op, stream)

    def all_to_all(
        self,
        array: Array,
        out: Array | None = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Copies block r of the array into this rank's block of rank r's `out`, or in place.

        For unequal blocks, give the number of elements for and from each rank.
        """
        source = view(array, out is None, stream)
        address, count, kind, place, owner = source
        if send_counts is None and recv_counts is None:
            if count % self.size:
                raise ValueError(
                    f"the array's {count} elements do not divide among {self.size} ranks; pass a "
                    "multiple of that, or send_counts and recv_counts"
                )
            target = source if out is None else self._like(source, out, True, 1, stream)
            block = address, count // self.size, kind, place, owner
            return self._call(raw.ALL_TO_ALL, source, target, block, None, 0, async_op, stream)
        target = source if out is None else self._like(source, out, True, None, stream)
        table = raw.pieces(
            self._counts("send_counts", send_counts, source),
            self._counts("recv_counts", recv_counts, target),
        )
        rows = native.address(table)
        return self._call(raw.ALL_TO_ALL_V, source, target, source, None, rows, async_op, stream)

    def send(
        self,
        array: Array,
        peer: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Sends the array to a `recv` of the same type, count and tag. It may wait for that."""
        return self._message(raw.SEND, view(array, False, stream), peer, tag, async_op, stream)

    def recv(
        self,
        array: Array,
        peer: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Request:
        """Receives the oldest message with the tag, from `peer` or else from any rank.

        The result's `source` is the sender.
        """
        return self._message(raw.RECEIVE, view(array, True, stream), peer, tag, async_op, stream)

    def barrier(self, *, async_op: bool = False) -> Request:
        """Waits until every rank has called it. It does not wait for any GPU's stream."""
        return self._raw.barrier(async_op)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Joins the ranks that pass the same colour, ordered by key and then by their ranks here.

        All ranks call it, and those without a colour get None.
        """
        if not (0 <= (color or 0) < 2**31 and -(2**31) <= key < 2**31):
            raise ValueError("pass a colour from 0 to 2**31 - 1 or None, and a key of 32 bits")
        timeout = self._raw.timeout
        handle = native.split(
            self._host, -1 if color is None else color, key, microseconds(timeout)
        )
        return None if handle is None else Communicator(RawCommunicator(handle, timeout))

    def check(self) -> None:
        """Raises the communicator's failure. A call on a GPU may fail after it has returned."""
        self._raw.check()

    def abort(self) -> None:
        """Makes running and later calls fail. Any thread may call it."""
        self._raw.abort()

    def close(self) -> None:
        """Waits for the collectives that were started, and ends the communicator.

        It raises MismatchError if the ranks' last calls differ. A normal exit does the same.
        """
        global _world
        if _world is self:
            _world = None
        self._raw.close()
        sweep()
        self._captured.clear()
        if self._raw.gpu is not None:
            from . import streams

            streams.release()

    def __enter__(self) -> Communicator:  # noqa: PYI034 - Python 3.9 has no Self
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        self.close()

    def __repr__(self) -> str:
        return f"<rcx.Communicator: rank {self.rank} of {self.size}>"

    def _on(self, gpu: int | None) -> Communicator:
        if gpu is not None:
            if not 0 <= gpu < 2**31:
                raise ValueError(f"there is no GPU {gpu}; pass its number, or None")
            self._raw.on_gpu(gpu)
        return self

    def _like(
        self, block: View, array: Array, is_written: bool, blocks: int | None, stream: Stream
    ) -> View:
        """Returns the view of a call's other array, which holds `blocks` times the first."""
        other, role = view(array, is_written, stream), "out" if is_written else "the array"
        _, count, kind, place, _ = other
        if kind != block[2]:
            raise TypeError(f"{role} holds {kind.name}; pass one of {block[2].name}, as the other")
        if (place and place[0]) != (block[3] and block[3][0]):
            raise ValueError("the two arrays are on different devices; put both on one")
        if blocks is not None and count != blocks * block[1]:
            raise ValueError(
                f"{role} has {count} elements; pass {blocks * block[1]} "
                f"({blocks} x {block[1]}, on {self.size} ranks)"
            )
        return other

    def _counts(self, name: str, counts: Sequence[int] | None, array: View) -> list[int]:
        given = [] if counts is None else [int(count) for count in counts]
        if len(given) != self.size or min(given) < 0 or sum(given) != array[1]:
            raise ValueError(
                f"{name} is {counts}; pass {self.size} counts that add up to the array's "
                f"{array[1]} elements"
            )
        return [count * array[2].width for count in given]

    def _call(
        self,
        operation: int,
        source: View,
        target: View,
        block: View,
        op: str | None,
        root: int,
        async_op: bool,
        stream: Stream,
    ) -> Request:
        _, count, kind, place, _ = block
        _, code, width, ops = kind
        if operation not in _REDUCTIONS:
            reduction: int | None = raw.SUM
        else:
            reduction = ops.get(op) if isinstance(op, str) else None
        if reduction is None:
            raise _wrong_op(op, kind)
        if place is None and stream is None:
            handle, queue = self._host, 0
        else:
            gpu, queue = _stream(place, stream)
            handle, async_op = self._raw.on_gpu(gpu), False
            others = {it[3][1] for it in (source, target) if it[3]} - {queue}
            if others or Exported in (type(source[4]), type(target[4])):
                arguments = handle, operation, code, reduction, source[0], target[0], count * width
                return self._call_on_other_stream(
                    (*arguments, root, queue, False),
                    (gpu, queue),
                    others,
                    memory_of(source, target),
                )
        request = native.call(
            handle,
            operation,
            code,
            reduction,
            source[0],
            target[0],
            count * width,
            root,
            queue,
            bool(async_op),
        )
        return ENDED if request is None else Request(request, (self, memory_of(source, target)))

    def _call_on_other_stream(
        self, arguments: tuple[object, ...], place: Place, producers: set[int], memory: object
    ) -> Request:
        """Makes a call on a stream that its arrays' libraries do not take for their current one."""
        from . import streams

        for producer in producers:
            streams.wait_for(*place, producer)
        native.call(*arguments)
        if not streams.hold(*place, memory):
            self._captured.append(memory)
        return ENDED

    def _message(
        self,
        operation: int,
        array: View,
        peer: int | None,
        tag: int,
        async_op: bool,
        stream: Stream,
    ) -> Request:
        address, count, kind, place, _ = array
        if (peer is not None or operation == raw.SEND) and peer not in range(self.size):
            raise ValueError(f"peer {peer} is no rank; use 0 to {self.size - 1}")
        if not 0 <= tag < 2**32:
            raise ValueError(f"the tag is {tag}; use 0 to 2**32 - 1")
        if place is not None or stream is not None:
            _stream(place, stream)
            if tag or peer is None:
                raise ValueError("a message on a GPU is matched by order; name the peer and no tag")
            if self._raw.gpu is None:
                raise ValueError(
                    "all ranks must set up their GPUs before a message between two of them; "
                    "pass gpu= to rcx.world(), or make a collective on the GPU first"
                )
            return self._call(operation, array, array, array, None, peer, False, stream)
        source = raw.ANY_SOURCE if peer is None else peer
        count *= kind.width
        handle = native.post(
            self._host, operation, kind.code, address, count, source, tag, bool(async_op)
        )
        request = Request(handle, (self, memory_of(array) if async_op else array))
        if not async_op:
            try:
                # The library cannot name the rank that a receive from any rank waits for, so it
                # applies no timeout there.
                request.wait(self._raw.timeout if peer is None else None)
            except BaseException as error:
                # The caller gets no request, and so could not tell when its array is free again.
                self.abort()
                if isinstance(error, TimeoutError):
                    limit = self._raw.timeout
                    raise StalledError(f"no rank has sent tag {tag} within {limit} s") from None
                raise
        return request


def _stream(place: Place | None, stream: Stream) -> Place:
    if place is None:
        raise ValueError("the array is in host memory, which takes no stream; leave that out")
    return place if stream is None else (place[0], stream_handle(stream))


def _wrong_op(op: object, kind: ElementType) -> Exception:
    if not isinstance(op, str):
        return TypeError(f"the op is a {type(op).__name__}; pass its name, and an output as out=")
    if op not in OPS:
        return ValueError(f"there is no op {op!r}; use one of {', '.join(map(repr, OPS))}")
    if kind.ops:
        return TypeError(f"{kind.name} has no {op}; use {' or '.join(map(repr, kind.ops))}")
    return TypeError(f"rcx cannot reduce {kind.name}; convert the array to int32 or float32")
