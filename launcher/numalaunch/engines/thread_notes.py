"""Say where a program will not follow the plan's thread count: it has no knob for one, or its command sets another."""

from ..command.installation import Installation
from ..model.machine import Machine
from ..model.options import Given, Options
from ..model.parsers import natural
from ..model.plan import Harm, Note, Plan, info, warning

NO_KNOB = "no-thread-knob"
_ONNX_RUNTIMES = ("onnxruntime", "onnxruntime_gpu", "onnxruntime_openvino")
_FIRST_ONNX_RUNTIME_WITH_A_KNOB = (1, 29)


def cpus_of_a_rank(placement: Plan, machine: Machine, options: Options) -> int:
    """How many CPUs one rank can keep busy, SMT siblings included."""
    budget = min(options.num_cpus or machine.quota or len(placement.allowed), len(placement.allowed))
    return max(1, min(len(placement.affinity) // len(placement.ranks), int(budget / len(placement.shares))))


def too_many_threads(given: Given | None, fitting: int) -> list[Note]:
    """Warn of a flag that asks for more threads than fit, or for as many as the host has."""
    if given is None or 0 < (natural(given.text) or 0) <= fitting:
        return []
    message = f"{given} overrides the {fitting} threads that fit; remove it, or set {given.source} to {fitting}"
    return [warning("too-many-threads", message, Harm.COUNT_OVERRIDDEN)]


def libraries_without_a_knob(
    installation: Installation, placement: Plan, machine: Machine, options: Options
) -> tuple[Note, ...]:
    """Name the installed libraries that would not follow the plan, for a program that may load any of them."""
    threads = min(rank.threads for rank in placement.ranks)
    held_by_a_mask = placement.pinned and (
        len(placement.ranks) > 1 or placement.affinity != (machine.cpuset or machine.all_cpus)
    )
    mask_is_too_wide = (not placement.pinned or len(placement.shares) == 1) and (
        cpus_of_a_rank(placement, machine, options) < len(placement.affinity)
    )
    if not (held_by_a_mask or mask_is_too_wide):
        return ()
    messages = []
    releases = filter(None, map(installation.release, _ONNX_RUNTIMES))
    if any(release.number < _FIRST_ONNX_RUNTIME_WITH_A_KNOB for release in releases):
        messages.append(
            "the installed ONNX Runtime reads no thread variable, and pins a thread to each core of the host, also "
            f"outside a mask; upgrade to 1.29 or later, or set intra_op_num_threads={threads} in the program"
        )
    if mask_is_too_wide and installation.release("openvino"):
        messages.append(
            f"the installed OpenVINO reads no thread variable, and starts threads for all of CPUs "
            f"{placement.affinity.brief()}; give it CPUs of its own, pass --pin always, or set INFERENCE_NUM_THREADS "
            f"to {threads} in the program's compile_model"
        )
    return tuple(info(NO_KNOB, message, logged=True) for message in messages)
