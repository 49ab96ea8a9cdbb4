"""Real programs that are no inference servers start under the runtime as they do under runc."""

import json
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from support import standalone as builder
from support.lab import need_program
from support.runtime import LAUNCHER, SERVER, allow_low_ports

FILES = {
    # A master would write its title over its environment, as Redis does unless told not to.
    "nginx.conf": "daemon off; master_process off; error_log stderr notice; events {}",
    "job.sh": "#!/bin/sh\ntrap 'exit 3' TERM\ntrap '' HUP\necho ready on $(nproc --all)\nsleep 600 & wait\n",
    "job.py": """
import os, signal, sys
from joblib import Parallel, delayed

def seen():
    entries = open("/proc/self/environ").read().split(chr(0))
    return sorted(os.sched_getaffinity(0)), [entry for entry in entries if entry.startswith("OMP_NUM_THREADS=")]

signal.signal(signal.SIGTERM, lambda *_: os._exit(4))
print("ready", Parallel(n_jobs=2)(delayed(seen)() for _ in range(2)), flush=True)
signal.pause()
""",
}
# Each command, what it prints once it has started, and its exit code after `docker stop`.
BYSTANDERS = {
    "redis": (["redis-server", "--save", "", "--set-proc-title", "no"], "Ready to accept", 0),
    "nginx": (["nginx", "-c", "/app/nginx.conf"], "getrlimit(RLIMIT_NOFILE)", 0),
    "script": (["/app/job.sh"], "ready", 3),
    "joblib": (["python3", "/app/job.py"], "ready", 4),
}
LIMITS = {"no limit": {}, "quota": {"nano_cpus": 10**9}, "cpuset": {"cpuset_cpus": "1"}}
STATUS = ("Cpus_allowed_list", "Mems_allowed_list", "SigBlk", "SigIgn", "SigCgt", "SigPnd", "ShdPnd", "Umask", "CapEff")
HOOKS = re.compile("_NUMALAUNCH_HOOK.*|PYTHONPATH")


@pytest.fixture(scope="module")
def bystanders(extend, base_image):
    """The image of each. As with the official ones, only Python's has a Python."""
    with_python = extend(base_image, "COPY app /app", {f"app/{name}": text.encode() for name, text in FILES.items()})
    return dict.fromkeys(BYSTANDERS, extend(with_python, "RUN rm /usr/bin/python3")) | {"joblib": with_python}


def as_the_kernel_sees(container):
    process = Path("/proc", str(container.raw.attrs["State"]["Pid"]))
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    policies = {line.split()[1] for line in (process / "numa_maps").read_text().splitlines()}
    return {name: status[name] for name in STATUS} | {"policies": policies, "pid": status["NSpid"].split()[-1]}


def environment_of(container):
    entries = Path(f"/proc/{container.raw.attrs['State']['Pid']}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("name", BYSTANDERS)
def test_a_bystander_gets_what_runc_gives_it_and_only_the_plans_variables(
    run_container, runtime_folder, bystanders, name, limit
):
    command, ready, exit_code = BYSTANDERS[name]
    options = {"hostname": "same", "cap_add": ["SYS_NICE"], **LIMITS[limit]}  # so that a policy could be set
    plain, wrapped = (
        run_container(bystanders[name], *command, runtime=each, **options) for each in ("runc", "numalaunch")
    )
    for container in (plain, wrapped):
        container.wait_until(lambda container=container: ready in container.stdout() + container.stderr())
    wrapped.wait_until(lambda: as_the_kernel_sees(wrapped) == as_the_kernel_sees(plain), seconds=10)

    plan = json.loads(wrapped.exec(LAUNCHER, "plan", "--json", "--", *command)[1])
    found = environment_of(wrapped)
    if name == "joblib" and limit != "no limit":  # a hook keeps the counts from joblib, which would hand them on
        found = {variable: value for variable, value in found.items() if not HOOKS.fullmatch(variable)}
    assert found == environment_of(plain) | plan["env"]
    if limit == "no limit":
        assert (plan["env"], "numalaunch" in wrapped.stderr()) == ({}, False)
    if name in ("script", "joblib"):
        assert wrapped.stdout() == plain.stdout()
    assert (plain.stop(), wrapped.stop()) == (exit_code, exit_code)


@pytest.mark.parametrize("no_new_privileges", [False, True])
def test_a_program_starts_with_its_file_capabilities_and_no_ambient_ones(runtime_folder, tmp_path, no_new_privileges):
    """Docker 20.10 permits another user than root no capability, so this is a bundle as containerd writes it."""
    runc = need_program("runc", "apt-get install runc")
    (tmp_path / "rootfs" / "bin").mkdir(parents=True)
    busybox = need_program("busybox", "apt-get install busybox-static")
    allow_low_ports(shutil.copy(busybox, tmp_path / "rootfs" / "bin" / "grep"))
    subprocess.run([runc, "spec"], cwd=tmp_path, check=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["process"] |= {
        "args": ["grep", "^Cap", "/proc/self/status"],
        "terminal": False,
        "user": {"uid": 1000, "gid": 1000},
        "noNewPrivileges": no_new_privileges,
        "capabilities": {kind: ["CAP_NET_BIND_SERVICE"] for kind in ("bounding", "permitted", "effective")},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    call = ["--root", tmp_path / "state", "run", "--bundle", tmp_path, f"numalaunch-test-{uuid.uuid4().hex[:8]}"]
    plain, wrapped = (
        subprocess.check_output([runtime, *call], stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, text=True)
        for runtime in (runc, runtime_folder / "numalaunch-runc")
    )
    assert wrapped == plain
    assert re.search("CapEff:\t0+400\n.*CapAmb:\t0+\n", wrapped, re.S)
    assert ("--from-runtime" in (tmp_path / "config.json").read_text()) != no_new_privileges


def test_under_a_tiny_quota_the_launcher_stays_out(run_container, runtime_folder, static_image):
    container = run_container(static_image, runtime="numalaunch", nano_cpus=5 * 10**7)
    assert (container.report()["argv"], container.raw.diff()) == ([SERVER], None)
    assert "below 0.2" in container.stderr()


@pytest.mark.full
def test_a_new_build_leaves_a_running_container_its_files(run_container, runtime_folder, engine_image):
    loop = "while :; do STAND_IN_NO_HANDLER=1 timeout 3 vllm serve m; echo exit $?; done"
    container = run_container(engine_image, runtime="numalaunch", entrypoint=["sh", "-c", loop], cpuset_cpus="1")
    container.report()
    builder.build(runtime_folder)
    starts = container.stdout().count("VLLM_CPU_OMP_THREADS_BIND")
    container.wait_until(lambda: container.stdout().count("VLLM_CPU_OMP_THREADS_BIND") > starts + 1, seconds=60)
    assert "exit 127" not in container.stdout()

    container.raw.kill()
    container.exit_code()
    builder.build(runtime_folder)
    assert list(runtime_folder.parent.iterdir()) == [runtime_folder]
