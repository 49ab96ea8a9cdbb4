"""gVisor, WSL2 and lxcfs, on made-up machines. tests/real_engines has the real gVisor."""

import json

import pytest

from numalaunch.system.snapshot import open_machine, take_snapshot
from support.lab import need_cpus, need_program
from support.launcher import cpu_ids, observe
from support.machines import CPU, NODE, TWO_NODES, Shape
from support.planning import plan, resolved

SIXTEEN = Shape({0: "0-15"}).with_files({NODE: None})
GVISOR = SIXTEEN.with_files({"/proc/version": "Linux version 4.19.0-gvisor #1 SMP Sun Jan 10 15:06:54 PST 2016"})
HIDDEN_GPUS = SIXTEEN.with_files(dict.fromkeys(("/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl"), ""))
WSL2 = SIXTEEN.with_files({"/dev/dxg": ""})
LXCFS = TWO_NODES.with_files({f"{CPU}/online": "0-7"})
SGLANG = "python -m sglang.launch_server --model-path m --tp-size 2"


@pytest.mark.parametrize("shape", [HIDDEN_GPUS, WSL2])
def test_a_server_beside_a_hidden_gpu_is_not_planned_for_the_cpu(shape):
    got = plan(shape, SGLANG)
    assert ("SGLANG_CPU_OMP_THREADS_BIND" in got["env"], got["command_changed"], got.warnings) == (False, False, [])
    assert "VLLM_CPU_OMP_THREADS_BIND" not in plan(shape, "vllm serve m -tp 2")["env"]


@pytest.mark.parametrize("shape", [HIDDEN_GPUS, WSL2])
@pytest.mark.parametrize(("visible", "count"), [("1", 1), ("1,0", 2), ("GPU-a0c0", 1), ("", 0), ("-1", 0), ("none", 0)])
def test_hidden_gpus_follow_the_visible_list(shape, visible, count):
    assert len(resolved(shape, "--engine generic ./server", {"CUDA_VISIBLE_DEVICES": visible}).job.devices) == count


@pytest.mark.parametrize(
    "shape", [HIDDEN_GPUS.but(denied=("/dev/nvidia0", "/dev/nvidia1")), WSL2.but(denied=("/dev/dxg",))]
)
def test_a_hidden_gpu_that_is_denied_does_not_count(shape):
    assert resolved(shape, "./server").job.devices == ()


@pytest.mark.parametrize(
    ("line", "threads"),
    [
        ("vllm serve m", "15"),
        ("--num-cpus 4 ./server", "4"),
        ("--replica 1/2 llama-server -m m.gguf", "8"),
        ("gunicorn -w 2 app:app", "8|8"),
    ],
)
def test_under_gvisor_only_counts_are_planned(line, threads):
    got = plan(GVISOR, line)
    assert (got["pinned"], got["enforced_by"], got["affinity"], got.each("threads")) == (False, "none", "0-15", threads)
    assert [note["code"] for note in got["notes"] if note["code"] != "opaque-command"] == ["masks-ignored"]


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("vllm serve m", {"VLLM_CPU_OMP_THREADS_BIND": "0-3"}),
        (f"{SGLANG} --device cpu", {}),
        ("--pin always --num-cpus 4 ./server", {}),
    ],
)
def test_under_gvisor_a_bind_list_or_a_mask_is_no_binding(line, env):
    got = plan(GVISOR, line, env)
    assert (got["enforced_by"], "cannot-unpin" in got.warnings) == ("none", False)


@pytest.mark.parametrize(
    ("shape", "pinned", "affinity", "threads"),
    [
        (LXCFS.but(quota=8), False, "0-31", "7"),
        (LXCFS, False, "0-31", "7"),  # the quota is on a cgroup that the container cannot see
        (LXCFS.but(cpuset="4-11"), True, "4-11", "7"),
        (LXCFS.but(cpuset="16-23"), True, "16-23", "7"),
        (LXCFS.but(cpuset="4-27", quota=7.5), False, "4-27", "6"),
    ],
)
def test_lxcfs_shows_a_count_and_no_ids(shape, pinned, affinity, threads):
    got = plan(shape)
    assert (got["pinned"], got["affinity"], got.each("threads")) == (pinned, affinity, threads)


@pytest.mark.parametrize("sign", [{f"{CPU}/cpu8/online": "0"}, {f"{CPU}/cpu8/": None}, {f"{CPU}/online": "0-3,5-8"}])
def test_cpus_that_are_really_offline_are_left_out(sign):
    assert len(cpu_ids(plan(LXCFS.with_files(sign))["allowed"])) == 8


def test_a_real_mask_outlives_a_made_up_online_list(tmp_path):
    cpus = need_cpus(2)
    (tmp_path / "online").write_text("0\n")
    script = f'mount --bind "$0" {CPU}/online && exec "$@"'
    unshare = [need_program("unshare", "apt-get install util-linux"), "--map-root-user", "--mount"]
    seen = observe(prefix=[*unshare, "sh", "-c", script, tmp_path / "online"])
    assert (cpu_ids(seen.cpus), seen.env["OMP_NUM_THREADS"]) == (cpus, "1")


@pytest.mark.parametrize("shape", [GVISOR, HIDDEN_GPUS, WSL2, LXCFS])
def test_a_snapshot_keeps_the_sandbox(shape, tmp_path):
    (tmp_path / "host.json").write_text(json.dumps(take_snapshot(shape.reader())))
    assert plan(None, reader=open_machine(str(tmp_path / "host.json"))) == plan(shape)


def test_a_snapshot_does_not_say_who_built_the_kernel():
    shape = SIXTEEN.with_files({"/proc/version": "Linux version 6.1.0 (builder@workshop) #1 SMP"})
    assert "workshop" not in json.dumps(take_snapshot(shape.reader()))
