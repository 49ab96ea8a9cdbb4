"""Each engine's own code, on random hosts, with the plan and without it. The plan must never do worse."""

import random
from collections import Counter

import pytest

from numalaunch.model.cpuset import CpuSet
from support import sglang_oracle
from support.machines import GPU_HOST, Shape, ids
from support.planning import installed, plan, sparse_file
from support.sglang_oracle import GIB, cache_bytes, cpu_groups, free_bytes
from support.vllm_gpu_oracle import Place, Refused, start_workers

pytestmark = pytest.mark.full  # it needs the engines' source

HOSTS = 120


def random_host(rng):
    count, size = rng.choice([2, 2, 3, 4]), rng.choice([8, 16])
    nodes = {node: f"{node * size}-{(node + 1) * size - 1}" for node in range(count)}
    shape = Shape(nodes, smt=rng.choice([1, 2]), sockets=rng.choice([(), ((0, 1), (2, 3))]))
    if rng.random() < 0.4:
        cores = rng.sample(range(0, count * size, 2), rng.randint(8, count * size // 2))
        shape = shape.but(cpuset=str(CpuSet(cpu for core in cores for cpu in (core, core + 1))))
    return shape.but(quota=rng.choice([0, 0, 0, 12]))


def planned(prefix, shape, release, line):
    prefix.mkdir()
    reader, env = installed(shape, prefix, release)
    return plan(None, line, env, reader)


def random_gpu_start(rng, version):
    shape = random_host(rng)
    shape = shape.but(gpus=tuple(sorted(rng.choices(list(shape.nodes), k=4))))
    tp, dp = rng.choice([(1, 1), (2, 1), (4, 1), (1, 2), (2, 2), (1, 4)])
    command = ["vllm", "serve", "m", "-tp", str(tp), "-dp", str(dp)]
    gpus = rng.sample(range(4), tp * dp) if version >= "0.30" and rng.random() < 0.2 else None
    if gpus:
        command += ["--device-ids", ",".join(map(str, gpus))]
    if version >= "0.20":
        nodes = [str(shape.gpus[index]) for index in gpus or range(4)]
        command += rng.choice([[], [], [], ["--numa-bind"], ["--numa-bind", "--numa-bind-nodes", *nodes]])
    return shape, command


def at_home(version, shape, place, command):
    """For each worker, whether it runs on its GPU's node alone. None if the server does not start."""
    try:
        workers = start_workers(version, shape, place, command)
    except (RuntimeError, ValueError, Refused):
        return None
    return [worker.cpus <= ids(shape.nodes[node]) and worker.nodes <= {node} for node, worker in workers]


def test_vllms_gpu_workers_never_lose_their_start_or_their_node(tmp_path, vllm_version, monkeypatch):
    monkeypatch.setattr("numalaunch.command.installation.Installation.may_set_memory_policy", lambda self: True)
    gained = 0
    for seed in range(HOSTS):
        shape, command = random_gpu_start(random.Random(seed), vllm_version)
        got = planned(tmp_path / str(seed), shape, f"vllm-{vllm_version}", " ".join(command))
        place = Place(ids(got["affinity"]), got["memory"]["policy"], ids(got["memory"]["nodes"]))
        plain = at_home(vllm_version, shape, Place(ids(shape.cpuset) or shape.online), command)
        ours = at_home(vllm_version, shape, place, got["command"])
        if plain is not None:
            assert ours is not None, f"seed {seed}: it no longer starts"
            assert all(now or not before for now, before in zip(ours, plain, strict=True)), f"seed {seed}"
        if vllm_version >= "0.20" and got["pinned"] and not got.warnings and not shape.cpuset:
            assert all(ours), f"seed {seed}: a worker is not on its GPU's node"
        gained += sum(ours or ()) > sum(plain or ())
    assert gained > HOSTS / 10


@pytest.mark.parametrize("version", ["0.30.0", "0.35.0", "0.36.0"])
@pytest.mark.parametrize("flags", ["-dp 4", "-dp 2 -tp 2", "-dp 4 --numa-bind"])
def test_multi_port_children_reach_their_nodes_or_the_plan_warns(tmp_path, version, flags, monkeypatch):
    monkeypatch.setattr("numalaunch.command.installation.Installation.may_set_memory_policy", lambda self: True)
    command = f"vllm serve m -dpm {flags}".split()
    got = planned(tmp_path / "prefix", GPU_HOST, f"vllm-{version}", " ".join(command))
    whole = Place(GPU_HOST.online)
    with_nodes = at_home(version, GPU_HOST, whole, [*command, "--numa-bind", "--numa-bind-nodes", *"0011"])
    assert all(with_nodes) == (version >= "0.36") == (not got.warnings)
    assert not all(at_home(version, GPU_HOST, whole, command))
    if got.warnings:
        assert got["command"] == command
    else:
        assert all(at_home(version, GPU_HOST, Place(ids(got["affinity"])), got["command"]))


def overcommits(shape, needs):
    """`needs` gives each rank's nodes and bytes. A rank spreads over its nodes as they have room."""
    taken = Counter()
    for nodes, size in needs:
        room = sum(free_bytes(shape, node) for node in nodes)
        taken.update({node: size * free_bytes(shape, node) / room for node in nodes})
    over_the_limit = 0 < shape.memory_limit_gib * GIB < taken.total()
    return over_the_limit or any(size > free_bytes(shape, node) for node, size in taken.items())


def needs_by_default(version, shape, tp, replicas, weights):
    mask = ids(shape.cpuset) or shape.online
    need = cache_bytes(version, shape, mask, weights) + weights / tp
    groups = [ids(group) for group in cpu_groups(version, shape, mask)[:tp]]
    homes = [[node for node, cpus in shape.nodes.items() if group & ids(cpus)] for group in groups]
    return [(nodes, need) for nodes in homes if nodes] * replicas


@pytest.mark.parametrize("version", sglang_oracle.RELEASES)
@pytest.mark.parametrize("processor", ["arm", "other"])
def test_sglangs_ranks_always_have_a_cache_and_never_overcommit(tmp_path, version, processor):
    faults_by_default = 0
    for seed in range(HOSTS):
        rng = random.Random(seed)
        shape = random_host(rng).but(gib={0: rng.choice([32, 64, 128])}, memory_limit_gib=rng.choice([0, 0, 48]))
        if rng.random() < 0.2:
            shape = shape.but(l3=tuple(f"{cpu}-{cpu + 3}" for cpu in range(0, len(shape.online), 4)))
        tp, replicas = rng.choice([(1, 1), (1, 1), (2, 1), (4, 1), (1, 2), (1, 3), (2, 2)])
        weights = rng.choice([1, 4]) * GIB
        model = sparse_file(tmp_path / f"{seed}-model/model.safetensors", weights / GIB).parent
        needs = []
        for replica in range(replicas):
            line = f"--replica {replica}/{replicas} sglang serve {model} --device cpu --tp {tp}"
            got = planned(tmp_path / f"{seed}-{replica}", shape.on(processor), f"sglang-{version}", line)
            fraction = float(got["command"][-1]) if got["command_changed"] else None
            cache = cache_bytes(version, shape, ids(got["affinity"]), weights, fraction)
            assert cache > 0, f"seed {seed}"
            needs += [(ids(rank["nodes"]), cache + weights / tp) for rank in got["ranks"]]
        assert not overcommits(shape, needs), f"seed {seed}"
        faults_by_default += overcommits(shape, needs_by_default(version, shape, tp, replicas, weights))
    assert faults_by_default > HOSTS / 10, "the criterion no longer tells good budgets from bad"
