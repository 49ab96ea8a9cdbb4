"""Seeing through wrappers, and what happens where that is impossible."""

import shlex
import subprocess
import tracemalloc

import pytest

from numalaunch.command.wrappers import see_through
from numalaunch.engines.registry import is_engine
from support.machines import TWO_NODES
from support.planning import plan

SERVE = "vllm serve m -tp 2"


@pytest.mark.parametrize(
    "command",
    [
        f"/opt/venv/bin/{SERVE}",
        f"env -u FOO A=1 {SERVE}",
        f"env -S 'A=1 {SERVE}'",
        f"tini -s -p SIGKILL -- dumb-init --single-child -r 15:2 nice -n 5 timeout -s INT 9d {SERVE}",
        "python3.12 -uX dev -W ignore -m vllm.entrypoints.openai.api_server -tp 2",
        "python -Imvllm.entrypoints.cli.main serve m -tp 2",
        f"python /opt/venv/bin/{SERVE}",
        f"uv run --with flashinfer --no-sync {SERVE}",
        "uv --quiet run -m vllm.entrypoints.openai.api_server -tp 2",
        f"bash -euo pipefail -c 'exec {SERVE} 2>&1 | tee /tmp/log'",
        f"bash -lc 'source /opt/venv/bin/activate && cd /srv && ./fetch.sh; {SERVE}'",
        "sh -c 'vllm serve \"$MODEL\" -tp $TP'",
        "sh -c 'N=2; vllm serve m -tp ${N:-4}'",
        "sh -c 'exec vllm serve \"$@\"' sh m -tp 2",
        f"sh -c \"env A=1 sh -c '{SERVE}'\"",
        "sh -c 'vllm --version && export N=2 &&\n vllm serve m -tp $N'",
        "sh -c '. /opt/venv/bin/activate; vllm serve m -tp $TP --host \"$(hostname -i)\" --port=$((8000 + TP))'",
        f"numalaunch --quiet -- python -m numalaunch run {SERVE}",
    ],
)
def test_wrappers_are_seen_through(command):
    got = plan(TWO_NODES, f"-- {command}", {"MODEL": "a b", "TP": "2"})
    assert (got["engine"], got.each("cpus"), got.warnings) == ("vllm", "0-14|16-30", [])
    assert not got["command_changed"]


@pytest.mark.parametrize(
    "words",
    [
        "a\\ b 'c \"d' \"e\\\"f\\n\" ''",
        '$SPACED "$SPACED" x${SPACED}y $EMPTY "$EMPTY"',
        '${EMPTY:-one two} "${UNSET:-3}" $1 "$@"',
        "one \\\n two # a comment",
        "a >/dev/stdout b 2>&1 c#d",
    ],
)
def test_words_are_split_as_a_real_shell_splits_them(words):
    env, parameters = {"SPACED": " p  q ", "EMPTY": ""}, ["sh", "first one", "second"]
    real = subprocess.run(["/bin/sh", "-c", f"printf '%s\\0' {words}", *parameters], env=env, capture_output=True)
    program = see_through(["sh", "-c", f"vllm {words}", *parameters], env, is_engine)
    assert list(program.words[1:]) == real.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    "line",
    [
        "sh -c 'vllm serve m -tp $(nproc)'",
        "sh -c '. ./settings.env; vllm serve m -tp $TP'",
        "sh -c 'if true; then vllm serve m; fi'",
        "sh -c 'make-config >new.yaml && vllm serve m --config new.yaml'",
        "python -c 'import vllm; serve()'",
        f"numactl -N 1 {SERVE}",
        "torchrun --nproc-per-node 8 train.py",
        "--engine vllm ./start.sh",
        "--engine sglang python -m our.server",
        "--engine spyre ./start.sh",
        "--engine vllm ./start.sh -t 1",
        "--engine vllm /usr/bin/xargs ./start.sh",
        "--engine vllm /bin/sh",
        "sh -c '[ -z \"$TP\" ] && TP=1; vllm serve m -tp $TP'",
        "sh -c '[ -n \"$TP\" ] || export TP=1 && vllm serve m -tp $TP'",
    ],
)
def test_a_rank_count_is_never_guessed(line):
    got = plan(TWO_NODES, line)
    assert (got["ranks"], got["env"], got["affinity"], got.memory) == ([], {}, "0-31", "none")
    assert got.note("opaque-command")
    assert "--engine and --ranks" in plan(TWO_NODES, f"--hook never {line}").note("opaque-command")


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("sh -c 'vllm serve m -tp $(nproc)'", False),
        (f"numactl -N 1 {SERVE}", False),
        ("--engine vllm ./start.sh", False),
        ("--hook never --engine vllm ./start.sh", True),
        ("python -c 'from vllm import LLM'", True),
        ("torchrun train.py", True),
        (f"sudo -u app {SERVE}", True),
        ("sh -c 'sudo true\nenv -i date\nvllm serve m -tp $(nproc)'", False),
        (f"sh -c 'cd /; python3 -I /venv/bin/{SERVE}'", True),
        (f"sh -c './prepare; unset PYTHONPATH; /venv/bin/{SERVE}'", True),
        ("sh -c 'export PYTHONPATH=/app; vllm serve m -tp $(nproc)'", False),
        ("sh -c 'export PYTHONPATH=/app; /venv/bin/vllm serve m -tp $(nproc)'", True),
    ],
)
def test_a_hidden_engine_is_a_warning_only_where_no_hook_will_find_it(line, warns):
    assert plan(TWO_NODES, line).warnings == (["opaque-command"] if warns else [])


@pytest.mark.parametrize(
    ("flags", "text", "plain"),
    [
        ("-c", 'exec vllm serve "$HOME" -tp ${N:-2} >log 2>&1 # a comment\n', True),
        ("-euo pipefail -c", f"PYTHONPATH=/app /venv/bin/{SERVE};", True),
        ("-c", f"A=1 {SERVE}", False),
        ("-c", f"cd /srv; {SERVE}", False),
        ("-c", f"{SERVE} | tee log", False),
        ("-c", f"{SERVE} --port $(cat port)", False),
        ("-lc", SERVE, False),
    ],
)
def test_only_one_plain_command_decides_a_launch_and_the_rest_is_a_forecast(flags, text, plain):
    command = ["bash", *flags.split(), text]
    assert is_engine(see_through(command, {}, is_engine, forecast=False)) == plain
    got = plan(TWO_NODES, shlex.join(command))
    assert (len(got["ranks"]), "forecast" in [note["code"] for note in got["notes"]]) == (2, not plain)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "A+=' -tp 2'; vllm serve $A",
            "vllm serve *",
            "vllm serve m -tp {1,2}",
            "vllm serve $RANDOM",
            "vllm serve ~x",
        ),
        *(
            "[ -x a ] && exec ./a; vllm serve m",
            "N=2 | true; vllm serve $N",
            "IFS=,; vllm serve $N",
            "a || vllm serve m",
        ),
        *("set -- 2; vllm serve $1", "A=x; " + "A=$A$A; " * 40 + "vllm serve m"),
    ],
    ids=lambda text: text[:30],
)
def test_the_forecast_gives_up_on_what_it_does_not_model(text):
    assert see_through(["bash", "-c", text], {}, is_engine).kind == "text"


def test_the_forecasts_memory_is_linear():
    text = "".join(f"export V{number}=x\n" for number in range(1000)) + SERVE
    tracemalloc.start()
    program = see_through(["bash", "-c", text], {}, is_engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(program.env), peak < 2 << 20) == (1000, True)


def test_a_script_that_starts_an_engine_is_left_alone_until_it_is_described(tmp_path):
    script = tmp_path / "start"
    script.write_text(f"#!/bin/sh\nexec {SERVE}\n")
    script.chmod(0o755)
    assert plan(TWO_NODES, str(script))["env"] == {}
    assert plan(TWO_NODES, f"--engine vllm --ranks 2 {script}").each("cpus") == "0-14|16-30"


@pytest.mark.parametrize(
    "line", [f"conda run -n prod {SERVE}", "--ranks 2 ./start.sh -n qwen -t bf16 --config app.toml", "./start.sh -tp 2"]
)
def test_another_programs_flags_are_not_read_as_the_engines(line):
    assert plan(TWO_NODES, f"--engine vllm {line}").each("cpus") == "0-14|16-30"


def test_a_config_that_the_shell_rewrites_is_not_trusted(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 1")
    got = plan(TWO_NODES, f"sh -c 'cd {tmp_path}; make-config >c.yaml; vllm serve m --config c.yaml'")
    assert got["ranks"] == [] and "cannot be read yet" in got.note("opaque-command")


def test_an_unknown_script_gets_counts_and_a_hint():
    got = plan(TWO_NODES.but(quota=4), "./start.sh")
    assert (got["engine"], got.warnings) == ("generic", [])
    assert "it is planned then" in got.note("opaque-command")


def test_vllms_clients_are_no_servers():
    assert plan(TWO_NODES, "vllm bench serve --model m")["engine"] == "generic"


@pytest.mark.parametrize("wrapper", ["env -i", "env OMP_NUM_THREADS=64", "env -u CPU_VISIBLE_MEMORY_NODES"])
def test_a_wrapper_that_undoes_the_plan_is_reported(wrapper):
    assert plan(TWO_NODES, f"{wrapper} {SERVE}").warnings == ["variable-overridden"]


def test_a_wrappers_variables_count_as_the_users():
    got = plan(TWO_NODES, "env VLLM_CPU_OMP_THREADS_BIND=20-23 vllm serve m")
    assert (got.each("cpus"), got.memory) == ("20-23", "bind:1")


@pytest.mark.parametrize("command", [["env"] * 5000, ["sh", "-c"], ["python", "-m"], ["sh", "-c", "'"], ["uv"], [""]])
def test_broken_wrappers_are_left_to_fail_by_themselves(command):
    assert plan(TWO_NODES, shlex.join(["--", *command]))["engine"] == "generic"
