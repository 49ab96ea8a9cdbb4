"""Hooks are left only where they can serve, and only where the command cannot depend on them."""

import shutil
import sys

import pytest

from numalaunch.command.pythonpath import Use, uses_in
from numalaunch.command.scripts import Scripts
from numalaunch.command.wrappers import see_through
from numalaunch.engines.registry import is_engine
from support.lab import NUMALAUNCH, need_cpus
from support.launcher import plan
from support.starts import Folder

LIMIT = ["--num-cpus=1"]
PYTHON = "#!/bin/sh\n"


@pytest.fixture
def has_hooks(tmp_path):
    """Start a script on a PATH that has only the given files, and say whether anything of the hooks reached it."""

    def start(line, files, options=()):
        folder = Folder(tmp_path, {"start.sh": f"#!/bin/sh\nif false; then\n{line}\nfi\n/usr/bin/env\n", **files})
        seen = folder.plain([*NUMALAUNCH, *options, "./start.sh"], {"PATH": f"{tmp_path}/only/bin"})
        assert seen.status == 0, seen.log
        is_hooked = "_NUMALAUNCH" in seen.output or "/launch/" in seen.output
        assert is_hooked or "hook" not in seen.log
        return is_hooked

    if plan("true")["ranks"]:
        pytest.skip("needs the whole machine, with no quota")
    return start


@pytest.mark.parametrize("options", [[], LIMIT])
@pytest.mark.parametrize("line", ["redis-server", "echo make sure that vllm is up", ": # uv run app", "ls /srv/ray/x"])
def test_a_bystander_gets_none(has_hooks, line, options):
    assert not has_hooks(line, {}, options)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("$SERVER", {"only/bin/llama-server": ""}),
        ("$SERVER", {"only/bin/python3": PYTHON, "only/lib/python3.12/site-packages/uvicorn/__init__.py": ""}),
        ("/opt/somewhere/gunicorn app:app", {}),
        ("./inner", {"inner": "#!/bin/sh\n/opt/somewhere/vllm serve m"}),
        ("venv/bin/python -m app", {}),
        ("PATH=$HOME/venv/bin:$PATH; $SERVER", {}),
        ("python3 app.py", {"app.py": "import helper", "helper.py": "os.system('/opt/x/llama-server')"}),
        ("uv run app", {}),
        ("conda run -n app serve", {}),
        ("cd /app && make", {}),
    ],
)
def test_a_sign_of_an_engine_is_enough(has_hooks, line, files):
    assert has_hooks(line, files)


@pytest.mark.parametrize(("line", "files"), [("$SERVER", {"only/bin/python3": PYTHON}), ("/opt/x/python3 -m app", {})])
def test_a_python_is_enough_only_where_there_are_counts(has_hooks, line, files):
    assert (has_hooks(line, files), has_hooks(line, files, LIMIT)) == (False, True)


def uses(tmp_path, monkeypatch, line, files=None, env=None):
    Folder(tmp_path, {"start.sh": f"#!/bin/sh\n{line}\n", **(files or {})})
    monkeypatch.chdir(tmp_path)
    return uses_in(Scripts(see_through(["./start.sh"], env or {}, is_engine)))


@pytest.mark.parametrize(
    "line",
    [
        "export PYTHONPATH=/app",
        "PYTHONPATH=/app python3 app.py",
        "PYTHONPATH=/app; export PYTHONPATH",
        'export PYTHONPATH="$(dirname "$0"):$PYTHONPATH"',
        "export A=1 PYTHONPATH=${PYTHONPATH:-}:/app",
        'export PYTHONPATH="${PYTHONPATH:+${PYTHONPATH}:}/app"',
        'echo "PYTHONPATH is $PYTHONPATH"',
        "unset PYTHONPATH",
    ],
)
def test_these_forms_of_pythonpath_are_safe(tmp_path, monkeypatch, line):
    assert Use.UNKNOWN not in uses(tmp_path, monkeypatch, line)


@pytest.mark.parametrize(
    "line",
    [
        '[ "$PYTHONPATH" ] || export PYTHONPATH=src',
        'case "$PYTHONPATH" in "") export PYTHONPATH=src ;; esac',
        "[[ -v PYTHONPATH ]] || export PYTHONPATH=src",
        "printenv PYTHONPATH || export PYTHONPATH=src",
        'echo "$PYTHONPATH" | grep -q . || export PYTHONPATH=src',
        ": ${PYTHONPATH=src}",
        "export PYTHONPATH=${PYTHONPATH:-src}",
        "export PYTHONPATH=$PYTHONPATH/src",
        "PYTHONPATH=src",
        "uv run --env-file settings app",
        "uv run --env-file=other --env-file='settings' app",
        "UV_ENV_FILE=settings uv run app",
        "dotenv run --no-override app",
        "dotenv -f settings run --no-override app",
        "make serve",
        '. "$(dirname "$0")/lib/default"',
    ],
)
def test_any_other_form_is_not(tmp_path, monkeypatch, line):
    files = dict.fromkeys(("settings", "Makefile"), "export PYTHONPATH=src\n")
    files["lib/default"] = 'test "$PYTHONPATH" || export PYTHONPATH=src'
    if line.startswith("dotenv run"):
        files[".env"] = "PYTHONPATH=src\n"
    assert Use.UNKNOWN in uses(tmp_path, monkeypatch, line, files)


@pytest.mark.parametrize(
    ("line", "is_safe"),
    [
        ("export PYTHONPATH=${PYTHONPATH:-src}", True),
        ('if [ -z "$PYTHONPATH" ]; then PYTHONPATH=src; fi', True),
        ("cd $PYTHONPATH", False),
        ('python3 "${PYTHONPATH}/main.py"', False),
    ],
)
def test_a_pythonpath_that_is_set_may_have_a_default_but_not_be_used_as_one_path(tmp_path, monkeypatch, line, is_safe):
    assert (Use.UNKNOWN not in uses(tmp_path, monkeypatch, line, env={"PYTHONPATH": "/app"})) == is_safe


def test_a_default_for_pythonpath_takes_effect(tmp_path):
    line = '[ "$PYTHONPATH" ] || export PYTHONPATH=src\nexec python3 -m mine'
    folder = Folder(tmp_path, {"start.sh": f"#!/bin/sh\n{line}\n", "src/mine.py": "print('found')"})
    assert folder.launched(["./start.sh"]).output == "found\n"


def test_uv_still_takes_pythonpath_from_an_env_file(tmp_path, pypi_servers):
    uv = shutil.which("uv", path=pypi_servers.env["PATH"])
    folder = Folder(tmp_path, {"settings": "PYTHONPATH=src\n", "src/mine.py": "print('found')"})
    command = [
        uv,
        *["run", "--offline", "--no-cache", "--no-project", "--env-file", "settings", "python3", "-m", "mine"],
    ]
    assert folder.launched(command).output == "found\n"


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python3 job.py", {"job.py": "import os, model"}),
        ("python3 -m jobs.batch", {"jobs/batch.py": "from .inner import run", "jobs/inner.py": "import model"}),
        ("./start.sh", {"start.sh": "#!/bin/sh\nexec python3 job.py", "job.py": "from model import llm"}),
    ],
)
def test_nothing_is_claimed_for_a_job_that_builds_vllm_in_another_module(tmp_path, command, files):
    need_cpus(2)
    model = "import os\ndef llm():\n    from vllm import LLM\nprint(os.environ.get('LLAMA_ARG_THREADS'))"
    got = Folder(tmp_path, {**files, "model.py": model, "jobs/inner.py": "import model; run = 0"}).launched(
        command.split()
    )
    assert (got.output, "[opaque-command]" in got.log) == ("None\n", True)
    assert "rank 0" not in got.log and "planned then" not in got.log


def test_nothing_is_claimed_for_a_pool_on_a_python_that_is_too_old(tmp_path):
    need_cpus(2)
    files = {
        "old/python3.7": f"#!/bin/sh\nexec {sys.executable} -c pass",
        "bin/gunicorn": f"#!{tmp_path}/old/python3.7",
    }
    log = Folder(tmp_path, files).launched(["gunicorn", "-w", "2", "app:app"]).log
    assert ("its Python is 3.7" in log, "[binding-bypassed]" in log, "gets a share" in log) == (True, True, False)


def test_no_share_is_promised_where_a_wrapper_hides_the_pools_python(tmp_path):
    need_cpus(2)
    folder = Folder(tmp_path, {"bin/gunicorn": '#!/bin/sh\nexec "$CHOSEN_PYTHON" "$@"'})
    log = folder.launched(["gunicorn", "-w", "2", "app:app"], {"CHOSEN_PYTHON": "true"}, "--cpus=0-1").log
    assert log.splitlines()[0] == "numalaunch: gunicorn: 2 workers within CPUs 0-1; each that gets a share logs it"


@pytest.mark.parametrize(("command", "is_noted"), [("/bin/true", False), ("uv run app", True)])
def test_the_plan_says_whether_hooks_are_left(tmp_path, command, is_noted):
    notes = plan(*command.split(), env={"PATH": str(tmp_path)})["notes"]
    assert ("hooks" in [note["code"] for note in notes]) == is_noted


# It starts a worker as vLLM does, and prints the count that PyTorch would take there.
INSTALLED_JOB = {
    "site/vllm-0.30.0+cpu.dist-info/METADATA": "",
    "job.py": "__import__('package')",
    "site/package.py": """import os, subprocess
os.environ["OMP_NUM_THREADS"] = "7"
subprocess.run("echo ${MKL_NUM_THREADS:-$OMP_NUM_THREADS}", shell=True)""",
}


@pytest.mark.parametrize(("options", "env"), [("", {}), ("--hook=never", {}), ("", {"OMP_NUM_THREADS": "1"})])
def test_a_vllm_that_an_installed_package_builds_keeps_its_workers_counts(tmp_path, options, env):
    got = Folder(tmp_path, INSTALLED_JOB).launched(["python3", "job.py"], {"PYTHONPATH": "site", **env}, options)
    assert (got.output, "set --engine and --ranks" in got.log) == ("7\n", True)


def test_a_bystander_with_hooks_is_not_advised_to_give_them_up(tmp_path, has_hooks):
    folder = Folder(tmp_path, {"start.sh": "#!/bin/sh\ntrue"})
    log = folder.plain([*NUMALAUNCH, "./start.sh"]).log
    assert ("gets only hooks" in log, "--engine generic" in log) == (True, False)


DEFAULTS = "export PYTHONPATH=${PYTHONPATH:-src}\nexport OMP_NUM_THREADS=1\n"
MAKEFILE = "export PYTHONPATH ?= src\nexport OMP_NUM_THREADS = 1\n"
RULE = "all:\n\t@python3 $(HOME)/show.py\n"


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ('for each in env.d/*.sh; do . "$each"; done; python3 show.py', {"env.d/a.sh": DEFAULTS}),
        (". own/bin/activate; python3 show.py", {"own/bin/activate": DEFAULTS}),
        ('eval "$(cat vars)"; python3 show.py', {"vars": DEFAULTS}),
        ("source <(grep . vars); python3 show.py", {"vars": DEFAULTS}),
        ("make -s -f other", {"other": MAKEFILE + RULE}),
        ("make -s -C sub", {"sub/Makefile": MAKEFILE + RULE}),
        ("make -s", {"Makefile": f"include common\n{RULE}", "common": MAKEFILE}),
    ],
)
def test_settings_hold_however_a_script_reads_their_file(tmp_path, text, files):
    show = "import os; print(os.environ.get('PYTHONPATH'), os.environ.get('OMP_NUM_THREADS'))"
    folder = Folder(tmp_path, {"start.sh": f"#!/bin/bash\n{text}", "show.py": show, **files})
    assert folder.launched(["./start.sh"], options="--num-cpus=1").output == "src 1\n"


@pytest.mark.parametrize(
    ("code", "count"),
    [("", "1"), ("os.environ.setdefault('OMP_NUM_THREADS', '3')", "3"), ("dict(n_jobs=2)", "None")],
)
def test_a_count_overrides_no_choice_of_a_python_that_has_lost_the_hook(tmp_path, code, count):
    files = {
        "start.sh": "#!/bin/sh\nexport PYTHONPATH=/app\nexec python3 job.py",
        "job.py": f"import os\n{code}\nprint(os.environ.get('OMP_NUM_THREADS'))",
    }
    assert Folder(tmp_path, files).launched(["./start.sh"], options="--num-cpus=1").output == f"{count}\n"
