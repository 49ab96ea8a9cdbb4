"""What is written of a plan and its workload reads back the same."""

import json

import pytest

from numalaunch.model.codec import MemoryBudget, plan_document, plan_from, workload_document, workload_from
from support.machines import GPU_HOST, TWO_NODES
from support.planning import resolved

LAUNCHES = [
    (TWO_NODES, "--replica 1/2 vllm serve m -tp 2", {"OMP_NUM_THREADS": "3", "CPU_VISIBLE_MEMORY_NODES": "1"}),
    (TWO_NODES, "vllm serve m", {"VLLM_CPU_OMP_THREADS_BIND": "4-7", "VLLM_CPU_KVCACHE_SPACE": "2"}),
    (TWO_NODES.but(quota=4), "sglang serve --device cpu", {}),
    (TWO_NODES.but(quota=1.5), "llama-server -m m.gguf", {"LLAMA_ARG_THREADS": "1"}),
    (GPU_HOST, "--store-cores 1 vllm serve m", {}),
]


@pytest.mark.parametrize(("shape", "line", "env"), LAUNCHES)
def test_a_plan_reads_back(shape, line, env):
    plan = resolved(shape, line, env).plan
    stored = plan._replace(cores=(), shares=(), cache_gib=0, notes=(), command=(), typed_command=())
    assert plan_from(json.loads(json.dumps(plan_document(plan))), MemoryBudget()) == stored


@pytest.mark.parametrize(("shape", "line", "env"), LAUNCHES)
def test_every_rule_of_a_workload_reads_back(shape, line, env):
    workload = resolved(shape, line, env).job.workload
    assert workload_from(json.loads(json.dumps(workload_document(workload))), MemoryBudget()) == workload._replace(
        implied={}, notes=()
    )
