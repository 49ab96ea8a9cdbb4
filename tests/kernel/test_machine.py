"""The guest is the machine that the other tests here assume."""

import subprocess
from pathlib import Path


def test_the_guest_has_two_nodes_with_smt_and_one_without_cpus():
    system = Path("/sys/devices/system")
    assert [(system / f"node/node{node}/cpulist").read_text().strip() for node in range(3)] == ["0-7", "8-15", ""]
    assert (system / "cpu/cpu9/topology/thread_siblings_list").read_text() == "8-9\n"


def test_a_cgroup_confines_what_runs_in_it(cgroup):
    command = cgroup(cpus="8-11", mems="1").child().wrap(["grep", "allowed_list", "/proc/self/status"])
    assert subprocess.check_output(command, text=True).split()[1::2] == ["8-11", "1"]
