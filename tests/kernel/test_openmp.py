"""One OpenMP thread to a core, on a machine with SMT and two sockets."""

import pytest

from support.launcher import run
from support.openmp import RUNTIMES, compile_team, link_team


@pytest.fixture(scope="module")
def team_object(tmp_path_factory):
    return compile_team(tmp_path_factory.mktemp("openmp"))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_thread_i_is_on_core_i_across_nodes_and_partial_cores(cgroup, team_object, runtime):
    done = run("--engine", "openmp", link_team(team_object, runtime), prefix=cgroup(cpus="3-7,9-12").wrap([]))
    assert done.stdout.split() == ["3", "4", "6", "9", "10", "12"]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_both_siblings_compute_on_request(cgroup, team_object, runtime):
    options = ["--engine", "openmp", "--threads-per-core", "2"]
    done = run(*options, link_team(team_object, runtime), prefix=cgroup(cpus="12-15").wrap([]))
    assert done.stdout.split() == ["12", "13", "14", "15"]
