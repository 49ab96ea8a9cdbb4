"""Stored launch records, as `check`, `repin` and inner launchers find them."""

import json
import subprocess
from pathlib import Path

import pytest

from live.samples import record, server, threads, worker
from numalaunch.live.repair.replan import replan
from numalaunch.system import launch_record
from support.machines import GPU_HOST, TWO_NODES

STORED = json.loads(Path(__file__).with_name("record-v1.json").read_text())
LAUNCH = record(GPU_HOST, "--reserve 2 vllm serve m -tp 2")


@pytest.fixture
def path():
    """The record of a live process."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        written = Path(launch_record.write(LAUNCH.replace(pid=process.pid)))
        yield written
        written.unlink()


def found(path):
    return launch_record.find(int(path.name.split("-")[3]))


def test_a_record_reads_back(path):
    got = found(path)
    assert (got.workload, got.devices, got.options, got.flags) == (
        LAUNCH.workload,
        LAUNCH.devices,
        {"reserve": "2"},
        ("reserve",),
    )
    assert (got.plan.ranks, got.cpuset) == (LAUNCH.plan.ranks, LAUNCH.cpuset)


@pytest.mark.parametrize(("now", "cpus"), [("0-31", "4-9"), ("16-31", "16-29")])
def test_a_record_of_the_first_release_is_read_and_replanned(path, now, cpus):
    """Stored by `--reserve 2` with the bind list 4-11, in the cpuset 0-15."""
    path.write_text(json.dumps(STORED))
    got = found(path)
    assert (str(got.plan.ranks[0].cpus), str(got.plan.memory), got.options) == ("4-9", "bind:0", {"reserve": "2"})
    plan = replan(server(TWO_NODES.but(cpuset=now), worker(threads(now, 6)), launch=got))
    assert str(plan.ranks[0].cpus) == cpus


def test_a_new_record_keeps_the_fields_of_the_first_release(path):
    document = json.loads(path.read_text())
    assert document.keys() >= STORED.keys() and document["plan"].keys() >= STORED["plan"].keys()


def paths_in(value, start=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [start, *(path for key, item in inner for path in paths_in(item, (*start, key)))]


@pytest.mark.parametrize("damage", [None, -1, 1e999, "x", "9-1", [3], {"a": 1}])
def test_any_edited_field_is_read_or_named(path, damage):
    text = path.read_text()
    refused = 0
    for *parents, key in paths_in(json.loads(text))[1:]:
        document = part = json.loads(text)
        for parent in parents:
            part = part[parent]
        part[key] = damage
        path.write_text(json.dumps(document))
        try:
            found(path)
        except launch_record.DamagedRecord as error:
            assert str(error).endswith(path.name)
            refused += 1
    assert refused > 10


def test_a_record_of_a_later_version_counts_as_absent(path):
    path.write_text(json.dumps({**STORED, "version": 2}))
    assert found(path) is None
