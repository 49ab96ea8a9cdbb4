"""A secret planted at random places of a command and its variables is in no output, public file, log or report."""

import json
import os
import random
import shlex
import string
import sys

import pytest

from support.launcher import install_stand_in, run
from support.machines import TWO_NODES
from support.replicas import SERVER
from support.secret_forms import IN_ARGUMENTS, IN_SHELL_TEXT, planted

_ALPHABETS = [string.ascii_lowercase, string.digits, string.hexdigits, string.ascii_letters + string.digits]
_DRESSINGS = ["{}", "{}", "hf_{}", "sk-{}", "{}==", "p@{}", "a/{}", "{}/b+c", "x:{}", "{} y"]
_NAMES = ["HF_TOKEN_READ", "REDIS_PASS", "DSN", "X", "lower_case", "SENTRY_URL", "OTEL_EXPORTER_OTLP_HEADERS"]
_VALUES = ["SECRET", "https://me:SECRET@host/a", "https://host/a?sig=SECRET", "a=1,b=SECRET", "first line\nSECRET"]
_ORDINARY = ["--dtype float32", "--max-model-len 256", "--enforce-eager", "--seed=1"]


class Planting:
    def __init__(self, seed):
        self.random, self.cores = random.Random(seed), []

    def secret(self):
        self.cores.append("".join(self.random.choices(self.random.choice(_ALPHABETS), k=self.random.randint(14, 40))))
        return self.random.choice(_DRESSINGS).format(self.cores[-1])

    def arguments(self, count=3):
        groups = [planted(form, self.secret()) for form in self.random.sample(IN_ARGUMENTS, count)]
        groups += map(str.split, self.random.sample(_ORDINARY, 2))
        self.random.shuffle(groups)
        # A bare word after a setting's flag or after `serve` is that setting or the model, and is shown.
        return ["--enforce-eager", *(word for group in groups for word in group)]

    def variables(self, count=2):
        values = (self.random.choice(_VALUES).replace("SECRET", self.secret()) for _ in range(count))
        return dict(zip(self.random.sample(_NAMES, count), values, strict=True))

    def command(self):
        server = self.random.choice([["vllm", "serve", "m"], ["llama-server", "-m", "m.gguf"], ["./serve"]])
        words = [*server, "--port", "{port}", *self.arguments()]
        for _ in range(self.random.randint(0, 2)):
            assignments = [f"{name}={value}" for name, value in self.variables(1).items()]
            text = self.random.choice(IN_SHELL_TEXT).replace("SECRET", self.secret())
            words = self.random.choice(
                [
                    ["env", *assignments, *words],
                    ["sh", "-c", shlex.join(words)],
                    ["bash", "-c", f"{shlex.join(words)}\n{text}"],
                    [shlex.join(words)],
                    [*assignments, *words],
                ]
            )
        return words

    def found_in(self, *texts):
        return [line for text in texts for line in text.splitlines() if any(core in line for core in self.cores)]


def texts_in(paths):
    return [path.read_text(errors="replace") for path in paths if path.is_file()]


def test_no_plan_message_or_public_file_holds_it(call, tmp_path, monkeypatch):
    for module in ("compose", "systemd"):
        monkeypatch.setattr(f"numalaunch.deploy.{module}.build_zipapp", bytes)
    host = tmp_path / "host.json"
    host.write_text(run("snapshot", "--machine", TWO_NODES.write(tmp_path / "host")).stdout)
    succeeded = 0
    for seed in range(int(os.environ.get("SECRET_SEEDS", 60))):
        planting, out = Planting(seed), tmp_path / str(seed)
        env = planting.variables()
        writing = ["--replicas", 2, "--out", out, *(f"--env={name}={value}" for name, value in env.items())]
        subcommand, *options = [
            ["plan"],
            ["plan", "--json"],
            ["plan", "--json", "--replicas", "auto"],
            ["compose", "--image", "i", *writing],
            ["systemd-units", *writing],
        ][seed % 5]
        done = call(subcommand, *options, "--machine", host, "--", *planting.command(), env=env, check=False)
        public = [path for path in out.glob("*") if path.stat().st_mode & 0o077]
        assert planting.found_in(done.stdout, done.stderr, *texts_in(public)) == [], f"seed {seed}"
        succeeded += done.returncode == 0
    assert succeeded > 30


@pytest.mark.parametrize("seed", range(2))
def test_no_launch_logs_it(tmp_path, seed):
    planting = Planting(seed)
    env = planting.variables() | install_stand_in(tmp_path, "vllm")
    command = ["vllm", "serve", "m", *planting.arguments(8)]
    done = run("--verbose", "--", *([shlex.join(command)] if seed % 2 else command), env=env, check=False)
    assert ("vllm" in done.stderr, planting.found_in(done.stderr)) == (True, [])


@pytest.mark.engine
def test_bench_keeps_it_out_of_its_report_and_of_the_log_of_a_server_that_prints_it(nginx, tmp_path):
    planting = Planting(0)
    env = planting.variables(len(_NAMES))
    arguments = [word for form in IN_ARGUMENTS[7:] for word in planted(form, planting.secret())]
    talker = tmp_path / "talker.py"
    talker.write_text(
        "import json, os, sys\n"
        "print('told:', sys.argv, json.dumps(dict(os.environ)), *sys.argv, *os.environ.values(), flush=True)\n"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])\n"
    )
    load = ["--requests", 2, "--concurrency", 2, "--rounds", 1, "--output-tokens", 2, "--out", tmp_path / "out"]
    server = [sys.executable, "-IS", talker, *SERVER[1:], *arguments]
    done = run("bench", "--replicas", 1, "--json", *load, "--", *server, env=env)
    texts = texts_in((tmp_path / "out").rglob("*"))
    assert json.loads(done.stdout)["status"] == "complete" and any("told:" in text for text in texts)
    assert planting.found_in(done.stdout, done.stderr, *texts) == []
