"""The installed command: help, completion, errors, and the package outside its checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from numalaunch import __version__
from numalaunch.config.arguments import SUBCOMMANDS
from numalaunch.engines.registry import ENGINE_OPTION
from numalaunch.model.options import OPTIONS
from support.lab import ROOT, clean_env, need_cpus
from support.launcher import install_stand_in, plan, run
from support.machines import TWO_NODES


def test_version():
    assert run("--version").stdout == f"numalaunch {__version__}\n"


def test_help_names_every_subcommand_and_option():
    text = run("--help").stdout
    assert [name for name in (*SUBCOMMANDS, "Examples") if name not in text] == []
    text = run("--reserve", "1", "--help").stdout
    assert [name for name in OPTIONS if f"--{name}" not in text] == []


@pytest.mark.parametrize("subcommand", ["plan", "compose", "systemd-units", "bench", "autotune"])
def test_a_subcommands_help_points_to_the_launch_options(subcommand):
    text = " ".join(run(subcommand, "--help").stdout.split())
    assert ("--replicas" in text, "--mem-policy" in text, text.count("numalaunch run --help")) == (True, False, 1)
    assert ("All but --replica;" in text) == (subcommand != "plan")


@pytest.mark.parametrize(("word", "meant"), [("help", "--help"), ("version", "--version"), ("chek", "check")])
def test_a_word_that_is_no_program_gets_a_suggestion_and_no_plan(tmp_path, word, meant):
    done = run(word, env={"PATH": str(tmp_path)}, check=False)
    assert (done.returncode, done.stdout) == (127, "")
    assert done.stderr == f"numalaunch: '{word}' is not on PATH; did you mean numalaunch {meant}?\n"


def test_the_manual_names_every_option():
    text = (ROOT / "docs/options.md").read_text()
    assert [name for name in OPTIONS if f"`--{name}" not in text] == []
    assert [name for name in ENGINE_OPTION.choices if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pl", "plan"),
        ("plan --mem-p", "--mem-policy"),
        ("plan --mem-policy i", "interleave"),
        ("--mem-p", "--mem-policy"),
        ("--engine sg", "sglang"),
    ],
)
def test_bash_completion(line, expected):
    words = ["numalaunch", *line.split()]
    script = f"""eval "$(numalaunch completion bash)"
        COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}
        _numalaunch_completion numalaunch; echo "${{COMPREPLY[@]}}" """
    env = clean_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == [expected]


@pytest.mark.parametrize(
    "args",
    [[], ["--"], ["--reserve", "x", "true"], ["plan", "--nope"], ["plan", "--machine", "/nowhere"], ["completion"]],
)
def test_bad_input_exits_125_with_a_message(args):
    done = run(*args, check=False)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("numalaunch: ") and "Traceback" not in done.stderr


def test_strict_refuses_before_the_server_starts():
    done = run("--strict", "echo", "up", env={"NUMALAUNCH_RESERV": "1"}, check=False)
    assert (done.returncode, done.stdout) == (125, "")


def test_no_output_shows_a_secret(tmp_path):
    env = install_stand_in(tmp_path, "vllm")
    command = ["--", "vllm", "serve", "m", "--api-key", "hunter2"]
    shown = [run("--verbose", *command, env=env).stderr, run("plan", *command).stdout, json.dumps(plan(*command))]
    assert [("--api-key" in text, "hunter2" in text) for text in shown] == [(True, False)] * 3


def test_a_command_given_as_one_word_shows_no_secret():
    done = run("vllm serve m --api-key hunter2", check=False)
    assert (done.returncode, "hunter2" in done.stderr) == (127, False)


def test_a_folder_and_its_snapshot_give_the_same_plan(tmp_path):
    folder = TWO_NODES.but(cpuset="20-27").write(tmp_path / "host")
    (tmp_path / "host.json").write_text(run("snapshot", "--machine", folder).stdout)
    replayed = plan("--machine", tmp_path / "host.json", "vllm", "serve", "m")
    assert replayed == plan("--machine", folder, "vllm", "serve", "m")
    assert replayed["ranks"][0]["cpus"] == "20-26"


@pytest.mark.parametrize("engine", ["vllm", "generic"])
def test_the_live_plan_equals_its_snapshots(tmp_path, engine):
    (tmp_path / "live.json").write_text(run("snapshot").stdout)
    live, replayed = plan("--engine", engine), plan("--engine", engine, "--machine", tmp_path / "live.json")
    for limit in (*live["limits"], *replayed["limits"]):
        limit["source"] = os.path.basename(limit["source"])  # a cgroup named after this host is renamed
    assert replayed == live


def test_ucms_edited_copy_reaches_the_server(tmp_path):
    cpus = need_cpus(2)
    original = tmp_path / "ucm.yaml"
    original.write_text("ucm_connectors:\n- ucm_connector_name: Nfs\n")
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf %s "$4"')
    (tmp_path / "vllm").chmod(0o755)
    config = json.dumps({"kv_connector_extra_config": {"UCM_CONFIG_FILE": str(original)}})
    env = {"TMPDIR": str(tmp_path), "VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]},{cpus[-1]}"}
    done = run(
        "--device=cpu", "--store-cores=1", tmp_path / "vllm", "serve", "m", "--kv-transfer-config", config, env=env
    )
    copy = Path(json.loads(done.stdout)["kv_connector_extra_config"]["UCM_CONFIG_FILE"])
    [connector] = yaml.safe_load(copy.read_text())["ucm_connectors"]
    assert cpus[-1] in connector["ucm_connector_config"]["cpu_affinity_cores"]
    assert (copy.stat().st_mode & 0o777, "cpu_affinity" in original.read_text()) == (0o600, False)


def test_the_wheel_runs_outside_the_checkout_with_only_the_standard_library(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert list(tmp_path.glob("site/*.dist-info/licenses/LICENSE"))
    command = [sys.executable, "-S", "-m", "numalaunch", "--num-cpus", "3", "--mem-policy", "bind"]
    output = subprocess.check_output(
        [*command, shutil.which("printenv"), "OMP_NUM_THREADS"], cwd=tmp_path / "site", env={}
    )
    assert output == b"3\n"


def test_the_demo_shows_what_the_server_got():
    output = subprocess.check_output(
        [sys.executable, ROOT / "scripts/demo", "--device=cpu"], env=clean_env(), text=True
    )
    planned, found = output.split("The stand-in server")
    [bind] = [line for line in planned.splitlines() if line.startswith("VLLM_CPU_OMP_THREADS_BIND=")]
    assert bind in found
