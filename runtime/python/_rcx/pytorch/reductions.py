"""PyTorch's reductions, also on the types and with the operators that the library lacks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed import ReduceOp

from .. import raw
from ..arrays import tensor_type
from .batch import Batch, put

_NAMES = {"SUM": "sum", "PRODUCT": "prod", "MAX": "max", "MIN": "min", "AVG": "avg"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# A sum of truth values is their "or", as in NCCL's back end.
_ON_BOOLS = {"SUM": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "BAND": "MIN"}
_BY_NUMBER: dict[int, str] = {
    int(value): name for name, value in ReduceOp.RedOpType.__members__.items()
}


def op_name(op: Any) -> str:
    """Takes a ReduceOp or one of its constants."""
    return _BY_NUMBER[int(getattr(op, "op", op))]


def library_op(op: Any, tensor: torch.Tensor) -> int | None:
    """Returns the library's op, if that gives PyTorch's result on the tensor as it is."""
    name, kind = op_name(op), tensor_type(tensor)
    if kind.name == "bool":
        name = _ON_BOOLS.get(name, name)
    return kind.ops.get(_NAMES.get(name, ""))


def reduce(
    batch: Batch, operation: int, source: torch.Tensor, target: torch.Tensor, op: Any, root: int = 0
) -> None:
    """Runs an ALL_REDUCE, REDUCE or REDUCE_SCATTER from one of the caller's tensors to another."""
    name, count = op_name(op), target.numel()
    has_result = operation != raw.REDUCE or root == batch.rank
    code = library_op(op, source)
    if code is not None:
        output = batch.output(target) if has_result else batch.input(target)
        data = output if source is target else batch.input(source)
        batch.call(operation, data, output, count, code, root)
        return

    data = batch.input(source).detach()
    is_integer = not (data.is_floating_point() or data.is_complex())
    if name in _BITWISE and is_integer:
        # Every rank gets what it must combine, and combines it itself.
        parts = batch.empty(batch.size * count, data.dtype)
        exchange = {raw.ALL_REDUCE: raw.ALL_GATHER, raw.REDUCE: raw.GATHER}
        batch.call(exchange.get(operation, raw.ALL_TO_ALL), data, parts, count, root=root)
        rows = parts.view(batch.size, count)
        if has_result:
            batch.used.append(target)
            batch.steps.append(lambda: put(target, functools.reduce(_BITWISE[name], rows)))
        return
    if name == "PREMUL_SUM" and data.is_floating_point():
        factor = op.__getstate__()[1]
        data = data * (factor.to(data.device) if isinstance(factor, torch.Tensor) else factor)
        data, op = data.to(source.dtype), ReduceOp.SUM
    elif name in _NAMES and name != "AVG" and data.dtype in (torch.int16, torch.uint16):
        data = data.to(torch.int32)
    else:
        raise ValueError(f"{source.dtype} has no ReduceOp.{name}; use another op or type")
    output = batch.empty(count, data.dtype)
    reduce(batch, operation, data, output, op, root)
    if has_result:
        batch.put_later(target, output)


def all_reduce_sparse(batch: Batch, tensor: torch.Tensor, op: Any) -> None:
    """Sums sparse tensors by gathering their entries. It waits until it knows their numbers."""
    if op_name(op) != "SUM":
        raise ValueError(f"a sparse tensor has no ReduceOp.{op_name(op)}; use SUM")
    own = tensor.detach().coalesce()
    lengths = batch.empty(batch.size, torch.int64)
    batch.call(raw.ALL_GATHER, torch.tensor([own._nnz()], device=batch.device), lengths, 1)
    batch.synchronize()
    counts = lengths.tolist()

    def gather(rows: torch.Tensor) -> list[torch.Tensor]:
        padded = torch.zeros(max(counts), *rows.shape[1:], dtype=rows.dtype, device=batch.device)
        padded[: len(rows)] = rows
        everyones = batch.empty(batch.size * padded.numel(), rows.dtype)
        batch.call(raw.ALL_GATHER, padded, everyones, padded.numel())
        return [it[:count] for it, count in zip(everyones.view(batch.size, *padded.shape), counts)]

    batch.used += [own.indices(), own.values()]
    indices, values = gather(own.indices().t()), gather(own.values())

    def add_up() -> None:
        entries = torch.cat(indices).t(), torch.cat(values)
        total = torch.sparse_coo_tensor(*entries, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    batch.steps.append(add_up)
