"""The standalone folder's `__main__.py`. The programs of native/standalone start it, and name its role first."""

import os
import sys

from numalaunch.__main__ import main as launch
from numalaunch.launch import process
from numalaunch.model.errors import REFUSED, LaunchError
from numalaunch.model.parsers import is_true


def start_container(command: list[str], env: dict[str, str]) -> int:
    """Launch a container's own command, which a refusal does not stop. Without one, only show that a launch loads."""
    process.stop_on_signals()
    from numalaunch.launch.run import run

    if not command:
        return 0
    try:
        run({}, command, env)
    except LaunchError as error:
        if error.status != REFUSED or is_true(env.get("NUMALAUNCH_STRICT", "")):
            process.say(f"numalaunch: {error}")
            return error.status
        process.say(f"numalaunch: warning: the container starts without a plan: {error} [not-planned]")
    return process.execute(command, env)


def main() -> int:
    role = sys.argv.pop(1)
    if role == "runtime":
        from numalaunch.deploy.runtime import prepare_container

        return prepare_container(sys.argv[1:])
    os.environ.update(env := process.true_environment())
    if role == "container":
        return start_container(sys.argv[1:], env)
    if sys.argv[1:2] in (["compose"], ["systemd-units"], ["bench"], ["autotune"]):
        process.say(f"numalaunch: {sys.argv[1]} is not in the standalone launcher; in a checkout, run: pip install .")
        return REFUSED
    return launch()


if __name__ == "__main__":
    sys.exit(main())
