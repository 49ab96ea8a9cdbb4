"""Stored launch records, as `check`, `repin` and inner launchers find them."""

import contextlib
import json
import os
import random
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from live.samples import record, server, threads, worker
from numalaunch.live.check import judge
from numalaunch.live.findings import Report
from numalaunch.live.moves import Caller, plan_moves
from numalaunch.live.replan import record_after, recount, replan
from numalaunch.live.report_data import as_document
from numalaunch.live.report_text import as_text
from numalaunch.model.errors import LaunchError
from numalaunch.resolve.resolution import resolve
from numalaunch.resolve.subject import read_subject
from numalaunch.system import launch_record
from support.machines import GPU_HOST, TWO_NODES

STORED = json.loads(Path(__file__).with_name("record-v1.json").read_text())
DAMAGES = [None, True, -1, 0, 999, 2**63, 0.0, 1e999, "", "x", "auto", "9-1", "4000", "\ud800", [], [3], {}, {"a": 1}]
OWN_LIST = {"VLLM_CPU_OMP_THREADS_BIND": "8-11|16-19"}
NOW = TWO_NODES.but(cpuset="8-23", quota=12)
NOW_READER = NOW.reader()
LAUNCH = record(GPU_HOST, "--reserve 2 vllm serve m -tp 2")


@pytest.fixture
def path():
    """The record of a live process."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        written = Path(launch_record.write(LAUNCH._replace(pid=process.pid)))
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


def test_the_quota_of_a_record_of_the_first_release_is_read_from_its_limits(path):
    limits = [{"name": "quota", "value": "2.5 CPUs", "source": "cpu.max"}]
    path.write_text(json.dumps({**STORED, "plan": {**STORED["plan"], "limits": limits}}))
    assert found(path).quota == 2.5


def paths_in(value, start=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [start, *(path for key, item in inner for path in paths_in(item, (*start, key)))]


def use_in_every_command(launch):
    """What check, repin, the watcher and an inner launch do with a record. Each may refuse, but only in words."""
    sample = server(NOW, worker(threads("8-23", 2)), worker(threads("8")), launch=launch)
    report = Report((sample,), judge([sample]), 1.0)
    as_text(report).encode()
    json.dumps(as_document(report), allow_nan=False)
    with contextlib.suppress(LaunchError):
        plan = replan(sample)
        plan_moves(sample, plan, Caller.WATCHER)
        recount(sample, plan)
        json.loads(launch_record.encoded(record_after(launch, plan, sample.machine)))
    with (
        contextlib.suppress(LaunchError),
        mock.patch.object(launch_record, "find", return_value=launch),
        mock.patch("os.sched_getaffinity", return_value=launch.plan.affinity),
    ):
        resolve(read_subject({}, ["true"], {}, live=True), NOW_READER)


def edited(text, place, damage):
    document = part = json.loads(text)
    for parent in place[:-1]:
        part = part[parent]
    part[place[-1]] = damage
    return json.dumps(document)


def test_any_edited_field_is_used_or_named(path):
    """A seeded part of all edits. With NUMALAUNCH_ALL_EDITS=1 it tries every one, which takes a minute."""
    launches = [LAUNCH, record(TWO_NODES.but(quota=30), "--replica 0/1 vllm serve m -tp 2", OWN_LIST)]
    texts = [*(launch_record.encoded(launch).decode() for launch in launches), json.dumps(STORED)]
    edits = [(text, place, damage) for text in texts for place in paths_in(json.loads(text))[1:] for damage in DAMAGES]
    used = refused = 0
    for edit in edits if os.environ.get("NUMALAUNCH_ALL_EDITS") else random.Random(0).sample(edits, 400):
        path.write_text(edited(*edit))
        try:
            if launch := found(path):
                use_in_every_command(launch)
                used += 1
        except launch_record.DamagedRecord as error:
            assert str(error).endswith(path.name)
            refused += 1
        except Exception as error:
            raise AssertionError(edit[1:]) from error
    assert min(used, refused) > 50


def test_a_record_of_a_later_version_counts_as_absent(path):
    path.write_text(json.dumps({**STORED, "version": 2}))
    assert found(path) is None
