"""The zipapp's `__main__.py`. Any Python 3 must be able to parse it, to say that it is too old."""

import os
import signal
import sys


def refuse(message: str) -> None:
    sys.stderr.write("numalaunch: " + message + "\n")
    sys.exit(125)


def release_sigterm() -> None:
    """Undo the entrypoint's `env --block-signal=TERM` where the launcher is not PID 1, as under `--init`.

    The server would inherit the blocked signal and never stop. PID 1 must wait until it has a handler.
    """
    if os.getpid() != 1:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        refuse(sys.executable + " is Python " + sys.version.split()[0] + "; run this file with 3.10 or later")
    if sys.argv[1:2] == ["bench"]:
        refuse("bench is not in the zipapp; in a checkout of numalaunch, run: pip install '.[bench]'")
    release_sigterm()

    from numalaunch.__main__ import main as launch  # an older Python could not parse it

    sys.exit(launch())


if __name__ == "__main__":
    main()
