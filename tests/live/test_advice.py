"""What a remedy says, on machines that are larger than any test host. test_remedies.py follows remedies for real."""

import random
from dataclasses import replace

import pytest

from live.repinned import Repinned
from live.samples import COUNTED, asleep, pinned, process, record, server, stack, threads, worker
from numalaunch.live.check import judge, notes_on
from numalaunch.live.findings import Report
from numalaunch.live.observation import Identity
from numalaunch.live.recognition import recognised
from numalaunch.live.report_text import as_text
from numalaunch.model.cpuset import CpuSet
from support.machines import LAPTOP, SMT_VM, TWO_NODES, Shape

PAIR, FORTY = Shape({0: "0-1"}), Shape({0: "0-39"})
NODE_0 = TWO_NODES.but(cpuset="0-15")
VLLM, SGLANG = "vllm serve m", "sglang serve m --device cpu"


def typed(line):
    return recognised(line.replace(" ", "\0"), line.split()[0][:15])


def crowd(mask="0-7", **fields):
    return process(stack(mask, 32), **fields)


def started_from_python(*others):
    """A master, two workers at work and one at rest, Python's resource tracker and whatever else it started."""
    children = [crowd(kind=1), crowd(kind=1), process(asleep("0-7"), kind=1), process(asleep("0-7"), kind=2), *others]
    master = process(asleep("0-7"))
    return [master, *(replace(child, parent=master.pid, resident=child.resident or 1000) for child in children)]


def only_a_list(launch):
    """SGLang's launch where it was expected to follow its list."""
    return launch._replace(plan=launch.plan._replace(enforced_by="engine", env={"SGLANG_CPU_OMP_THREADS_BIND": "0"}))


def store_thread(mask, run=0.0):
    return [replace(thread, name="ucm_psync_disp") for thread in threads(mask, run=run)]


# fmt: off
ADVICE = {
    "with `OMP_NUM_THREADS=8`, or through `numalaunch --engine generic` with": server(LAPTOP, crowd()),
    "with `OMP_NUM_THREADS=4`, or through numalaunch with": server(LAPTOP.but(quota=4), crowd()),
    "with `OMP_NUM_THREADS=6`, or through numalaunch with": server(LAPTOP, crowd("0-5")),
    "with `OMP_NUM_THREADS=2`,": server(SMT_VM.but(cpuset="0-3"), crowd("0-3")),
    "with `OMP_NUM_THREADS=3`,": server(LAPTOP.but(quota=3.5), crowd()),
    "`OMP_NUM_THREADS=8 ORT_INTRA_OP_NUM_THREADS=8`": server(
        LAPTOP, crowd(count_variables=("ORT_INTRA_OP_NUM_THREADS",))),
    "`LLAMA_ARG_THREADS=8`": server(LAPTOP, crowd(), command=typed("llama-server -m m")),
    "`--threads 8`": server(LAPTOP, crowd(), command=typed("llama-server -t 4 --threads 32")),
    "`-t 8`": server(LAPTOP, crowd(), command=typed("whisper-server")),
    "`LOCALAI_THREADS=8`": server(LAPTOP, crowd(), command=typed("local-ai run")),
    "`--tensorflow_intra_op_parallelism=8`": server(
        LAPTOP, crowd(), command=typed("tensorflow_model_server --tensorflow_intra_op_parallelism=32")),
    "`PARAMETER num_thread 8`": server(LAPTOP, crowd(name="ollama"), command=typed("ollama serve")),
    "restart with `LLAMA_ARG_THREADS=8`": server(LAPTOP, crowd(name="llama-server"), command=typed("ollama serve")),
    "`VLLM_CPU_OMP_THREADS_BIND='0-14|16-30' OMP_NUM_THREADS=15` for each of its 2 workers": server(
        TWO_NODES, worker(stack("0-31", 64)), worker(stack("0-31", 64)), command=typed(VLLM)),
    "`VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=3`": server(
        LAPTOP.but(quota=4), worker(stack("0-7", 32)), command=typed(VLLM)),
    "`SGLANG_CPU_OMP_THREADS_BIND=0-2 OMP_NUM_THREADS=3`": server(LAPTOP.but(quota=4), crowd(), command=typed(SGLANG)),
    "restart with `OMP_NUM_THREADS=1` and": server(
        PAIR, *(process(stack("0-1", 8), name="sglang::schedul") for _ in range(3)), command=typed(SGLANG)),
    "`SENDNN_INFERENCE_NUM_CPUS=8 ": server(LAPTOP, crowd(), command=Identity("spyre")),
    "`OMP_NUM_THREADS=8 and --backend-config=": server(
        LAPTOP, crowd(), launch=record(LAPTOP, "tritonserver"), command=typed("tritonserver")),
    "otherwise restart with `VLLM_CPU_OMP_THREADS_BIND=0-14 ": server(
        NODE_0, worker(threads("0")), command=typed(VLLM)),
    "`OMP_NUM_THREADS=2` for each of its 3 workers, or through `numalaunch --ranks 3`": server(
        LAPTOP, *started_from_python(process(asleep("0-7"), kind=1, resident=10))),
    "3 workers, or through `numalaunch --ranks 3`": server(
        LAPTOP, *started_from_python(), launch=record(LAPTOP, COUNTED)),
    "3 workers, or with no": server(LAPTOP, *started_from_python(), launch=record(LAPTOP, "--engine openmp app")),
    "3 workers, or through numalaunch with": server(LAPTOP, *started_from_python(), command=typed("uvicorn a:b")),
    "`OMP_NUM_THREADS=1` and at most 2 workers": server(
        PAIR, *(process(threads("0-1", 1, 0.25, 0.75)) for _ in range(8))),
    "it does not follow OMP_NUM_THREADS=8, so restart with its own thread count set to 8": server(
        LAPTOP, crowd(), launch=record(LAPTOP, COUNTED)),
    "restart with `-t 2`": server(
        LAPTOP.but(quota=4), crowd(), launch=record(LAPTOP.but(quota=4), "--replica 0/2 llama-server -t 32"),
        command=typed("llama-server -t 32")),
    "restart with `-t 8`, or with no": server(
        LAPTOP, crowd(), launch=record(LAPTOP, "llama-server -t 32"), command=typed("llama-server -t 32")),
}
REPIN_IS_OF_NO_USE = {
    "only a new thread count can help: restart with `OMP_NUM_THREADS=2`": server(
        LAPTOP.but(quota=2), process(asleep("0-7")), launch=record(LAPTOP.but(quota=4), "app")),
    "only a new thread count can help: it does not follow VLLM_CPU_OMP_THREADS_BIND=0,": server(
        PAIR, worker(threads("0-1", 2)), launch=record(PAIR, f"--reserve 1 {VLLM}")),
    "restart with `SGLANG_CPU_OMP_THREADS_BIND=0 OMP_NUM_THREADS=1`": server(
        PAIR, process(threads("0-1", 2), name="sglang::schedul"),
        launch=only_a_list(record(PAIR, f"--reserve 1 {SGLANG}"))),
    "restart with `OMP_NUM_THREADS=2`, or": server(
        LAPTOP.but(cpuset="0-3"), process(threads("0-3", 4)), launch=record(LAPTOP, "--replica 0/2 app")),
    "`taskset -pc CPU THREAD`": server(LAPTOP.but(quota=4), process(stack("0-7", 4, on=0))),
    "restart it with CPUs from those": server(
        LAPTOP.but(cpuset="4-7"), process(asleep("4-7")), launch=record(LAPTOP, "--cpus 0-3 app")),
}
# fmt: on


@pytest.mark.parametrize("words", ADVICE)
def test_a_remedy_names_the_setting_and_the_number(words):
    (finding,) = judge([ADVICE[words]], ["too-many-threads", "idle-cores"])
    assert words in finding.remedy
    assert all(line.count("`") % 2 == 0 for line in as_text(Report((ADVICE[words],), (finding,), 1.0)).splitlines())


@pytest.mark.parametrize("words", REPIN_IS_OF_NO_USE)
def test_repin_is_not_advised_where_it_would_not_help(words):
    remedies = [finding.remedy for finding in judge([REPIN_IS_OF_NO_USE[words]])]
    assert any(words in remedy for remedy in remedies) and not any("repin" in remedy for remedy in remedies)


@pytest.mark.parametrize(
    ("sample", "noted"),
    [
        (server(FORTY, process(threads("0-39", 4))), "4 of its 40 cores; if it should use more, restart with `OMP_"),
        (server(FORTY, process(threads("0-39", 4)), command=typed("whisper-server")), "`-t "),
        (server(FORTY, process(threads("0-39", 4)), launch=record(FORTY, COUNTED, {"OMP_NUM_THREADS": "4"})), "S=40`"),
        (server(FORTY, process(threads("0-39", 20))), ""),
        (server(FORTY, process(threads("0-3", 4))), ""),
        (server(FORTY, process(threads("0-39", 4, run=0.4))), ""),
        (server(FORTY, process(threads("0-39", 4)), neighbours="4-39"), ""),
        (server(FORTY, process(threads("0-39", 4), accelerated=True)), ""),
        (server(FORTY.but(quota=6), process(threads("0-39", 4))), ""),
        (server(FORTY, process(threads("0-39", 4)), process(asleep("0-39"))), ""),  # a worker has no request
    ],
)
def test_a_busy_server_on_under_half_of_its_cores_gets_a_note_and_stays_healthy(sample, noted):
    report = Report((sample,), judge([sample]), 1.0, notes=notes_on([sample], ()))
    assert [note.code for _, note in report.notes] == ["uses-few-cores"] * bool(noted)
    assert report.proven and all(noted in note.message for _, note in report.notes)


@pytest.mark.parametrize("seed", range(200))
def test_any_finding_has_a_remedy_and_an_advised_repin_ends_it(seed):
    dice = random.Random(seed)
    shape = dice.choice([SMT_VM, TWO_NODES]).but(quota=dice.choice([0, 0, 3]))
    now = dice.choice([list(shape.online), dice.sample(list(shape.online), dice.randint(1, 12))])
    lines = [
        "",
        COUNTED,
        "--engine openmp app",
        "--replica 1/2 app",
        "torchrun a.py",
        "gunicorn -w 2 a:b",
        VLLM,
        SGLANG,
    ]
    line = dice.choice([*lines, f"{VLLM} -tp 2"])

    def team():
        masks = [CpuSet(dice.sample(now, dice.choice([1, 1, len(now)]))) for _ in range(dice.randint(1, 2))]
        busy = [threads(str(mask), dice.choice([1, 1, 2, 9]), 0.6, 0.4) for mask in masks]
        return (worker if line == VLLM or line.endswith("-tp 2") else process)(*busy, asleep(str(masks[0])))

    launch, tree = record(shape, line) if line else None, [team() for _ in range(dice.randint(1, 3))]
    shape = shape.but(cpuset=str(CpuSet(now)))
    findings = judge([server(shape, *tree, launch=launch)])
    # Moving one worker away can free the cores that show another to be stacked.
    done = Repinned(shape, *tree, launch=launch, settles=False)
    left = judge([server(shape, *done.processes, launch=done.record)], ["cpuset-changed", "outside-plan"])
    advised = {finding.code for finding in findings if "numalaunch repin" in finding.remedy}
    assert all(finding.remedy for finding in findings) and advised.isdisjoint(finding.code for finding in left)
    assert "threads-stacked" not in advised or done.moves.masks


def test_the_store_cores_are_shown_and_only_the_threads_outside_them_are_found():
    strays = store_thread("0-7", run=0.9) + store_thread("0-7")
    tree = worker(pinned("0-4"), store_thread("5-6"), strays)
    sample = server(LAPTOP, tree, launch=record(LAPTOP, f"--store-cores 2 {VLLM}"))
    (finding,) = judge([sample])
    assert (finding.code, finding.tids) == ("outside-plan", {thread.tid for thread in strays})
    assert "numalaunch repin" in finding.remedy
    text = as_text(Report((sample,), (finding,), 1.0))
    assert "reserved 7, store 5-6" in text and "####ssr" in text


def test_a_store_on_its_one_core_is_no_stack():
    tree = process(asleep("0-7"), *(store_thread("7") for _ in range(9)))
    assert (
        judge([server(LAPTOP, tree, launch=record(LAPTOP, "--store-cores 1 app"), identity=Identity("generic"))]) == ()
    )
