"""Every Python below a launch runs this, so it is short, never raises, and is valid in any Python version.

The modules beside it run in the server's Python too, from 3.8. launch/callbacks.py describes their calls.
"""

import os
import sys

_here = os.path.dirname(__file__)
_stems = _was = _pool = ""
try:
    # Without a launch to name the engines, as when only PYTHONPATH was set, the launcher looks at every program.
    _stems, _was, _pool = os.environ.get("_NUMALAUNCH_HOOK", "::").split(":")
    _name = os.path.basename(sys.argv[0])
    if _name == "__main__.py":
        _name = os.path.basename(os.path.dirname(sys.argv[0]))
    elif _name == "-m":
        with open("/proc/self/cmdline", "rb") as _file:
            _name = os.fsdecode(_file.read().split(b"\0")[-1 - len(sys.argv)])
        _name = _name.partition("m")[2] if _name.startswith("-") else _name
    _is_suspect = _name.startswith(tuple(_stems.split(","))) and not _name.endswith(".py") and _name[:1] not in "-"
    if "_NUMALAUNCH_HOOK_COUNTS" in os.environ:
        __import__("_numalaunch_counts").adopt()
    _is_in_pool = _pool and __import__("_numalaunch_pool").join(_name, _pool)
    if _is_suspect and not _is_in_pool:
        __import__("_numalaunch_hook").hand_over(_name)
except Exception:
    pass

# Go on as if this folder were not there. In `PYTHONPATH=/app:$PYTHONPATH` it stands for an empty entry.
_gap = _was in ("empty", "unset") and os.environ.get("PYTHONPATH") != _here
sys.path[:] = [os.path.abspath("") if _path == _here else _path for _path in sys.path if _gap or _path != _here]
_self = sys.modules.pop(__name__)
try:
    __import__("sitecustomize")  # the image's own; `site` expects the ImportError where there is none
finally:
    sys.modules.setdefault(__name__, _self)
