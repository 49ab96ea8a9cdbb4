"""Steady glibc's heap in a process that imports a library which the launcher has cut to one thread.

command/allocator.py gives the reasons, and the variables that do the same where no hook runs.
"""

import os
import sys

# Each word is MODULE=VARIABLE.
_LIBRARIES = os.environ.get("_NUMALAUNCH_HOOK_HEAP", "").split(":")
_M_ARENA_MAX = -8
# A little below the largest block whose size glibc takes as its threshold, since malloc adds a header.
_BLOCK_SIZE = 31 << 20

_watched: "set[str]" = set()


def watch() -> None:
    """Wait for each installed library whose count is 1, which the program may change until then."""
    for word in _LIBRARIES:
        module, _, variable = word.partition("=")
        if module in _watched or not _is_one(variable):
            continue
        try:
            if not _is_installed(module):
                continue
            watcher = _Watcher(module, variable)
        except Exception:  # no ctypes, no glibc, or another's broken finder; the rest of the hook must still run
            return
        _watched.add(module)
        if module in sys.modules:
            watcher.find_spec(module)
        else:
            sys.meta_path.insert(0, watcher)


def _is_one(variable: str) -> bool:
    try:
        return os.environ[variable] == "1"  # `get` would not show a default
    except KeyError:
        return False


def _is_installed(module: str) -> bool:
    """Ask the finders as an import would. Loading importlib to do that would cost every Python a millisecond."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return module in sys.modules or any(finder.find_spec(module, None, None) for finder in finders)


class _Watcher:
    """A finder that finds nothing. It stays in `sys.meta_path`, since leaving would make an import skip the next."""

    def __init__(self, module: str, variable: str) -> None:
        import ctypes  # a finder holds the import lock, under which an import could deadlock

        self.mallopt = ctypes.CDLL(None).mallopt
        self.module = module
        self.variable = variable

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name != self.module or not _is_one(self.variable):
            return
        names = [each for each, value in os.environ.items() if value and each.startswith("MALLOC_")]
        settings = " ".join([*names, os.environ.get("GLIBC_TUNABLES", "")]).lower()
        has_own_thresholds = any(part in settings for part in ("trim_", "mmap_", "top_pad"))
        if has_own_thresholds or "malloc" in os.environ.get("LD_PRELOAD", ""):
            return
        if "arena_max" not in settings:
            self.mallopt(_M_ARENA_MAX, 1)
        try:  # noqa: SIM105 - importing contextlib would cost every Python time
            bytes(_BLOCK_SIZE)  # freeing it makes glibc raise its thresholds, unless the program has set them
        except MemoryError:
            pass
