"""Invariants over seeded random machines, cpusets and rank counts."""

import random

import pytest

from numalaunch.model.cpuset import CpuSet
from support.machines import Shape, ids
from support.planning import plan, refusal

ENGINES = ("vllm", "sglang", "llamacpp", "spyre", "openmp", "generic")


def random_machine(rng):
    node_ids = sorted(rng.sample(range(80), rng.choice([1, 2, 2, 3, 4, 8])))
    smt = rng.choice([1, 2, 2, 4, 8])
    homes = [node for node in node_ids for _ in range(rng.randint(1, 10))]
    if rng.random() < 0.3:
        rng.shuffle(homes)
    cpus = range(len(homes) * smt)
    shape = Shape(
        {node: str(CpuSet(cpu for cpu in cpus if homes[cpu // smt] == node)) for node in node_ids},
        smt=smt,
        sockets=tuple(node_ids[start : start + 2] for start in range(0, len(node_ids), 2)),
        slow=f"{rng.randrange(len(homes)) * smt}-{cpus[-1]}" if rng.random() < 0.2 else "",
        gpus=tuple(rng.choice([-1, *node_ids]) for _ in range(rng.choice([0, 0, 0, 1, 4]))),
    )
    return shape.but(
        cpuset=str(CpuSet(rng.sample(cpus, rng.randint(1, len(cpus))))),
        mems=str(CpuSet(rng.sample(node_ids, rng.randint(1, len(node_ids))))),
    )


def cores_in(shape, cpus):
    return {cpu // shape.smt for cpu in cpus}


@pytest.mark.parametrize("seed", range(300))
def test_shares_are_non_empty_disjoint_equal_allowed_and_deterministic(seed):
    rng = random.Random(seed)
    shape = random_machine(rng)
    allowed = ids(shape.cpuset)
    replicas = rng.randint(1, min(3, len(cores_in(shape, allowed))))
    ranks = rng.randint(1, min(8, len(cores_in(shape, allowed)) // replicas))
    options = f"--engine {rng.choice(ENGINES)} --ranks {ranks} --span {rng.choice(['node', 'socket', 'all'])}"
    options += rng.choice(["", "", " --store-cores half", " --threads-per-core 2"])
    plans = [plan(shape, f"{options} --replica {index}/{replicas} server") for index in range(replicas)]

    assert plans[0] == plan(shape, f"{options} --replica 0/{replicas} server")
    taken, sizes = set(), set()
    for got in plans:
        assert got["pinned"]
        assert len(got["ranks"]) == ranks
        assert ids(got["affinity"]) <= allowed
        assert ids(got["memory"]["nodes"]) <= ids(shape.mems)
        for rank in got["ranks"]:
            parts = [ids(rank[field]) for field in ("cpus", "store", "reserved")]
            assert rank["threads"] == len(parts[0]) > 0
            assert ids(rank["nodes"]) and ids(rank["nodes"]) <= ids(shape.mems)
            sizes.add(tuple(len(cores_in(shape, part)) for part in parts))
            for part in parts:
                assert part <= ids(got["affinity"])
                assert not cores_in(shape, part) & taken
                taken |= cores_in(shape, part)
    assert len(sizes) == 1
    masks = [ids(got["affinity"]) for got in plans]
    assert sum(map(len, masks)) == len(set().union(*masks))


@pytest.mark.parametrize("seed", range(100))
def test_a_vllm_rank_stays_on_one_node_and_one_rank_too_many_is_refused(seed):
    rng = random.Random(seed)
    shape = random_machine(rng).but(gpus=())
    cores = len(cores_in(shape, ids(shape.cpuset)))
    for rank in plan(shape, f"vllm serve m -tp {rng.randint(1, cores)}")["ranks"]:
        assert any(ids(rank["cpus"]) <= ids(cpus) for cpus in shape.nodes.values())
    assert f"{cores + 1} ranks" in refusal(shape, f"vllm serve m -tp {cores + 1}")


@pytest.mark.parametrize("seed", range(200))
def test_damaged_system_files_never_stop_a_plan(seed):
    rng = random.Random(seed)
    shape = random_machine(rng).but(quota=rng.choice([0, 2.5]), memory_limit_gib=8)
    paths = [path for path in shape.files() if path != "/proc/self/status"]
    damage = [None, "", "garbage", "-1", "0", "9-1", "\u0663", "70000", "0 0", "1" * 5000, "0-999", "a:b:c - cgroup2"]
    shape = shape.with_files({path: rng.choice(damage) for path in rng.sample(paths, len(paths) // 3)})
    got = plan(shape, f"--engine {rng.choice(ENGINES)} --ranks 1 server", {"VLLM_CPU_KVCACHE_SPACE": "4"})
    assert ids(got["affinity"]) and ids(got["affinity"]) <= ids(shape.cpuset)
    assert got["ranks"][0]["threads"] >= 1


@pytest.mark.parametrize("seed", range(50))
def test_lists_read_back_as_written(seed):
    rng = random.Random(seed)
    cpus = CpuSet(range(rng.randrange(9), 300, rng.randint(1, 5))) - CpuSet(rng.sample(range(300), rng.randrange(30)))
    assert ids(str(cpus)) == ids(cpus.brief()) == cpus
    assert [cpu for run in cpus.strides() for cpu in run] == sorted(cpus)
