"""Where the heavy test tools live, and how a test says that it needs one."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAB = Path(os.environ.get("NUMA_LAB_DIR") or Path.home() / ".cache" / "numalaunch-lab")
NUMALAUNCH = [sys.executable, "-I", "-m", "numalaunch"]
MODEL = "SmolLM2-135M-Instruct"

_PLACEMENT_PREFIXES = ("NUMALAUNCH_", "OMP_", "GOMP_", "KMP_", "MKL_", "VLLM_", "SGLANG_", "LLAMA_ARG_", "ORT_", "RAY_")


def need_path(path, remedy):
    """Return the path, or skip the test. In CI a skip fails."""
    if not path.exists():
        pytest.skip(f"{path} is missing: {remedy}")
    return path


def need_program(name, remedy):
    """Return the program's path, from the lab's conda environment or PATH, or skip the test."""
    found = shutil.which(name, path=LAB / "conda" / "bin") or shutil.which(name)
    if not found:
        pytest.skip(f"{name} is not installed: {remedy}")
    return Path(found)


def need_cpus(count):
    """Return this process's CPUs in order, or skip the test if they are too few."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cpus) < count:
        pytest.skip(f"needs Linux and {count} CPUs")
    return cpus


def clean_env(**extra):
    """This environment, less the developer's own placement settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PLACEMENT_PREFIXES)} | extra


@dataclass(frozen=True)
class VllmCpu:
    """The real CPU build of vLLM. Run `["vllm", "serve", *serve_args]` with `env`, a whole environment."""

    prefix: Path
    model: Path

    @classmethod
    def find(cls):
        remedy = "run scripts/build-vllm-cpu"
        need_path(LAB / "vllm" / "env", remedy)
        return cls((LAB / "vllm").resolve(), need_path(LAB / MODEL / "model.safetensors", remedy).parent)

    @property
    def env(self):
        return clean_env(
            PATH=f"{self.prefix / 'bin'}:{os.environ['PATH']}",
            LD_PRELOAD=str(self.prefix / "lib" / "libiomp5.so"),
            VLLM_CPU_KVCACHE_SPACE="1",
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
            GLOO_SOCKET_IFNAME="lo",
            HF_HUB_OFFLINE="1",
        )

    @property
    def serve_args(self):
        return [str(self.model), "--host=127.0.0.1", "--dtype=float32", "--max-model-len=256", "--enforce-eager"]


@dataclass(frozen=True)
class LlamaCpp:
    """A real llama-server and a GGUF model for it."""

    server: Path
    model: Path

    @classmethod
    def find(cls):
        server = need_program("llama-server", "install conda-forge's llama.cpp (see docs/development.md)")
        return cls(server, need_path(LAB / f"{MODEL}.gguf", "run scripts/make-gguf"))


@dataclass(frozen=True)
class PypiServers:
    """One environment with gunicorn, uvicorn, granian, ONNX Runtime, Ray and llama-cpp-python."""

    prefix: Path
    onnx_model: Path

    @classmethod
    def find(cls):
        remedy = "run scripts/install-servers"
        prefix = need_path(LAB / "servers" / "finished-wheels", remedy).parent
        return cls(prefix.resolve(), need_path(LAB / "all-MiniLM-L6-v2" / "onnx" / "model.onnx", remedy))

    def program(self, name):
        return self.prefix / "bin" / name

    @property
    def env(self):
        return clean_env(PATH=f"{self.prefix / 'bin'}:{os.environ['PATH']}")
