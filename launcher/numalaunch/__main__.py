"""The entry point. `run` stays within the standard library; everything else goes to click."""

from __future__ import annotations

import os
import signal
import sys


def main() -> int:
    # Inside an import a KeyboardInterrupt can turn into another error. cli/main.py brings it back for its commands.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    _demote_pythonpath()
    from .launch import process

    process.stop_on_signals()
    from .config.arguments import parse_run, refuse_misspelt_command
    from .model.errors import LaunchError

    try:
        env = process.true_environment()
        process.undo_preloaded_binding(env)
        if sys.argv[1:2] == ["--from-hook"]:
            return _from_hook(sys.argv[2], sys.argv[3:], env)
        parsed = None if "_NUMALAUNCH_COMPLETE" in env else parse_run(sys.argv[1:])
        if parsed is None:
            from .cli.main import main as click_main

            return click_main(sys.argv[1:])
        from .launch.run import run

        refuse_misspelt_command(sys.argv[1:], env)
        run(*parsed, env)
    except LaunchError as error:
        process.say(f"numalaunch: {error}")
        return error.status
    except KeyboardInterrupt:
        return 130


def _from_hook(hook: str, words: list[str], env: dict[str, str]) -> int:
    """The calls of launch/hook/ and the shims, which are no part of the interface."""
    if hook in ("python", "shim"):
        from .launch.handover import hand_over

        hand_over(hook, words, env)
    from .launch.workers import answer

    return answer(hook, words[0], int(words[1]), env)


def _demote_pythonpath() -> None:
    """PYTHONPATH is the server's. Put it last, so that none of its modules can stand in for one that we import."""
    if not sys.flags.ignore_environment and (value := os.environ.get("PYTHONPATH")):
        theirs = {os.path.abspath(folder) for folder in value.split(os.pathsep)}
        sys.path.sort(key=theirs.__contains__)


if __name__ == "__main__":
    sys.exit(main())
