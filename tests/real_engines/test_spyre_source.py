"""The Spyre plugin's own thread-count code, under both of its names, given what the launcher writes."""

import math
from types import SimpleNamespace

import pytest

from support.foreign import ForeignProcess, source_of
from support.launcher import install_stand_in, plan, planned_env

pytestmark = pytest.mark.full  # it needs the engines' source

RELEASES = {"vllm-spyre": "1.10.0", "sendnn-inference": "2.6.3"}
OVERRIDES = ["VLLM_SPYRE_NUM_CPUS", "SENDNN_INFERENCE_NUM_CPUS"]


@pytest.fixture(params=RELEASES)
def plugin(request):
    source_of(request.param, RELEASES[request.param])
    return request.param


def threads_per_worker(plugin, env, workers):
    """Run the plugin's start-up check, and return the thread counts that it exports."""
    package = plugin.replace("-", "_")
    process = ForeignProcess(source_of(plugin, RELEASES[plugin]), env, real=[f"{package}.envs"])
    names = ["THREADING_ENVS", "get_cpu_count", "_check_threading_config"]
    members = process.lift(f"{package}.platform", names, math=math, envs_spyre=process.get(f"{package}.envs"))
    text_only = SimpleNamespace(model_config=SimpleNamespace(is_multimodal_model=False))
    type("Platform", (), members | {"_config": text_only})._check_threading_config(workers)
    return {int(process.env[name]) for name in members["THREADING_ENVS"]}


@pytest.mark.parametrize(
    ("options", "workers", "threads"),
    [([], 1, 16), ([], 4, 4), ([], 3, 5), (["--num-cpus", "3500m"], 2, 1)],
    ids=["one-worker", "four-workers", "rounds-down", "budget"],
)
def test_workers_share_the_pods_physical_cores(plugin, pod, options, workers, threads):
    command = ["vllm", "serve", "model", "-tp", workers]
    planned = plan("--machine", pod("60-75,180-195"), "--engine", "spyre", *options, "--", *command)
    assert {rank["threads"] for rank in planned["ranks"]} == {threads}
    assert threads_per_worker(plugin, planned_env(planned), workers) == {threads}


@pytest.mark.parametrize("override", OVERRIDES)
def test_either_override_reaches_either_release(plugin, pod, override):
    env = {override: "6"}
    planned = plan("--machine", pod("60-75"), "--engine", "spyre", "--", "vllm", "serve", "m", "-tp", 2, env=env)
    assert threads_per_worker(plugin, planned_env(planned, env), 2) == {3}


def test_with_its_own_set_up_off_every_variable_that_it_would_set_is_set(plugin, pod):
    env = {f"{plugin.replace('-', '_').upper()}_UPDATE_THREAD_CONFIG": "0"}
    planned = plan("--machine", pod("60-75"), "--engine", "spyre", "--", "vllm", "serve", "m", "-tp", 2, env=env)
    assert threads_per_worker(plugin, planned_env(planned, env), 2) == {8}


def test_the_installed_plugin_is_recognised(plugin, tmp_path):
    env = install_stand_in(tmp_path, "vllm", ("vllm", "0.19.1"), (plugin.replace("-", "_"), RELEASES[plugin]))
    planned = plan("--num-cpus", "1", "--", "vllm", "serve", "model", env=env)
    assert planned["engine"] == "spyre"
    assert threads_per_worker(plugin, planned_env(planned), 1) == {1}
