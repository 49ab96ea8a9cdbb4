"""The choice of a lease's cores: its rules, and its invariants over seeded hosts and orders of starts and ends."""

import random
from collections import Counter

import pytest

from numalaunch.model import parsers
from numalaunch.model.cpuset import NO_CPUS, CpuSet, union
from numalaunch.model.machine import Device
from numalaunch.placement.leases import choose_cores, cores_asked
from numalaunch.resolve.leasing import Demand
from numalaunch.system.probe import probe
from support.machines import CHIPLETS, HYBRID, LAPTOP, SMT_VM, SUB_NUMA, TWO_NODES, TWO_SOCKETS_SMT, Shape, ids


def random_host(rng):
    smt = rng.choice([1, 2, 2, 4, 8])
    nodes = sorted(rng.sample(range(64), rng.choice([1, 2, 2, 3, 4, 8, 16])))
    most = 512 // smt // len(nodes)
    homes = [node for node in nodes for _ in range(rng.choice([most, rng.randint(1, most)]))]
    if rng.random() < 0.3:
        rng.shuffle(homes)
    far_siblings = smt == 2 and rng.random() < 0.5
    cpus = range(len(homes) * smt)
    core_of = {cpu: cpu % len(homes) if far_siblings else cpu // smt for cpu in cpus}
    return Shape(
        {node: str(CpuSet(cpu for cpu in cpus if homes[core_of[cpu]] == node)) for node in nodes},
        smt=smt,
        smt_offset=len(homes) if far_siblings else 0,
        sockets=tuple(nodes[start : start + 2] for start in range(0, len(nodes), 2)),
    )


@pytest.mark.parametrize("seed", range(120))
def test_leases_are_disjoint_whole_cores_on_the_fewest_nodes_in_any_order(seed):
    rng = random.Random(seed)
    shape = random_host(rng)
    machine = probe(shape.reader())
    node_of = {shape.siblings(cpu): node for node, cpus in shape.nodes.items() for cpu in ids(cpus)}
    held = []
    for _ in range(40):
        if held and rng.random() < 0.4:
            held.pop(rng.randrange(len(held)))
            continue
        taken = union(held)
        room = Counter(node for core, node in node_of.items() if core.isdisjoint(taken))
        count = rng.randint(1, max(1, len(node_of) // rng.choice([1, 3, 8, 30])))
        devices = [Device("gpu", rng.choice([-1, *shape.nodes]))] * rng.choice([0, 0, 1, 2])
        ranks = rng.choice([1, 1, 2])
        cpus = choose_cores(machine, count, taken, devices, ranks)
        assert (cpus is None) == (room.total() < count)
        if cpus is None:
            continue
        cores = {shape.siblings(cpu) for cpu in cpus}
        assert cpus.isdisjoint(taken)
        assert union(cores) == cpus
        assert len(cores) == count
        nodes = {node_of[core] for core in cores}
        assert sum(free for _, free in room.most_common(len(nodes) - 1)) < count
        if devices and room[devices[0].node] >= count:
            assert nodes == {devices[0].node}
        assert cpus == choose_cores(machine, count, taken, devices, ranks)
        held.append(cpus)


@pytest.mark.parametrize(
    ("shape", "count", "taken", "homes", "ranks", "expected"),
    [
        pytest.param(TWO_NODES, 4, "0-1", (), 1, "16-19", id="the node with most free cores"),
        pytest.param(TWO_NODES, 4, "16-23", (1,), 1, "24-27", id="a device's node before an emptier one"),
        pytest.param(TWO_NODES, 8, "", (0, 1), 2, "0-3,16-19", id="a part beside each device"),
        pytest.param(TWO_NODES, 8, "0", (0, 1), 1, "16-23", id="one node for one rank that sees every device"),
        pytest.param(TWO_NODES, 2, "", (0, 0, 1, 1), 4, "0,16", id="fewer cores than devices"),
        pytest.param(SUB_NUMA, 4, "16-21,24", (2,), 1, "25-28", id="the nearest node when the device's is full"),
        pytest.param(SUB_NUMA, 12, "0,8-10", (), 1, "16-27", id="two nodes of one socket"),
        pytest.param(TWO_NODES, 24, "", (), 1, "0-23", id="one rank fills a node first"),
        pytest.param(TWO_NODES, 24, "", (), 2, "0-11,16-27", id="two ranks get equal parts"),
        pytest.param(TWO_NODES.but(gib={0: 0}), 4, "16", (), 1, "17-20", id="a node that has memory"),
        pytest.param(SMT_VM, 2, "1", (), 1, "2-5", id="no core of which one sibling is taken"),
        pytest.param(CHIPLETS, 4, "0", (), 1, "2-3,10-11", id="an L3 cache of its own"),
        pytest.param(HYBRID.but(slow="0-7"), 4, "", (), 1, "8-11", id="fast cores first"),
        pytest.param(LAPTOP.but(isolated="0-1"), 2, "", (), 1, "2-3", id="no isolated core"),
        pytest.param(LAPTOP.but(isolated="0-7"), 2, "", (), 1, "0-1", id="isolated cores if there are no others"),
    ],
)
def test_the_choice(shape, count, taken, homes, ranks, expected):
    devices = [Device("gpu", node) for node in homes]
    assert str(choose_cores(probe(shape.reader()), count, ids(taken), devices, ranks)) == expected


def test_a_core_is_taken_through_a_sibling_outside_the_mask():
    reader = TWO_SOCKETS_SMT.but(cpuset="120-123").reader()
    demand = Demand(1, probe(reader))
    assert demand.choose(NO_CPUS, reader) == {120}
    assert demand.choose(ids("0-1"), reader) == {122}


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("3", SMT_VM, 3),
        ("1/2", SMT_VM, 4),
        (" 1 / 3 ", SMT_VM, 2),
        ("1/100", SMT_VM, 1),
        ("Auto", SMT_VM.but(quota=2.5), 3),
        ("auto", SMT_VM, None),
    ],
)
def test_a_request_comes_to_whole_cores(text, shape, expected):
    assert cores_asked(parsers.cores(text), probe(shape.reader())) == expected


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "0-3", "3/2", "0/2", "1/0", "1/", "1/2/3", "all", "9" * 5000, "²"])
def test_a_bad_request_says_what_to_write(text):
    with pytest.raises(ValueError, match="fraction"):
        parsers.cores(text)
