"""Each vLLM release has its own way to be told not to bind. The launcher finds the release from its dist-info."""

from pathlib import Path

import pytest

from support.lab import need_cpus, need_path
from support.launcher import cpu_ids, install_stand_in, observe, plan
from support.vllm_oracle import Host, Parallel, planned_workers, start_vllm

pytestmark = pytest.mark.full  # it needs the engines' source


@pytest.fixture(scope="module")
def host():
    need_cpus(2)
    need_path(Path("/sys/devices/system/node"), "needs a kernel with NUMA support")
    return Host.read(Path("/"))


@pytest.mark.parametrize(
    "parallel",
    [Parallel(), Parallel(tp=2), Parallel(dp=2), Parallel(tp=2, nnodes=2, node_rank=1)],
    ids=["one-rank", "tp2", "dp2", "second-of-two-hosts"],
)
def test_a_budget_leaves_workers_unbound_where_the_release_allows(tmp_path, host, vllm_version, parallel):
    env = install_stand_in(tmp_path, "vllm", ("vllm", f"{vllm_version}+cpu"))
    planned = plan("--num-cpus", "2", "--", *parallel.command, env=env)
    seen = observe("--num-cpus", "2", command=parallel.command, env=env)
    workers = start_vllm(vllm_version, host, cpu_ids(seen.cpus), seen.env, parallel)

    assert planned["pinned"] == (vllm_version == "0.20.0")  # which crashes on nobind
    if planned["pinned"]:
        assert workers == planned_workers(planned)
    else:
        assert [worker.cpus for worker in workers] == [None] * len(planned["ranks"])
        assert seen.env["OMP_NUM_THREADS"] == "1"
