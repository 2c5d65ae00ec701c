"""PyTorch's collectives, each as calls of one batch. These check shapes and types."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import raw
from ..arrays import tensor_type
from ..library import native
from .batch import Batch
from .reductions import all_reduce_sparse, op_name, reduce


def _check(role: str, tensors: list[Tensor], like: Tensor, count: int | None) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise ValueError(f"{role} is {tensor.dtype}; pass {like.dtype}, as for the others")
        if tensor.device != like.device:
            raise ValueError(f"{role} is on {tensor.device}; put it on {like.device} too")
        if count is not None and tensor.numel() != count:
            raise ValueError(f"{role} has {tensor.numel()} elements; it needs {count}")


def _check_list(
    batch: Batch, role: str, tensors: list[Tensor], like: Tensor, count: int | None
) -> None:
    if len(tensors) != batch.size:
        raise ValueError(
            f"there are {len(tensors)} {role}s; pass one for each of {batch.size} ranks"
        )
    _check(f"an {role}", tensors, like, count)


def _are_equal_in_size(tensors: list[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def all_reduce(batch: Batch, tensors: list[Tensor], op: Any) -> None:
    """Reduces each tensor by itself."""
    for tensor in tensors:
        if tensor.is_sparse:
            all_reduce_sparse(batch, tensor, op)
        else:
            reduce(batch, raw.ALL_REDUCE, tensor, tensor, op)


def all_reduce_as_one(batch: Batch, tensors: list[Tensor], op: Any) -> None:
    """Reduces all tensors of all ranks with each other, as Gloo does with several."""
    first = tensors[0]
    _check("a tensor", tensors, first, first.numel())
    combine = {
        "SUM": torch.add,
        "PRODUCT": torch.mul,
        "MAX": torch.maximum,
        "MIN": torch.minimum,
        "BAND": torch.bitwise_and,
        "BOR": torch.bitwise_or,
        "BXOR": torch.bitwise_xor,
    }.get(op_name(op))
    if combine is None:
        raise ValueError(f"ReduceOp.{op_name(op)} takes one tensor on each rank")
    with torch.no_grad():
        for other in tensors[1:]:
            first.copy_(combine(first, other))
    all_reduce(batch, [first], op)
    batch.steps += [lambda other=other: other.detach().copy_(first) for other in tensors[1:]]


def reduce_to_root(batch: Batch, tensor: Tensor, op: Any, root: int) -> None:
    reduce(batch, raw.REDUCE, tensor, tensor, op, root)


def broadcast(batch: Batch, tensors: list[Tensor], root: int, index: int) -> None:
    """Copies the root's tensor at `index` into all other tensors."""
    chosen = tensors[index]
    buffer = batch.input(chosen) if batch.rank == root else batch.output(chosen)
    batch.call(raw.BROADCAST, buffer, buffer, buffer.numel(), root=root)
    for other in tensors:
        if other is not chosen:
            batch.put_later(other, buffer)


def all_gather_flat(batch: Batch, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    for output, own in zip(outputs, inputs):
        _check("the output", [output], own, batch.size * own.numel())
        batch.call(raw.ALL_GATHER, batch.input(own), batch.output(output), own.numel())


def all_gather(batch: Batch, lists: list[list[Tensor]], inputs: list[Tensor]) -> None:
    for outputs, own in zip(lists, inputs):
        _check_list(batch, "output", outputs, own, None)
        _check("this rank's output", [outputs[batch.rank]], own, own.numel())
        if _are_equal_in_size(outputs):
            batch.call(raw.ALL_GATHER, batch.input(own), batch.flat_output(outputs), own.numel())
            continue
        for root, output in enumerate(outputs):
            buffer = batch.output(output)
            source = batch.input(own) if root == batch.rank else buffer
            batch.call(raw.BROADCAST, source, buffer, buffer.numel(), root=root)


def reduce_scatter_flat(batch: Batch, outputs: list[Tensor], inputs: list[Tensor], op: Any) -> None:
    for output, blocks in zip(outputs, inputs):
        _check("the input", [blocks], output, batch.size * output.numel())
        reduce(batch, raw.REDUCE_SCATTER, blocks, output, op)


def reduce_scatter(batch: Batch, outputs: list[Tensor], lists: list[list[Tensor]], op: Any) -> None:
    for output, inputs in zip(outputs, lists):
        _check_list(batch, "input", inputs, output, None)
        _check("this rank's input", [inputs[batch.rank]], output, output.numel())
        if _are_equal_in_size(inputs):
            reduce(batch, raw.REDUCE_SCATTER, batch.flat(inputs), output, op)
            continue
        for root, block in enumerate(inputs):
            reduce(batch, raw.REDUCE, block, output if root == batch.rank else block, op, root)


def gather(batch: Batch, outputs: list[Tensor], own: Tensor, root: int) -> None:
    source = target = batch.input(own)
    if batch.rank == root:
        _check_list(batch, "output", outputs, own, own.numel())
        target = batch.flat_output(outputs)
    batch.call(raw.GATHER, source, target, own.numel(), root=root)


def gather_flat(batch: Batch, output: Tensor, own: Tensor, root: int) -> None:
    source = target = batch.input(own)
    if batch.rank == root:
        _check("the output", [output], own, batch.size * own.numel())
        target = batch.output(output)
    batch.call(raw.GATHER, source, target, own.numel(), root=root)


def scatter(batch: Batch, output: Tensor, inputs: list[Tensor], root: int) -> None:
    source = target = batch.output(output)
    if batch.rank == root:
        _check_list(batch, "input", inputs, output, output.numel())
        source = batch.flat(inputs)
    batch.call(raw.SCATTER, source, target, output.numel(), root=root)


def all_to_all_flat(
    batch: Batch, output: Tensor, data: Tensor, output_rows: list[int], input_rows: list[int]
) -> None:
    _check("the output", [output], data, None if output_rows or input_rows else data.numel())
    sent, received = _counts(batch, data, input_rows), _counts(batch, output, output_rows)
    if output_rows or input_rows:
        _exchange(batch, batch.input(data), batch.output(output), sent, received)
    else:
        batch.call(raw.ALL_TO_ALL, batch.input(data), batch.output(output), sent[0])


def all_to_all(batch: Batch, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    _check_list(batch, "input", inputs, inputs[0], None)
    _check_list(batch, "output", outputs, inputs[0], None)
    sent, received = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
    _exchange(batch, batch.flat(inputs), batch.flat_output(outputs), sent, received)


def _counts(batch: Batch, tensor: Tensor, rows: list[int]) -> list[int]:
    """Returns the elements for each rank. Without `rows`, the first dimension is cut evenly."""
    length = len(tensor) if tensor.dim() else 1
    split = list(rows) or [length // batch.size] * batch.size
    if len(split) != batch.size or min(split) < 0 or sum(split) != length:
        raise ValueError(
            f"the split sizes are {list(rows) or 'equal'}, but the tensor has {length} rows; "
            f"pass {batch.size} sizes that add up to that"
        )
    return [count * math.prod(tensor.shape[1:]) for count in split]


def _exchange(
    batch: Batch, source: Tensor, target: Tensor, sent: list[int], received: list[int]
) -> None:
    width = tensor_type(source).width
    table = raw.pieces([count * width for count in sent], [count * width for count in received])
    batch.call(raw.ALL_TO_ALL_V, source, target, 0, root=native.address(table))
