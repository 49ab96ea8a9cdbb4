"""The runtime on the private Docker engine, and images without Python to start under it."""

import os
import shutil
import struct
import subprocess

import pytest

from support.lab import ROOT, need_program

LAUNCHER = "/numalaunch/numalaunch"
SERVER = "/app/llama-server"


def compiled(folder, *compiler, source=ROOT / "tests" / "support" / "program.c"):
    need_program(compiler[0], "apt-get install gcc musl-tools")
    subprocess.run([*compiler, "-w", "-o", folder / "out", source], check=True)
    return (folder / "out").read_bytes()


@pytest.fixture(scope="module")
def from_files(build_image):
    """from_files({path: bytes}, more lines) -> the tag of an image with only these files, which starts SERVER."""

    def build(files, lines=""):
        dockerfile = f'FROM scratch\nCOPY root /\nENTRYPOINT ["{SERVER}"]\n{lines}'
        return build_image(dockerfile, {f"root{path}": data for path, data in files.items()})

    return build


@pytest.fixture(scope="module")
def static_program(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("static"), "gcc", "-static")


@pytest.fixture(scope="module")
def static_image(from_files, static_program):
    return from_files({SERVER: static_program})


@pytest.fixture(scope="module")
def runtime_folder(docker_engine, standalone, tmp_path_factory):
    """The engine's runtime `numalaunch`: a link to a copy of the build."""
    if not (link := os.environ.get("NUMA_LAB_RUNTIME")):
        pytest.skip("a runtime is registered only with the private engine of scripts/with-docker")
    folder = shutil.copytree(standalone, tmp_path_factory.mktemp("a runtime") / "folder", symlinks=True)
    os.symlink(folder, link)
    yield folder
    os.unlink(link)


def env_of(report):
    return dict(entry.split("=", 1) for entry in report["env"])


def allow_low_ports(program):
    """Do as `setcap cap_net_bind_service=ep PROGRAM`."""
    os.setxattr(program, "security.capability", struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0))
