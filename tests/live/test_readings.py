"""The /proc files of kernels other than this one, and the rates that two readings give."""

import os
import subprocess

import pytest

from numalaunch.live.discovery import tree_of
from numalaunch.live.pages import parse_numa_maps
from numalaunch.live.readings import (
    QuotaTotals,
    Reading,
    Schedule,
    Task,
    idle_between,
    parse_schedstat,
    rates,
    throttling_between,
)
from numalaunch.live.sampler import read_server
from numalaunch.model.errors import LaunchError
from numalaunch.system.probe import read_cpu_times
from numalaunch.system.reader import LiveReader, Reader
from numalaunch.system.tasks import Stat, parse_stat

KIB = 1 << 10


@pytest.mark.parametrize(("name", "shown"), [(b"a) S 1 (b", "a) S 1 (b"), (b"", ""), (b"x\n\x1b\xff", "x??\ufffd")])
def test_a_name_cannot_shift_the_fields_after_it(name, shown):
    line = b"7 (" + name + b") R " + b" ".join(b"%d" % field for field in range(4, 53))
    assert parse_stat(os.fsdecode(line)) == Stat(
        shown, "R", 4, kernel=False, ticks=14 + 15, started=22, resident_pages=24, cpu=39
    )


def test_empty_and_zeroed_files_mean_unknown():
    assert [parse_stat(""), parse_schedstat(""), parse_schedstat("0 0 0\n")] == [None] * 3


@pytest.mark.parametrize(
    ("line", "kind", "kib", "policy_nodes"),
    [
        ("default heap anon=3 dirty=3 N0=1 N65=2 kernelpagesize_kB=4", "private", {0: 4, 65: 8}, ""),
        ("bind=static:1 anon=2 N1=2 kernelpagesize_kB=64", "private", {1: 128}, "1"),
        ("prefer (many):2-3 anon=1 N2=1 kernelpagesize_kB=4", "private", {2: 4}, "2-3"),
        ("default file=/anon_hugepage\\040(deleted) huge anon=1 N1=1 kernelpagesize_kB=2048", "private", {1: 2048}, ""),
        ("interleave:0-1 anon=2 N0=1 N1=1 kernelpagesize_kB=4", "interleaved", {0: 4, 1: 4}, ""),
        ("weighted interleave:0,2 anon=1 N2=1 kernelpagesize_kB=4", "interleaved", {2: 4}, ""),
        ("default file=/m\\040N7\\0759.gguf mapped=5 N1=5 kernelpagesize_kB=4", "shared", {1: 20}, ""),
        ("default anon=4 dirty=4 mapmax=2 N0=4 kernelpagesize_kB=4", "shared", {0: 16}, ""),
    ],
)
def test_pages(line, kind, kib, policy_nodes):
    pages = parse_numa_maps(f"7f00 {line}\n7f10 local\n")
    assert {name: counts for name, counts in pages.by_kind().items() if counts} == {
        kind: {node: size * KIB for node, size in kib.items()}
    }
    assert str(pages.policy_nodes) == policy_nodes


def test_cpu_ids_survive_an_offline_cpu(tmp_path):
    def times(text):
        (tmp_path / "proc/stat").write_text(text)
        return read_cpu_times(Reader(str(tmp_path)))

    (tmp_path / "proc").mkdir()
    first = times("cpu 9 9 9 9\ncpu0 0 0 0 0 0 0 0 0 0 0\ncpu2 0 0 0 0 0 0 0 0 0 0\nintr 5")
    last = times("cpu0 80 0 20 0 0 0 0 0 80 0\ncpu2 25 0 0 70 5 0 0 0 0 0\ncpu3 1 1 1 1")
    assert idle_between(first, last) == {0: 0.0, 2: 0.75}


def task(at, state, ticks=0, schedule=None):
    return Task(1, 1, at, Stat("", state, 0, False, ticks, 0, 0, 0), schedule and Schedule(*schedule))


@pytest.mark.parametrize(
    ("first", "last", "throttled", "expected"),
    [
        (task(0, "R", 0, (1, 1)), task(2, "R", 0, (2, 1.5)), False, (0.5, 0.25)),
        (task(0, "R", 0, (1, 1)), task(2, "R", 0, (1, 1)), False, (0, 1)),  # starved throughout
        (task(0, "R", 0, (1, 1)), task(2, "R", 0, (1.5, 1)), True, (0.25, 0.75)),
        (task(0, "S", 0, (1, 1)), task(2, "R", 0, (2, 9)), False, (0.5, 0.5)),  # an old delay, booked late
        (task(0, "R", 0), task(2, "R", 100), False, (0.5, 0.5)),  # no schedstat
        (task(0, "S", 0), task(2, "R", 100), False, (0.5, 0)),
    ],
)
def test_rates(first, last, throttled, expected):
    assert rates(first, last, throttled) == expected


def test_the_worst_throttled_ancestor_counts():
    first = Reading(0, {}, {"own": QuotaTotals(0, 0, 0), "parent": QuotaTotals(5, 5, 1), "root": QuotaTotals(0, 0, 0)})
    last = Reading(
        2, {}, {"own": QuotaTotals(20, 1, 0.1), "parent": QuotaTotals(25, 15, 4), "root": QuotaTotals(0, 0, 0)}
    )
    found = throttling_between(first, last)
    assert (found.source, found.periods, found.throttled, found.stalled) == ("parent", 20, 10, 1.5)


def test_a_cgroup_that_the_server_entered_during_the_sample_is_passed_over():
    assert (
        throttling_between(
            Reading(0, {}, {"old": QuotaTotals(0, 0, 0)}), Reading(1, {}, {"new": QuotaTotals(20, 20, 1)})
        )
        is None
    )


def test_a_live_process_whose_sampled_threads_have_all_ended_is_named():
    reader, nothing = LiveReader(), Reading(0, {}, {})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process, pytest.raises(LaunchError, match="every thread"):
        read_server(reader, tree_of(reader, process.pid), nothing, nothing, {}, with_pages=False)
