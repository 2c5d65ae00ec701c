"""Finds and loads librcx.so, whose functions for this package are in capi/src/python."""

from __future__ import annotations

import os
import sys
import types
from typing import Any

from .errors import BY_INDEX, Error

# The library's functions, once `load` has run.
native: Any = types.SimpleNamespace()

# The handles of open communicators, and unfinished requests with their arrays. The library's
# threads outlive the interpreter, so nothing in here is freed when that shuts down.
in_use: set[object] = set()

_is_loaded = False


def load() -> None:
    global _is_loaded
    if _is_loaded:
        return
    import ctypes

    path = _find()
    if ctypes.PyDLL(path).rcxPythonBind(ctypes.py_object(native), ctypes.py_object(BY_INDEX)):
        raise Error(f"{path} needs CPython 3.9 or later, and this is {sys.version}")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(in_use))
    _is_loaded = True


def _find() -> str:
    """Returns the library that was built together with this package."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # `rcx run` unpacks the two side by side.
    beside = os.path.join(os.path.dirname(packages), "lib", "librcx.so")
    if os.path.exists(os.path.join(packages, "rcx.py")) and os.path.exists(beside):
        return beside

    import re
    import subprocess

    # In a wheel the library is inside the command, which unpacks it into the user's cache.
    command = _installed_command(packages)
    flags = subprocess.run([command, "cc", "--show"], capture_output=True, check=False)
    # The path may hold spaces.
    if found := re.search(" -L(/.*) -lrcx ", os.fsdecode(flags.stdout)):
        return os.path.join(found[1], "librcx.so")
    raise Error(f"{command} could not unpack its library: {os.fsdecode(flags.stderr).strip()}")


def _installed_command(packages: str) -> str:
    from importlib import metadata

    candidates = [
        str(file.locate())
        for distribution in metadata.distributions(name="rcx", path=[packages])
        for file in distribution.files or []
        if file.name == "rcx"
    ]
    # `pip install --target` puts it here, and records another place.
    for candidate in [os.path.join(packages, "bin", "rcx"), *candidates]:
        if os.path.isfile(candidate):
            return candidate
    raise Error(
        f"the command that was installed with the package in {packages} is missing; "
        "install rcx again, or start the program with `rcx run`"
    )


def microseconds(seconds: float | None) -> int:
    """Converts a time limit for the library, which takes -1 for none."""
    if seconds is None:
        return -1
    if not seconds >= 0:
        raise ValueError(f"the timeout is {seconds}; pass a number of seconds, or None")
    return int(min(seconds, 1e12) * 1e6)
