"""Start the watcher of a server, and leave no trace of it in this process."""

import os
import signal
from collections.abc import Mapping, Sequence

from ..model.options import Options
from ..system.reader import LiveReader
from ..system.tasks import process_ids, read_command, read_stat
from .process import say, self_command


def start_watcher(pid: int, env: Mapping[str, str], options: Options) -> None:
    """Start it from a child that exits at once, so that init adopts it. A failure never stops the launch."""
    words = ["repin", str(pid), "--watch", "--from-launch"]
    if _has_adopted(words):
        return
    command = [*self_command(), *words]
    if options.watch == "restart":
        command.append("--restart")
    if options.quiet:
        command.append("--quiet")
    was_pending = signal.SIGCHLD in signal.sigpending()
    try:
        if not (child := os.fork()):
            _detach(command, {name: value for name, value in env.items() if name != "LD_PRELOAD"})
        os.waitpid(child, 0)
    except ChildProcessError:
        pass  # where SIGCHLD is ignored, the kernel has reaped it
    except OSError as error:
        _report(error)
    # Where SIGCHLD is blocked, the server would receive ours.
    if not was_pending and signal.SIGCHLD in signal.sigpending():
        signal.sigwait([signal.SIGCHLD])


def _has_adopted(words: Sequence[str]) -> bool:
    """Say whether this process is PID 1 and has this watcher as a child, from a launch that it was before an exec.

    That one carries on. A second would end at once, and leave the server a SIGCHLD and a zombie.
    """
    if os.getpid() != 1:
        return False
    reader = LiveReader()
    children = (pid for pid in process_ids(reader) if (stat := read_stat(reader, pid)) and stat.parent == 1)
    return any(" ".join(words) in read_command(pid).replace("\0", " ") for pid in children)


def _detach(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Fork the watcher and exit. Of the server's descriptors the watcher keeps only stderr, for its log."""
    try:
        os.setsid()
        if not os.fork():
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            nothing = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(nothing, True)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            os.chdir("/")
            os.execve(command[0], list(command), env)
    except OSError as error:
        _report(error)
    finally:
        os._exit(0)


def _report(error: OSError) -> None:
    say(f"numalaunch: warning: cannot start the watcher ({error.strerror}), so the server runs unwatched [no-watcher]")
