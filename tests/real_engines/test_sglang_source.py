"""SGLang's own choice of each rank's CPUs, given what the launcher writes."""

import ctypes
import os
from types import SimpleNamespace

import pytest

from support.foreign import ForeignProcess, source_of
from support.lab import need_cpus
from support.launcher import cpu_ids, install_stand_in, plan, planned_env

pytestmark = pytest.mark.full  # it needs the engines' source

SERVE = ["sglang", "serve", "--model-path", "model", "--device", "cpu"]


@pytest.fixture(params=["0.5.9", "1.0.1"])
def version(request):
    source_of("sglang", request.param)
    return request.param


def list_of_rank(version, env, *, tp, tp_rank, ranks=None, device_id=None):
    """The text that SGLang hands to libnuma. 0.5.9 looks it up by TP rank, later releases by local device id."""
    process = ForeignProcess(source_of("sglang", version), env)
    module = "sglang.srt.model_executor.model_runner" if version == "0.5.9" else "sglang.srt.utils.numa_utils"
    two_nodes = {"get_cpu_ids_by_node": lambda: ["0-59", "60-119"]}
    bind = process.lift(module, ["init_threads_binding"], **two_nodes)["init_threads_binding"]
    if version != "0.5.9":
        return bind(numa_index=tp_rank if device_id is None else device_id, world_size=ranks or tp)
    runner = SimpleNamespace(tp_size=tp, tp_rank=tp_rank)
    bind(runner)
    return runner.local_omp_cpuid


def planned_lists(planned):
    return [rank["cpus"] for rank in planned["ranks"]]


@pytest.mark.parametrize("tp", [1, 2, 3, 6])
@pytest.mark.parametrize("cpus", ["0-239", "60,100-119,181-191"])
def test_each_rank_gets_its_planned_cpus(pod, version, tp, cpus):
    planned = plan("--machine", pod(cpus), "--", *SERVE, "--tp", tp)
    lists = [list_of_rank(version, planned_env(planned), tp=tp, tp_rank=rank) for rank in range(tp)]
    assert lists == planned_lists(planned)
    assert {cpu for text in lists for cpu in cpu_ids(text)} <= set(cpu_ids(planned["affinity"]))


def test_data_parallel_workers_get_lists_of_their_own(pod):
    planned = plan("--machine", pod("0-239"), "--", *SERVE, "--tp", 2, "--dp", 2)
    env = planned_env(planned)
    lists = [list_of_rank("1.0.1", env, tp=2, tp_rank=index % 2, ranks=4, device_id=index) for index in range(4)]
    assert lists == planned_lists(planned)


def test_the_list_suits_the_installed_release_on_a_second_host(tmp_path, version):
    need_cpus(1)
    env = install_stand_in(tmp_path, "sglang", ("sglang", version))
    planned = plan("--", *SERVE, "--tp", 2, "--nnodes", 2, "--node-rank", 1, env=env)
    assert [list_of_rank(version, planned_env(planned), tp=2, tp_rank=1, device_id=0)] == planned_lists(planned) != [""]


@pytest.mark.parametrize("options", [[], ["--pin", "never"], ["--num-cpus", "1"]], ids=["pinned", "never", "budget"])
def test_libnuma_parses_the_list_even_when_asked_not_to_pin(version, options):
    """SGLang dereferences the result unchecked, so a word or a CPU outside the mask would crash it."""
    need_cpus(1)
    try:
        parse = ctypes.CDLL("libnuma.so.1").numa_parse_cpustring
    except OSError:
        pytest.skip("libnuma is not installed: apt-get install libnuma1")
    parse.argtypes, parse.restype = [ctypes.c_char_p], ctypes.c_void_p
    planned = plan(*options, "--", *SERVE)
    text = list_of_rank(version, planned_env(planned), tp=1, tp_rank=0)
    assert parse(os.fsencode(text)) is not None
    assert [text] == [rank["cpus"] or planned["affinity"] for rank in planned["ranks"]]
