"""A pytest plugin that runs the selected `kernel` tests in the guest of scripts/numa-vm, in one boot for each kind.

Tests in tests/cluster get a kubelet and those in tests/systemd get systemd as PID 1. Both carry their folder's
marker as well as `kernel`. NUMA_LAB_GUEST may name a folder of scripts/keep-guest, which saves the boot of its kind.

A second pytest runs them in the guest and writes each report to a shared folder. The host replays the reports,
so selection, failures and durations look like those of any other test.
"""

import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from support import images, llama_image, manifests
from support.lab import LAB, ROOT, need_path, need_program

_REPORTS = "NUMA_LAB_REPORTS"
_MARKERS = {
    "cluster": "runs beside a real kubelet under QEMU (all of tests/cluster; also marked kernel)",
    "systemd": "runs under real systemd under QEMU (all of tests/systemd; also marked kernel)",
}


def plugin(config):
    return Guest(config, Path(os.environ[_REPORTS])) if _REPORTS in os.environ else Host()


def shared_folder():
    """In the guest: the folder with the files that the host made for this run."""
    return Path(os.environ[_REPORTS]).parent


class _Markers:
    def pytest_configure(self, config):
        for name, meaning in _MARKERS.items():
            config.addinivalue_line("markers", f"{name}: {meaning}")

    def pytest_itemcollected(self, item):
        if item.path.parent.name in _MARKERS:
            item.add_marker(item.path.parent.name)
            item.add_marker("kernel")
            item.add_marker("full")


class Guest(_Markers):
    def __init__(self, config, path):
        self.config, self.path = config, path

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        with self.path.open("a") as reports:
            print(json.dumps(data), file=reports)


class Host(_Markers):
    def __init__(self):
        self.reports = {}
        self.output = {}

    def pytest_collection_modifyitems(self, items):
        """The first test of a kind waits for all of them. Each has its own limit in the guest."""
        for item in filter(_kind, items):
            item.add_marker(pytest.mark.timeout(3600))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if not (kind := _kind(item)):
            return None
        if kind not in self.reports:
            self.reports[kind] = self._boot(item.session, kind) if _can_boot(kind) else {}
        reports = self.reports[kind].get(item.nodeid, [])
        if not any(report.when == "teardown" for report in reports):
            return None  # pytest_runtest_setup says why
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if kind := _kind(item):
            _need_vm(kind)
            pytest.fail(f"the guest did not finish this test:\n{self.output[kind][-3000:]}", pytrace=False)

    def _boot(self, session, kind):
        config, style = session.config, session.config.option.tbstyle
        tests = [item.nodeid for item in session.items if _kind(item) == kind]
        for package in ("launcher", "native"):  # the guest cannot save bytecode, and would compile at every launch
            compileall.compile_dir(ROOT / package, quiet=2)
        kept = _kept_guest(kind)
        with tempfile.TemporaryDirectory(dir=kept) as share:
            if kind == "cluster":
                images.prepare(Path(share))
                manifests.prepare(Path(share))
            path = Path(share, "reports")
            path.touch()
            # The guest's pytest starts under emulation, where every imported plugin costs seconds.
            settings = [f"{_REPORTS}={path}", f"CI={os.environ.get('CI', '')}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
            inner = [sys.executable, "-m", "pytest", "-q", "--color=no", "-pno:cacheprovider", f"--tb={style}"]
            runner = [ROOT / "scripts" / "keep-guest", "run", kept] if kept else _boot_command(kind, share)
            command = [*runner, "env", *settings, *inner, "-ppytest_timeout", *tests]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
            self.output[kind] = done.stdout + done.stderr
            lines = path.read_text().splitlines()
        reports = defaultdict(list)
        for line in lines:
            report = _load_report(config, line)
            reports[report.nodeid].append(report)
        return reports


def _kind(item):
    return next((name for name in (*_MARKERS, "kernel") if item.get_closest_marker(name)), None)


def _boot_command(kind, share):
    script = "with-kubelet" if kind == "cluster" else "numa-vm"
    return [ROOT / "scripts" / script, "--share", share, *(["--systemd"] if kind == "systemd" else [])]


def _kept_guest(kind):
    folder = os.environ.get("NUMA_LAB_GUEST")
    marker = Path(folder or "", "kind").resolve()
    return marker.parent if folder and marker.is_file() and marker.read_text().strip() == kind else None


def _load_report(config, line):
    report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
    if isinstance(report.longrepr, list):  # a skip's (file, line, reason), which JSON cannot keep as a tuple
        report.longrepr = tuple(report.longrepr)
    return report


def _need_vm(kind):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the multi-node kernel runs this machine's programs, so it needs x86-64 Linux")
    for program in ("qemu-system-x86_64", "busybox", "cpio"):
        need_program(program, "apt-get install qemu-system-x86 busybox-static cpio")
    need_path(LAB / "kernel" / "vmlinuz", "run scripts/numa-vm --fetch")
    if kind != "kernel":
        need_path(LAB / "kernel" / "fetched", "run scripts/numa-vm --fetch")
        need_path(Path("/sbin/mkfs.ext4"), "apt-get install e2fsprogs")
    if kind == "systemd":
        need_path(Path("/lib/systemd/systemd"), "apt-get install systemd")
    if kind == "cluster":
        need_path(LAB / "kubernetes" / "finished", "run .ci/install --full")
        llama_image.find_server()
        remedy = "apt-get install containerd runc containernetworking-plugins catatonit iproute2 openssl python3"
        for program in ("containerd", "runc", "catatonit", "ip", "openssl", "/usr/lib/cni/ptp", images.PYTHON):
            need_program(program, remedy)


def _can_boot(kind):
    try:
        _need_vm(kind)
    except pytest.skip.Exception:
        return False
    return True
