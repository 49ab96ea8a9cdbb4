"""Finding a container by name, on a made-up host with made-up clients. tests/containers has real Docker."""

import pytest

from live.running import refusal
from numalaunch.live import containers
from numalaunch.live.containers import Containers
from numalaunch.model.errors import LaunchError
from numalaunch.system.tasks import Stat
from support.machines import TreeReader

CHAT, EMBED, OF_PODMAN, IN_POD, IN_OTHER_POD, SANDBOX = (text * 32 for text in ("ab", "ac", "b1", "c1", "c2", "d1"))
SHIM = 70
CGROUPS = {
    10: f"/system.slice/docker-{CHAT}.scope",
    11: f"/system.slice/docker-{CHAT}.scope/init",
    20: f"/docker/{EMBED}",
    30: f"/machine.slice/libpod-conmon-{OF_PODMAN}.scope",
    31: f"/machine.slice/libpod-{OF_PODMAN}.scope/container",
    40: f"/kubepods.slice/cri-containerd-{IN_POD}.scope",
    41: f"/kubepods.slice/crio-conmon-{IN_OTHER_POD}.scope",
    42: f"/kubepods.slice/crio-{IN_OTHER_POD}.scope",
    43: f"/kubepods.slice/crio-{SANDBOX}.scope",
    50: "/system.slice/vllm.service",
    SHIM: "/system.slice/containerd.service",
    71: "/default/by-ctr",
}


@pytest.fixture(autouse=True)
def client(tmp_path, monkeypatch):
    """Write a client into the only folder on PATH, so that no real engine is asked."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    write("docker", f"echo '{CHAT} web/llm,chat'; echo '{EMBED} ab'; echo '{'ee' * 32} remote'")
    write("podman", f"echo '{OF_PODMAN} speech'")
    return write


def host(cgroups=CGROUPS, shim_user=0):
    files = {f"/proc/{pid}/cgroup": f"0::{path}" for pid, path in cgroups.items()}
    files[f"/proc/{SHIM}/status"] = f"Uid: {shim_user}"
    files[f"/var/log/containers/llm-0_prod_server-{IN_POD}.log"] = ""
    files[f"/host/var/log/containers/llm-1_prod_server-{IN_OTHER_POD}.log"] = ""
    stats = {pid: Stat("server", "S", SHIM if pid == 71 else 1, False, 0, pid, 0, 0) for pid in cgroups}
    if SHIM in stats:
        stats[SHIM] = stats[SHIM]._replace(name="containerd-shim")
    return Containers(TreeReader(files), stats)


def complaint(name, **how):
    with pytest.raises(LaunchError) as caught:
        host(**how).named(name)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "pids"),
    [
        ("chat", [10, 11]),
        (" /chat\r\n", [10, 11]),
        (CHAT, [10, 11]),
        ("ABAB", [10, 11]),
        ("ab", [20]),  # a name beats the prefix of another's id
        ("speech", [31]),
        ("llm-0", [40]),
        ("llm-1/server", [42]),
        ("prod/llm-0/server", [40]),
        (f"containerd://{IN_POD}", [40]),
        ("by-ctr", [71]),
    ],
)
def test_a_name_or_an_id_gives_the_containers_processes(name, pids):
    assert host().named(name).pids == pids


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("server", "fits 2 containers: prod/llm-0/server (id c1c1c1c1c1c1), prod/llm-1/server"),
        ("a", "fits 2 containers: chat"),
        ("chta", "the nearest is chat, of ab, by-ctr, chat"),
        ("remote", "no running container here has the name or id remote"),
        ("vllm.service", "no running container here"),
        (" ", "--container is empty"),
        ("a\x1b[2J\nb", "a?[2J?b"),
    ],
)
def test_an_unknown_or_ambiguous_name_is_refused(name, words):
    assert words in complaint(name)


def test_a_client_that_fails_is_quoted_and_the_id_still_works(client):
    client("docker", "echo 'permission denied on the socket' >&2; exit 1")
    assert "`docker ps` failed (permission denied on the socket); give its id" in complaint("chat")
    assert host().named(CHAT[:12]).pids == [10, 11]


def test_a_client_that_hangs_is_given_up(client, monkeypatch):
    monkeypatch.setattr(containers, "_CLIENT_SECONDS", 0.2)
    client("docker", "exec /bin/sleep 30")
    assert "`docker ps` gave no answer" in complaint("chat")


def test_nerdctl_names_what_docker_does_not(client):
    client("docker", "exit 1")
    client("nerdctl", f"echo '{EMBED} embed'")
    assert host().named("embed").pids == [20]


def test_no_client_is_run_for_pods_or_for_a_host_without_containers(client, tmp_path):
    for name in ("docker", "podman", "nerdctl"):
        client(name, f": > '{tmp_path}/asked'")
    assert host({pid: CGROUPS[pid] for pid in (40, 43, 50)}).of(40).title == "prod/llm-0/server"
    assert "none is in sight" in complaint("chat", cgroups={50: CGROUPS[50]})
    assert not (tmp_path / "asked").exists()


def test_a_second_cgroup_with_a_containers_id_cannot_stand_for_it():
    assert "several cgroups carry the id" in complaint("chat", cgroups={5: f"/user.slice/{CHAT}", **CGROUPS})


def test_only_roots_shim_makes_a_container():
    assert "no running container" in complaint("by-ctr", shim_user=1000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check --all --container chat", "leave out --container"),
        ("repin 7 --container chat", "one server at a time"),
        ("repin --container chat --container embed", "one server at a time"),
    ],
)
def test_options_that_contradict_are_refused(arguments, words):
    assert words in refusal(*arguments.split())
