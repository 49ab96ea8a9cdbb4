"""A node reuses an image whose tag it has seen, so every copy of the version must follow the package's."""

import re
import shutil
import subprocess

import pytest

from numalaunch import __version__
from support.lab import ROOT

PACKAGE = "launcher/numalaunch/__init__.py"
COPY = re.compile(r'(?:numalaunch-(?:installer|exporter):|^version: |^appVersion: |^__version__ = ")(\d[\w.]*\w)', re.M)


def versions_in(root):
    paths = [root / PACKAGE, root / "README.md", *(root / "docs").rglob("*"), *(root / "docker").rglob("*")]
    texts = {str(path.relative_to(root)): path.read_text(errors="replace") for path in paths if path.is_file()}
    return {name: set(found) for name, text in texts.items() if (found := COPY.findall(text))}


@pytest.fixture
def checkout(tmp_path):
    for name in ("docker", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in (PACKAGE, "README.md", "scripts/set-version"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def test_no_copy_of_the_version_differs():
    found = versions_in(ROOT)
    assert {"docker/helm/numalaunch-exporter/Chart.yaml", "docker/kustomize/installer.yaml"} <= set(found)
    assert found == {name: {__version__} for name in found}, "run scripts/set-version"


@pytest.mark.parametrize(("given", "status", "version"), [("9.10.11", 0, "9.10.11"), ("v9/1", 125, __version__)])
def test_one_command_sets_them_all_or_none(checkout, given, status, version):
    assert subprocess.run([checkout / "scripts/set-version", given]).returncode == status
    assert versions_in(checkout) == {name: {version} for name in versions_in(ROOT)}
