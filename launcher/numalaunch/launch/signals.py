"""Give the server the SIGPIPE and SIGXFSZ that it would have had without the launcher.

Python ignores both as it starts and forgets what they were, and an ignored signal stays ignored across exec. So each
gets its default back, unless there is evidence that it came in ignored.
"""

import os
import signal

from ..command.program import SHELLS
from ..system.reader import LiveReader

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SYSTEMCTL_SECONDS = 2


def restore_signals(*, is_standalone: bool) -> None:
    """Undo Python's own handling of the two signals."""
    ignored = _noted_by_front_end() if is_standalone else _ignored_by_starter()
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)


def _noted_by_front_end() -> set[signal.Signals]:
    """Return the signals that the standalone launcher's C program found ignored, before it started Python."""
    names = os.environ.get("_NUMALAUNCH_IGNORED", "").split()
    return {number for number in _IGNORED_BY_PYTHON if number.name in names}


def _ignored_by_starter() -> set[signal.Signals]:
    """Return the signals that systemd or a shell is known to have started this process ignoring."""
    parent = f"/proc/{os.getppid()}"
    if _is_started_by_systemd(parent):
        return {signal.SIGPIPE} if _unit_ignores_sigpipe() else set()
    if _is_shell(parent):
        # A shell hands on what it ignores. Other parents prove nothing: Python, for one, resets both for its children.
        mask = int(LiveReader().fields(f"{parent}/status").get("SigIgn", "0"), 16)
        return {number for number in _IGNORED_BY_PYTHON if mask >> (number - 1) & 1}
    return set()


def _is_started_by_systemd(parent: str) -> bool:
    """Return whether this is a unit's own command. Its descendants inherit both variables, so more is needed."""
    if started := os.environ.get("SYSTEMD_EXEC_PID"):  # set from systemd 248 on
        return started == str(os.getpid())
    return "INVOCATION_ID" in os.environ and LiveReader().text(f"{parent}/comm") == "systemd"


def _unit_ignores_sigpipe() -> bool:
    """Return the unit's IgnoreSIGPIPE=, or its default, which is yes, where systemd does not answer."""
    groups = (LiveReader().text("/proc/self/cgroup") or "").replace("\n", "/").split("/")
    services = [name for name in groups if name.endswith(".service")]
    if not services:
        return True
    import subprocess  # it is slow to load, and only a unit needs it

    manager = "--user" if any(name.startswith("user@") for name in services) else "--system"
    question = ["systemctl", manager, "show", "--property=IgnoreSIGPIPE", "--", services[-1]]
    env = {"PATH": os.defpath, "XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}
    try:
        done = subprocess.run(
            question, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SYSTEMCTL_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return True
    return done.stdout.strip() != b"IgnoreSIGPIPE=no"


def _is_shell(process: str) -> bool:
    try:
        return os.path.basename(os.readlink(f"{process}/exe")) in SHELLS
    except OSError:
        return False
