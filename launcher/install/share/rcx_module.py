"""The module `rcx` that `rcx run` puts on its ranks' PYTHONPATH.

That path comes before the installed packages. So this gives way to any module of the same name
that the program would otherwise have found.
"""

import os
import sys
from importlib import machinery, util

_paths = [os.path.abspath(path) for path in sys.path]
_own = os.path.dirname(os.path.abspath(__file__))
_later = _paths[len(_paths) - _paths[::-1].index(_own) :] if _own in _paths else []
_other = machinery.PathFinder.find_spec(__name__, _later)
# An editable install adds a finder that comes after the path.
for _finder in sys.meta_path[sys.meta_path.index(machinery.PathFinder) + 1 :]:
    _other = _other or _finder.find_spec(__name__, None)

if _other is not None and _other.origin is not None and _other.loader is not None:
    sys.modules[__name__] = util.module_from_spec(_other)
    try:
        _other.loader.exec_module(sys.modules[__name__])
    except BaseException:
        sys.modules.pop(__name__, None)
        raise
else:
    from _rcx import *

    # A plain directory of this name may be a user's namespace package, or something unrelated.
    __path__ = [it for it in (os.path.join(path, __name__) for path in _paths) if os.path.isdir(it)]
