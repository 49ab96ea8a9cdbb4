"""One function plans, from facts that are read once."""

import pytest

from numalaunch.engines.registry import all_engines, engines_mentioned
from numalaunch.model.options import ENGINES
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
    fresh = type(used)(used.program, used.installation)
    assert make_plans(found.machine, found.job._replace(engine=fresh), [0]) == [found.plan]


def test_each_engine_bears_the_name_of_its_file():
    assert [engine.name for engine in all_engines()] == list(ENGINES)


@pytest.mark.parametrize("engine", list(all_engines()))
def test_each_program_leads_to_its_engines_file(engine):
    assert [name for name in engine.programs if engine not in engines_mentioned(name)] == []
