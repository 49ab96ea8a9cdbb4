"""vLLM's own binding code agrees with the plan, in each release, on a made-up two-socket host."""

import functools

import pytest

from support.launcher import cpu_ids, plan, planned_env
from support.vllm_oracle import Host, Parallel, planned_workers, start_vllm

pytestmark = pytest.mark.full  # it needs the engines' source

PODS = {
    "whole-host": "0-239",
    "second-node": "60,100-119,181-191",
    "lopsided": "50-59,170-179,60-89,180-209",
    "high-siblings-only": "150-209",
}
LAYOUTS = {
    "one-rank": Parallel(),
    "tp2": Parallel(tp=2),
    "tp2-pp2": Parallel(tp=2, pp=2),
    "dp2": Parallel(dp=2),
    "dp3": Parallel(dp=3),
    "tp2-dp2": Parallel(tp=2, dp=2),
    "first-of-two-hosts": Parallel(tp=4, nnodes=2),
    "second-of-two-hosts": Parallel(tp=4, nnodes=2, node_rank=1),
}

plan_once = functools.cache(plan)
read_host_once = functools.cache(Host.read)


@pytest.mark.parametrize("parallel", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("cpus", PODS.values(), ids=PODS)
def test_each_worker_binds_to_its_planned_cpus_and_node(pod, vllm_version, cpus, parallel):
    planned = plan_once("--machine", pod(cpus), "--", *parallel.command)
    workers = start_vllm(
        vllm_version, read_host_once(pod(cpus)), cpu_ids(planned["affinity"]), planned_env(planned), parallel
    )
    assert workers == planned_workers(planned)


@pytest.mark.parametrize("version", ["0.20.0", "0.30.0", "0.35.0", "0.36.0"])
def test_a_headless_follower_starts(pod, version):
    parallel = Parallel(tp=4, nnodes=2, node_rank=1, engines_in_all=2)
    planned = plan_once("--machine", pod("0-239"), "--", *parallel.command, "--headless")
    host, affinity = read_host_once(pod("0-239")), cpu_ids(planned["affinity"])
    assert start_vllm(version, host, affinity, planned_env(planned), parallel) == planned_workers(planned)


def test_the_users_own_list_keeps_its_cpus_and_gains_its_nodes(pod, vllm_version):
    env, parallel = {"VLLM_CPU_OMP_THREADS_BIND": "70-73|10-13"}, Parallel(dp=2)
    planned = plan("--machine", pod("0-239"), "--", *parallel.command, env=env)
    host, affinity = read_host_once(pod("0-239")), cpu_ids(planned["affinity"])
    workers = start_vllm(vllm_version, host, affinity, planned_env(planned, env), parallel)
    assert [(worker.cpus, worker.nodes) for worker in workers] == [([70, 71, 72, 73], [1]), ([10, 11, 12, 13], [0])]
