"""Accelerators on made-up machines, and cores for a KV store."""

import json
import shlex

import pytest
import yaml

from numalaunch.system.reader import LiveReader
from support.machines import GPU_HOST, LAPTOP, SUB_NUMA, TWO_NODES, gpu_address, gpu_uuid
from support.planning import installed, plan, refusal, resolved

PCI, KFD = "/sys/bus/pci/devices", "/sys/class/kfd/kfd/topology/nodes"
UNLIKE_GPUS = GPU_HOST.with_files(
    {f"/proc/driver/nvidia/gpus/{gpu_address(3)}/information": "Model: Faster GPU\nDevice Minor: 3"}
)
SLURM_JOB = GPU_HOST.but(denied=("/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia3"))
DAMAGED_GPU = GPU_HOST.with_files({f"/proc/driver/nvidia/gpus/{gpu_address(0)}/information": ""})
ROCM_HOST = TWO_NODES.with_files(
    {
        f"{KFD}/0/properties": "simd_count 0\ndrm_render_minor 0",
        **{
            f"{KFD}/{index}/properties": f"simd_count 4\ndrm_render_minor {minor}\n"
            f"location_id {bus << 8}\nunique_id {bus}"
            for index, minor, bus in ((2, 128, 0xC1), (3, 129, 0x41), (10, 130, 0x21))
        },
        **{f"{PCI}/0000:{bus}:00.0/numa_node": node for bus, node in (("c1", 1), ("41", 1), ("21", 0))},
        **{f"/dev/dri/renderD{minor}": "" for minor in (128, 130)},
    }
)


@pytest.mark.parametrize(
    ("shape", "flags", "env", "nodes", "memory", "warnings"),
    [
        (GPU_HOST, "", {}, "0", "preferred:0", []),
        (GPU_HOST, "-tp 4", {}, "0|0|1|1", "none", []),
        (GPU_HOST, "-tp 2", {"CUDA_VISIBLE_DEVICES": "3, 0"}, "1|0", "none", []),
        (GPU_HOST, "-tp 2", {"CUDA_VISIBLE_DEVICES": "2,9,0"}, "1|1", "preferred:1", []),
        (GPU_HOST, "", {"CUDA_VISIBLE_DEVICES": gpu_uuid(2)[:8]}, "1", "preferred:1", []),
        (GPU_HOST, "", {"CUDA_VISIBLE_DEVICES": f"MIG-{gpu_uuid(3)}/1/0"}, "1", "preferred:1", []),
        (GPU_HOST, "", {"CUDA_VISIBLE_DEVICES": "MIG-1234"}, "0", "none", ["device-node-unknown"]),
        (GPU_HOST, "--device-ids 3", {}, "1", "preferred:1", []),
        (GPU_HOST.with_files({"/dev/nvidia0": None, "/dev/nvidia1": None}), "", {}, "1", "preferred:1", []),
        (GPU_HOST, f"-tp 2 --device-ids {gpu_uuid(3)},{gpu_uuid(0)}", {}, "1|0", "none", []),
        (GPU_HOST, "--device-ids 1", {"CUDA_VISIBLE_DEVICES": "0,2"}, "1", "preferred:1", []),
        (SLURM_JOB, "", {"CUDA_VISIBLE_DEVICES": "0"}, "1", "preferred:1", []),
        (ROCM_HOST.but(denied=("/dev/dri/renderD128",)), "", {}, "0", "preferred:0", []),
        (UNLIKE_GPUS, "-tp 2", {}, "0|1", "none", ["device-node-unknown"]),
        (UNLIKE_GPUS, "-tp 2", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "0|0", "preferred:0", []),
        (SUB_NUMA.but(gpus=(3,), cpuset="0-23"), "", {}, "2", "preferred:2", ["device-not-local"]),
        (DAMAGED_GPU, "", {"CUDA_VISIBLE_DEVICES": "1"}, "0", "none", ["device-node-unknown"]),
        (LAPTOP.but(gpus=(-1,)), "", {}, "0", "none", []),
        (ROCM_HOST, "-tp 2", {}, "1|0", "none", []),
        (ROCM_HOST, "", {"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "1"}, "1", "preferred:1", []),
        (ROCM_HOST, "", {"ROCR_VISIBLE_DEVICES": "GPU-0000000000000021"}, "0", "preferred:0", []),
    ],
)
def test_ranks_lie_near_their_devices(shape, flags, env, nodes, memory, warnings):
    got = plan(shape, f"vllm serve m {flags}", env)
    assert (got.each("nodes"), got.memory, got.warnings, got["env"]) == (nodes, memory, warnings, {})


def test_an_empty_device_list_hides_the_gpus():
    assert "VLLM_CPU_OMP_THREADS_BIND" in plan(GPU_HOST, env={"CUDA_VISIBLE_DEVICES": ""})["env"]


def test_a_server_is_not_squeezed_onto_the_two_cpus_near_its_gpu():
    got = plan(GPU_HOST.but(cpuset="14-31"))
    assert (got["affinity"], got.memory, got.warnings) == ("14-31", "preferred:0", ["device-not-local"])


def test_more_gpus_than_cores_start_unpinned():
    got = plan(GPU_HOST.but(cpuset="0-1"), "vllm serve m -tp 4")
    assert (got["pinned"], got.warnings) == (False, ["too-few-cores"])


@pytest.mark.parametrize(
    ("command", "affinity"),
    [
        ("python train.py", "24-31"),
        ("vllm serve m", "12-15"),
        ("vllm serve m -tp 4 --distributed-executor-backend external_launcher", "24-31"),
    ],
)
def test_a_replica_is_near_the_device_that_it_will_use(command, affinity):
    assert plan(GPU_HOST, f"--replica 3/4 {command}")["affinity"] == affinity


@pytest.mark.parametrize("address", ["0000:23:00.0", "23:00.0", "00000000:23:00.0"])
def test_pci_addresses(address):
    assert plan(GPU_HOST, f"--device {address} ./app").memory == "preferred:1"


def test_a_missing_pci_address_is_refused():
    assert "no 0000:99:00.0" in refusal(GPU_HOST, "--device 99:00.0 ./app")


def test_a_missing_kind_of_device_leaves_the_server_alone():
    got = plan(TWO_NODES, "--device cuda vllm serve m")
    assert (got["affinity"], got["env"], got.warnings) == ("0-31", {}, ["device-node-unknown"])


def test_ascend_order_comes_from_npu_smi(tmp_path, monkeypatch):
    tool = tmp_path / "npu-smi"
    tool.write_text(
        "#!/bin/sh\necho '| 0 910B | OK |\n| 0 | 0000:C1:00.0 | 0 |\n| 1 910B | OK |\n| 0 | 0000:01:00.0 | 0 |'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    files = dict.fromkeys(["/dev/davinci_manager", "/dev/davinci0", "/dev/davinci1"], "")
    reader = TWO_NODES.with_files(
        files | {f"{PCI}/0000:c1:00.0/numa_node": 1, f"{PCI}/0000:01:00.0/numa_node": 0}
    ).reader()
    assert plan(None, reader=reader).warnings == ["device-node-unknown"]
    reader.ask = lambda question: LiveReader().ask(question) if question == "npu-addresses" else None
    assert plan(None, "vllm serve m -tp 2", reader=reader).each("nodes") == "1|0"
    assert plan(None, env={"ASCEND_RT_VISIBLE_DEVICES": "1"}, reader=reader).each("nodes") == "0"


def store_line(extra, options="--store-cores 2"):
    config = json.dumps({"kv_connector": "UCMConnector", "kv_connector_extra_config": extra})
    return f"{options} vllm serve m -tp 2 --kv-transfer-config {shlex.quote(config)} --port 1"


CONNECTORS = {"ucm_connectors": [{"ucm_connector_name": "Nfs", "ucm_connector_config": {"path": "/kv"}}]}
WITH_CORES = {"path": "/kv", "cpu_affinity_cores": [4, 5, 12, 13]}


def test_store_and_worker_cores_reach_the_command():
    got = plan(GPU_HOST, store_line(CONNECTORS))
    assert (got.each("cpus"), got.each("store"), got.each("reserved")) == ("0-3|8-11", "4-5|12-13", "6-7|14-15")
    [connector] = json.loads(got["command"][6])["kv_connector_extra_config"]["ucm_connectors"]
    assert connector["ucm_connector_config"] == WITH_CORES
    assert " ".join(got["command"][7:]) == "--port 1 --numa-bind --numa-bind-nodes 0 0 --numa-bind-cpus 0-3 8-11"
    assert (got["env"], got["command_changed"], got.warnings) == ({"VLLM_CPU_AFFINITY": "0"}, True, [])


def test_ucms_file_is_copied_and_not_edited(tmp_path):
    original = tmp_path / "ucm.yaml"
    original.write_text(yaml.safe_dump(CONNECTORS))
    got = resolved(GPU_HOST, store_line({"UCM_CONFIG_FILE": str(original)}), {"TMPDIR": str(tmp_path)}).plan
    [(path, text)] = got.files.items()
    assert json.loads(got.command[6])["kv_connector_extra_config"] == {"UCM_CONFIG_FILE": path}
    assert yaml.safe_load(text)["ucm_connectors"][0]["ucm_connector_config"] == WITH_CORES
    assert (list(tmp_path.iterdir()), yaml.safe_load(original.read_text())) == ([original], CONNECTORS)


@pytest.mark.parametrize(
    ("version", "numactl", "bound"),
    [("0.19.1", True, False), ("0.22.0", True, False), ("0.30.0", False, False), ("0.30.0", True, True)],
)
def test_binding_flags_are_added_only_where_they_work(tmp_path, version, numactl, bound):
    reader, env = installed(GPU_HOST, tmp_path, f"vllm-{version}")
    if not numactl:
        (tmp_path / "bin/numactl").unlink()
    got = plan(None, store_line(CONNECTORS), env, reader)
    assert ("--numa-bind" in got["command"], "worker-cores-not-bound" in got.warnings) == (bound, not bound)


@pytest.mark.parametrize("line", [store_line({}), "--store-cores 1 vllm serve m", "--store-cores half ./app"])
def test_store_cores_that_nothing_takes_are_reported(line):
    assert plan(GPU_HOST, line).warnings == ["store-cores-not-bound"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ucms_file_keeps_its_text(tmp_path, encoding):
    (tmp_path / "ucm.yaml").write_bytes("ucm_connectors: [{name: caf\u00e9}]".encode(encoding))
    [text] = resolved(GPU_HOST, store_line({"UCM_CONFIG_FILE": f"{tmp_path}/ucm.yaml"})).plan.files.values()
    assert yaml.safe_load(text)["ucm_connectors"][0]["name"] == "caf\u00e9"


def test_ucms_file_in_another_code_page_is_refused_as_ucm_would(tmp_path):
    (tmp_path / "ucm.yaml").write_bytes("ucm_connectors: [{name: caf\u00e9}]".encode("cp1252"))
    assert "save it as UTF-8" in refusal(GPU_HOST, store_line({"UCM_CONFIG_FILE": f"{tmp_path}/ucm.yaml"}))
