"""An ignored SIGPIPE reaches the server wherever the launcher, which is a Python program, can know of it."""

import signal
import subprocess

import pytest

from support.lab import NUMALAUNCH, clean_env


def ignores_sigpipe(shell_text):
    command = ["sh", "-c", shell_text, "sh", *NUMALAUNCH, "--", "grep", "SigIgn", "/proc/self/status"]
    mask = subprocess.check_output(command, env=clean_env(), text=True).split()[1]
    return bool(int(mask, 16) >> (signal.SIGPIPE - 1) & 1)


@pytest.mark.parametrize(
    ("shell_text", "expected"),
    [
        ('"$@"; exit', False),
        ('trap "" PIPE; "$@"; exit', True),
        ('trap "" PIPE; SYSTEMD_EXEC_PID=$$ exec "$@"', True),
        ('SYSTEMD_EXEC_PID=$$ INVOCATION_ID=1 "$@"; exit', False),
        ('unset SYSTEMD_EXEC_PID; INVOCATION_ID=1 exec "$@"', False),
    ],
    ids=["a shell", "a shell that ignores it", "a unit", "a unit's descendant", "an older unit's descendant"],
)
def test_sigpipe_is_ignored_only_on_evidence(shell_text, expected):
    assert ignores_sigpipe(shell_text) == expected
