"""The cores that the runtime leases, on made-up hosts. tests/containers/test_cores.py does so on a real engine."""

import json
import os
import subprocess

import pytest

from numalaunch.deploy.runtime.cores import Host, give_cores, hold_cpuset
from numalaunch.deploy.runtime.obstacles import obstacle_to_wrapping
from numalaunch.deploy.runtime.spec import Spec
from numalaunch.model.lease import NoLease
from numalaunch.system.lease_folders import LeaseFolders, locked
from numalaunch.system.leases import LeaseStore
from support.machines import CGROUP, Shape, gpu_address, gpu_uuid

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root holds leases for containers")

# The engine's own processes are held to two CPUs, which says nothing about its containers.
HOST = Shape({0: "0-7", 1: "8-15"}, smt=2, gpus=(0, 1)).with_files(
    {
        "/proc/self/status": "Uid:\t0\t0\t0\t0\nCpus_allowed_list:\t0-1",
        "/proc/self/cgroup": "0::/engine.slice/engine.service",
        f"{CGROUP}/engine.slice/engine.service/cpuset.cpus.effective": "0-1",
        f"{CGROUP}/a.slice/a-b.slice/cpuset.cpus.effective": "12-15",
        f"{CGROUP}/engine.slice/near/cpuset.cpus.effective": "4-5",
        f"{CGROUP}/a.slice/cpu.max": "150000 100000",
        f"{CGROUP}/slow/cpu.max": "2000 100000",
    }
)
WRAPPED = ["/numalaunch/numalaunch", "--from-runtime", "server"]


class Engine:
    """Creates containers, each with a process of its own to hold the lease."""

    def __init__(self, folder):
        self.bundle = folder
        self.store = LeaseStore(LeaseFolders(str(folder / "leases"), ()), wait_seconds=0.1)
        self.processes = []

    def spec(self, env, cpu=None, args=WRAPPED, annotations=None, **linux):
        config = {
            "process": {"args": args, "env": [f"{name}={value}" for name, value in env.items()]},
            "linux": {"cgroupsPath": "/docker/id", "resources": {"cpu": cpu}, **linux},
            "annotations": annotations,
        }
        (self.bundle / "config.json").write_text(json.dumps(config))
        return Spec(self.bundle)

    def create(self, cores="", *, env=None, shape=HOST, **config):
        spec = self.spec({"NUMALAUNCH_CORES": cores, **(env or {})}, **config)
        self.processes.append(subprocess.Popen(["sleep", "100"]))
        host = Host(shape.reader(), self.store, self.processes[-1].pid, "id")
        hold_cpuset(spec, host)
        give_cores(spec, host)
        return spec


@pytest.fixture
def engine(tmp_path):
    engine = Engine(tmp_path)
    yield engine
    for process in engine.processes:
        process.kill()
        process.wait()


def refusal(spec):
    assert spec.get("hooks") is None
    word, count, reason = spec.env["NUMALAUNCH_LEASE"].split(" ", 2)
    assert word == "none"
    return int(count), reason


def test_each_container_gets_whole_cores_on_the_emptiest_node_and_its_memory_is_not_confined(engine):
    specs = [engine.create(cores) for cores in ("2", "1/4", " '1'\r")]
    assert [spec.cpuset("cpus") for spec in specs] == ["0-3", "8-11", "4-5"]
    assert [spec.env["NUMALAUNCH_LEASE"] for spec in specs] == ["0-3", "8-11", "4-5"]
    assert [spec.cpuset("mems") for spec in specs] == ["", "", ""]


@pytest.mark.parametrize(
    ("cores", "config", "cpus"),
    [
        ("auto", {"cpu": {"quota": 250000, "period": 100000}}, "0-5"),
        ("1", {"cpu": {"cpus": "10-13"}}, "10-11"),
        ("1", {"cpu": {"mems": "1"}}, "8-9"),
        ("1", {"env": {"NUMALAUNCH_CPUS": "6-7"}}, "6-7"),
        ("auto", {"cgroupsPath": "a-b.slice:docker:id"}, "12-15"),
        ("1", {"cgroupsPath": "near/id"}, "4-5"),
        ("6", {}, "0-11"),
        ("6", {"args": [*WRAPPED, "--tensor-parallel-size=1"]}, "0-11"),
        ("6", {"args": [*WRAPPED, "--tensor-parallel-size", "2"]}, "0-5,8-13"),
        ("6", {"args": [*WRAPPED, "-c", "exec vllm serve m -tp 2"]}, "0-5,8-13"),
        ("6", {"env": {"NUMALAUNCH_RANKS": "2"}}, "0-5,8-13"),
        ("1", {"devices": [{"path": "/dev/nvidia1"}]}, "8-9"),
        ("1", {"env": {"NVIDIA_VISIBLE_DEVICES": "1"}}, "8-9"),
        ("1", {"env": {"NVIDIA_VISIBLE_DEVICES": gpu_uuid(1)}}, "8-9"),
        ("2", {"env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, "0-1,8-9"),
        ("1", {"env": {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "1"}}, "8-9"),
        ("2", {"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "0-3"),
        ("1", {"env": {"NUMALAUNCH_DEVICE": gpu_address(1)}}, "8-9"),
        ("1", {"env": {"NUMALAUNCH_DEVICE": "ff:00.0", "NUMALAUNCH_RANKS": "many"}}, "0-1"),
    ],
)
def test_the_lease_is_within_the_containers_limits_and_near_its_gpus(engine, cores, config, cpus):
    assert engine.create(cores, **config).cpuset("cpus") == cpus


def test_a_cpuset_given_by_hand_is_taken_with_its_siblings_but_a_pods_is_not(engine):
    engine.create(cpu={"cpus": "0-15"}, cgroupsPath="/kubepods/burstable/pod1/id")
    by_hand = engine.create(cpu={"cpus": "0,2,8-15"})
    assert (by_hand.cpuset("cpus"), "NUMALAUNCH_LEASE" in by_hand.env) == ("0,2,8-15", False)
    assert engine.create("2").cpuset("cpus") == "4-7"


@pytest.mark.parametrize(
    "value", ["0", "-1", "many", "3/2", "1/0", "1e9", "9" * 5000, "1\n2", "$(id)", "\udcff"], ids=len
)
def test_a_bad_value_takes_nothing_and_the_answer_says_what_is_free(engine, value):
    spec = engine.create(value)
    _, reason = refusal(spec)
    assert "NUMALAUNCH_CORES" in reason and "8 of 8 cores are free" in reason
    assert len(reason) < 400 and reason.isprintable()
    assert (spec.cpuset("cpus"), "NUMALAUNCH_CORES" in spec.env, engine.store.leases()) == ("", False, [])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"cpu": {"cpus": "0-1"}}, "1 of 1 core is free"),
        ({"annotations": {"io.kubernetes.cri.container-type": "container"}}, "kubelet"),
        ({"cgroupsPath": "kubepods-pod1.slice:crio:id"}, "kubelet"),
        ({"shape": HOST.with_files({"/proc/self/uid_map": "0 1000 1"})}, "rootless"),
        ({"shape": HOST.with_files({f"{CGROUP}/cpuset": None})}, "cpuset controller"),
    ],
)
def test_where_no_lease_can_be_given_the_cpuset_stays_as_it_was(engine, config, words):
    spec = engine.create("2", **config)
    count, reason = refusal(spec)
    assert (count, words in reason, engine.store.leases()) == (2, True, [])
    assert spec.cpuset("cpus") == config.get("cpu", {}).get("cpus", "")


def test_a_held_lock_stops_no_container(engine):
    with locked(engine.store.folders.made(0), 1):
        assert "8 of 8 cores are free" in refusal(engine.create("1"))[1]
        assert engine.create(cpu={"cpus": "0"}).get("hooks") is None


def test_a_container_cannot_bring_its_own_answer(engine):
    forged = {"NUMALAUNCH_LEASE": "0-15"}
    assert "NUMALAUNCH_LEASE" not in engine.create(env=forged).env
    assert engine.create("1", env=forged).env["NUMALAUNCH_LEASE"] == "0-1"


def test_an_unwrapped_container_gets_its_cores_or_the_reason_on_the_host(engine):
    spec = engine.create("8", args=["server"])
    assert (spec.cpuset("cpus"), "NUMALAUNCH_LEASE" in spec.env) == ("0-15", False)
    with pytest.raises(NoLease, match="none of 8 cores"):
        engine.create("1", args=["server"])


@pytest.mark.parametrize(("path", "is_too_slow"), [("/slow/deep/id", True), ("/docker/id", False)])
def test_a_tiny_quota_above_the_container_counts_too(engine, path, is_too_slow):
    assert bool(obstacle_to_wrapping(engine.spec({}, cgroupsPath=path), HOST.reader())) == is_too_slow
