"""The standalone folder's `__main__.py`. The programs of native/standalone start it, and name its role first."""

import os
import sys

from numalaunch.__main__ import main as launch
from numalaunch.launch import process
from numalaunch.model.errors import REFUSED


def main() -> int:
    role = sys.argv.pop(1)
    if role == "runtime":
        from numalaunch.deploy.runtime.prepare import prepare_container

        return prepare_container(sys.argv[1:])
    if role in ("created", "updated"):
        from numalaunch.deploy.runtime.holding import follow_container

        return follow_container(role, sys.argv[1:])
    os.environ.update(process.true_environment())
    if role == "container":
        sys.argv[1:1] = ["--from-hook", "container", "--"]
    if sys.argv[1:2] in (["compose"], ["systemd-units"], ["bench"], ["autotune"]):
        process.say(f"numalaunch: {sys.argv[1]} is not in the standalone launcher; in a checkout, run: pip install .")
        return REFUSED
    return launch()


if __name__ == "__main__":
    sys.exit(main())
