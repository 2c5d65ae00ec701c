"""The implementation of the package `rcx`. Importing it loads no library and no framework."""

from .communicator import Communicator, join, world
from .errors import Error, LostPeerError, MismatchError, StalledError
from .pytorch import register_torch_backend
from .raw import unique_id
from .request import Request

__all__ = [
    "Communicator",
    "Error",
    "LostPeerError",
    "MismatchError",
    "Request",
    "StalledError",
    "join",
    "register_torch_backend",
    "unique_id",
    "world",
]
