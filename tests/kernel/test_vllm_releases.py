"""Plans that depend on the installed vLLM, made live on two nodes and then given to that release's own code."""

from pathlib import Path

from support.launcher import cpu_ids, install_stand_in, observe
from support.vllm_oracle import Host, Parallel, start_vllm


def test_data_parallel_workers_under_a_quota_start_with_local_memory(cgroup, tmp_path, vllm_version):
    """A pod on the second node is the hard case: left alone, worker i looks for memory on node i."""
    env, parallel = install_stand_in(tmp_path, "vllm", ("vllm", f"{vllm_version}+cpu")), Parallel(dp=2)
    seen = observe(command=parallel.command, env=env, prefix=cgroup(cpus="8-15", quota=4).wrap([]))
    workers = start_vllm(vllm_version, Host.read(Path("/")), cpu_ids(seen.cpus), seen.env, parallel)

    assert all(worker.nodes in (None, [1]) for worker in workers)
    if vllm_version == "0.20.0":  # it crashes on nobind, so it has to be pinned
        assert [worker.cpus for worker in workers] == [[8], [12]]
    else:
        assert [worker.cpus for worker in workers] == [None, None]
        assert seen.env["OMP_NUM_THREADS"] == "1"
