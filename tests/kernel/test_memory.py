"""Where pages really land, read from numa_maps."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.launcher import observe, run
from support.witness import PAGES


@pytest.fixture(scope="module")
def without_libnuma():
    """A command prefix under which libnuma cannot be loaded."""
    libraries = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    library = re.search(r"libnuma\.so\.1 .*x86-64.* => (.*)", libraries)
    if not library:
        pytest.skip("there is no libnuma to compare the fallback with: apt-get install libnuma1")
    return ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null "$0" && exec "$@"', Path(library[1]).resolve()]


@pytest.fixture(params=["libnuma", "syscall"])
def backend(request, without_libnuma):
    return without_libnuma if request.param == "syscall" else []


def test_hiding_libnuma_selects_the_fallback(without_libnuma):
    ask = [sys.executable, "-c", "import numalaunch_native; print(numalaunch_native.Numa().backend)"]
    assert subprocess.check_output(ask, text=True) == "libnuma\n"
    assert subprocess.check_output([*without_libnuma, *ask], text=True) == "syscall\n"


# The CPUs are on node 1, where first touch would put every page, so only the policy can explain other nodes.
@pytest.mark.parametrize(
    ("policy", "nodes", "held", "pages"),
    [
        ("bind", "0", "bind:0", {0: PAGES}),
        ("preferred", "2", "prefer:2", {2: PAGES}),
        ("interleave", "0,2", "interleave:0,2", {0: PAGES / 2, 2: PAGES / 2}),
    ],
    ids=["bind", "preferred", "interleave"],
)
def test_pages_follow_the_policy(cgroup, backend, policy, nodes, held, pages):
    seen = observe("--mem-policy", policy, "--mem-nodes", nodes, prefix=cgroup(cpus="8-15").wrap(backend))
    assert seen.policy == held
    assert seen.pages == pytest.approx(pages, rel=0.25)  # interleaving moves by huge pages


def test_bind_takes_the_node_of_the_cpus(cgroup, backend):
    seen = observe("--mem-policy", "bind", prefix=cgroup(cpus="8-15").wrap(backend))
    assert (seen.cpus, seen.policy, seen.pages) == ("8-15", "bind:1", {1: PAGES})


def test_policy_none_leaves_first_touch(cgroup):
    seen = observe("--engine", "vllm", "--ranks", "1", "--mem-policy", "none", prefix=cgroup(cpus="8-15").wrap([]))
    assert (seen.policy, seen.pages) == ("default", {1: PAGES})


def test_a_sole_rank_over_two_nodes_interleaves_and_spares_the_node_without_cpus():
    seen = observe("--engine", "llamacpp", "--span", "all")
    assert seen.policy == "interleave:0-1"
    assert seen.pages == pytest.approx({0: PAGES / 2, 1: PAGES / 2}, rel=0.25)


def test_a_node_outside_cpuset_mems_gives_way_with_a_warning(cgroup):
    seen = observe("--mem-policy", "bind", prefix=cgroup(cpus="8-15", mems="0,2").wrap([]))
    assert (seen.policy, seen.pages) == ("bind:0", {0: PAGES})
    assert "remote-memory" in seen.log


def test_strict_refuses_remote_memory_before_the_command_runs(cgroup):
    done = run("--strict", "--", "echo", "started", prefix=cgroup(cpus="8-15", mems="0").wrap([]), check=False)
    assert (done.returncode, done.stdout) == (125, "")


def test_asking_for_a_node_outside_cpuset_mems_is_refused(cgroup):
    done = run("--mem-nodes", "2", "--", "echo", "started", prefix=cgroup(mems="0-1").wrap([]), check=False)
    assert (done.returncode, done.stdout) == (125, "")
    assert "--mem-nodes" in done.stderr
