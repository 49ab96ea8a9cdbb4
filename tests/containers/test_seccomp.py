"""Memory binding under Docker's default profile, with SYS_NICE, and with a profile from docker/allow-mempolicy."""

import ctypes
import json
import subprocess
import sys

import pytest

from support.lab import ROOT

POLICY = {"NUMALAUNCH_MEM_POLICY": "bind", "NUMALAUNCH_MEM_NODES": "0"}
CALLS = ["get_mempolicy", "set_mempolicy", "mbind"]
DENIED = [*CALLS, "migrate_pages", "symlink", "symlinkat"]


@pytest.fixture
def default_profile(docker_engine):
    options = docker_engine.info()["SecurityOptions"]
    if not {"name=seccomp,profile=default", "name=seccomp,profile=builtin"} & set(options):
        pytest.skip(f"this engine does not apply Docker's default seccomp profile: {options}")


def test_the_default_profile_warns_with_the_remedy_and_the_server_starts(run_container, image, default_profile):
    container = run_container(image, "m", env=POLICY, cpuset_cpus="1")
    report = container.report()
    assert (report["policies"], report["env"]["VLLM_CPU_OMP_THREADS_BIND"]) == (["default"], "1")
    container.wait_until(
        lambda: any("warning" in line and "SYS_NICE" in line for line in container.stderr().split("\n"))
    )


def test_strict_refuses_under_the_default_profile(run_container, image, default_profile):
    container = run_container(image, "m", env=POLICY | {"NUMALAUNCH_STRICT": "1"})
    assert (container.exit_code(), container.stdout()) == (125, "")
    assert "SYS_NICE" in container.stderr()


@pytest.mark.parametrize("user", ["0", "12345"])
@pytest.mark.parametrize(("policy", "shown"), [("bind", "bind:0"), ("preferred", "prefer:0")])
def test_with_sys_nice_numa_maps_shows_the_policy(run_container, image, user, policy, shown):
    env = POLICY | {"NUMALAUNCH_MEM_POLICY": policy}
    container = run_container(image, "m", env=env, user=user, cap_drop=["ALL"], cap_add=["SYS_NICE"])
    assert container.report()["policies"] == [shown]
    assert "SYS_NICE" not in container.stderr()


def deny_list():
    return {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": DENIED, "action": "SCMP_ACT_ERRNO"}]}


def allow_list():
    """Shaped like the runtimes' own profiles: all is denied but a list, and the calls are tied to a capability."""
    try:
        name_of = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_num_arch
    except OSError:
        pytest.skip("needs libseccomp, to list the system calls")
    name_of.argtypes, name_of.restype = [ctypes.c_uint32, ctypes.c_int], ctypes.c_char_p
    names = {name.decode() for number in range(512) if (name := name_of(0, number))}
    rules = [
        {"names": sorted(names - set(DENIED)), "action": "SCMP_ACT_ALLOW"},
        {"names": CALLS, "action": "SCMP_ACT_ALLOW", "includes": {"caps": ["CAP_SYS_NICE"]}},
    ]
    return {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}


def derive(path, *flags):
    command = [sys.executable, ROOT / "docker" / "allow-mempolicy", *flags, path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("make_profile", [allow_list, deny_list])
def test_a_derived_profile_binds_memory_with_no_capability(run_container, image, tmp_path, make_profile):
    original = tmp_path / "profile.json"
    original.write_text(json.dumps(make_profile()))
    before, after = (
        run_container(image, "m", env=POLICY, cap_drop=["ALL"], security_opt=[f"seccomp={profile}"])
        for profile in (original.read_text(), derive(original).stdout)
    )
    assert (before.report()["policies"], after.report()["policies"]) == (["default"], ["bind:0"])
    assert "not permitted" in after.exec("ln", "-s", "a", "/tmp/b")[1]


def test_migrate_pages_is_allowed_only_on_request(tmp_path):
    path = tmp_path / "profile.json"
    denial = {"name": "migrate_pages", "action": "SCMP_ACT_KILL"}
    path.write_text(json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 38, "syscalls": [denial]}))
    assert json.loads(derive(path).stdout)["syscalls"] == [denial, {"names": CALLS, "action": "SCMP_ACT_ALLOW"}]
    assert json.loads(derive(path, "--migrate").stdout) == {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": 38,
        "syscalls": [{"names": [*CALLS, "migrate_pages"], "action": "SCMP_ACT_ALLOW"}],
    }


@pytest.mark.parametrize("content", [None, "", "[]", "{}", '{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [1]}'])
def test_a_file_that_is_no_profile_is_refused(tmp_path, content):
    path = tmp_path / "profile.json"
    if content is not None:
        path.write_text(content)
    result = derive(path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (125, "", 1)
    assert str(path) in result.stderr
