"""`numalaunch.plan`, its result, its one error, and what importing the package costs."""

import dataclasses
import os
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import numalaunch
from numalaunch.model.options import OPTIONS
from support import launcher
from support.lab import ROOT
from support.machines import TWO_NODES


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return TWO_NODES.write(tmp_path_factory.mktemp("machine"))


def test_it_gives_the_plan_of_the_command_line(machine):
    command = ["vllm", "serve", "m", "-tp", "2"]
    plan = numalaunch.plan(command, machine=machine, reserve=2)
    assert plan.as_dict() == launcher.plan("--machine", machine, "--reserve=2", "--", *command)
    assert [(rank.threads, rank.cpus, rank.nodes) for rank in plan.ranks] == [
        (14, set(range(14)), {0}),
        (14, set(range(16, 30)), {1}),
    ]
    assert plan.env["VLLM_CPU_OMP_THREADS_BIND"] == "0-13|16-29"
    assert str(plan).startswith("vllm: 2 ranks")
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.engine = "other"


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"cpus": range(4)}, "--cpus=0,1,2,3"),
        ({"cpus": {2, 3}, "num_cpus": 1.5}, "--cpus=2,3 --num-cpus=1.5"),
        ({"replica": (1, 2), "mem_nodes": [1], "mem_policy": "bind"}, "--replica=1/2 --mem-nodes=1 --mem-policy=bind"),
        ({"cores": (1, 4), "ranks": None, "strict": False, "pin": ""}, "--cores=1/4"),
    ],
)
def test_python_values_stand_for_the_flags(machine, options, flags):
    ours = numalaunch.plan("python3 'my job.py'", machine=machine, **options)
    theirs = launcher.plan("--machine", machine, *flags.split(), "python3", "my job.py")
    fields = ("affinity", "ranks", "memory", "env", "command")
    assert [ours.as_dict()[name] for name in fields] == [theirs[name] for name in fields]


def test_it_changes_nothing():
    before = (dict(os.environ), os.sched_getaffinity(0))
    assert numalaunch.plan([Path("python3")], cpus=[min(before[1])]).affinity == {min(before[1])}
    assert (dict(os.environ), os.sched_getaffinity(0)) == before


def test_a_secret_is_in_the_command_and_in_nothing_that_is_printed(machine):
    plan = numalaunch.plan("vllm serve m --api-key hunter2hunter2", machine=machine)
    assert plan.command[-1] == "hunter2hunter2"
    assert "hunter2" not in f"{plan} {plan!r} {plan.as_dict()}"


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("app", {"rank": 2}, "the nearest is ranks"),
        ("app", {"numcpus": 2}, "the nearest is num_cpus"),
        ("app", {"ranks": 0}, "from the ranks argument"),
        ("app", {"ranks": True}, "from the ranks argument"),
        ("app", {"num_cpus": float("nan")}, "from the num_cpus argument"),
        ("app", {"cpus": []}, "from the cpus argument"),
        ("app", {"cpus": range(100_000)}, "has more than 65536 items"),
        ("app", {"cpus": [99]}, "none of the allowed CPUs"),
        ("app", {"cpus": object()}, "the cpus argument cannot take this object"),
        ("app", {"engine": "vlm"}, "vllm"),
        ("app", {"settings": Path("/no/such/file")}, "/no/such/file"),
        ("app", {"machine": 3}, "the machine argument"),
        ("vllm serve m -tp 3", {"strict": True, "store_cores": 1}, "refuses a launch with warnings"),
        ("app 'unclosed", {}, "cannot be split"),
        (["app", 8000], {}, "word 1 of the command"),
        (["app\0"], {}, "null character"),
        (None, {}, "pass a text, or a list of words"),
    ],
)
def test_every_bad_argument_raises_the_one_error(machine, command, options, words):
    with pytest.raises(numalaunch.LaunchError, match=words):
        numalaunch.plan(command, **{"machine": machine, **options})


def test_every_launch_option_is_a_typed_keyword():
    assert set(numalaunch.Options.__annotations__) == {name.replace("-", "_") for name in OPTIONS}
    assert (Path(numalaunch.__file__).parent / "py.typed").exists()


def test_the_manual_names_every_public_name_and_field():
    manual = (ROOT / "docs/python.md").read_text()
    types = (numalaunch.Plan, numalaunch.Rank, numalaunch.Memory, numalaunch.Note)
    fields = [field.name for each in types for field in dataclasses.fields(each) if not field.name.startswith("_")]
    assert [name for name in (*numalaunch.__all__, *fields) if f"`{name}" not in manual] == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="typing has no Unpack")
@pytest.mark.parametrize("function", [numalaunch.place, numalaunch.plan])
def test_its_types_can_be_read_as_the_program_runs(function):
    hints = typing.get_type_hints(function)
    assert typing.get_args(hints["options"]) == (numalaunch.Options,)
    assert hints["return"] is numalaunch.Plan


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import numalaunch; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split() == ["numalaunch"]


def test_a_launch_does_not_load_the_interface():
    log = launcher.run("--num-cpus=1", "true", prefix=["sh", "-c", 'p=$1; shift; exec "$p" -X importtime "$@"', "-"])
    assert "numalaunch.launch.run" in log.stderr
    assert [name for name in ("numalaunch.api", "threadpoolctl", "configparser") if name in log.stderr] == []
