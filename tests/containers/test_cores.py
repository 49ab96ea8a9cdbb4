"""Containers that ask the runtime for cores, on a real engine. Each test makes the host two cores wide."""

import os
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from docker.errors import APIError

from numalaunch.system.cgroup import Cgroups
from numalaunch.system.leases import LeaseStore
from numalaunch.system.probe import probe
from numalaunch.system.reader import LiveReader
from support.lab import NUMALAUNCH, clean_env
from support.runtime import LAUNCHER, SERVER, env_of


@pytest.fixture(scope="module")
def cores():
    """The CPUs of each of the two cores that the tests' leases are chosen from."""
    found = [set(core.cpus) for core in probe(LiveReader()).cores[:2]]
    if len(found) < 2:
        pytest.skip("needs two cores")
    return found


@pytest.fixture(scope="module")
def within(cores):
    return {"NUMALAUNCH_CPUS": ",".join(map(str, cores[0] | cores[1]))}


@pytest.fixture
def start(run_container, runtime_folder, static_image, within):
    """start(cores, **options) -> a Container under the runtime."""

    def run(asked, *, image=static_image, env=None, **options):
        env = {**within, "NUMALAUNCH_CORES": asked, **(env or {})}
        return run_container(image, runtime="numalaunch", env=env, **options)

    return run


def cpuset_of(raw):
    raw.reload()
    return set(Cgroups(LiveReader(), str(raw.attrs["State"]["Pid"])).cpuset("cpus").ids)


def taken():
    return set(LeaseStore().taken())


def listed(cpus):
    return ",".join(map(str, cpus))


def test_containers_that_start_together_get_a_core_each_and_are_pinned_under_a_quota(start, cores):
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda asked: start(asked, nano_cpus=10**9), ["1", "auto"]))
    assert sorted((cpuset_of(each.raw) for each in both), key=min) == cores
    for container in both:
        report = container.report()
        assert set(report["affinity"]) <= cpuset_of(container.raw)
        assert env_of(report)["LLAMA_ARG_THREADS"] == "1"
        assert not re.search("not pinned|no-lease|not-planned", container.stderr())
    assert {lease.container for lease in LeaseStore().leases()} == {each.raw.id for each in both}


def test_a_restart_a_kill_and_a_failed_start_leak_nothing(start, cores):
    container = start("2")
    container.report()
    container.raw.restart()
    assert cpuset_of(container.raw) == taken() == cores[0] | cores[1]
    assert len(LeaseStore().leases()) == 1
    container.raw.kill()
    container.exit_code()
    assert taken() == set()

    assert start("2", entrypoint=["/absent"]).exit_code() == 127
    with pytest.raises(APIError, match="not a directory"):
        start("2", volumes=[("/tmp", SERVER, "ro")])  # runc fails after the lease is taken
    assert taken() == set()


def test_an_engine_that_restarts_in_its_container_stays_in_the_one_lease(start, engine_image):
    loop = "for turn in 1 2; do timeout 4 vllm serve m; done; echo done; sleep 100"
    container = start("1", image=engine_image, entrypoint=["sh", "-c", loop], nano_cpus=10**9)
    container.wait_until(lambda: container.stdout().count("VLLM_CPU_OMP_THREADS_BIND") == 2)
    bound = re.findall(r'"VLLM_CPU_OMP_THREADS_BIND": "(\d+)"', container.stdout())
    assert list(map(int, bound)) == [min(cpuset_of(container.raw))] * 2
    assert (len(LeaseStore().leases()), "no-lease" in container.stderr()) == (1, False)


def test_a_cpuset_given_by_hand_is_taken_and_follows_docker_update(start, cores):
    by_hand = start("", cpuset_cpus=listed(cores[0]))
    leased = start("1")
    assert cpuset_of(leased.raw) == cores[1]
    leased.raw.update(cpu_shares=512)
    assert (cpuset_of(leased.raw), taken()) == (cores[1], cores[0] | cores[1])
    leased.report()
    leased.stop()

    by_hand.raw.update(cpuset_cpus=listed(cores[1]))
    assert taken() == cores[1]
    start("").raw.update(cpuset_cpus=listed(cores[0]))
    assert taken() == cores[0] | cores[1]


def test_a_launch_on_the_host_keeps_off_a_containers_cores(start, cores, within):
    held = cpuset_of(start("1").raw)
    command = [*NUMALAUNCH, "--cores", "1", "--", "python3", "-c", "import os; print(*os.sched_getaffinity(0))"]
    mask = set(map(int, subprocess.check_output(command, env=clean_env(**within)).split()))
    assert mask <= (cores[0] | cores[1]) - held


@pytest.mark.parametrize("asked", ["2", "many"])
def test_without_a_lease_it_starts_unpinned_and_its_log_says_what_is_free(start, run_container, static_image, asked):
    start("1").report()
    container = start(asked, env={"NUMALAUNCH_LEASE": "0"}, tty=True)
    container.wait_until(lambda: "held_signals" in container.stdout())
    assert re.search(r"warning: .*1 of 2 cores is free.*\[no-lease\]", container.stdout())
    assert cpuset_of(container.raw) == cpuset_of(run_container(static_image).raw)
    assert (len(os.sched_getaffinity(container.raw.attrs["State"]["Pid"])) > 1, len(LeaseStore().leases())) == (True, 1)

    strict = start(asked, env={"NUMALAUNCH_STRICT": "1"})
    assert (strict.exit_code(), strict.stdout(), "1 of 2 cores is free" in strict.stderr()) == (125, "", True)


def test_check_and_repin_work_inside_a_leased_container(start):
    container = start("1", nano_cpus=10**9)
    mask = set(container.report()["affinity"])
    assert container.exec(LAUNCHER, "check", "--only=cpuset-changed", "--interval=0.1")[0] == 0
    assert container.exec(LAUNCHER, "repin")[0] == 0
    assert os.sched_getaffinity(container.raw.attrs["State"]["Pid"]) == mask


@pytest.mark.parametrize("init", [False, True])
def test_a_launch_through_docker_exec_is_in_the_containers_lease(start, init):
    container = start("1", init=init)
    container.report()
    status, output = container.raw.exec_run([LAUNCHER, "plan", "--strict"])
    assert status == 0, output
    assert b"from the container runtime" in b" ".join(output.split())


def test_a_compose_service_needs_two_lines_and_scales(
    compose_program, docker_engine, runtime_folder, static_image, cores, tmp_path
):
    service = {"image": static_image, "network_mode": "none"}
    service |= {"runtime": "numalaunch", "environment": {"NUMALAUNCH_CORES": "1/2"}}
    Path(tmp_path, "compose.yaml").write_text(yaml.safe_dump({"services": {"model": service}}))
    compose = [*compose_program, "-p", f"numalaunch-test-{uuid.uuid4().hex[:8]}", "-f", tmp_path / "compose.yaml"]
    try:
        subprocess.run([*compose, "up", "--detach", "--scale", "model=2"], check=True)
        ids = subprocess.check_output([*compose, "ps", "--quiet"], text=True).split()
        first, second = (cpuset_of(docker_engine.containers.get(id)) for id in ids)
        assert (first & second, first | second) == (set(), taken())
    finally:
        subprocess.run([*compose, "down", "--timeout", "5"], check=True)
    assert taken() == set()
