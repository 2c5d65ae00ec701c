"""Registers the back end "rcx" with PyTorch, and under `--runtime rcx` puts it in Gloo's place.

`import torch` runs this, through the wheel's entry point or the sitecustomize of `rcx run`. So it
is quick and loads nothing more until a group is made.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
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
    except Exception as error:  # noqa: BLE001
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
    c10d = dist.distributed_c10d
    if _version() < FIRST_WITH_PYTHON_BACKENDS:
        _register_on_first_use(c10d)
        _wrap_timeout_setter(c10d)
    if os.environ.get("RCX_RUNTIME") == "rcx" and dist.is_gloo_available() and _version() >= OLDEST:
        _replace_gloo_groups(c10d)
        if _version() >= FIRST_WITH_PYTHON_BACKENDS:
            _replace_gloo_in_mixed_groups(c10d)


def _version() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _create(options: Any, _: object) -> Any:
    if _version() < OLDEST:
        raise RuntimeError('the back end "rcx" needs PyTorch 2.7 or later; upgrade, or use "gloo"')
    from .backends import Backend, ProcessGroup

    kind = Backend if _version() >= FIRST_WITH_PYTHON_BACKENDS else ProcessGroup
    return kind(options.store, options.group_rank, options.group_size, options.timeout)


def _around_new_groups(
    c10d: Any, context: Callable[[dict[str, Any]], contextlib.AbstractContextManager[None]]
) -> None:
    """Makes every group inside a context, which gets the arguments by name."""
    helper = c10d._new_process_group_helper

    @functools.wraps(helper)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        with context(inspect.signature(helper).bind(*args, **kwargs).arguments):
            return helper(*args, **kwargs)

    c10d._new_process_group_helper = new_group


def _register_on_first_use(c10d: Any) -> None:
    """These versions set up a group such as "cpu:gloo" differently once they have any plug-in."""
    plugin = c10d.Backend._plugins.pop("RCX")

    @contextlib.contextmanager
    def register(arguments: dict[str, Any]) -> Iterator[None]:
        if "rcx" in str(arguments["backend"]).lower():
            c10d.Backend._plugins["RCX"] = plugin
        yield

    _around_new_groups(c10d, register)


def _start_gloo(store: Any, rank: int, size: int, make: Callable[[], Any]) -> tuple[Any, bool]:
    """Returns the real Gloo, and whether every rank can replace it. A group may include processes
    that rcx did not start, such as an inference server."""
    store.set(f"rcx/rank/{rank}", "1")
    # This waits for all ranks, unless Gloo connects lazily.
    gloo = make()
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    return gloo, not is_lazy and store.check([f"rcx/rank/{peer}" for peer in range(size)])


def _replace_gloo_groups(c10d: Any) -> None:
    """Rebinds the name of Gloo's class while PyTorch makes a group of Gloo alone."""

    @contextlib.contextmanager
    def rebind(arguments: dict[str, Any]) -> Iterator[None]:
        backends = c10d.BackendConfig(arguments["backend"]).get_device_backend_map()
        # PyTorch's own checks, and changing a group's ranks, work only with the real one.
        needs_gloo = (
            c10d.get_debug_level() == c10d.DebugLevel.DETAIL
            or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
            or arguments.get("enable_reconfigure")
        )
        real = c10d.ProcessGroupGloo

        def create(store: Any, rank: int, size: int, timeout: Any, **rest: Any) -> Any:
            from .backends import InPlaceOfGloo

            group, have_all_rcx = _start_gloo(
                store, rank, size, lambda: real(store, rank, size, timeout=timeout, **rest)
            )
            if have_all_rcx:
                group = InPlaceOfGloo(store, timeout, group, list(backends))
            # PyTorch goes on to check that the result is of this class.
            c10d.ProcessGroupGloo = type(group)
            return group

        if set(backends.values()) == {"gloo"} and not needs_gloo:
            c10d.ProcessGroupGloo = create
        try:
            yield
        finally:
            c10d.ProcessGroupGloo = real

    _around_new_groups(c10d, rebind)


def _replace_gloo_in_mixed_groups(c10d: Any) -> None:
    c10d.Backend._ensure_backend_registered("gloo")
    plugin = c10d.Backend._plugins["GLOO"]

    def create(options: Any, backend_options: object) -> Any:
        make_gloo = functools.partial(plugin.creator_fn, options, backend_options)
        # Where a group goes by the name "gloo", DDP casts that back end to Gloo's C++ class.
        if options.process_group.name() == "gloo" or options.enable_reconfigure:
            return make_gloo()
        from .backends import Backend

        place = options.store, options.group_rank, options.group_size
        gloo, have_all_rcx = _start_gloo(*place, make_gloo)
        return Backend(*place, options.timeout, gloo) if have_all_rcx else gloo

    c10d.Backend._plugins["GLOO"] = plugin._replace(creator_fn=create)


def _wrap_timeout_setter(c10d: Any) -> None:
    """PyTorch's function reaches only its own back ends."""
    setter = c10d._set_pg_timeout

    @functools.wraps(setter)
    def set_timeout(timeout: Any, group: Any = None) -> None:
        chosen = group or c10d._get_default_group()
        if type(chosen).__module__.startswith(__name__):
            chosen.set_timeout(timeout)
        else:
            setter(timeout, group)

    c10d._set_pg_timeout = set_timeout
