"""A C OpenMP program under each runtime, on this machine."""

import pytest

from support.lab import need_cpus
from support.launcher import cpu_ids, plan, run
from support.openmp import RUNTIMES, compile_team, link_team

# Left in place, each of these overrides OMP_PLACES in some runtime.
RIVAL_SETTINGS = {"KMP_AFFINITY": "disabled", "GOMP_CPU_AFFINITY": "0", "KMP_HW_SUBSET": "1c", "OMP_PROC_BIND": "false"}


@pytest.fixture(scope="module")
def team_object(tmp_path_factory):
    need_cpus(2)
    return compile_team(tmp_path_factory.mktemp("openmp"))


@pytest.fixture(params=RUNTIMES)
def team(request, team_object):
    return link_team(team_object, request.param)


@pytest.mark.parametrize("inherited", [{}, RIVAL_SETTINGS], ids=["clean", "rival-settings"])
def test_thread_i_is_on_core_i(team, inherited):
    options = ["--engine", "openmp", "--pin", "always", "--", team]
    (rank,) = plan(*options)["ranks"]
    masks = run(*options, env=inherited).stdout.split()
    assert [cpu_ids(mask) for mask in masks] == [[cpu] for cpu in cpu_ids(rank["cpus"])]


def test_a_count_without_pinning_leaves_the_thread_free(team):
    masks = run("--engine", "openmp", "--num-cpus", "1", "--", team).stdout.split()
    assert [cpu_ids(mask) for mask in masks] == [need_cpus(2)]
