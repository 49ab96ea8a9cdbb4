"""Seeded shell texts, each run without the launcher and with it. SHELL_TEXTS sets how many."""

import itertools
import os
import random

import pytest

from numalaunch.command.wrappers import see_through
from numalaunch.engines.registry import is_engine
from support.lab import need_cpus
from support.starts import BIND, Folder

# Each may change N, the count that the start uses, or something else that a reader of the text could get wrong.
STEPS = [
    *("N=2", "N=1", "export N=2", "unset N", "N=$((1 + 1))", "N=$(echo 2)", "N=`echo 1`", ": ${N:=2}", "M=2 N=$M"),
    *("false && N=2", "true || N=2", "true && N=2", "[ -f absent ] || N=2", "N=2 true", "N=2 | true", "(N=2)"),
    *("N=2 & wait", "{ N=2; }", "if true; then N=2; fi", "for N in 1 2; do :; done", "f() { N=2; }; f", "eval N=2"),
    *(
        "echo 2 >n; read N <n",
        ". ./two",
        "readonly M=1; N=$M",
        "set -- 2",
        "set -- 1 2; shift",
        "set -a; N=2",
        "set -eu",
    ),
    *("cd bin", "cd bin; cd ..", "vllm --version", "echo vllm serve m -tp 9", "# vllm serve m -tp 9", "trap : EXIT"),
    *(f"export {BIND}=auto", f"false && export {BIND}=999", "export PYTHONPATH=/app", "PATH=$HOME/venv/bin:$PATH"),
    *("IFS=,; N=2", "export MORE='--dtype auto'", "MORE='-tp 2'", "alias vllm=false", "exec 2>&2", "test -n x || exit"),
]
STARTS = [
    *(
        "vllm serve m -tp ${N:-1}",
        'exec vllm serve m -tp "${N:-2}"',
        "vllm serve m ${MORE:-}",
        "vllm serve m -tp ${1:-1}",
    ),
    *("N=2 vllm serve m -tp ${N:-1}", "vllm serve m -tp ${N:-1} | cat", "vllm serve m -tp ${N:-1} <&0 & wait"),
    *("eval 'vllm serve m -tp ${N:-2}'", "sh -c 'vllm serve m -tp ${N:-1}'", "$HOME/venv/bin/vllm serve m -tp=${N:-1}"),
    *("vllm serve m ${N:+-tp $N}", "vllm serve m --port $(echo 1 -tp 2)", "false || vllm serve m -tp ${N:-1}"),
    *("vllm serve m -tp {1,2}", "env A=1 vllm serve m -tp ${N:-1} 2>&1", "command vllm serve m -tp ${N:-2}"),
]
COUNT = int(os.environ.get("SHELL_TEXTS", "40"))


def generated(seed):
    dice = random.Random(seed)
    steps = dice.choices(STEPS, k=dice.randint(0, 3))
    text = "".join(step + ("\n" if step.startswith("#") else dice.choice(["; ", "\n", " && "])) for step in steps)
    return [dice.choice(["bash", "sh"]), "-c", text + dice.choice(STARTS)]


def ranks_in(args):
    """As vLLM reads them: the last -tp."""
    words = [part for word in args for part in word.split("=")]
    sizes = [size for flag, size in itertools.pairwise(words) if flag == "-tp"]
    return int(sizes[-1]) if sizes and sizes[-1].isdigit() else None if sizes else 1


@pytest.mark.parametrize("seed", range(COUNT))
def test_no_count_is_wrong_no_start_is_lost_and_no_claim_is_false(tmp_path, seed):
    need_cpus(2)
    command, folder = generated(seed), Folder(tmp_path, {"two": "N=2"})
    plain, got = folder.plain(command), folder.launched(command)
    assert [seen["args"] for seen in got.servers] == [seen["args"] for seen in plain.servers], command
    assert got.status == plain.status, command
    if not plain.servers:
        return
    ranks, claims = ranks_in(plain.servers[0]["args"]), (got.log + got.output).count("vllm rank")
    both_hooks_lost = "PYTHONPATH=" in command[2] and "venv/bin" in command[2]
    if ranks is None or (both_hooks_lost and not claims):
        assert (got.groups, claims) == (None, 0), command
    else:
        assert claims == ranks and (len(got.groups or ()) == ranks or got.servers[0]["env"][BIND] == "nobind"), command
    forecast = see_through(command, folder.env, is_engine)
    if is_engine(forecast) and "..." not in forecast.words:
        assert list(forecast.words[1:]) == plain.servers[0]["args"], command
