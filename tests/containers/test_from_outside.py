"""`check` and `repin` from the host, for a container that has one static program, no Python and a read-only root."""

import json
import os
import subprocess
import uuid

import pytest

from live.running import check, check_briefly, masks, refusal, repin_briefly, until
from support.lab import ROOT, need_program

CONFINED = {"user": "12345:12345", "read_only": True, "cap_drop": ["ALL"], "cpuset_cpus": "0-1"}
STACKED = {"OMP_NUM_THREADS": "2", "GOMP_CPU_AFFINITY": "0 0", "OMP_WAIT_POLICY": "active"}
SERVER = "/llama-server"

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root on the engine's host")


@pytest.fixture(scope="module")
def bare_image(build_image, tmp_path_factory):
    program = tmp_path_factory.mktemp("bare") / "program"
    gcc = need_program("gcc", "apt-get install gcc")
    source = ROOT / "tests" / "live" / "barrier.c"
    subprocess.run([gcc, "-static", "-fopenmp", source, "-o", program], check=True, capture_output=True)
    files = {"program": program.read_bytes()}
    return build_image(f'FROM scratch\nCOPY program {SERVER}\nENTRYPOINT ["{SERVER}"]', files)


@pytest.fixture
def start(run_container, bare_image):
    """start(*arguments, **options) -> the name and the host's PID of a container whose threads are stacked."""

    def run(*arguments, **options):
        name = f"llm-{uuid.uuid4().hex[:8]}"
        container = run_container(bare_image, *arguments, name=name, **{"env": STACKED, **CONFINED, **options})
        container.wait_until(lambda: "ready" in container.stdout())
        return name, container.raw.attrs["State"]["Pid"]

    return run


def test_a_stack_is_found_and_repaired_by_the_containers_name(start):
    name, pid = start()
    report = until(lambda: (report := check_briefly("--container", name)) and report.codes and report, 30)
    assert (report.codes, report["servers"][0]["pid"]) == (["threads-stacked"], pid)
    assert "moved 1 thread" in repin_briefly("--container", name)
    assert sorted(masks(pid).values()) == [[0], [1]]
    assert check("--container", name).codes == []


def test_the_standalone_launcher_takes_a_name_or_a_prefix_of_the_id(start, standalone, docker_engine):
    name, pid = start()
    for text in (name, docker_engine.containers.get(name).id[:8]):
        command = [standalone / "numalaunch", "check", "--json", "--interval", "0.1", "--container", text]
        done = subprocess.run(command, capture_output=True, text=True)
        assert [server["pid"] for server in json.loads(done.stdout)["servers"]] == [pid], done.stderr
    subprocess.run([standalone / "numalaunch", "repin", "--container", name], check=True)
    assert sorted(masks(pid).values()) == [[0], [1]]


def test_the_record_of_a_launched_container_is_read_and_rewritten_from_the_host(start, standalone, docker_engine):
    name, pid = start(
        SERVER,
        entrypoint=["/numalaunch/numalaunch", "--"],
        volumes=[(str(standalone), "/numalaunch", "ro")],
        env={"OMP_NUM_THREADS": "1"},
    )
    docker_engine.containers.get(name).update(cpuset_cpus="1")
    assert "cpuset-changed" in check_briefly("--container", name).codes
    assert "recorded the new plan" in repin_briefly("--container", name)
    report = check_briefly("--container", name)
    assert (report.codes, report["servers"][0]["pid"]) == ([], pid)


def test_a_server_that_was_started_beside_the_main_process_is_the_one_checked(start, docker_engine):
    name, main = start(
        entrypoint=["/bin/sh", "-c", "echo ready; sleep 300"], volumes=[("/bin/busybox", "/bin/sh", "ro")]
    )
    docker_engine.containers.get(name).exec_run([SERVER], detach=True, environment=STACKED)
    (server,) = until(lambda: [s for s in check_briefly("--container", name)["servers"] if s["pid"] != main], 30)
    assert server["name"] == "llama-server"


def test_all_servers_are_shown_by_name_and_hold_their_cores(start):
    name, pid = start(cpuset_cpus="1", env={"OMP_NUM_THREADS": "1"})
    report = check_briefly("--all")
    (server,) = [server for server in report["servers"] if server["pid"] == pid]
    assert (server["container_name"], len(server["container"])) == (name, 12)
    holder = {"pid": pid, "name": "llama-server", "container_name": name, "cpus": "1", "by": "cpuset"}
    assert holder in report["host"]["holders"]


@pytest.mark.usefixtures("runtime_folder")
def test_repin_stays_inside_the_runtimes_lease_when_the_cpuset_grows(start, docker_engine):
    name, pid = start(runtime="numalaunch", cpuset_cpus=None, env={"NUMALAUNCH_CORES": "1", "OMP_NUM_THREADS": "2"})
    (leased,) = {tuple(mask) for mask in masks(pid).values()}
    docker_engine.containers.get(name).update(cpuset_cpus=f"0-{os.cpu_count() - 1}")
    repin_briefly("--container", name)
    assert all(set(mask) <= set(leased) for mask in masks(pid).values())
    holders = check_briefly("--all")["host"]["holders"]
    assert [holder["by"] for holder in holders if holder["container_name"] == name] == ["lease"]


def test_a_mistyped_or_stopped_container_is_refused(start, docker_engine):
    name, _ = start()
    assert f"the nearest is {name}" in refusal("check", "--container", f"{name}x")
    docker_engine.containers.get(name).stop(timeout=0)
    assert f"no running container here has the name or id {name}" in refusal("repin", "--container", name)


def test_the_installer_image_checks_and_repins_beside_the_container(start, run_container, installer_image):
    """This is what `kubectl debug --target` sets up: the server's PID namespace, and here also its user."""
    name, pid = start()
    beside = {"pid_mode": f"container:{name}", "entrypoint": ["numalaunch"], **CONFINED}
    checked = run_container(installer_image, "check", **beside)
    assert (checked.exit_code(), "[threads-stacked]" in checked.stdout()) == (1, True), checked.stderr()
    repinned = run_container(installer_image, "repin", **beside)
    assert repinned.exit_code() == 0, repinned.stderr()
    assert sorted(masks(pid).values()) == [[0], [1]]


def test_the_installer_image_checks_another_users_server_as_root(start, run_container, installer_image):
    name, _ = start()
    checked = run_container(installer_image, "check", pid_mode=f"container:{name}", user="0", cap_add=["SYS_PTRACE"])
    assert (checked.exit_code(), "[threads-stacked]" in checked.stdout()) == (1, True), checked.stderr()
    assert "pages: private" in checked.stdout() and "note:" not in checked.stdout()
