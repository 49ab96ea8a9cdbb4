"""The entry point. A launch stays within the standard library, and every other subcommand goes to click."""

import os
import sys


def main() -> int:
    """Make the process safe to import in, then import only what the command needs."""
    _put_pythonpath_last()
    from numalaunch.launch import process

    process.stop_on_signals()
    from numalaunch.config.arguments import parse_run, refuse_misspelt_command
    from numalaunch.launch import callbacks, run
    from numalaunch.model.errors import LaunchError

    argv = sys.argv[1:]
    try:
        env = process.true_environment()
        process.undo_preloaded_binding(env)
        if argv[:1] == ["--from-hook"] and argv[2:]:
            callbacks.answer(argv[1], argv[2:], env)
            return 0
        if "_NUMALAUNCH_COMPLETE" not in env and (parsed := parse_run(argv)):
            refuse_misspelt_command(argv, env)
            run.run(*parsed, env)
        from numalaunch.cli.main import main as other_subcommands

        return other_subcommands(argv)
    except LaunchError as error:
        process.say(f"numalaunch: {error}")
        return error.status
    except KeyboardInterrupt:
        return 130


def _put_pythonpath_last() -> None:
    """Search PYTHONPATH last. It is the server's, so none of its modules may stand in for one that we import."""
    if not sys.flags.ignore_environment and (value := os.environ.get("PYTHONPATH")):
        theirs = {os.path.abspath(folder) for folder in value.split(os.pathsep)}
        sys.path.sort(key=theirs.__contains__)


if __name__ == "__main__":
    if not __package__:  # the hooks and the watcher run the package's folder
        sys.path.append(os.path.dirname(sys.path.pop(0)))
    sys.exit(main())
