"""Every Python below a launch runs this, so it is short, never raises, and is valid in any Python version.

The modules beside it run in the server's Python too, from 3.8, and are imported only where they have work.
command/hook_variables.py describes the variables that they read, and launch/callbacks.py their calls.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
import os
import sys


def _words(name):
    """Return the words of one of the hooks' variables."""
    return [word for word in os.environ.get("_NUMALAUNCH_HOOK_" + name, "").split(":") if word]


def _command_line():
    """Return the process's arguments, with the interpreter's own."""
    with open("/proc/self/cmdline", "rb") as file:
        return file.read().split(b"\0")[:-1]


def _program_name():
    """Return the name of the script, package or module that this Python runs."""
    name = os.path.basename(sys.argv[0])
    if name == "__main__.py":
        return os.path.basename(os.path.dirname(sys.argv[0]))
    if name != "-m":
        return name
    module = os.fsdecode(_command_line()[-len(sys.argv)])
    if module.startswith("-"):  # as in -umvllm
        return module.partition("m")[2]
    return module


def _may_be_an_engine(name):
    """Say whether to ask the launcher. With no list of engines, as when only PYTHONPATH was set, any name will do."""
    is_installed_program = name and not name.startswith("-") and not name.endswith(".py")
    return is_installed_program and name.startswith(tuple(_words("ENGINES")) or "")


def _serve():
    """Keep the launcher's counts as defaults, and then place a pool's workers or hand an engine over."""
    pool = "".join(_words("POOL"))
    if sys.version_info < (3, 8):  # noqa: UP036
        if pool and pool.encode() in b" ".join(_command_line()):
            del os.environ["_NUMALAUNCH_HOOK_POOL"]
            problem = pool + "'s workers get no shares: that needs Python 3.8 or later"
            sys.stderr.write("numalaunch: warning: " + problem + " [binding-bypassed]\n")
        return
    name = _program_name()
    # supervisord gives its programs a copy of `os.environ`, so a hidden count would never reach a compiled one.
    if "_NUMALAUNCH_HOOK_COUNTS" in os.environ and not name.endswith("supervisord"):
        __import__("_numalaunch_counts").adopt()
    elif "_NUMALAUNCH_HOOK_HEAP" in os.environ:  # a script may have assigned every count, and has left ours
        __import__("_numalaunch_heap").watch()
    if pool and name.startswith(pool):
        __import__("_numalaunch_pool").place_workers(pool)
    elif _may_be_an_engine(name):
        __import__("_numalaunch_hook").hand_over(name)


def _leave_the_path():
    """Make `sys.path` what it would be without this folder, which may stand for an empty entry."""
    here = os.path.dirname(__file__)
    is_alone = os.environ.get("PYTHONPATH") == here
    if "empty-entry" in _words("PYTHONPATH") and not is_alone:
        sys.path[:] = [os.path.abspath("") if path == here else path for path in sys.path]
    else:
        sys.path[:] = [path for path in sys.path if path != here]


try:  # noqa: SIM105 - importing contextlib would cost every Python time
    _serve()
except Exception:
    pass
_leave_the_path()
_self = sys.modules.pop(__name__)
try:
    __import__("sitecustomize")  # the image's own; `site` expects the ImportError where there is none
finally:
    sys.modules.setdefault(__name__, _self)
