"""scripts/build-release, and its exporter image scraped by a real Prometheus."""

import json
import os
import re
import subprocess
import tarfile
import zipfile

import pytest
import requests
import yaml

from numalaunch import __version__
from support import images
from support.in_guest import wait_until
from support.lab import ROOT
from support.manifests import CHART, lab_program
from support.servers import free_port, serve

SCRIPT = ROOT / "scripts" / "build-release"
INSTALLER, EXPORTER = (f"numalaunch-{name}:{__version__}" for name in ("installer", "exporter"))


@pytest.fixture(scope="module")
def release(docker_engine, base_image, installer_bases, tmp_path_factory):
    out = tmp_path_factory.mktemp("a release")
    env = os.environ | {
        "INSTALLER_BUILDER": installer_bases.get("BUILD_IMAGE", ""),
        "INSTALLER_BASE": installer_bases.get("BASE_IMAGE", ""),
        "EXPORTER_BASE": base_image,
    }
    platform = f"linux/{docker_engine.version()['Arch']}"
    done = subprocess.run(
        [SCRIPT, "--out", out, "--platform", platform], env=env, capture_output=True, text=True, umask=0o077
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == [INSTALLER, EXPORTER]
    yield out
    for image in (INSTALLER, EXPORTER):
        docker_engine.images.remove(image, force=True, noprune=True)


def test_the_manifests_name_this_version():
    texts = [path.read_text() for path in (ROOT / "docker").rglob("*.yaml") if path.name != "plugin.yaml"]
    versions = re.findall(r"(?:numalaunch-installer:|^appVersion: |^version: )(\S+)", "\n".join(texts), re.MULTILINE)
    assert versions == [__version__] * 5


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--pushh"], "unknown argument --pushh"),
        (["--push", "--no-images"], "--push needs a value"),
        (["--no-images", "--push", "mine"], "nothing for --push"),
        (["--no-images", "--platform", "linux/arm64"], "--platform needs Docker"),
        (["--platform", "linux/amd64,linux/arm64"], "one at a time"),
        (["--no-images", "--out", "/dev/null/x"], "--out /dev/null/x"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint):
    done = subprocess.run([SCRIPT, *arguments], capture_output=True, text=True)
    assert (done.returncode, complaint in done.stderr) == (125, True), done.stderr


def test_a_release_is_a_wheel_a_zipapp_and_an_installer_of_that_zipapp(release, run_container, tmp_path):
    wheel = f"numalaunch-{__version__}-py3-none-any.whl"
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=release, text=True)
    (archive,) = release.glob(f"numalaunch-{__version__}-linux-*.tar.gz")
    assert checked.splitlines() == [f"{archive.name}: OK", f"{wheel}: OK", "numalaunch.pyz: OK"]
    assert "numalaunch_native/__init__.py" in zipfile.ZipFile(release / wheel).namelist()

    tmp_path.chmod(0o777)
    assert run_container(INSTALLER, volumes=[(str(tmp_path), "/numalaunch", "rw")]).exit_code() == 0
    assert (tmp_path / "numalaunch.pyz").read_bytes() == (release / "numalaunch.pyz").read_bytes()
    standalone = run_container(INSTALLER, "--version", entrypoint="/numalaunch/numalaunch")
    assert (standalone.exit_code(), standalone.stdout()) == (0, f"numalaunch {__version__}\n")


def assert_the_archive_runs(release, folder):
    (archive,) = release.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    launcher = folder / archive.name.removesuffix(".tar.gz") / "numalaunch"
    assert subprocess.check_output([launcher, "--version"], text=True) == f"numalaunch {__version__}\n"
    with tarfile.open(archive) as members:
        assert {(member.uid, member.mode) for member in members if not member.issym()} == {(0, 0o755), (0, 0o644)}


def test_the_archive_holds_a_standalone_folder_of_roots(release, tmp_path):
    assert_the_archive_runs(release, tmp_path)


@pytest.mark.full
def test_a_release_needs_no_pip(run_container, installer_bases, tmp_path):
    if not installer_bases:
        pytest.skip("needs the build image of scripts/with-docker, which has no pip")
    volumes = [(str(ROOT), "/checkout", "ro"), (str(tmp_path), "/out", "rw")]
    command = ["/checkout/scripts/build-release", "--no-images", "--out", "/out"]
    build = run_container(installer_bases["BUILD_IMAGE"], *command, volumes=volumes, env={"PYTHON": "python3"})
    assert build.exit_code() == 0, build.stderr()
    assert "the wheel is left out" in build.stderr()
    assert "no pip to fetch click" in build.stderr()
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=tmp_path, check=True)
    assert_the_archive_runs(tmp_path, tmp_path)


@pytest.mark.usefixtures("release")
def test_prometheus_scrapes_the_exporter_and_the_alert_and_every_panel_get_data(
    run_container, extend, base_image, tmp_path
):
    prometheus = lab_program("prometheus")
    engine = extend(base_image, "COPY vllm health_server.py /usr/local/bin/", images.pool_server())
    bind = {"VLLM_CPU_OMP_THREADS_BIND": "1,1,1,1"}
    stacked = run_container(engine, "vllm", "serve", "MODEL", env=bind, cpuset_cpus="0-1", user="65534:65534")
    stacked.wait_until(lambda: "listening" in stacked.stdout())
    target = f"127.0.0.1:{free_port()}"
    confined = {"pid_mode": f"container:{stacked.raw.id}", "read_only": True, "cap_drop": ["ALL"]}
    exporter = run_container(EXPORTER, "check", "--all", f"--listen={target}", network_mode="host", **confined)

    job = {"job_name": "numalaunch", "honor_labels": True, "static_configs": [{"targets": [target]}]}
    config = {
        "global": {"scrape_interval": "4s", "evaluation_interval": "1s"},
        "rule_files": [str(CHART / "files" / "alerts.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    with serve([prometheus, *flags, "--web.listen-address=127.0.0.1:{port}"], wait=False) as server:
        wait_until(lambda: "ready to receive web requests" in server.log(), "Prometheus", pause=0.2)

        def query(expression):
            answer = requests.get(f"{server.url}/api/v1/query", {"query": expression}, timeout=60).json()
            return [series["metric"] for series in answer["data"]["result"]]

        (alert,) = exporter.wait_until(lambda: query('ALERTS{alertname="NumalaunchBadlyBound"}'))
        assert (alert["code"], alert["pid"], alert["instance"]) == ("threads-stacked", "1", target)
        assert query("time() - numalaunch_sample_timestamp_seconds < 600")
        for panel in json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]:
            expression = re.sub(r"\$\w+", ".*", panel["targets"][0]["expr"]).removesuffix(" or vector(0)")
            assert query(expression), panel["title"]
    assert exporter.stop() == 0
