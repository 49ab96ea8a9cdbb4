"""A C OpenMP program, linked in turn against each runtime. All three implement the calls that gcc emits."""

import subprocess
from pathlib import Path

import pytest

from support.lab import LAB, need_path, need_program

RUNTIMES = ["gnu", "llvm", pytest.param("intel", marks=pytest.mark.full)]  # Intel's comes with vLLM


def compile_team(folder):
    """Compile team.c once; `link_team` then picks the runtime."""
    gcc = need_program("gcc", "apt-get install gcc")
    subprocess.run([gcc, "-c", "-fopenmp", Path(__file__).with_name("team.c"), "-o", folder / "team.o"], check=True)
    return folder / "team.o"


def link_team(team_object, runtime):
    program = team_object.with_name(f"team-{runtime}")
    if not program.exists():
        subprocess.run(["gcc", team_object, "-o", program, *_link_flags(runtime)], check=True)
    return program


def _link_flags(runtime):
    if runtime == "gnu":
        return ["-lgomp"]
    if runtime == "intel":
        library = need_path(LAB / "vllm/lib/libiomp5.so", "run scripts/build-vllm-cpu, which installs Intel's runtime")
    elif not (library := next(Path("/usr/lib").glob("*/libomp.so.5"), None)):
        pytest.skip("LLVM's OpenMP runtime is not installed: apt-get install libomp-dev")
    return [library, f"-Wl,-rpath,{library.parent}"]
