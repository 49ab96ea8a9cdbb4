"""Undo what starting Python did to this process, and replace it with the server as `env COMMAND` would."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..model.errors import CANNOT_RUN, NOT_FOUND, LaunchError
from ..model.phrases import quoted_program

# The folder of the standalone launcher, if this is one. Its front end puts a ~ before every other variable's name.
STANDALONE = os.environ.get("_NUMALAUNCH_STANDALONE", "")
_SET_ASIDE = {name[1:]: value for name, value in os.environ.items() if name.startswith("~") and name[1:]}
_GOMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def stop_on_signals() -> None:
    """End at once on SIGINT, and as PID 1 on SIGTERM too, for which the kernel has no default there."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if os.getpid() == 1:
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: os._exit(128 + received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGINT))


def true_environment() -> dict[str, str]:
    """Return the environment as it was passed in: Python adds LC_CTYPE to its own when no locale is set."""
    if STANDALONE:
        return dict(_SET_ASIDE)
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    env: dict[str, str] = {}
    for entry in entries:
        if (equals := entry.find("=", 1)) > 0:
            env.setdefault(entry[:equals], entry[equals + 1 :])
    if tunables := os.environ.get("GLIBC_TUNABLES"):  # older glibcs cut it up in place, and hand on a whole copy
        env = {name: value for name, value in env.items() if not name.startswith("glibc.")}
        env["GLIBC_TUNABLES"] = tunables
    return env


def undo_preloaded_binding(env: Mapping[str, str]) -> None:
    """Widen the mask again, which a preloaded libgomp that is told to bind narrows before Python starts."""
    if env.get("LD_PRELOAD") and any(map(env.get, _GOMP_BINDING)) and sys.platform == "linux":
        with contextlib.suppress(ImportError):  # it needs ctypes, which some Pythons lack
            from .gomp import restore_mask

            restore_mask()


def self_command() -> list[str]:
    """Return the words that run this very launcher again, whatever the folder, PATH or PYTHONPATH is by then."""
    if STANDALONE:
        return [f"{STANDALONE}/numalaunch"]
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-I", package if os.path.isdir(package) else os.path.dirname(package)]


def say(line: str) -> None:
    """Write to stderr, which may be closed or a broken pipe without that stopping the launch."""
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def execute(command: Sequence[str], env: Mapping[str, str], search_path: str | None = None) -> NoReturn:
    """Replace this process with the command. `search_path` replaces PATH for finding the program."""
    from .signals import restore_signals  # this module loads before stop_on_signals, so its own imports stay few

    restore_signals(is_standalone=bool(STANDALONE))
    if "/" in command[0]:
        failure = _try_program(command[0], command, env)
    elif search_path is None:
        failure = _try_folders(env.get("PATH", "/bin:/usr/bin"), command, env)
    else:
        failure = _try_folders(search_path, command, env)
    raise _error_for(command[0], failure)


def _try_folders(search_path: str, command: Sequence[str], env: Mapping[str, str]) -> int:
    """Become the first program of that name that runs, or return the error number that execvp would give."""
    failure = errno.ENOENT
    if not command[0]:
        return failure
    for folder in search_path.split(":"):
        code = _try_program(os.path.join(folder or ".", command[0]), command, env)
        if code == errno.EACCES:
            failure = code
        elif code not in (errno.ENOENT, errno.ENOTDIR):
            return code
    return failure


def _try_program(path: str, command: Sequence[str], env: Mapping[str, str]) -> int:
    """Become the program, or return the error number. A file of no known format is taken for a shell script."""
    code = _try_exec(path, command, env)
    if code == errno.ENOEXEC:
        return _try_exec("/bin/sh", ["/bin/sh", path, *command[1:]], env)
    return code


def _error_for(program: str, failure: int) -> LaunchError:
    name = quoted_program(program)
    if failure != errno.ENOENT:
        remedy = "check that it is a program and may be executed"
        return LaunchError(f"cannot run {name}: {os.strerror(failure)}; {remedy}", CANNOT_RUN)
    if "/" not in program:
        return LaunchError(f"{name} is not on PATH; install it, or give its full path", NOT_FOUND)
    missing = "its interpreter, named in its first line," if os.path.exists(program) else "it"
    return LaunchError(f"cannot run {name}: {missing} does not exist; check the path", NOT_FOUND)


def _try_exec(path: str, argv: Sequence[str], env: Mapping[str, str]) -> int:
    try:
        os.execve(path, list(argv), env)
    except OSError as error:
        return error.errno or errno.ENOENT
