"""A pytest plugin that runs all selected `kernel` tests in one boot of scripts/numa-vm.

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

from support.lab import LAB, ROOT, need_path, need_program

_REPORTS = "NUMA_LAB_REPORTS"


def plugin(config):
    return Guest(config, Path(os.environ[_REPORTS])) if _REPORTS in os.environ else Host()


class Guest:
    def __init__(self, config, path):
        self.config, self.path = config, path

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        with self.path.open("a") as reports:
            print(json.dumps(data), file=reports)


class Host:
    def __init__(self):
        self.reports = None
        self.output = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if not item.get_closest_marker("kernel"):
            return None
        if self.reports is None:
            self.reports = self._boot(item.session) if _can_boot() else {}
        reports = self.reports.get(item.nodeid, [])
        if not any(report.when == "teardown" for report in reports):
            return None  # pytest_runtest_setup says why
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("kernel"):
            _need_vm()
            pytest.fail(f"the guest did not finish this test:\n{self.output[-3000:]}", pytrace=False)

    def _boot(self, session):
        config, style = session.config, session.config.option.tbstyle
        tests = [item.nodeid for item in session.items if item.get_closest_marker("kernel")]
        for package in ("launcher", "native"):  # the guest cannot save bytecode, and would compile at every launch
            compileall.compile_dir(ROOT / package, quiet=2)
        with tempfile.TemporaryDirectory() as share:
            path = Path(share, "reports")
            path.touch()
            # The guest's pytest starts under emulation, where every imported plugin costs seconds.
            settings = [f"{_REPORTS}={path}", f"CI={os.environ.get('CI', '')}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
            inner = [sys.executable, "-m", "pytest", "-q", "--color=no", "-pno:cacheprovider", f"--tb={style}"]
            command = [ROOT / "scripts" / "numa-vm", "--share", share, "env", *settings, *inner, *tests]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
            self.output = done.stdout + done.stderr
            lines = path.read_text().splitlines()
        reports = defaultdict(list)
        for line in lines:
            report = _load_report(config, line)
            reports[report.nodeid].append(report)
        return reports


def _load_report(config, line):
    report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
    if isinstance(report.longrepr, list):  # a skip's (file, line, reason), which JSON cannot keep as a tuple
        report.longrepr = tuple(report.longrepr)
    return report


def _need_vm():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the multi-node kernel runs this machine's programs, so it needs x86-64 Linux")
    for program in ("qemu-system-x86_64", "busybox", "cpio"):
        need_program(program, "apt-get install qemu-system-x86 busybox-static cpio")
    need_path(LAB / "kernel" / "vmlinuz", "run scripts/numa-vm --fetch")


def _can_boot():
    try:
        _need_vm()
    except pytest.skip.Exception:
        return False
    return True
