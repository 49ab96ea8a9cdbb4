"""An ENTRYPOINT and a wrapped command together place exactly as one launcher does."""

import os
import shlex
import subprocess

import pytest

from numalaunch.system import launch_record
from support.lab import NUMALAUNCH, clean_env, need_cpus
from support.launcher import install_stand_in, observe

SERVE = ["vllm", "serve", "m"]


def placed(seen):
    return (
        seen.cpus,
        seen.policy,
        {name: value for name, value in seen.env.items() if "CPU" in name or "THREADS" in name},
    )


@pytest.fixture
def env(tmp_path):
    return install_stand_in(tmp_path / "engine", "vllm", ("vllm", "0.35.0+cpu"))


def inner_launch(how, tmp_path, options):
    command = [*NUMALAUNCH, *options, "--", *SERVE]
    if how == "direct":
        return command
    if how == "shell":
        return ["sh", "-c", shlex.join(command)]
    # Neither the launcher nor the engine is in sight, and the inner one is a child, not an exec.
    (tmp_path / "inner").write_text(shlex.join(command))
    (tmp_path / "outer.sh").write_text(f"sh {tmp_path / 'inner'}; exit")
    return ["sh", str(tmp_path / "outer.sh")]


@pytest.mark.parametrize("how", ["direct", "shell", "script"])
@pytest.mark.parametrize(
    ("outer", "inner", "variables"),
    [
        ("", "", {}),
        ("", "", {"NUMALAUNCH_RESERVE": "0"}),
        ("", "", {"NUMALAUNCH_REPLICA": "1/2", "NUMALAUNCH_PIN": "always"}),
        ("--replica 1/2 --pin always", "", {}),
        ("--engine vllm --ranks 1", "--reserve 0", {}),
        ("--mem-policy interleave", "--mem-policy none", {}),
        ("--num-cpus 1", "--num-cpus 2", {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}),
    ],
)
def test_twice_is_once(tmp_path, env, how, outer, inner, variables):
    need_cpus(2)
    outer, inner, env = outer.split(), inner.split(), env | variables
    once = observe(*outer, *inner, command=SERVE, env=env)
    twice = observe(*outer, command=inner_launch(how, tmp_path, inner), env=env)
    assert placed(twice)[:2] == placed(once)[:2]
    assert placed(twice)[2].items() - {("NUMALAUNCH_NUM_CPUS", "1")} == placed(once)[2].items()


@pytest.mark.parametrize("how", ["direct", "script"])
def test_an_inner_launcher_never_widens_the_outer_cpus(tmp_path, env, how):
    first, second = need_cpus(2)[:2]
    seen = observe("--cpus", second, command=inner_launch(how, tmp_path, ["--cpus", f"{first},{second}"]), env=env)
    assert seen.cpus == str(second)


def test_the_outer_flags_survive_a_cleared_environment(env):
    cpu = need_cpus(2)[1]
    seen = observe("--cpus", cpu, command=["env", "-i", f"PATH={env['PATH']}", *NUMALAUNCH, "run", *SERVE])
    assert seen.env["VLLM_CPU_OMP_THREADS_BIND"] == str(cpu)


def test_the_record_holds_the_plan_and_no_secret():
    cpu = need_cpus(1)[-1]
    command = [*NUMALAUNCH, "--cpus", str(cpu), "sh", "-c", "echo up; read line", "--api-key", "hunter2"]
    how = {"env": clean_env(HF_TOKEN="hunter2"), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **how) as server:
        server.stdout.readline()
        record = launch_record.find(server.pid)
        assert (str(record.plan.affinity), record.options) == (str(cpu), {"cpus": str(cpu)})
        assert server.pid in launch_record.launched_pids()
        with open(record.path) as file:
            assert "hunter2" not in file.read()
    subprocess.run([*NUMALAUNCH, "true"], check=True)
    assert not os.path.exists(record.path)
