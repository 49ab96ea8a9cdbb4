"""`install-runtime docker` on daemon.json as hosts have it. tests/containers/test_install.py runs a real engine."""

import json
import os
from argparse import Namespace
from pathlib import Path

import pytest

from numalaunch.deploy.install import docker
from numalaunch.model.errors import LaunchError


def settings(host):
    return json.loads(host.config.read_bytes())


@pytest.mark.parametrize("content", [None, "", "\n", "{}", '{"runtimes": null}'])
def test_a_file_without_settings_gets_only_the_entry(host, content):
    if content is not None:
        host.config.write_text(content)
    said = host.run("docker").stdout
    assert settings(host) == {"runtimes": {"numalaunch": {"path": host.program}}}
    assert "systemctl reload docker" in said
    assert "docker run --rm --runtime numalaunch" in said
    assert os.listdir(host.link / "etc") == []


@pytest.mark.parametrize(("mark", "end", "indent"), [("", "\n", 4), ("\ufeff", "\n", 2), ("", "\r\n", "\t")])
def test_other_settings_and_the_spelling_stay_and_removal_gives_back_the_file(host, mark, end, indent):
    def spelt(value):
        return (mark + (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").replace("\n", end)).encode()

    stock = {"log-opts": {"max-size": "10m"}, "labels": ["site=Zürich"], "mtu": 1450}
    host.config.write_bytes(spelt(stock))
    host.script("dockerd", "true")  # some releases refuse the mark
    host.run("docker")
    assert host.config.read_bytes() == spelt(stock | {"runtimes": {"numalaunch": {"path": host.program}}})
    host.run("docker", "--remove")
    assert host.config.read_bytes() == spelt(stock)


def test_the_entry_is_a_copy_of_the_defaults_and_leads_on_to_it(host):
    nvidia = host.script("nvidia-container-runtime", "true")
    entry = {"path": "nvidia-container-runtime", "runtimeArgs": ["--debug"]}
    host.config.write_text(json.dumps({"default-runtime": "nvidia", "runtimes": {"nvidia": entry}}))
    host.run("docker")
    ours = {"path": host.program, "runtimeArgs": ["--debug"]}
    assert settings(host) == {"default-runtime": "nvidia", "runtimes": {"nvidia": entry, "numalaunch": ours}}
    assert os.readlink(host.link / "etc/runtime") == nvidia


def test_a_default_that_is_runcs_shim_is_copied_with_its_options(host):
    crun = host.script("crun", "true")
    runtimes = {
        "crun": {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": crun, "NoNewKeyring": True}},
        "kata": {"runtimeType": "io.containerd.kata.v2"},
    }
    host.config.write_text(json.dumps({"default-runtime": "crun", "runtimes": runtimes}))
    host.run("docker")
    ours = {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": host.program, "NoNewKeyring": True}}
    assert settings(host)["runtimes"] == runtimes | {"numalaunch": ours}
    assert os.readlink(host.link / "etc/runtime") == crun


@pytest.mark.parametrize(("program", "path"), [("/nowhere/x", "/nowhere/x"), ("not-yet", "/usr/bin/not-yet")])
def test_a_default_whose_program_is_missing_gets_a_warning(host, program, path):
    host.config.write_text(json.dumps({"default-runtime": "x", "runtimes": {"x": {"path": program}}}))
    assert f"{path} cannot be run" in host.run("docker").stderr
    assert os.readlink(host.link / "etc/runtime") == path


@pytest.mark.parametrize("name", ["numalaunch", "placed"])
def test_a_default_that_is_ours_does_not_lead_to_itself(host, name):
    host.config.write_text(json.dumps({"default-runtime": name, "runtimes": {name: {"path": host.program}}}))
    host.run("docker")
    assert os.listdir(host.link / "etc") == []


def test_the_default_is_not_removed(host):
    ours = {"numalaunch": {"path": host.program}}
    host.config.write_text(json.dumps({"default-runtime": "numalaunch", "runtimes": ours}))
    assert "Docker would not start" in host.refusal("docker", "--remove")


def test_a_dry_run_shows_the_difference_and_a_second_run_changes_nothing(host):
    host.config.write_text('{\n  "debug": true\n}\n')
    before = host.state()
    assert f'+      "path": "{host.program}"' in host.run("docker", "--dry-run").stdout.splitlines()
    assert "is unchanged" in host.run("docker", "--remove").stdout
    assert host.state() == before

    host.run("docker")
    installed = host.state()
    assert "is unchanged" in host.run("docker").stdout
    assert '-  "runtimes": {' in host.run("docker", "--remove", "--dry-run").stdout.splitlines()
    assert host.state() == installed


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{\n"debug": true,\n}', "line "),
        (b"[]", "not a JSON object"),
        (b'{"dns": [], "dns": []}', "'dns' twice"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b'{"runtimes": {"x": "y"}}', "an object for each runtime"),
        (b'{"runtimes": {"numalaunch": {"options": 1}}}', '"options"'),
        (b'{"default-runtime": "io.containerd.kata.v2"}', "no entry to copy"),
        (b'{"default-runtime": "g", "runtimes": {"g": {"runtimeType": "io.containerd.runsc.v1"}}}', "cannot lead on"),
        (b'{"runtimes": {"numalaunch": {"path": "/bin/true"}}}', "rename that entry"),
    ],
)
def test_what_is_not_understood_is_refused_with_the_lines_to_add(host, content, reason):
    host.config.write_bytes(content)
    message = host.refusal("docker")
    assert reason in message
    assert f'"path": "{host.program}"' in message


def test_a_result_that_the_engine_rejects_is_not_written(host):
    host.script("dockerd", '[ "$1" = --help ] && exec echo --validate; grep -q numalaunch "$3" && echo no >&2; exit 1')
    assert "dockerd fails with 'no'" in host.refusal("docker")


def test_an_engine_that_cannot_check_is_not_started_and_no_check_is_claimed(host):
    host.script("dockerd", '[ "$1" = --help ]')
    assert "The result is not checked" in host.run("docker").stdout


def test_a_link_stays_a_link_and_the_file_keeps_its_mode_and_owner(host):
    real = host.root / "daemon.json"
    real.write_text("{}")
    real.chmod(0o640)
    owner = (12345, 54321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    host.config.symlink_to("../daemon.json")
    host.run("docker")
    assert (os.readlink(host.config), list(json.loads(real.read_text()))) == ("../daemon.json", ["runtimes"])
    assert (real.stat().st_mode & 0o777, real.stat().st_uid, real.stat().st_gid) == (0o640, *owner)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("nowhere", path)])
def test_what_is_no_file_is_refused(host, make):
    make(host.config)
    assert "not a regular file" in host.refusal("docker")


def test_an_edit_that_another_program_makes_meanwhile_is_not_lost(host):
    host.script("dockerd", f"""echo '{{"debug": true}}' >{host.config}""")
    assert "changed by another program" in host.run("docker", status=125).stderr
    assert settings(host) == {"debug": True}
    assert os.listdir(host.config.parent) == ["config"]


def test_the_usual_file_is_not_chosen_while_the_running_engine_reads_another(monkeypatch):
    snap = Namespace(config_file=Path("/var/snap/docker/current/config/daemon.json"))
    monkeypatch.setattr(docker, "_running_daemons", lambda: [snap])
    with pytest.raises(LaunchError, match="the running dockerd reads /var/snap/docker"):
        docker.Docker().usual_config()
