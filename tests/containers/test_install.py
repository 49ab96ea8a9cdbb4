"""`install-runtime docker` on private engines, and the installer image's three jobs."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from numalaunch import __version__
from support.lab import ROOT

# `count` prints the thread count that a container on one CPU gets.
SCRIPT_HEAD = """
    tar -C /bin -c busybox | docker import - tiny >/dev/null
    count() {
        variables=$(docker run --rm --network none --cpuset-cpus 0 "$@" tiny /busybox env)
        grep ^OMP_NUM_THREADS <<<"$variables" || echo none
    }
    has_ours() { docker info --format '{{.Runtimes}}' | grep -q numalaunch; }
    install() { "$FOLDER/numalaunch" install-runtime docker --config "$DAEMON_JSON" --into "$INTO" "$@" >&2; }
"""


@pytest.fixture
def private_engine(docker_engine):
    if "NUMA_LAB_DOCKERD_PID" not in os.environ:
        pytest.skip("changes an engine's configuration, so it needs scripts/with-docker")


@pytest.fixture
def on_a_new_engine(private_engine, standalone):
    """on_a_new_engine(script) -> its output. Each call starts an engine anew, on one file that begins as stock."""
    with tempfile.TemporaryDirectory() as host:
        env = os.environ | {
            "DAEMON_JSON": f"{host}/daemon.json",
            "INTO": f"{host}/numalaunch",
            "FOLDER": str(standalone),
        }

        def run(script):
            command = [ROOT / "scripts" / "with-docker", "bash", "-euc", SCRIPT_HEAD + script]
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
            print(done.stderr)
            assert done.returncode == 0
            return done.stdout.split()

        yield run


def test_a_stock_engine_runs_plain_and_placed_containers_and_plain_ones_after_removal(on_a_new_engine):
    reloaded = """
        has_ours || echo stock
        install
        kill -HUP $NUMA_LAB_DOCKERD_PID
        until has_ours; do sleep 0.2; done
        count; count --runtime numalaunch
    """
    assert on_a_new_engine(reloaded) == ["stock", "none", "OMP_NUM_THREADS=1"]
    assert on_a_new_engine("count; count --runtime numalaunch; install --remove") == ["none", "OMP_NUM_THREADS=1"]
    assert on_a_new_engine("count; has_ours || echo stock") == ["none", "stock"]


@pytest.mark.usefixtures("private_engine")
def test_an_engine_with_runtimes_on_its_command_line_is_refused(standalone, tmp_path):
    config = Path(os.environ["NUMA_LAB_RUNTIME"]).with_name("daemon.json")
    command = [standalone / "numalaunch", "install-runtime", "docker", "--dry-run", "--into", tmp_path / "numalaunch"]
    done = subprocess.run([*command, "--config", config], capture_output=True, text=True)
    assert (done.returncode, "dockerd runs with --add-runtime" in done.stderr) == (125, True), done.stderr


def test_the_image_installs_on_the_host_whose_root_is_mounted(run_container, installer_image, tmp_path):
    for folder in ("etc/docker", "var/lib", "srv"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "srv/daemon.json").write_text('{"debug": true}')
    (tmp_path / "etc/docker/daemon.json").symlink_to("/srv/daemon.json")  # which means the host's /srv
    volumes = [(str(tmp_path), "/host", "rw"), ("/dev/null", "/host/dev/null", "rw")]
    installer = run_container(installer_image, "install-runtime", "docker", user="0", volumes=volumes)
    assert installer.exit_code() == 0, installer.stderr()

    runtimes = {"numalaunch": {"path": "/usr/local/lib/numalaunch/numalaunch-runc"}}
    assert json.loads((tmp_path / "srv/daemon.json").read_text()) == {"debug": True, "runtimes": runtimes}
    version = subprocess.check_output([tmp_path / "usr/local/lib/numalaunch/numalaunch", "--version"], text=True)
    assert version == f"numalaunch {__version__}\n"
    assert os.listdir(tmp_path / "var/lib") == []


def test_no_release_is_copied_for_a_file_that_cannot_be_written(run_container, installer_image, tmp_path):
    for folder in ("etc", "var/lib"):
        (tmp_path / folder).mkdir(parents=True)
    volumes = [(str(tmp_path), "/host", "rw"), (f"{tmp_path}/etc", "/host/etc", "ro")]
    volumes += [("/dev/null", "/host/dev/null", "rw")]
    installer = run_container(installer_image, "install-runtime", "docker", user="0", volumes=volumes)
    assert (installer.exit_code(), "/etc is not writable" in installer.stderr()) == (125, True), installer.stderr()
    assert not (tmp_path / "usr").exists()


@pytest.mark.parametrize(("folder", "complaint"), [("other", "not mounted at /host"), ("etc", "only root")])
def test_the_image_says_how_it_must_be_run_to_install(run_container, installer_image, tmp_path, folder, complaint):
    tmp_path.chmod(0o755)
    (tmp_path / folder).mkdir()
    installer = run_container(installer_image, "install-runtime", "docker", volumes=[(str(tmp_path), "/host", "ro")])
    assert (installer.exit_code(), complaint in installer.stderr()) == (125, True), installer.stderr()


def test_any_user_copies_the_folder_to_a_volume_from_a_read_only_root(run_container, installer_image, tmp_path):
    tmp_path.chmod(0o777)  # as the kubelet makes an emptyDir
    confined = {"user": "12345:12345", "read_only": True, "cap_drop": ["ALL"]}
    volumes = [(str(tmp_path), "/volume", "rw")]
    copy = run_container(
        installer_image, "-R", "/numalaunch/.", "/volume/", entrypoint="cp", volumes=volumes, **confined
    )
    assert copy.exit_code() == 0, copy.stderr()
    assert subprocess.check_output([tmp_path / "numalaunch", "--version"], text=True) == f"numalaunch {__version__}\n"


@pytest.mark.parametrize("entrypoint", [None, "numalaunch"], ids=["docker run", "kubectl debug"])
def test_the_image_runs_the_launcher(run_container, installer_image, entrypoint):
    launcher = run_container(installer_image, "plan", "--json", "--", "llama-server", entrypoint=entrypoint)
    assert launcher.exit_code() == 0, launcher.stderr()
    assert json.loads(launcher.stdout())["command"][0] == "llama-server"
