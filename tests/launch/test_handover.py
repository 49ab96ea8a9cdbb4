"""An engine is planned when it really starts, and sees nothing else of the launcher."""

import os
import shlex
import sys

import pytest

from support.lab import NUMALAUNCH, need_cpus, need_program
from support.starts import BIND, STAND_IN, Folder

SERVE = "vllm serve m -tp 2"
SITE = "import os\nos.environ['SEEN_BY_SITE'] = 'yes'\n"


def script(text):
    return ["./start.sh"], {"start.sh": f"#!/bin/bash\n{text}\n"}


def text(words, flags="-c", **files):
    return ["bash", flags, words], files


STARTS = {
    "a script that computes the size": script("exec vllm serve m -tp $((1 + 1))"),
    "a script behind a script": (["./outer"], {"outer": "#!/bin/sh\n./inner", "inner": f"#!/bin/sh\n{SERVE}"}),
    "appended arguments": text('A="--port 1"; A+=" -tp 2"; vllm serve m $A'),
    "a probe, then eval": text('[[ $(vllm --version) == 0.* ]] && more="-tp 2"; eval "exec vllm serve m $more"'),
    "a config that is written first": text("cd bin; echo 'tensor-parallel-size: 2' >c; vllm serve m --config c"),
    "a sourced file that asks for auto": text(f". ./settings; {SERVE}", settings=f"export {BIND}=auto"),
    "an assignment that asks for auto": text(f"{BIND}=auto {SERVE}"),
    "an export that does not run": text(f'[ -n "$BIG" ] && export {BIND}="900|901"; {SERVE}'),
    "a login profile": text("vllm serve m -tp $TP", "-lc", **{".bash_profile": "export TP=2 PATH=$HOME/bin:$PATH"}),
    "an earlier exec": text("[ -x first ] && exec ./first; vllm serve m", first=f"#!/bin/sh\nexec {SERVE}"),
    "a virtual environment, into a pipe": script(f"source venv/bin/activate; {SERVE} | cat"),
    "a full path": script(f"$HOME/venv/bin/{SERVE}"),
    "a Python parent": (["python3", "run.py"], {"run.py": f"import subprocess; subprocess.run({SERVE.split()})"}),
    "an unknown wrapper": (["xargs", "-I{}", "-a", "one", *SERVE.split()], {"one": "x"}),
    "a replaced PYTHONPATH": script(f"export PYTHONPATH=/app; exec {SERVE}"),
    "an extended PYTHONPATH": script(f"export PYTHONPATH=/app:$PYTHONPATH; venv/bin/{SERVE}"),
    "a carefully extended PYTHONPATH": script("export PYTHONPATH=/app${PYTHONPATH:+:$PYTHONPATH}; venv/bin/" + SERVE),
    "a default for PYTHONPATH": script("export PYTHONPATH=${PYTHONPATH:-/app}; " + SERVE),
    "a default in a sourced file": text(f". ./settings; {SERVE}", settings="export PYTHONPATH=${PYTHONPATH:-lib}"),
    "a careful extension in another script": (
        ["./outer.sh"],
        {
            "outer.sh": "#!/bin/sh\nexec ./in",
            "in": "#!/bin/sh\nexport PYTHONPATH=/a${PYTHONPATH:+:$PYTHONPATH}\n" + SERVE,
        },
    ),
    "a Python parent's default": (
        ["python3", "run.py"],
        {"run.py": f"import os; os.environ.setdefault('PYTHONPATH', 'lib'); os.execvp('vllm', {SERVE.split()})"},
    ),
    "a text that leaves no doubt and no hook": text(f"export PYTHONPATH=/app; . venv/bin/activate; exec {SERVE}"),
    "a default in a comment": script("# was: export PYTHONPATH=${PYTHONPATH:-/app}\nexec venv/bin/" + SERVE),
    "a path that is looked up": script(f'test -f "$(dirname "$(command -v vllm)")/../start.sh" && {SERVE}'),
    "a parent that has gone": script(f"(sleep 0.2; {SERVE}) <&0 &"),
}


@pytest.fixture(autouse=True)
def cpus():
    return need_cpus(2)


def assert_placed(got, plain):
    assert got.less_the_plan() == plain.less_the_plan()
    assert len(got.groups) == 2 and set(got.groups[0]).isdisjoint(got.groups[1]), got.log
    assert got.log.count("vllm rank") == 2


@pytest.mark.parametrize("case", STARTS)
def test_the_engine_is_placed_and_sees_no_trace(tmp_path, case):
    command, files = STARTS[case]
    folder = Folder(tmp_path, files)
    assert_placed(folder.launched(command), folder.plain(command))


def module_start(first):
    command, files = script(f"{first} exec python3 -um vllm.entrypoints.cli serve m -tp 2")
    return command, {**files, "vllm/entrypoints/cli.py": STAND_IN.replace("/../..", "/../../..")}


def test_a_module_is_placed(tmp_path):
    command, files = module_start("")
    folder = Folder(tmp_path, files)
    assert_placed(folder.launched(command), folder.plain(command))


def assert_started_with_a_warning(got, plain):
    assert (got.status, got.output) == (plain.status, plain.output)
    assert [seen["args"] for seen in got.servers] == [seen["args"] for seen in plain.servers] != []
    assert (got.groups, "warning" in got.log, "vllm rank" in got.log) == (None, True, False)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        module_start("export PYTHONPATH=/app; python3 -c 'import sys; print(sys.prefix)';"),
        script(f"env -i PATH=$PATH VLLM_CPU_KVCACHE_SPACE=1 {SERVE}; true"),
        script(f"python3 -m cProfile -o /dev/null venv/bin/{SERVE}"),
        script(f"export PYTHONPATH=/app; f() {{ :; }}; export -f f; {SERVE}"),
    ],
)
def test_a_start_that_no_hook_can_safely_meet_is_left_alone_with_a_warning(tmp_path, command, files):
    folder = Folder(tmp_path, files)
    assert_started_with_a_warning(folder.launched(command), folder.plain(command))


def test_make_is_seen_through(tmp_path):
    folder, make = (
        Folder(tmp_path, {"Makefile": f"export PYTHONPATH ?= lib\nall:\n\t@{SERVE}\n"}),
        [str(need_program("make", "install make"))],
    )
    assert_placed(folder.launched(make), folder.plain(make))


def test_a_hidden_launcher_takes_the_hooks_away(tmp_path):
    command, files = script(f"{shlex.join(NUMALAUNCH)} --reserve 0 {SERVE}")
    got = Folder(tmp_path, files).launched(command)
    env = got.servers[0]["env"]
    assert (len(got.groups), "PYTHONPATH" in env, "/shims/" in env["PATH"]) == (
        2,
        False,
        False,
    )


@pytest.mark.parametrize("pythonpath", ["site", "", "/a::site"])
def test_the_images_own_sitecustomize_still_runs(tmp_path, pythonpath):
    command, files = script(f"python3 -c 'import os, sys; print(os.getenv(\"SEEN_BY_SITE\"), sys.path)'; {SERVE}")
    folder, env = Folder(tmp_path, {**files, "site/sitecustomize.py": SITE}), {"PYTHONPATH": pythonpath}
    got = folder.launched(command, env)
    assert_placed(got, folder.plain(command, env))
    assert got.servers[0]["site"] == ("yes" if pythonpath else None)


@pytest.mark.parametrize(
    ("case", "judge"), [("a full path", assert_placed), ("a replaced PYTHONPATH", assert_started_with_a_warning)]
)
def test_the_zipapp_hands_over_but_has_no_shims(tmp_path, zipapp, case, judge):
    command, files = STARTS[case]
    folder = Folder(tmp_path, files)
    judge(folder.launched(command, launcher=[sys.executable, "-I", zipapp]), folder.plain(command))


@pytest.mark.parametrize("rest", ["", ":"])
def test_the_zipapps_hook_works_without_a_launch(tmp_path, zipapp, rest):
    folder, options = Folder(tmp_path), {"NUMALAUNCH_PIN": "always", "NUMALAUNCH_DEVICE": "cpu"}
    got = folder.plain(SERVE.split(), {"PYTHONPATH": f"{zipapp}/numalaunch/launch/hook{rest}", **options})
    assert_placed(got, folder.plain(SERVE.split(), options))


def test_a_compiled_engine_is_placed_through_its_shim(tmp_path, cpus):
    command, files = script("llama-server; true")
    folder = Folder(tmp_path, files)
    (tmp_path / "bin/llama-server").write_text("#!/bin/sh\necho $LLAMA_ARG_THREADS ${OMP_NUM_THREADS-unset} $PATH\n")
    (tmp_path / "bin/llama-server").chmod(0o755)
    got = folder.launched(command, options=f"--cpus {cpus[1]}")
    assert (got.output.split(), "llamacpp rank 0" in got.log) == (["1", "unset", folder.env["PATH"]], True)


def test_a_compiled_engine_by_its_path_is_planned_from_a_text_that_leaves_no_doubt(tmp_path):
    folder = Folder(tmp_path, {"app/llama-server": "#!/bin/sh\n"})
    logs = [folder.launched(["sh", "-c", f"{first} cd app && ./llama-server -t 1"]).log for first in ("", "bin/vllm;")]
    assert ["llamacpp rank 0: 1 thread" in log for log in logs] == [True, False]


@pytest.mark.parametrize("command", ["uvicorn app", "gunicorn -w 600 app", "sh -c 'cd; granian app'"])
def test_a_pool_that_gets_no_shares_starts(tmp_path, command):
    folder = Folder(tmp_path, {f"bin/{name}": STAND_IN for name in ("uvicorn", "gunicorn", "granian")})
    assert folder.launched(shlex.split(command), options="--quiet").output == "0.35.0\n"


def test_asking_for_help_claims_nothing(tmp_path):
    assert "rank 0" not in Folder(tmp_path).launched(["sh", "-c", "cd; vllm serve --help"]).log


def test_a_program_that_is_not_installed_gets_no_shim(tmp_path):
    assert Folder(tmp_path).launched(["bash", "-c", "cd; command -v llama-server || echo none"]).output == "none\n"


def test_the_outer_options_hold_and_a_settings_pipe_is_read_once(tmp_path, cpus):
    folder = Folder(tmp_path, {"start.sh": "#!/bin/sh\ncd bin; vllm serve m"})
    line = f"NUMALAUNCH_SETTINGS=<(echo cpus: {cpus[1]}) {shlex.join(NUMALAUNCH)} --quiet --pin always ./start.sh"
    got = folder.plain(["bash", "-c", line])
    assert (got.servers[0]["cpus"], "rank" in got.log) == ([cpus[1]], False)


@pytest.mark.parametrize("inner", ["{launcher}", "env {launcher}", "sh -c 'exec \"$@\"' sh {launcher}"])
def test_an_inner_launcher_gets_the_outer_ones_settings_pipe(tmp_path, cpus, inner):
    launcher = shlex.join(NUMALAUNCH)
    line = f"{launcher} --settings <(echo cpus: {cpus[1]}) {inner.format(launcher=launcher)} vllm serve m"
    assert Folder(tmp_path).plain(["bash", "-c", line]).servers[0]["cpus"] == [cpus[1]]


def test_a_mask_that_the_script_sets_is_kept(tmp_path, cpus):
    command, files = script(f"taskset -c {cpus[1]} vllm serve m")
    assert Folder(tmp_path, files).launched(command).servers[0]["cpus"] == [cpus[1]]


def test_the_engines_own_count_beats_the_one_that_described_its_script(tmp_path):
    command, files = script(f"exec {SERVE}")
    assert len(Folder(tmp_path, files).launched(command, options="--engine vllm --ranks 1").groups) == 2


@pytest.mark.parametrize(("options", "start"), [("--hook never", SERVE), ("", "python3 -I bin/vllm serve m -tp 2")])
def test_without_a_hook_nothing_is_claimed_unless_the_script_is_described(tmp_path, options, start):
    command, files = script(f"exec {start}")
    folder = Folder(tmp_path, files)
    got = folder.launched(command, options=options)
    assert (got.groups, "vllm rank" in got.log) == (None, False)
    assert len(folder.launched(command, options=f"{options} --engine vllm --ranks 2").groups) == 2


def test_hook_never_leaves_no_hook(tmp_path):
    command, files = script(f"exec {SERVE}")
    folder = Folder(tmp_path, files)
    assert folder.launched(command, options="--hook never").servers == folder.plain(command).servers


def test_a_start_that_cannot_be_planned_goes_on_unless_strict(tmp_path):
    command, files = script("exec vllm serve m -tp 60000")
    folder = Folder(tmp_path, files)
    got = folder.launched(command, options="--engine vllm --ranks 1")
    assert (got.servers, "[not-planned]" in got.log) == (folder.plain(command).servers, True)
    refused = folder.launched(command, options="--strict")
    assert (refused.status, refused.servers) == (125, [])


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root")
def test_a_second_server_on_the_same_cores_is_sent_to_replica(tmp_path, cpus):
    """In a PID namespace of their own, where no other test's server is in sight."""
    folder = Folder(tmp_path, {"bin/llama-server": "#!/bin/sh\ntouch up; exec $1"})
    launcher = shlex.join([*NUMALAUNCH, "--pin=always", "--device=cpu", "--cpus"])
    line = f"""mount -t tmpfs none /dev/shm; {launcher} {cpus[0]} llama-server 'sleep 600' &
        until [ -e up ]; do kill -0 $! || exit; sleep 0.05; done
        for cpu in {cpus[1]} {cpus[0]}; do {launcher} $cpu llama-server true; done"""
    got = folder.plain(["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", line])
    [warning] = [line for line in got.log.splitlines() if "replicas-overlap" in line]
    assert f"CPUs {cpus[0]};" in warning and "--replica" in warning
