"""The exceptions of a communicator that has failed.

A wrong argument raises TypeError or ValueError instead, and leaves the communicator usable.
"""


class Error(RuntimeError):
    """A call has failed."""


class MismatchError(Error):
    """Ranks made calls that do not match."""


class LostPeerError(Error):
    """A peer died, left or cannot be reached."""


class StalledError(Error):
    """A wait for a peer outlasted the communicator's timeout."""


# In the order of `Python::raise` in capi/src/python/cpython.rs.
BY_INDEX = (Error, ValueError, MismatchError, LostPeerError, StalledError)
