"""Find this process's index on its host, for `--replica auto`, from torchrun's, MPI's or Slurm's variables."""

from __future__ import annotations

from collections.abc import Mapping

from ..model import parsers
from ..model.errors import LaunchError
from ..model.options import Given, variable

# A process's index on its host, and the number of processes there. The innermost kind of launcher comes first.
_LOCAL_RANKS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
)


def local_rank(env: Mapping[str, str]) -> tuple[int, int] | None:
    for index_name, count_name in _LOCAL_RANKS:
        if (index := variable(env, index_name)) and (count := variable(env, count_name)):
            return _checked(index, count.parse(parsers.whole(1)), count)
    if found := _slurm_rank(env):
        return found
    for index_name, count_name in _LOCAL_RANKS:
        if index := variable(env, index_name):
            raise _no_count(index, count_name)
    return None


def _slurm_rank(env: Mapping[str, str]) -> tuple[int, int] | None:
    index = variable(env, "SLURM_LOCALID")
    if index is None or (env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env):
        return None  # a batch script has an index too, but is no replica
    if tasks := variable(env, "SLURM_STEP_TASKS_PER_NODE") or variable(env, "SLURM_TASKS_PER_NODE"):
        host = variable(env, "SLURM_NODEID")
        host_index = host.parse(parsers.whole(0)) if host else 0
        return _checked(index, tasks.parse(lambda text: _tasks_on_host(text, host_index)), tasks)
    one_host = env.get("SLURM_NNODES", env.get("SLURM_JOB_NUM_NODES")) == "1"
    tasks = variable(env, "SLURM_NTASKS_PER_NODE") or (variable(env, "SLURM_NTASKS") if one_host else None)
    if tasks is None:
        raise _no_count(index, "SLURM_STEP_TASKS_PER_NODE")
    return _checked(index, tasks.parse(parsers.whole(1)), tasks)


def _no_count(index: Given, count_name: str) -> LaunchError:
    return LaunchError(f"--replica auto found {index} but no {count_name}; set that, or write --replica I/N")


def _checked(index: Given, count: int, count_given: Given) -> tuple[int, int]:
    number = index.parse(parsers.whole(0))
    if number >= count:
        raise LaunchError(f"{index} is not below {count_given}; write --replica I/N instead of auto")
    return number, count


def _tasks_on_host(text: str, host: int) -> int:
    """Slurm writes `2(x3),1` for two tasks on each of three hosts and one on the fourth."""
    for part in text.split(","):
        tasks, _, times = part.strip().removesuffix(")").partition("(x")
        host -= parsers.whole(1)(times or "1")
        if host < 0:
            return parsers.whole(1)(tasks)
    raise ValueError("it has no entry for SLURM_NODEID; write --replica I/N instead of auto")
