"""Subcommands whose output is full, closed or not UTF-8, or that are interrupted early."""

import os
import subprocess
import sys

import pytest

from support.lab import NUMALAUNCH, clean_env


def redirected(redirection, *args, **env):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "numalaunch", *args]
    return subprocess.run(command, env=clean_env(**env), capture_output=True, timeout=120)


@pytest.mark.parametrize(
    ("redirection", "args", "reason"),
    [
        (">/dev/full", ["plan", "true"], b"No space left"),
        (">/dev/full", ["--version"], b"No space left"),
        (">&-", ["snapshot"], b"it is closed"),
        (">&- <&-", ["plan", "--help"], b"it is closed"),
    ],
)
def test_output_that_cannot_be_written_is_one_line_and_125(redirection, args, reason):
    done = redirected(redirection, *args)
    assert (done.returncode, len(done.stderr.splitlines()), reason in done.stderr) == (125, 1, True), done.stderr


def test_a_reader_that_has_left_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        done = subprocess.run([*NUMALAUNCH, "snapshot"], env=clean_env(), stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_gets_its_own_encoding_and_the_rest_spelt_out():
    done = redirected("2>&-", "plan", "vllm", "serve", "é日", PYTHONIOENCODING="latin-1")
    assert (done.returncode, b"\xe9\\u65e5" in done.stdout) == (0, True)


@pytest.mark.parametrize("module", ["numalaunch.model.options", "click", "numalaunch.system.snapshot"])
def test_ctrl_c_while_a_module_loads_ends_the_command_quietly(module):
    interrupt = f"lambda event, args: event == 'import' and args[0] == {module!r} and signal.raise_signal(2)"
    start = "signal.signal(2, signal.default_int_handler); from numalaunch.__main__ import main; sys.exit(main())"
    code = f"import signal, sys; sys.addaudithook({interrupt}); {start}"
    done = subprocess.run([sys.executable, "-I", "-c", code, "snapshot"], env=clean_env(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")
