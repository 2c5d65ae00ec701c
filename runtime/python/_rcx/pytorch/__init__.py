"""Registers the back end "rcx" with PyTorch, and under `--runtime rcx` puts it in Gloo's place.

`import torch` runs this through an entry point, so it is quick and loads nothing more until a
group is made.
"""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from typing import Any

# Before this, C++ lets go of a Work that Python has returned, and waits for it for ever.
OLDEST = (2, 7)
# From here on, a back end in Python can do all that one in C++ can. Before, it has to stand in
# for the whole process group.
FIRST_WITH_PYTHON_BACKENDS = (2, 16)


def autoload() -> None:
    """The entry point. An exception here would fail `import torch` in any program."""
    try:
        register_torch_backend()
    except Exception as error:
        warnings.warn(
            f"rcx cannot register its back end with this PyTorch: {error!r}", stacklevel=1
        )


def register_torch_backend() -> None:
    """Makes `init_process_group("rcx")` work.

    `import torch` calls this by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    """
    import torch.distributed as dist

    if not dist.is_available() or "rcx" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("rcx", _create, extended_api=True, devices=["cpu", "cuda"])
    replaces_gloo = os.environ.get("RCX_RUNTIME") == "rcx" and dist.is_gloo_available()
    if _version() < FIRST_WITH_PYTHON_BACKENDS:
        _wrap_group_helper(dist.distributed_c10d, replaces_gloo and _version() >= OLDEST)
    elif replaces_gloo:
        _wrap_gloo_creator(dist.distributed_c10d)


def _version() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _create(options: Any, _: object) -> Any:
    if _version() < OLDEST:
        raise RuntimeError('the back end "rcx" needs PyTorch 2.7 or later; upgrade, or use "gloo"')
    from .backends import Backend, ProcessGroup

    kind = Backend if _version() >= FIRST_WITH_PYTHON_BACKENDS else ProcessGroup
    return kind(options.store, options.group_rank, options.group_size, options.timeout)


def _wrap_gloo_creator(c10d: Any) -> None:
    c10d.Backend._ensure_backend_registered("gloo")
    plugin = c10d.Backend._plugins["GLOO"]

    def create(options: Any, backend_options: object) -> Any:
        gloo = plugin.creator_fn(options, backend_options)
        # Such a group changes its ranks while it runs, which only Gloo can.
        if options.enable_reconfigure:
            return gloo
        from .backends import Backend

        return Backend(options.store, options.group_rank, options.group_size, options.timeout, gloo)

    c10d.Backend._plugins["GLOO"] = plugin._replace(creator_fn=create)


def _wrap_group_helper(c10d: Any, replaces_gloo: bool) -> None:
    """Wraps the function that makes every group, and changes only what each group needs.

    That function treats a group such as "cpu:gloo" differently once any back end is registered.
    It also names Gloo's class directly, so the name is rebound for a group of Gloo alone.
    """
    helper, plugins = c10d._new_process_group_helper, c10d.Backend._plugins
    plugin = plugins.pop("RCX")

    @functools.wraps(helper)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        backend = inspect.signature(helper).bind(*args, **kwargs).arguments["backend"]
        if "rcx" in str(backend).lower():
            plugins["RCX"] = plugin
        # PyTorch's own checks wrap only a back end in C++.
        if not replaces_gloo or c10d.get_debug_level() == c10d.DebugLevel.DETAIL:
            return helper(*args, **kwargs)
        backends = c10d.BackendConfig(backend).get_device_backend_map()
        if set(backends.values()) != {"gloo"}:
            return helper(*args, **kwargs)
        from .backends import group_in_place_of

        gloo = c10d.ProcessGroupGloo
        c10d.ProcessGroupGloo = group_in_place_of(gloo, list(backends))
        try:
            return helper(*args, **kwargs)
        finally:
            c10d.ProcessGroupGloo = gloo

    c10d._new_process_group_helper = new_group
