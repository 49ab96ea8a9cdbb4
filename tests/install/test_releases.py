"""The folders that `install-runtime` keeps side by side, and the operator's files in them."""

import json
import os
import shutil
import subprocess

import pytest

from numalaunch import __version__
from support.lab import NUMALAUNCH


def test_the_standalone_launcher_installs_itself_for_every_user(host, standalone):
    host.run("containerd", launcher=[standalone / "numalaunch"])
    assert os.readlink(host.link).startswith(f"numalaunch-{__version__}-")
    assert subprocess.check_output([host.link / "numalaunch", "--version"], text=True) == f"numalaunch {__version__}\n"
    paths = [host.link.parent, host.link, *host.link.resolve().rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o755, 0o644}

    installed = host.state()
    host.run("containerd", launcher=[host.link / "numalaunch"])
    assert host.state() == installed


def test_a_cut_off_folder_is_refused_as_a_source_and_replaced_as_a_release(host, standalone):
    host.folder = standalone
    host.run("docker")
    damaged = host.link.resolve()
    (damaged / "bin" / "python3").write_bytes(b"")
    assert "does not work here" in host.refusal("docker", "--folder", damaged)
    host.run("docker")
    assert os.readlink(host.link) == f"{damaged.name}.2"


def test_a_launcher_that_pip_installed_needs_a_built_folder(host):
    assert "pass --folder DIR" in host.refusal("docker", launcher=NUMALAUNCH)
    assert "is not a standalone folder" in host.refusal("docker", "--folder", host.root / "bin")


def store_settings(host, folder):
    (folder / "etc" / "allow-mempolicy").touch()
    (folder / "etc" / "runtime").symlink_to(host.script("crun", "true"))
    (folder / "notes.txt").write_text("ours")


def assert_has_the_settings(host):
    assert sorted(os.listdir(host.link / "etc")) == ["allow-mempolicy", "runtime"]
    assert (host.link / "etc" / "runtime").resolve() == host.root / "bin" / "crun"
    assert (host.link / "notes.txt").read_text() == "ours"


def test_an_upgrade_lies_beside_the_earlier_release_and_keeps_its_settings(host):
    host.run("docker")
    store_settings(host, host.link)
    config = host.config.stat().st_ino
    host.run("docker", "--folder", host.small_build("two"))
    assert sorted(os.listdir(host.link.parent)) == ["numalaunch", "numalaunch-9.9.9-one", "numalaunch-9.9.9-two"]
    assert (os.readlink(host.link), host.config.stat().st_ino) == ("numalaunch-9.9.9-two", config)
    assert_has_the_settings(host)


def test_a_folder_that_was_built_in_place_is_only_renamed(host):
    earlier = shutil.copytree(host.small_build("old"), host.link)
    (earlier / "contents").unlink()
    store_settings(host, earlier)
    mounted = earlier.stat().st_ino
    host.run("docker")
    assert host.link.with_name("numalaunch-earlier").stat().st_ino == mounted
    assert_has_the_settings(host)


def test_the_settings_follow_an_entry_that_named_another_folder(host):
    earlier = host.small_build("old")
    store_settings(host, earlier)
    (earlier / "etc" / "runtime").unlink()
    (earlier / "etc" / "runtime").symlink_to("../../bin/crun")
    host.config.write_text(json.dumps({"runtimes": {"numalaunch": {"path": f"{earlier}/numalaunch-runc"}}}))
    host.run("docker")
    assert json.loads(host.config.read_text()) == {"runtimes": {"numalaunch": {"path": host.program}}}
    assert_has_the_settings(host)


def test_a_stored_runtime_wins_over_the_default_and_that_is_said(host):
    host.run("docker")
    store_settings(host, host.link)
    host.config.write_text('{"default-runtime": "x", "runtimes": {"x": {"path": "/bin/true"}}}')
    assert "the default runtime /bin/true is not used" in host.run("docker").stderr
    assert_has_the_settings(host)


def test_removal_leaves_the_folder_for_running_containers(host):
    host.run("docker")
    assert "you may delete" in host.run("docker", "--remove", launcher=NUMALAUNCH).stdout
    assert os.path.exists(host.program)


@pytest.mark.parametrize(
    ("place", "complaint"), [("bin", "holds other files"), ("a b", "letters, digits"), ("bin/x/y", "cannot install")]
)
def test_a_bad_place_is_refused(host, place, complaint):
    host.script("x", "true")
    assert complaint in host.refusal("docker", "--into", host.root / place)


def test_none_only_copies_the_folder_and_keeps_the_settings(host):
    assert host.program in host.run("none").stdout
    store_settings(host, host.link)
    host.run("none", "--folder", host.small_build("two"))
    assert (os.readlink(host.link), host.config.exists()) == ("numalaunch-9.9.9-two", False)
    assert_has_the_settings(host)
    assert "no entry to take out" in host.refusal("none", "--remove")
