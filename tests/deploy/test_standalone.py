"""scripts/build-standalone, and what numalaunch-runc hands to the next runtime. tests/containers runs both for real."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import standalone as builder
from support.lab import clean_env
from support.runtime import allow_low_ports

pytestmark = pytest.mark.xdist_group("standalone")  # one build serves them all

CALLS = ["get_mempolicy", "set_mempolicy", "mbind"]
WRAPPED = ["/numalaunch/numalaunch", "--from-runtime", "server", "a b"]


def call(*command, **how):
    return subprocess.run(command, capture_output=True, text=True, **{"env": clean_env(), **how})


def linked_copy(standalone, folder):
    return shutil.copytree(standalone, folder, symlinks=True, copy_function=os.link)


def test_it_is_small_readable_by_all_and_has_its_licences(standalone):
    paths = [standalone, *standalone.rglob("*")]
    assert sum(path.lstat().st_size for path in paths) <= 40e6
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o644, 0o755}
    notices = " ".join(path.name for path in (standalone / "licenses").glob("*.txt") if path.stat().st_size)
    for name in ("numalaunch", "click", "PyYAML", "python3", "libc6", "libnuma", "libffi", "libgcc", "zlib"):
        assert name in notices


def test_it_loads_nothing_from_outside_its_folder(standalone, tmp_path):
    os.mkfifo(settings := tmp_path / "settings")
    command = [standalone / "numalaunch", "plan", f"--settings={settings}", "--", "true"]
    with subprocess.Popen(command, env=clean_env(), stdout=subprocess.DEVNULL) as process, open(settings, "w"):
        files = set(re.findall("/.*", Path(f"/proc/{process.pid}/maps").read_text()))
    assert files and all(path.startswith(str(standalone)) for path in files), files


@pytest.mark.parametrize("arguments", [["--help"], ["snapshot"], ["plan", "--", "true"], ["check", "--help"]])
def test_it_runs_through_a_link_and_from_any_path(standalone, tmp_path, arguments):
    (tmp_path / "numalaunch").symlink_to(linked_copy(standalone, tmp_path / "a:b $x;é") / "numalaunch")
    done = call("numalaunch", *arguments, env=clean_env(PATH=f"{tmp_path}:/bin"))
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


@pytest.mark.parametrize("name", ["compose", "systemd-units", "bench", "autotune"])
def test_it_names_what_it_lacks(standalone, name):
    done = call(standalone / "numalaunch", name, "--", "true")
    assert (done.returncode, f"{name} is not in the standalone" in done.stderr) == (125, True)


def test_the_front_end_alone_says_what_is_missing(standalone, tmp_path):
    done = call(shutil.copy(standalone / "numalaunch", tmp_path), "--", "true")
    assert (done.returncode, "whole folder" in done.stderr) == (125, True)


def test_a_new_build_keeps_the_settings_and_gives_the_same_bytes(standalone, tmp_path):
    folder = linked_copy(standalone, tmp_path / "folder")
    (folder / "etc" / "runtime").symlink_to("/bin/true")
    (folder / "packages" / "stale.py").touch()
    builder.build(folder)
    differences = call("diff", "-rq", "--no-dereference", standalone, folder).stdout
    assert differences == f"Only in {folder}/etc: runtime\n"


def cut_off(path):
    """The copies share their files with the build, so the file is replaced and not changed."""
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[: len(data) // 2])
    path.chmod(0o755)


# The last two are not loaded until the launcher plans, or until the container's own program meets a hook.
PARTS = ["contents", "bin/python3", "lib/libnuma.so.1", "packages/numalaunch/launch/hook/sitecustomize.py"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("damage", [cut_off, Path.unlink])
def test_a_half_copied_folder_is_known_and_a_container_starts_without_it(standalone, tmp_path, part, damage):
    launcher = linked_copy(standalone, tmp_path / "folder") / "numalaunch"
    assert re.fullmatch("[0-9a-f]{12}\n", call(launcher, "--verify-folder").stdout)
    damage(tmp_path / "folder" / part)
    for question in ("--verify-folder", "--version"):
        done = call(launcher, question)
        assert (done.returncode, f"{part} is missing or cut off" in done.stderr) == (125, True)

    env = clean_env(NUMALAUNCH_NUM_CPUS="1")
    done = call(launcher, "--from-runtime", "env", env=env)
    assert (done.stdout, "[not-planned]" in done.stderr) == (call("env", env=env).stdout, True)
    assert call(launcher, "--from-runtime", "env", env=env | {"NUMALAUNCH_STRICT": "1"}).returncode == 125


@pytest.mark.parametrize("entry", ["--", "--from-runtime"])
@pytest.mark.parametrize("how", ["--ignore-signal=PIPE", "--ignore-signal=XFSZ", "--default-signal"])
def test_the_signals_that_python_ignores_are_handed_on_as_they_came(standalone, entry, how):
    show = ["grep", "SigIgn", "/proc/self/status"]
    assert call("env", how, standalone / "numalaunch", entry, *show).stdout == call("env", how, *show).stdout


@pytest.mark.parametrize(("name", "complaint"), [(".", "holds other files"), ("mine/folder", "cannot write DIR")])
def test_a_build_never_replaces_other_files(tmp_path, name, complaint):
    (tmp_path / "mine").touch()
    done = call(sys.executable, builder.SCRIPT, tmp_path / name)
    assert (done.returncode, complaint in done.stderr, os.listdir(tmp_path)) == (125, True, ["mine"]), done.stderr


class Host:
    """A bundle, a copy of the folder, and a `runc` that prints its arguments and exits 3."""

    def __init__(self, standalone, path):
        self.folder, self.bundle = linked_copy(standalone, path / "any where"), path / "bundle"
        self.root, self.path, self.runc = self.bundle / "rootfs", self.bundle / "config.json", path / "runc"
        self.root.mkdir(parents=True)
        self.runc.write_text('#!/bin/sh\nprintf "%s\\n" "$@"; exit 3')
        self.runc.chmod(0o755)
        self.config = {"process": {"args": ["server", "a b"], "env": ["A=é"]}, "root": {"path": "rootfs"}, "x": 2**64}

    def call(self, *arguments, text=None):
        """Set `stderr` and `left`, the config that runc met or None if it is untouched. Return whether runc ran."""
        arguments = [*map(str, arguments or ("create", "--bundle", self.bundle, "id"))]
        self.path.write_text(text := json.dumps(self.config, indent=1) if text is None else text)
        self.path.chmod(0o600)
        done = call(self.folder / "numalaunch-runc", *arguments, env={"PATH": str(self.runc.parent)}, cwd=self.bundle)
        self.stderr, self.left = done.stderr, None if (now := self.path.read_text()) == text else json.loads(now)
        assert (done.returncode, done.stdout.splitlines()) in ((3, arguments), (125, []))
        assert (sorted(os.listdir(self.bundle)), self.path.stat().st_mode & 0o777) == (["config.json", "rootfs"], 0o600)
        return done.returncode == 3


@pytest.fixture
def host(standalone, tmp_path):
    return Host(standalone, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "create id",
        "--root /run/x --log exec --log-format json --systemd-cgroup create --bundle {} --pid-file x id",
        "--cgroup-manager=disabled --debug run -d -b {} id",
        "-root run create --bundle={} --console-socket x id",
    ],
)
def test_a_new_container_gets_the_mount_and_the_launcher_and_nothing_else(host, line):
    assert host.call(*line.format(host.bundle).split())
    options = ["bind", "ro", "nosuid", "nodev"]
    mount = {"destination": "/numalaunch", "type": "bind", "source": str(host.folder), "options": options}
    expected = host.config | {"mounts": [mount], "process": {"args": WRAPPED, "env": ["A=é"]}}
    assert (host.left, host.stderr) == (expected, "")
    host.config = expected
    assert (host.call(), host.left) == (True, None)


@pytest.mark.parametrize("line", ["exec id run", "start create", "--root create delete id", "kill id 15", "--version"])
def test_every_other_call_passes_through(host, line):
    assert (host.call(*line.split()), host.left, host.stderr) == (True, None, "")


@pytest.mark.parametrize(
    "change",
    [
        {"annotations": {"io.kubernetes.cri.container-type": "sandbox"}},
        {"annotations": {"io.kubernetes.cri-o.ContainerType": "sandbox"}},
        {"process": {"args": ["/pause"]}},
    ],
)
def test_a_pause_container_is_left_alone(host, change):
    host.config |= change
    assert (host.call(), host.left, host.stderr) == (True, None, "")


@pytest.mark.parametrize("init", ["/sbin/docker-init", "/run/podman-init"])
def test_an_init_stays_first(host, init):
    host.config["process"]["args"][:0] = [init, "--"]
    assert host.call() and host.left["process"]["args"] == [init, "--", *WRAPPED]


@pytest.mark.parametrize("taken", ["link", "dangling link", "fifo", "folder", "mount", "mount below"])
def test_a_taken_mount_point_is_neither_followed_nor_hidden(host, tmp_path, taken):
    path = host.root / "numalaunch"
    if "link" in taken:
        (tmp_path / "link").mkdir()
        path.symlink_to(tmp_path / taken)
    elif taken == "fifo":
        os.mkfifo(path)
    elif taken == "folder":
        (path / "kept").mkdir(parents=True)
    else:
        host.config["mounts"] = [{"destination": "/numalaunch/" if taken == "mount" else "numalaunch/models"}]
    assert host.call() and host.left["process"]["args"][0] == "/.numalaunch/numalaunch"
    assert host.left["mounts"][-1]["destination"] == "/.numalaunch"


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"process": null}', '{"process": {"args": []}}', "[" * 10**5], ids=len
)
def test_an_odd_config_is_left_to_runc(host, text):
    assert (host.call(text=text), host.left, host.stderr.count("\n")) == (True, None, 1)
    assert "not-planned" in host.stderr


@pytest.mark.parametrize(
    "fault",
    ["no root", "mount on the root", "closed folder", "no front end", "half a front end", "no Python", "bad Python"],
)
def test_a_fault_is_a_warning_unless_the_container_is_strict(host, tmp_path, fault):
    if fault == "no root":
        host.config["root"]["path"] = "absent"
    elif fault == "mount on the root":
        host.config["mounts"] = [{"destination": "/"}]
    elif fault == "closed folder":
        host.folder.chmod(0o700)
    elif fault == "half a front end":
        cut_off(host.folder / "numalaunch")
    elif fault == "bad Python":
        size = (python := host.folder / "bin" / "python3").stat().st_size
        python.unlink()
        python.write_bytes(bytes(size))
    else:
        (host.folder / ("bin/python3" if fault == "no Python" else "numalaunch")).unlink()
    assert (host.call(), host.left, "not-planned" in host.stderr) == (True, None, True)

    host.config["process"]["env"].append("NUMALAUNCH_STRICT=True")
    assert (host.call("--log", tmp_path / "log", "create", "-b", host.bundle, "id"), host.left) == (False, None)
    assert "NUMALAUNCH_STRICT" in json.loads((tmp_path / "log").read_text())["msg"]


@pytest.mark.parametrize("default", ["SCMP_ACT_ERRNO", "SCMP_ACT_ALLOW"])
def test_only_the_operator_allows_the_memory_calls_and_no_others(host, default):
    def rule(*names, action="SCMP_ACT_KILL"):
        return {"names": list(names), "action": action}

    profile = {"defaultAction": default, "syscalls": [rule("mbind", "migrate_pages"), rule("set_mempolicy")]}
    host.config["linux"] = {"seccomp": profile}
    assert host.call() and host.left["linux"] == {"seccomp": profile}
    (host.folder / "etc" / "allow-mempolicy").touch()
    added = [rule(*CALLS, action="SCMP_ACT_ALLOW")] if default == "SCMP_ACT_ERRNO" else []
    assert host.call() and host.left["linux"]["seccomp"] == profile | {"syscalls": [rule("migrate_pages"), *added]}


def test_the_operator_can_name_another_runtime(host):
    (host.folder / "etc" / "runtime").symlink_to(host.runc.rename(host.runc.with_name("crun")))
    assert host.call() and host.left["process"]["args"] == WRAPPED


@pytest.mark.parametrize("target", ["{}/krun", "../../krun"])
def test_the_named_runtime_keeps_its_name(host, tmp_path, target):
    host.runc.write_text('#!/bin/sh\necho "${0##*/}"')
    (tmp_path / "krun").symlink_to(host.runc)
    (host.folder / "etc" / "runtime").symlink_to(target.format(tmp_path))
    assert call(host.folder / "numalaunch-runc", "state", "id").stdout == "krun\n"


def test_a_named_runtime_that_calls_back_runs_once_and_ends_in_runc(host, tmp_path):
    (inner := tmp_path / "nvidia").write_text(f'#!/bin/sh\necho met >&2; exec "{host.folder}/numalaunch-runc" "$@"')
    inner.chmod(0o755)
    (host.folder / "etc" / "runtime").symlink_to(inner)
    assert (host.call(), host.left["process"]["args"], host.stderr) == (True, WRAPPED, "met\n")


@pytest.mark.parametrize(
    ("resources", "is_wrapped"),
    [
        ({"cpu": {"quota": 2000, "period": 100000}}, False),
        ({"cpu": {"quota": 19000}}, False),
        ({"cpu": {"quota": 2000, "period": 10000}}, True),
        ({"cpu": {"quota": -1}, "memory": {"limit": -1}}, True),
        ({"memory": {"limit": 16 << 20}}, False),
    ],
)
def test_a_tiny_container_starts_unwrapped_and_is_told_only_if_it_expects_a_plan(host, resources, is_wrapped):
    host.config["linux"] = {"resources": resources}
    assert (host.call(), bool(host.left), host.stderr) == (True, is_wrapped, "")
    for process in ({"args": ["/app/llama-server"]}, {"args": ["server"], "env": ["NUMALAUNCH_PIN=always"]}):
        host.config["process"] = process
        assert (host.call(), "not-planned" in host.stderr) == (True, not is_wrapped)


@pytest.mark.parametrize(
    ("program", "is_wrapped"),
    [
        *[(name, False) for name in ("capable", "/bin/link", "/bin/script", "../bin/capable", "/volume/capable")],
        *[(name, True) for name in ("plain", "/bin/loop", "/bin/fifo", "/bin/outside", "/bin/climbs", "absent")],
    ],
)
def test_a_program_that_would_lose_its_file_capabilities_is_found_within_the_image(host, tmp_path, program, is_wrapped):
    if os.geteuid():
        pytest.skip("only root can give a file capabilities")
    (folder := host.root / "usr" / "bin").mkdir(parents=True)
    (host.root / "bin").symlink_to("usr/bin")
    for path, text in {"capable": "", "plain": "", "script": "#! /bin/link -x\n", tmp_path / "capable": ""}.items():
        (folder / path).write_text(text)
        (folder / path).chmod(0o755)
    for path in (folder / "capable", tmp_path / "capable"):
        allow_low_ports(path)
    links = {"link": "/bin/capable", "loop": "loop", "outside": tmp_path / "capable", "climbs": "../../../../capable"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "fifo")
    host.config["mounts"] = [{"destination": "/volume", "source": str(tmp_path), "options": ["rbind"]}]
    process = {
        "args": [program],
        "env": ["PATH=/sbin:/bin"],
        "cwd": "/usr",
        "user": {"uid": 9},
        "noNewPrivileges": True,
    }
    host.config["process"] = process
    assert (host.call(), bool(host.left), host.stderr) == (True, is_wrapped, "")
    for loses_none in ({"user": {"uid": 0}}, {"noNewPrivileges": False}, {"capabilities": {"permitted": []}}):
        host.config["process"] = process | loses_none
        assert host.call() and host.left


@pytest.mark.parametrize("target", ["/absent", "../numalaunch-runc", "../licenses/README"])
def test_runc_never_stands_in_for_the_named_runtime(host, target):
    (host.folder / "etc" / "runtime").symlink_to(target)
    assert (host.call(), "etc/runtime" in host.stderr) == (False, True)


@pytest.mark.parametrize(
    ("settings", "status", "output"), [("strict: true", 125, ""), ("ranks: 2\ncpus: 4000", 0, "2\n")]
)
def test_a_containers_settings_file_holds_when_its_plan_is_refused(standalone, tmp_path, settings, status, output):
    (tmp_path / "settings").write_text(settings)
    env = clean_env(NUMALAUNCH_SETTINGS=str(tmp_path / "settings"), NUMALAUNCH_RESERV="1")
    done = call(standalone / "numalaunch", "--from-runtime", "echo", "{ranks}", env=env)
    assert (done.returncode, done.stdout, "[not-planned]" in done.stderr) == (status, output, status == 0), done.stderr


def test_an_injected_container_that_opts_out_later_starts_as_it_would_have(standalone):
    env = clean_env(NUMALAUNCH_DISABLE="1", NUMALAUNCH_NUM_CPUS="1")
    done = call(standalone / "numalaunch", "--from-runtime", "env", env=env)
    assert (done.stdout, done.stderr) == (call("env", env=env).stdout, "")


def test_a_container_without_a_plan_or_its_interpreter_gets_no_traceback(standalone, tmp_path):
    (script := tmp_path / "start").write_text("#!/absent\n")
    script.chmod(0o755)
    done = call(standalone / "numalaunch", "--from-runtime", script, env=clean_env(NUMALAUNCH_RESERVE="many"))
    assert (done.returncode, "Traceback" in done.stderr) == (127, False), done.stderr
