"""The two classes that PyTorch can take as a back end, with every spelling of each call.

In Gloo's place they keep the real Gloo beside them, for whatever only that has.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import raw
from . import collectives
from .group import Group
from .work import Work, seconds

_SUM = dist.ReduceOp.SUM
Tensors = Any


def _listed(tensors: Tensors) -> list[Tensor]:
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    if not listed:
        raise ValueError("the list of tensors is empty; pass at least one")
    return listed


def _only(tensors: Tensors) -> Tensor:
    if len(_listed(tensors)) != 1:
        raise ValueError(f"this call takes one tensor on each rank, not {len(tensors)}")
    return _listed(tensors)[0]


def _nested(tensors: Tensors) -> list[list[Tensor]]:
    return [tensors] if not tensors or isinstance(tensors[0], Tensor) else tensors


def _flat(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _paired(outputs: list[Any], inputs: list[Any]) -> None:
    if len(outputs) != len(inputs) or not inputs:
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs; pass pairs")


class _Options:
    """A call's options, whether they came as PyTorch's object or as plain arguments."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], *names: str) -> None:
        given = kwargs.get("opts", args[0] if args else None)
        plain = {} if hasattr(given, "timeout") else dict(zip((*names, "timeout"), args), **kwargs)
        self.op = getattr(given, "reduceOp", plain.get("op", _SUM))
        self.root: int = getattr(given, "rootRank", plain.get("root", 0))
        self.root_tensor: int = getattr(given, "rootTensor", 0)
        self.timeout = getattr(given, "timeout", plain.get("timeout"))
        self.asyncOp: bool = getattr(given, "asyncOp", True)


class _Calls:
    _group: Group
    _gloo: Any

    def _start(self, store: Any, rank: int, size: int, timeout: timedelta, gloo: Any) -> None:
        self._gloo = gloo
        self._group = Group(store, rank, size, timeout, name=self.name())
        self._options = c10d.Backend.Options(self.name(), timeout) if gloo is None else gloo.options

    def name(self) -> str:
        return "rcx" if self._gloo is None else "gloo"

    getBackendName = name

    @property
    def options(self) -> Any:
        return self._options

    def allreduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        tensors = _listed(tensors)
        if len(tensors) == 1 and args and self._group.all_reduce_at_once(tensors[0], args[0]):
            return Work(tensors)
        options = _Options(args, kwargs, "op")
        body = collectives.all_reduce if len(tensors) == 1 else collectives.all_reduce_as_one
        return self._group.run("all_reduce", options, tensors, tensors, body, tensors, options.op)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, body = _Options(args, kwargs, "op"), collectives.all_reduce
        return self._group.run(
            "all_reduce", options, _listed(tensors), tensors, body, tensors, options.op
        )

    def reduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, own = _Options(args, kwargs, "root", "op"), _only(tensors)
        body = collectives.reduce_to_root
        return self._group.run("reduce", options, [own], [own], body, own, options.op, options.root)

    def broadcast(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, tensors = _Options(args, kwargs, "root"), _listed(tensors)
        arguments = tensors, options.root, options.root_tensor
        return self._group.run(
            "broadcast", options, tensors, tensors, collectives.broadcast, *arguments
        )

    def allgather(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        lists, inputs = _nested(outputs), _listed(inputs)
        _paired(lists, inputs)
        options, body = _Options(args, kwargs), collectives.all_gather
        return self._group.run("all_gather", options, inputs, _flat(lists), body, lists, inputs)

    def allgather_coalesced(self, by_rank: Any, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        for outputs in by_rank:
            _paired(outputs, inputs)
        return self.allgather([list(it) for it in zip(*by_rank)], inputs, *args, **kwargs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        outputs, inputs = _listed(outputs), _listed(inputs)
        _paired(outputs, inputs)
        options, body = _Options(args, kwargs), collectives.all_gather_flat
        return self._group.run("all_gather", options, inputs, outputs, body, outputs, inputs)

    all_gather_single = _allgather_base = all_gather_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        outputs, lists = _listed(outputs), _nested(inputs)
        _paired(outputs, lists)
        options, body = _Options(args, kwargs, "op"), collectives.reduce_scatter
        return self._group.run(
            "reduce_scatter", options, outputs, outputs, body, outputs, lists, options.op
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        outputs, inputs = _listed(outputs), _listed(inputs)
        _paired(outputs, inputs)
        options, body = _Options(args, kwargs, "op"), collectives.reduce_scatter_flat
        return self._group.run(
            "reduce_scatter", options, outputs, outputs, body, outputs, inputs, options.op
        )

    reduce_scatter_single = _reduce_scatter_base = reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def gather(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, outputs, own = (
            _Options(args, kwargs, "root"),
            _flat(_nested(outputs)),
            _only(inputs),
        )
        return self._group.run(
            "gather", options, [own], outputs, collectives.gather, outputs, own, options.root
        )

    def gather_single(self, output: Tensor, own: Tensor, *args: Any, **kwargs: Any) -> Work:
        options, body = _Options(args, kwargs, "root"), collectives.gather_flat
        return self._group.run("gather", options, [own], [output], body, output, own, options.root)

    def scatter(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, own, inputs = (
            _Options(args, kwargs, "root"),
            _only(outputs),
            _flat(_nested(inputs)),
        )
        return self._group.run(
            "scatter", options, [own], [own], collectives.scatter, own, inputs, options.root
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> Work:
        arguments = output, input, output_split_sizes, input_split_sizes
        options, body = _Options(args, kwargs), collectives.all_to_all_flat
        return self._group.run("all_to_all", options, [input], [output], body, *arguments)

    alltoall_base = all_to_all_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        options, body = _Options(args, kwargs), collectives.all_to_all
        return self._group.run(
            "all_to_all", options, _listed(inputs), outputs, body, outputs, inputs
        )

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        return self._group.barrier(_Options(args, kwargs))

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._group.message("send", raw.SEND, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._group.message("recv", raw.RECEIVE_AT_MOST, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._group.message(
            "recvAnySource", raw.RECEIVE_AT_MOST, tensors, raw.ANY_SOURCE, tag
        )

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        # C++ passes the barrier's options.
        timeout = getattr(timeout, "timeout", timeout)
        if self._gloo is None:
            self._group.monitored_barrier(seconds(timeout) or self._group.raw.timeout)
        else:
            limit = self._options._timeout if timeout is None else timeout
            self._gloo.monitored_barrier(limit, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.raw.set_timeout(timeout.total_seconds())
        self._options._timeout = timeout
        if self._gloo is not None:
            self._gloo._set_default_timeout(timeout)

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts its calls from 0, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self._group.calls

    def abort(self) -> None:
        self._group.raw.abort()

    def shutdown(self) -> None:
        self._group.close()


class Backend(_Calls, c10d.Backend):  # type: ignore[misc]
    """A back end for some of a group's devices."""

    def __init__(
        self, store: Any, rank: int, size: int, timeout: timedelta, gloo: Any = None
    ) -> None:
        c10d.Backend.__init__(self, rank, size)
        self._start(store, rank, size, timeout, gloo)

    @property
    def supports_splitting(self) -> bool:
        return True

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda" and self._gloo is None:
            self._group.raw.on_gpu(device.index)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A subgroup meets through the store, so the ranks outside it have nothing to do."""

    def split(self, store: Any, ranks: list[int], options: Any) -> Backend | None:
        if self.rank() not in ranks:
            return None
        return self.merge(store, options, ranks.index(self.rank()), len(ranks))

    def merge(self, store: Any, options: Any, rank: int, size: int) -> Backend:
        timeout = options._timeout
        gloo = None if self._gloo is None else c10d.ProcessGroupGloo(store, rank, size, timeout)
        return Backend(store, rank, size, timeout, gloo)


class ProcessGroup(_Calls, dist.ProcessGroup):  # type: ignore[misc]
    """A whole group: in Gloo's place, or where PyTorch takes no back end in Python."""

    supports_splitting = supports_coalescing = False

    def __init__(
        self, store: Any, rank: int, size: int, timeout: timedelta, gloo: Any = None
    ) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._start(store, rank, size, timeout, gloo)
        self._store = store
        self._name = ""

    def _get_backend(self, device: torch.device) -> Any:
        return self if self._gloo is None else self._gloo

    def get_group_store(self) -> Any:
        return self._store

    # C++ keeps a group's name in its back ends, of which this group may have none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    _set_group_name = setGroupName
    group_name = property(getGroupName)


class InPlaceOfGloo(ProcessGroup):
    """A group of Gloo alone. Calls that C++ does not pass to Python run on the real one."""

    def __init__(self, store: Any, timeout: timedelta, gloo: Any, devices: list[str]) -> None:
        super().__init__(store, gloo.rank(), gloo.size(), timeout, gloo)
        # A split needs the store, which only a group made by C++ has.
        self._plain = dist.ProcessGroup(store, gloo.rank(), gloo.size())
        for group in self, self._plain:
            group._set_default_backend(self.BackendType.GLOO)
            for device in devices:
                group._register_backend(torch.device(device), self.BackendType.GLOO, gloo)

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain.split_group(*args, **kwargs)

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain.merge_remote_group(*args, **kwargs)
