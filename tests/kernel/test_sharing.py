"""What the rules for shared machines assume of the kernel."""

import subprocess
import sys
import tempfile
from pathlib import Path

from support.launcher import cpu_ids, install_stand_in, observe
from support.witness import PAGES

NODE_CPUS = {0: "0-7", 1: "8-15"}


def test_pin_node_keeps_threads_and_pages_on_one_node(cgroup):
    seen = observe("--pin", "node", prefix=cgroup(quota=2).wrap([]))
    (node,) = seen.pages
    assert (seen.cpus, seen.policy, seen.pages) == (NODE_CPUS[node], f"prefer:{node}", {node: PAGES})
    assert seen.env["OMP_NUM_THREADS"] == "2"


def test_pin_node_avoids_a_full_node(cgroup):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as filler:
        subprocess.run(["numactl", "--membind=0", "fallocate", "--length=600M", filler.name], check=True)
        assert observe("--pin", "node", prefix=cgroup(quota=2).wrap([])).cpus == NODE_CPUS[1]


def test_memory_high_sizes_the_cache(cgroup, tmp_path):
    group = cgroup(cpus="8-15")
    (group.path / "memory.high").write_text("512M")
    env = install_stand_in(tmp_path, "vllm", ("vllm", "0.30.0+cpu"))
    seen = observe(command=["vllm", "serve", "m"], env=env, prefix=group.wrap([]))
    assert (seen.env["VLLM_CPU_KVCACHE_SPACE"], "0.5 GiB limit" in seen.log) == ("1", True)


def test_numactl_leaves_a_mask_for_a_whole_node_but_not_the_cpuset(cgroup):
    """So vLLM's workers can reach their nodes from EngineCore's, and would also leave a replica's share."""
    ask = [sys.executable, "-ISc", "import os; print(*sorted(os.sched_getaffinity(0)), sep=',')"]
    nested = ["numactl", "--cpunodebind=0", "--membind=0", "numactl", "--cpunodebind=1", "--membind=1", *ask]
    assert cpu_ids(subprocess.check_output(cgroup(cpus="4-11").wrap(nested), text=True).strip()) == [8, 9, 10, 11]


def test_a_device_that_the_cgroup_denies_is_not_granted(tmp_path):
    """As Slurm denies the GPUs of other jobs."""
    ask = (
        "from numalaunch.system.accelerators import is_granted; from numalaunch.system.reader import LiveReader; "
        "print([is_granted(LiveReader(), f'/dev/{name}') for name in ('zero', 'full')])"
    )
    subprocess.run(["mount", "-t", "cgroup", "-o", "devices", "none", tmp_path], check=True)
    job = Path(tempfile.mkdtemp(dir=tmp_path))
    try:
        (job / "devices.deny").write_text("c 1:7 rwm")
        joined = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', job / "cgroup.procs", sys.executable, "-c", ask]
        assert subprocess.check_output(joined, text=True) == "[True, False]\n"
    finally:
        job.rmdir()
        subprocess.run(["umount", tmp_path], check=True)
