"""vLLM's workers reach their GPUs' nodes by its own means."""

import pytest

from support.machines import GPU_HOST, SUB_NUMA, Shape
from support.planning import installed, plan

HALF_WITH_GPUS = SUB_NUMA.but(gpus=(0, 0, 2, 2))
BOUND = "--numa-bind --numa-bind-nodes 0 0 2 2"


def planned(tmp_path, shape, version, line):
    """The mask, the memory policy and the added arguments."""
    reader, env = installed(shape, tmp_path, *([f"vllm-{version}"] if version else []))
    got = plan(None, line, env, reader)
    typed = line.split()[line.split().index("vllm") :]
    return got["affinity"], got.memory, " ".join(got["command"][len(typed) :]), got.warnings


@pytest.fixture(autouse=True)
def _policy_calls_are_allowed(monkeypatch):
    monkeypatch.setattr("numalaunch.command.installation.Installation.may_set_memory_policy", lambda self: True)


@pytest.mark.parametrize(
    ("shape", "version", "flags", "expected"),
    [
        (HALF_WITH_GPUS, "0.35.0", "-tp 4", ("0-31", "none", "")),
        (HALF_WITH_GPUS, "0.35.0", "-tp 2", ("0-7", "preferred:0", "")),
        (HALF_WITH_GPUS, "0.30.0", "-tp 4", ("0-7,16-23", "none", BOUND)),
        (HALF_WITH_GPUS, "0.20.0", "-tp 2 -dp 2", ("0-7,16-23", "none", BOUND)),
        (HALF_WITH_GPUS.but(cpuset="4-19"), "0.35.0", "-tp 4", ("4-7,16-19", "none", BOUND)),
        (GPU_HOST, "0.35.0", "-tp 2 --device-ids 3,0", ("0-31", "none", "--numa-bind --numa-bind-nodes 1 0")),
        (HALF_WITH_GPUS, "0.19.1", "-tp 4", ("0-7,16-23", "none", "")),
        (HALF_WITH_GPUS, "", "-tp 4 --device-ids 0,1,2,3", ("0-7,16-23", "none", "")),
        (HALF_WITH_GPUS, "0.35.0", "-tp 4 --no-numa-bind", ("0-7,16-23", "none", "")),
        (HALF_WITH_GPUS, "0.30.0", "-tp 4 --cpu-offload-gb 90", ("0-7,16-23", "none", "")),
        (HALF_WITH_GPUS, "0.30.0", "-tp 4 --offload-group-size 8", ("0-7,16-23", "none", "")),
        (HALF_WITH_GPUS, "0.30.0", "-tp 4 --cpu-offload-gb 0", ("0-7,16-23", "none", BOUND)),
        (HALF_WITH_GPUS, "0.30.0", "--distributed-executor-backend ray", ("0-31", "none", "")),
        (GPU_HOST, "0.30.0", "-tp 2 --numa-bind", ("0-31", "none", "")),
        (GPU_HOST, "0.30.0", "--numa-bind --numa-bind-nodes 1", ("0-31", "none", "")),
        (GPU_HOST.but(cpuset="4-27"), "0.30.0", "-tp 3 --numa-bind", ("4-27", "none", "--numa-bind-nodes 0 0 1")),
        (GPU_HOST.but(cpuset="4-27", quota=4), "0.30.0", "--numa-bind", ("4-27", "none", "--numa-bind-nodes 0")),
    ],
)
def test_who_binds_the_workers(tmp_path, shape, version, flags, expected):
    assert planned(tmp_path, shape, version, f"vllm serve m {flags}") == (*expected, [])


@pytest.mark.parametrize(
    ("version", "line", "added", "warnings"),
    [
        ("0.36.0", "vllm serve m -dp 4 -dpl 4", "--numa-bind --numa-bind-nodes 0 0 1 1", []),
        ("0.36.0", "vllm serve m -dp 4 --numa-bind", "--numa-bind-nodes 0 0 1 1", []),
        ("0.35.0", "vllm serve m -dp 4 -dpl 4", "", ["binding-bypassed"]),
        ("0.30.0", "vllm serve m -dp 4 --numa-bind --numa-bind-nodes 0 0 1 1", "", ["binding-bypassed"]),
        ("0.35.0", "vllm serve m -dp 2", "", []),
    ],
)
def test_multi_port_children_get_the_flags_only_where_each_reads_its_part(tmp_path, version, line, added, warnings):
    got = planned(tmp_path, GPU_HOST, version, f"{line} --data-parallel-multi-port-external-lb")
    assert got[2:] == (added, warnings)


def test_multi_port_children_are_not_stacked_on_the_first_ones_cores(tmp_path):
    *_, added, warnings = planned(tmp_path, GPU_HOST, "0.35.0", "--store-cores 1 vllm serve m -dp 2 -dpm")
    assert (added, "worker-cores-not-bound" in warnings) == ("", True)


@pytest.mark.parametrize(
    ("processor", "options", "expected"),
    [
        ("arm", "", ("0-639", "none", [])),
        ("unknown", "", ("0-639", "none", [])),
        ("other", "", ("0-79", "preferred:0", [])),
        ("arm", "--cpus 0-159", ("0-159", "none", [])),
        ("arm", "--replica 0/2", ("0-39", "none", ["binding-bypassed"])),
    ],
)
def test_vllm_ascend_keeps_the_mask_that_it_divides(processor, options, expected):
    npu = {"vendor": "0x19e5", "class": "0x120000", "numa_node": 0}
    files = {f"/sys/bus/pci/devices/0000:9d:00.0/{name}": text for name, text in npu.items()}
    files |= dict.fromkeys(["/dev/davinci_manager", "/dev/davinci0", "/dev/davinci1"], "")
    host = Shape({node: f"{80 * node}-{80 * node + 79}" for node in range(8)}).with_files(files).on(processor)
    got = plan(host, f"{options} vllm serve m", {"ASCEND_RT_VISIBLE_DEVICES": "0"})
    assert (got["affinity"], got.memory, got.warnings) == expected
    assert "worker-binding" not in [note["code"] for note in got["notes"]]


def test_a_replica_is_given_no_flag_that_would_take_it_out_of_its_share(tmp_path):
    got = planned(tmp_path, GPU_HOST, "0.35.0", "--replica 0/2 vllm serve m -tp 4")
    assert got == ("0-7,16-23", "none", "", [])


def test_a_replica_that_asks_for_binding_still_starts_and_is_warned(tmp_path):
    got = planned(tmp_path, GPU_HOST, "0.35.0", "--replica 0/2 vllm serve m --numa-bind")
    assert got == ("0-7", "none", "--numa-bind-nodes 0", ["binding-bypassed"])


@pytest.mark.parametrize(("flags", "is_bound"), [("", True), ("--offload-group-size 8", False)])
def test_store_cores_bring_no_strict_binding_of_offloaded_weights(tmp_path, flags, is_bound):
    *_, added, warnings = planned(tmp_path, GPU_HOST, "0.35.0", f"--store-cores 1 vllm serve m {flags}")
    assert ("--numa-bind" in added, "worker-cores-not-bound" in warnings) == (is_bound, not is_bound)
