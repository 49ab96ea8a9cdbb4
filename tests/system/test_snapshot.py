"""A snapshot replays to the same plan, and holds nothing private."""

import json
import os
from pathlib import Path

import pytest

from numalaunch.model.errors import LaunchError
from numalaunch.system.probe import probe
from numalaunch.system.snapshot import open_machine, take_snapshot
from support.machines import CHIPLETS, GPU_HOST, HYBRID, SUB_NUMA, TWO_SOCKETS_SMT, WITH_HBM, gpu_uuid
from support.planning import plan


def replayed(shape, tmp_path):
    path = tmp_path / "host.json"
    path.write_text(json.dumps(take_snapshot(shape.reader())))
    return open_machine(str(path)), path.read_text()


@pytest.mark.parametrize(
    ("shape", "line", "env"),
    [
        (TWO_SOCKETS_SMT, "--cpus 100-119,200-239 vllm serve m -tp 2", {}),
        (CHIPLETS, "--cpus 3-15 vllm serve m -tp 3", {}),
        (HYBRID, "vllm serve m", {}),
        (SUB_NUMA.but(mems="1-3", memory_limit_gib=4), "--cpus 3-30 sglang serve --tp 2", {}),
        (WITH_HBM.but(quota=3), "--mem-nodes 2 vllm serve m", {"VLLM_CPU_KVCACHE_SPACE": "99"}),
        (GPU_HOST, "vllm serve m -tp 2", {"CUDA_VISIBLE_DEVICES": f"{gpu_uuid(3)},{gpu_uuid(0)}"}),
        (GPU_HOST.but(denied=("/dev/nvidia0", "/dev/nvidia1")), "vllm serve m", {"CUDA_VISIBLE_DEVICES": "0"}),
        (CHIPLETS.but(isolated="12-15"), "llama-server", {}),
        (GPU_HOST, "--device 24:00.0 ./app", {}),
    ],
)
def test_replay_gives_the_same_plan(tmp_path, shape, line, env):
    assert plan(None, line, env, replayed(shape, tmp_path)[0]) == plan(shape, line, env)


def test_no_host_name_serial_or_foreign_mount_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["Linux", "secret-host.corp", "", "", "x86_64"]))
    shape = GPU_HOST.with_files(
        {
            "/proc/self/cgroup": "0::/job.secret-host",
            "/proc/self/mountinfo": "1 0 0:1 / /home/secret-user rw - nfs secret-filer:/ rw\n"
            "2 0 0:2 / /cg rw - cgroup2 x rw",
            "/cg/job.secret-host/cpu.max": "400000 100000",
        }
    )
    reader, text = replayed(shape, tmp_path)
    assert "secret" not in text
    assert "c0ffee" not in text
    assert plan(None, "./app", reader=reader).each("threads") == "4"


@pytest.mark.parametrize("processor", ["amx", "arm", "other", "unknown"])
def test_only_the_kind_of_processor_is_kept(tmp_path, processor):
    reader, text = replayed(HYBRID.on(processor), tmp_path)
    assert probe(reader).processor == processor
    assert "c0ffee" not in text


def test_version_1_opens():
    reader = open_machine(str(Path(__file__).with_name("snapshot-v1.json")))
    got = plan(None, "--device cpu vllm serve m -tp 2", reader=reader)
    assert (got.each("cpus"), got.each("reserved"), got.memory) == ("0|4", "2-3|6-7", "bind:0-1")
    assert plan(None, env={"CUDA_VISIBLE_DEVICES": gpu_uuid(0)}, reader=reader).memory == "preferred:1"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "[]", "not a snapshot"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade numalaunch"),
        (lambda text: text.replace('"0-11"', "11"), "damaged"),
    ],
)
def test_a_bad_snapshot_is_named(tmp_path, damage, words):
    path = tmp_path / "bad.json"
    path.write_text(damage(replayed(HYBRID, tmp_path)[1]))
    with pytest.raises(LaunchError, match=f"bad.json from --machine .*{words}"):
        open_machine(str(path))
