"""Python runs this at start-up, because `rcx run` puts its directory first on a rank's PYTHONPATH.

It watches for the import of the modules that `_rcx.frameworks` adapts. Then it takes its directory
off the path, and runs the sitecustomize that Python would have found without it. It must suit
every Python, also 2.7, and import nothing that Python has not imported already.
"""

import os
import sys

_OWN = os.path.dirname(__file__)
_PACKAGES = os.path.dirname(_OWN)
_WATCHED = frozenset(
    [
        "accelerate.state",
        "jax._src.clusters",
        "lightning.fabric.connector",
        "lightning.pytorch.trainer.connectors.accelerator_connector",
        "lightning_fabric.connector",
        "pytorch_lightning.trainer.connectors.accelerator_connector",
        "tensorflow.python.distribute.collective_all_reduce_strategy",
        "torch",
    ]
)


class _Frameworks:
    def find_spec(self, name, path=None, target=None):
        if name not in _WATCHED:
            return None
        # The program may have replaced the path.
        paths, sys.path = sys.path, list(sys.path) + [_PACKAGES]
        try:
            from _rcx.frameworks import adapted
        except ImportError:
            return None
        finally:
            sys.path = paths
        return adapted(name, path, target, sys.meta_path[sys.meta_path.index(self) + 1 :])


def _run_the_next():
    # Python 2 clears the globals of a module that nothing refers to.
    module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", None) != __name__ and str(error) != "No module named " + __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, module)


if sys.version_info >= (3, 9):  # noqa: UP036
    sys.meta_path.insert(0, _Frameworks())
if sys.version_info < (3, 6) and _PACKAGES in sys.path:
    # The modules there would hide the real pdb, and this Python cannot run them.
    sys.path.remove(_PACKAGES)
if _OWN in sys.path:
    sys.path.remove(_OWN)
    _run_the_next()
