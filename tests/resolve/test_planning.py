"""One function plans, from facts that are read once."""

import shlex
from unittest import mock

import pytest

from numalaunch.command import wrappers
from numalaunch.command.reading import Command
from numalaunch.engines.base import Engine
from numalaunch.engines.registry import all_engines, engines_mentioned
from numalaunch.resolve import subject
from numalaunch.resolve.planning import make_plans
from support.machines import GPU_HOST, SUB_NUMA, TWO_NODES
from support.planning import resolved

COMMANDS = [
    "vllm serve m -tp 2",
    "sglang serve --tp 2",
    "llama-server",
    "--engine spyre vllm serve m",
    "--ranks 1 ./app",
]


@pytest.mark.parametrize("shape", [SUB_NUMA, GPU_HOST, TWO_NODES.but(quota=12)])
@pytest.mark.parametrize("command", COMMANDS)
def test_replicas_planned_together_get_the_plans_of_their_own_launches(shape, command):
    launches = [resolved(shape, f"--replica {index}/3 {command}") for index in range(3)]
    assert make_plans(launches[0].machine, launches[0].job, range(3)) == [each.plan for each in launches]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_engine_translates_without_having_been_asked_for_its_workload(command):
    found = resolved(SUB_NUMA, command)
    used = found.job.engine
    fresh = type(used)(Command.of(used.program, live=False))
    assert make_plans(found.machine, found.job._replace(engine=fresh), [0]) == [found.plan]


@pytest.mark.parametrize("name", [engine.name for engine in all_engines()])
def test_each_engine_can_be_chosen_by_its_name(name):
    assert resolved(SUB_NUMA, f"--engine {name} --ranks 1 ./server").plan.engine == name


@pytest.mark.parametrize(
    ("command", "certainty"),
    [
        ("env A=1 vllm serve m", "exact"),
        ("sh -c 'vllm serve m'", "exact"),
        ("sh -c 'cd /app; vllm serve m'", "forecast"),
        ("sh -c 'for m in a b; do vllm serve $m; done'", "opaque"),
        ("bash start.sh", "opaque"),
    ],
)
def test_a_command_says_how_surely_its_program_will_run(command, certainty):
    assert resolved(SUB_NUMA, command).job.engine.program.certainty == certainty


@pytest.mark.parametrize(
    "command",
    ["vllm serve m -tp {ranks}", "sh -c 'vllm serve m -tp {ranks}'", "env WEB_CONCURRENCY={ranks} gunicorn app:app"],
)
def test_a_command_is_parsed_once_and_its_engine_built_once(tmp_path, command):
    settings = tmp_path / "settings.yaml"
    settings.write_text("ranks: 2\nswitches: VLLM_ENABLE_V1_MULTIPROCESSING=1\n")
    with (
        mock.patch.object(subject, "see_through", wraps=wrappers.see_through) as parse,
        mock.patch.object(Engine, "__init__", autospec=True, side_effect=Engine.__init__) as build,
    ):
        plan = resolved(SUB_NUMA, f"--settings {settings} {command}").plan
    assert (parse.call_count, build.call_count) == (1, 1)
    assert list(plan.command) == shlex.split(command.replace("{ranks}", "2"))
    assert len(plan.ranks) == 2
    assert "other-worker-count" not in [note.code for note in plan.notes]


@pytest.mark.parametrize("engine", list(all_engines()))
def test_each_program_leads_to_its_engines_file(engine):
    assert [name for name in engine.programs if engine not in engines_mentioned(name)] == []
