"""Sixty seeded random pods on a two-socket host: vLLM's own code, with the launcher and without.

`pytest -rP tests/real_engines/test_vllm_random_pods.py` prints the counts.
"""

import random
from collections import Counter

import pytest

from support.foreign import source_of
from support.launcher import cpu_ids, plan, planned_env
from support.vllm_oracle import VERSIONS, Host, Parallel, planned_workers, start_vllm

pytestmark = pytest.mark.full  # it needs the engines' source

PODS = 60


def random_pod(seed):
    """Whole cores on the first node, the second or both, a third of the time each; a third of pods have two ranks."""
    rng = random.Random(seed)
    nodes = rng.choice([[0], [1], [0, 1]])
    cores = [core for node in nodes for core in rng.sample(range(60 * node, 60 * node + 60), rng.randint(4, 48))]
    return sorted(cores + [core + 120 for core in cores]), Parallel(tp=rng.choice([1, 1, 2]))


def is_correct(workers, host, cpus):
    """Workers have cores of their own in the pod, local memory, and at least half of the best node-local share."""
    cores = [host.core_of[cpu] for worker in workers for cpu in worker.cpus or ()]
    cores_by_node = Counter(host.node_of[core] for core in {host.core_of[cpu] for cpu in cpus})
    shares = sorted(count // parts for count in cores_by_node.values() for parts in range(1, len(workers) + 1))
    return len(cores) == len(set(cores)) and all(
        2 * len(worker.cpus or ()) >= shares[-len(workers)]
        and set(worker.cpus) <= set(cpus)
        and worker.nodes == sorted({host.node_of[cpu] for cpu in worker.cpus})
        for worker in workers
    )


def default_is_correct(vllm_version, host, cpus, parallel):
    try:
        return is_correct(start_vllm(vllm_version, host, cpus, {}, parallel), host, cpus)
    except AssertionError as refusal:
        assert "NUMA nodes" in str(refusal)
        return False


@pytest.fixture(scope="module")
def pods(pod):
    source_of("vllm", VERSIONS[-1])  # skip before sixty plans are made
    return [
        (cpus, parallel, plan("--machine", pod(",".join(map(str, cpus))), "--", *parallel.command))
        for cpus, parallel in map(random_pod, range(PODS))
    ]


def test_every_pod_is_correct_with_the_launcher_and_not_without(pod, pods, vllm_version):
    host = Host.read(pod("0-239"))
    for seed, (cpus, parallel, planned) in enumerate(pods):
        workers = start_vllm(vllm_version, host, cpu_ids(planned["affinity"]), planned_env(planned), parallel)
        assert workers == planned_workers(planned), f"seed {seed}"
        assert is_correct(workers, host, cpus), f"seed {seed}"

    by_default = sum(default_is_correct(vllm_version, host, cpus, parallel) for cpus, parallel, _ in pods)
    print(f"vLLM {vllm_version}: correct in {by_default} of {PODS} pods by default, and in all with numalaunch")
    assert 0 < by_default < PODS, "the criterion no longer tells good bindings from bad"
