"""What a program gets when nothing is known of it."""

import pytest

from support.machines import GPU_HOST, LAPTOP
from support.planning import plan

OWN_POOLS = ("ORT_INTRA_OP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "LLAMA_ARG_THREADS")


@pytest.mark.parametrize("shape", [LAPTOP.but(cpuset="0-2"), LAPTOP.but(quota=3)])
@pytest.mark.parametrize("env", [{}, {"OMP_NUM_THREADS": "1"}])
def test_libraries_with_pools_of_their_own_get_the_whole_share(shape, env):
    got = plan(shape, "python3 main.py", env)["env"]
    assert ([got[name] for name in OWN_POOLS], "N_THREADS" in got) == (["3"] * 4, False)


@pytest.mark.parametrize("command", ["tritonserver", "python3 front_end.py", "./start.sh"])
def test_it_keeps_the_nodes_of_all_its_devices(command):
    got = plan(GPU_HOST, command)
    assert (got["affinity"], got.memory) == ("0-31", "none")


def test_devices_on_one_node_draw_it_there():
    got = plan(GPU_HOST, "tritonserver", {"CUDA_VISIBLE_DEVICES": "2,3"})
    assert (got["affinity"], got.memory) == ("16-31", "preferred:1")
