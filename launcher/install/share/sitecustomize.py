"""Python runs this at start-up, because `rcx run` puts it on its ranks' PYTHONPATH.

It watches for the import of the frameworks in `_rcx.frameworks`, and then runs the sitecustomize
that Python would have found without it. Its syntax must suit every Python, also the oldest.
"""

import os
import sys


class _Frameworks:
    def find_spec(self, name, path=None, target=None):
        if name not in ("accelerate.state", "jax._src.clusters"):
            return None
        from _rcx.frameworks import adapted

        return adapted(name, path, sys.meta_path[sys.meta_path.index(self) + 1 :])


def _run_the_next():
    own, module = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    hidden = [it for it in enumerate(sys.path) if os.path.abspath(it[1]) == own]
    for index, _ in reversed(hidden):
        del sys.path[index]
    try:
        __import__(__name__)
    except ImportError as error:
        if (getattr(error, "name", None) or str(error).split()[-1]) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, module)
        for index, path in hidden:
            sys.path.insert(index, path)


if sys.version_info >= (3, 9):  # noqa: UP036
    sys.meta_path.insert(0, _Frameworks())
_run_the_next()
