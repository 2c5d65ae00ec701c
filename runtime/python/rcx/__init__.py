"""Collectives on NumPy, PyTorch and CuPy arrays, in host or GPU memory.

    world = rcx.world()
    world.all_reduce(array)

The code is in the package `_rcx`, which PyTorch can load even where `rcx` names a user's module.
"""

from _rcx import *
