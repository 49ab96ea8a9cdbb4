"""The text stays readable from 2 CPUs to 512."""

from live.samples import COUNTED, asleep, pinned, process, record, server, stack, threads, worker
from numalaunch.live.check import judge
from numalaunch.live.findings import Report
from numalaunch.live.report_text import as_text
from support.machines import LAPTOP, Shape

HUGE = Shape({0: "0-127,256-383", 1: "128-255,384-511"}, smt_offset=256)


def text_of(*servers):
    return as_text(Report(servers, judge(servers), 1.0))


def huge_server():
    first = worker(stack("0", 2), pinned("2-126"), asleep("0", 45), mib={0: 40_000})
    second = worker(pinned("128-254"), mib={0: 30_000, 1: 10_000})
    tree = process(threads("0-511", run=0.3, on=127)), first, second, *(process(asleep("0")) for _ in range(40))
    return server(HUGE, *tree, launch=record(HUGE, "vllm serve m -tp 2"))


def test_the_map_marks_each_core():
    sample = server(LAPTOP, worker(stack("1", 2), pinned("2-3")), launch=record(LAPTOP, "--cpus 1-6 vllm serve m"))
    assert "node 0  -!##..r-  CPUs 0-7" in text_of(sample).splitlines()


def test_the_first_line_carries_the_whole_finding():
    resized = server(HUGE.but(cpuset="3-90,300-380"), process(asleep("3")), launch=record(HUGE, COUNTED))
    first = text_of(server(LAPTOP, process(pinned("0"))), resized).splitlines()[0]
    assert first.startswith(f"warning: server {resized.pid}: ") and first.endswith("3-90,300-380 [cpuset-changed]")


def test_512_cpus_fit_two_screens_and_every_busy_thread_is_placed():
    sample = huge_server()
    text = text_of(sample)
    lines = text.splitlines()
    assert len(lines) < 100 and all(len(line) <= 102 for line in lines if not line.startswith("warning: "))
    assert all(f"{thread.tid}@{thread.cpu}" in text.split() for thread in sample.pooled)
    assert "and 32 more with no thread at work" in text
