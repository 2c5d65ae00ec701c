"""Adapts the two places where DDP's C++ needs more of a call than a Work in Python can give."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from .work import Work


def _is_served_by_rcx(model: Any) -> bool:
    # That module imports this one.
    from .backends import Backend, ProcessGroup

    group = model.process_group
    if isinstance(group, ProcessGroup):
        return True
    backend = group._get_backend(torch.device(model.device_type))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps a back end.
    return isinstance(getattr(backend, "wrapped_pg", backend), Backend)


@functools.cache
def adapt() -> None:
    set_work = c10d.Reducer._set_forward_pass_work_handle
    register_in_cpp = DistributedDataParallel._register_builtin_comm_hook

    def set_forward_pass_work(reducer: Any, work: Any, has_static_size: bool) -> None:
        # Under `join`, C++ reads the result of this call, after Python has dropped the Work.
        if isinstance(work, Work) and not has_static_size:
            work = c10d._create_work_from_future(work.get_future())
        set_work(reducer, work, has_static_size)

    def register_builtin_hook(model: Any, kind: Any) -> None:
        if not _is_served_by_rcx(model):
            register_in_cpp(model, kind)
            return
        # The hooks in C++ cannot read a future of Python's. These compute the same.
        hooks = {
            dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
            dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
        }
        model.register_comm_hook(model.process_group, hooks[kind])

    c10d.Reducer._set_forward_pass_work_handle = set_forward_pass_work
    DistributedDataParallel._register_builtin_comm_hook = register_builtin_hook
