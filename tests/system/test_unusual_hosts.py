"""Fake NUMA nodes and isolated cpuset partitions, on made-up machines."""

import json

import pytest

from live.samples import pinned, process, server
from numalaunch.live.check import judge
from numalaunch.system.probe import probe
from numalaunch.system.snapshot import open_machine, take_snapshot
from support.machines import CGROUP, Shape, ids
from support.planning import plan

# numa=fake=8, as on a Raspberry Pi 5: every node lists every CPU.
FAKE_NODES = Shape(dict.fromkeys(range(8), "0-3"), sockets=(tuple(range(8)),), gib=dict.fromkeys(range(8), 1))
TWO_FAKE_SOCKETS = Shape({0: "0-7", 1: "0-7", 2: "8-15", 3: "8-15"}, sockets=((0, 1), (2, 3)))
INVALID = "isolated invalid (Cpu list in cpuset.cpus not exclusive)"


def partitioned(own, parent="member"):
    """A container on CPUs 8-15, in a cgroup whose parent is visible."""
    return Shape({0: "0-15"}, cpuset="8-15").with_files(
        {
            "/proc/self/cgroup": "0::/pod/container",
            f"{CGROUP}/pod/cpuset.cpus.partition": parent,
            f"{CGROUP}/pod/container/cpuset.cpus.partition": own,
        }
    )


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [(FAKE_NODES, {0}), (FAKE_NODES.but(mems="5-6"), {5}), (TWO_FAKE_SOCKETS, {0, 2})],
)
def test_a_core_is_on_the_first_usable_node_that_lists_it(shape, nodes):
    assert {core.node for core in probe(shape.reader()).cores} == nodes


@pytest.mark.parametrize(
    ("shape", "line", "memory", "nodes"),
    [
        (FAKE_NODES, "llama-server -m m.gguf", "none", "0-7"),
        (FAKE_NODES, "--replica 1/2 llama-server -m m.gguf", "none", "0-7"),
        (FAKE_NODES, "vllm serve m", "none", "0-7"),
        (FAKE_NODES.but(mems="5-6"), "llama-server -m m.gguf", "none", "5-6"),
        (FAKE_NODES, "--mem-policy bind ./solver", "bind:0-7", "0-7"),
        (FAKE_NODES, "--mem-policy bind --mem-nodes 3 ./solver", "bind:3", "3"),
        (TWO_FAKE_SOCKETS, "--replica 1/2 --mem-policy bind llama-server -m m.gguf", "bind:2-3", "2-3"),
        (TWO_FAKE_SOCKETS, "vllm serve m -tp 2", "bind:0-3", "0-1|2-3"),
    ],
)
def test_the_fake_nodes_of_a_socket_are_all_local(shape, line, memory, nodes):
    got = plan(shape, line)
    assert (got.memory, got.each("nodes")) == (memory, nodes)
    assert "remote-memory" not in got.warnings


@pytest.mark.parametrize(("node", "codes"), [(1, []), (3, ["remote-pages"])])
def test_pages_on_another_fake_node_of_the_same_socket_are_not_remote(node, codes):
    sample = server(TWO_FAKE_SOCKETS, process(pinned("0-7"), mib={node: 500}))
    assert [finding.code for finding in judge([sample])] == codes


@pytest.mark.parametrize(
    ("own", "parent", "isolated"),
    [
        ("isolated", "member", "8-15"),
        ("member", "isolated", "8-15"),
        (INVALID, "isolated", "8-15"),
        ("root invalid", "isolated", "8-15"),
        ("root", "isolated", ""),
        (INVALID, "member", ""),
        ("member", "isolated invalid", ""),
        ("member", "root", ""),
    ],
)
def test_the_nearest_valid_partition_says_whether_cpus_are_isolated(own, parent, isolated):
    assert probe(partitioned(own, parent).reader()).isolated == ids(isolated)


def test_a_program_in_an_isolated_partition_is_warned_and_shown_the_file():
    shape = partitioned("isolated")
    assert "isolated-cpus" in plan(shape, "python3 app.py").warnings
    sources = {limit.name: limit.source for limit in probe(shape.reader()).limits}
    assert sources["isolated"] == f"{CGROUP}/pod/container/cpuset.cpus.partition"


@pytest.mark.parametrize("shape", [FAKE_NODES, TWO_FAKE_SOCKETS, partitioned("member", "isolated")])
def test_a_snapshot_keeps_an_unusual_host(shape, tmp_path):
    (tmp_path / "host.json").write_text(json.dumps(take_snapshot(shape.reader())))
    assert probe(open_machine(str(tmp_path / "host.json"))) == probe(shape.reader())
