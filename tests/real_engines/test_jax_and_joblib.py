"""The real JAX and joblib, whose pools follow none of the maths libraries' variables."""

import pytest

from support.lab import need_cpus
from support.launcher import run

COUNT_THREADS = """
import pathlib, jax, joblib
jax.devices()
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(names.count("tf_XLAEigen\\n"), joblib.cpu_count())
"""


@pytest.mark.parametrize(("budget", "env", "counts"), [(1, {}, "1 1"), (2, {"NPROC": "1"}, "1 2")])
def test_they_follow_the_budget_or_the_users_own_count(pypi_servers, budget, env, counts):
    need_cpus(2)
    command = [pypi_servers.program("python"), "-c", COUNT_THREADS]
    assert run("--device=cpu", f"--num-cpus={budget}", "--", *command, env=env).stdout.strip() == counts
