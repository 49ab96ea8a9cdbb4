"""Real launches with `--cores`, on two cores and a store of their own."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import pools
from support.lab import NUMALAUNCH
from support.launcher import WITNESS, cpu_ids, install_stand_in, observe, plan, run
from support.leases import asleep, host_without_leases
from support.replicas import wait_for

LAUNCHER = shlex.join(NUMALAUNCH)
OWN_PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc"]


@pytest.fixture
def host():
    with host_without_leases() as host:
        yield host


def mask(process):
    return sorted(os.sched_getaffinity(process.pid))


def test_launches_at_once_get_a_core_each_and_a_killed_server_s_is_free_again(host):
    for _ in range(3):
        servers = [host.start("--cores", "1", "--", "sh", "-c", "exec sleep 300") for _ in range(2)]
        assert sorted(mask(asleep(server)) for server in servers) == [[cpu] for cpu in host.cpus]
        for server in servers:
            server.kill()
            server.wait()


def test_on_a_full_host_it_starts_unpinned_and_says_what_is_free(host):
    host.hold("2/2")
    seen = observe("--cores", "1", prefix=host.prefix)
    assert (cpu_ids(seen.cpus), seen.env["OMP_NUM_THREADS"]) == (host.cpus, "1")
    assert "warning: '1' from --cores gets no cores of its own" in seen.log
    assert "none of 2 cores is free" in seen.log
    done = run("--strict", "--cores", "1", "--", "echo", "started", prefix=host.prefix, check=False)
    assert (done.returncode, done.stdout) == (125, "")


def test_plan_shows_what_is_free_and_takes_nothing(host):
    assert plan("--cores", "1", prefix=host.prefix)["pinned"]
    assert list(host.root.glob("run/numalaunch*")) == []
    (free,) = set(host.cpus) - set(mask(host.hold(1)))
    planned = plan("--cores", "1", prefix=host.prefix)
    assert planned["affinity"] == str(free)
    assert f"1 of 2 cores is free (CPUs {free})" in planned["notes"][0]["message"]
    assert len(host.lease_files()) == 1


@pytest.mark.parametrize(("words", "status"), [("--reserve 1 -- true", 125), ("-- /no/such/program", 127)])
def test_a_refused_or_failed_launch_holds_nothing(host, words, status):
    assert run("--cores", "1", *words.split(), prefix=host.prefix, check=False).returncode == status
    assert host.lease_files() == []


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("vllm serve $(echo m); true", id="a hand-over"),
        pytest.param(f"{LAUNCHER} --cores 2 -- vllm serve $(echo m); true", id="an inner launcher"),
        pytest.param(f"env -i PATH=$PATH {LAUNCHER} -- vllm serve $(echo m); true", id="one that asks for none"),
        pytest.param(f"{shlex.join(OWN_PID_NAMESPACE)} {LAUNCHER} -- vllm serve $(echo m)", id="one out of sight"),
    ],
)
def test_the_lease_is_taken_once(host, tmp_path, script):
    env = install_stand_in(tmp_path, "vllm", ("vllm", "0.30.0+cpu")) | {"NUMALAUNCH_CORES": "1"}
    host.hold(1)
    seen = observe(command=["sh", "-c", script], env=env, prefix=host.prefix)
    assert seen.cpus == seen.env["VLLM_CPU_OMP_THREADS_BIND"] == str(host.cpus[1])
    assert "the lease's" in seen.log
    assert "[no-lease]" not in seen.log
    assert len(host.lease_files()) == 2


def test_a_script_may_divide_its_lease_among_replicas(host):
    script = f"{LAUNCHER} --replica $(echo 1/2) -- {shlex.join(WITNESS)}"
    seen = observe("--cores", "2", command=["sh", "-c", script], prefix=host.prefix)
    assert (cpu_ids(seen.cpus), len(host.lease_files())) == (host.cpus[1:], 1)


def test_a_mask_that_a_script_moves_out_of_the_lease_is_kept_and_reported(host):
    script = f"taskset -c $(echo {host.cpus[1]}) {LAUNCHER} -- {shlex.join(WITNESS)}"
    seen = observe("--cores", "1", command=["sh", "-c", script], prefix=host.prefix)
    assert cpu_ids(seen.cpus) == host.cpus[1:]
    assert f"outside the lease of CPUs {host.cpus[0]}" in seen.log


def test_an_engine_behind_a_launch_that_got_no_lease_stays_unpinned_and_warns_once(host, tmp_path):
    env = install_stand_in(tmp_path, "vllm", ("vllm", "0.30.0+cpu"))
    script = f"kill -9 {host.hold(2).pid}; vllm serve $(echo m)"
    seen = observe("--cores", "1", command=["sh", "-c", script], env=env, prefix=host.prefix)
    assert (seen.env["VLLM_CPU_OMP_THREADS_BIND"], seen.log.count("[no-lease]")) == ("nobind", 1)


def test_an_engine_that_a_start_script_leaves_in_the_background_keeps_the_lease(host, tmp_path):
    (tmp_path / "llama-server").write_text("#!/bin/sh\nexec sleep 300\n")
    (tmp_path / "llama-server").chmod(0o755)
    command = ["sh", "-c", "llama-server >/dev/null 2>&1 & echo $!; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = host.start("--cores", "1", "--", *command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, **pipes)
    engine = int(script.stdout.readline())
    try:
        wait_for(lambda: Path(f"/proc/{engine}/comm").read_text() == "sleep\n", "the engine")
        script.communicate()
        assert os.sched_getaffinity(engine).isdisjoint(mask(host.hold(1)))
    finally:
        os.kill(engine, signal.SIGKILL)


@pytest.mark.parametrize("start", ["exec llama-server", "llama-server; true"])
def test_a_helper_daemon_does_not_keep_the_lease_of_an_engine_that_has_ended(host, tmp_path, start):
    (tmp_path / "llama-server").write_text("#!/bin/sh\n")
    (tmp_path / "llama-server").chmod(0o755)
    command = ["sh", "-c", f"setsid sleep 300 >/dev/null 2>&1 & echo $!; {start}"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    helper = int(host.start("--cores", "2", "--", *command, env=env, stdout=subprocess.PIPE).communicate()[0])
    try:
        wait_for(lambda: os.getsid(helper) == helper, "the helper's session")
        assert plan("--cores", "2", prefix=host.prefix)["pinned"]
    finally:
        os.kill(helper, signal.SIGKILL)


@pytest.mark.parametrize("words", ["-- setsid --fork llama-server", "--engine llamacpp -- start-it"])
def test_an_engine_that_its_command_detaches_keeps_the_lease(host, tmp_path, words):
    scripts = {"llama-server": "echo $$; exec sleep 300", "start-it": f"setsid --fork {tmp_path}/llama-server"}
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    launch = host.start("--cores", "2", *words.split(), env=env, stdout=subprocess.PIPE)
    engine = int(launch.stdout.readline())
    try:
        launch.wait()
        assert not plan("--cores", "1", prefix=host.prefix)["pinned"]
    finally:
        os.kill(engine, signal.SIGKILL)


def test_a_pool_s_workers_divide_its_lease(host, pypi_servers, tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "NUMALAUNCH", [*host.prefix[:3], f"--wd={tmp_path}", *host.prefix[3:], *NUMALAUNCH])
    with pools.pool(pypi_servers, tmp_path, "gunicorn", "--workers 2", options=["--cores=2"]) as pool:
        assert pools.masks(pool.workers(2)) == [[cpu] for cpu in host.cpus]
        assert len(host.lease_files()) == 1


def test_a_lock_that_is_not_had_in_time_does_not_stop_the_server(host):
    host.hold(1)
    with open(host.root / "run/numalaunch-leases/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        seen = observe("--cores", "1", prefix=host.prefix)
    assert cpu_ids(seen.cpus) == host.cpus
    assert "another launch has held" in seen.log
    assert "1 of 2 cores is free" in seen.log


@pytest.mark.parametrize(
    ("kind", "unshare"),
    [
        ("PID", OWN_PID_NAMESPACE),
        ("user", ["unshare", "--map-user=1001"]),
        ("time", ["unshare", "--time", "--boottime=1000", "--fork"]),
    ],
)
def test_in_a_namespace_that_hides_leases_it_starts_unpinned(host, kind, unshare):
    seen = observe("--cores", "1", prefix=[*host.prefix, *unshare])
    assert (cpu_ids(seen.cpus), seen.env["OMP_NUM_THREADS"]) == (host.cpus, "1")
    assert f"cannot be seen from this {kind} namespace" in seen.log
    assert host.lease_files() == []


def test_the_runtime_s_lease_counts_only_where_it_holds(host):
    cpu = str(host.cpus[1])
    env = {"NUMALAUNCH_CORES": "1", "NUMALAUNCH_LEASE": cpu}
    inside = plan(env=env, prefix=[*host.prefix, *OWN_PID_NAMESPACE, "taskset", "-c", cpu])
    assert inside["pinned"]
    assert {"name": "lease", "value": cpu, "source": "the container runtime"} in inside["limits"]
    assert not plan(env=env, prefix=[*host.prefix, *OWN_PID_NAMESPACE])["pinned"]


def test_the_runtime_s_refusal_is_a_warning(host):
    seen = observe(env={"NUMALAUNCH_LEASE": "none 1 all are \x1btaken"}, prefix=host.prefix)
    assert (cpu_ids(seen.cpus), seen.env["OMP_NUM_THREADS"]) == (host.cpus, "1")
    assert "is not pinned: all are ?taken [no-lease]" in seen.log


def test_a_launch_without_cores_loads_nothing_of_leases():
    command = [sys.executable, "-X", "importtime", *NUMALAUNCH[1:], "--engine=generic", "--", *WITNESS]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    modules = [line.rpartition(" ")[2] for line in imports if line.startswith("import time:")]
    assert "numalaunch.resolve.resolution" in modules
    assert [name for name in modules if ".leas" in name or "own_cores" in name] == []
