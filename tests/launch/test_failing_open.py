"""Whatever becomes of the launcher or its hooks, the command runs as it would have, and runs nobody else's file."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import numalaunch
import numalaunch_native
from numalaunch.engines.registry import all_engines
from support.lab import NUMALAUNCH, need_cpus, need_program
from support.starts import Folder

SERVE = "vllm serve m -tp 2"
OTHER_USER = 2002
# It runs ./inner, by a name that the launcher cannot follow.
OUT_OF_SIGHT = "#!/bin/sh\n./inn$(echo er)"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(autouse=True)
def cpus():
    return need_cpus(2)


@pytest.fixture
def copy(tmp_path):
    """An installation that a test may damage: its package folder, and the command that runs it."""
    for package in (numalaunch, numalaunch_native):
        shutil.copytree(package.__path__[0], tmp_path / "site" / package.__name__)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "python"], check=True)
    return tmp_path / "site/numalaunch", [tmp_path / "python/bin/python", "-I", tmp_path / "site/numalaunch"]


def arguments(start):
    return start.status, [seen["args"] for seen in start.servers]


@pytest.mark.parametrize("start", [SERVE, f"venv/bin/{SERVE}"])
@pytest.mark.parametrize(
    ("damage", "warns"),
    [
        ("true", False),
        ("rm -r site", False),
        ("rm python/bin/python", True),
        (": >site/numalaunch/__main__.py", True),
        ("echo 'not python' >site/numalaunch/placement/planner.py", True),
    ],
)
def test_a_launcher_that_is_gone_or_broken_stops_no_start(tmp_path, copy, start, damage, warns):
    folder = Folder(tmp_path, {"start.sh": f"#!/bin/sh\n{damage}\nexec {start}\n"})
    got = folder.launched(["./start.sh"], launcher=copy[1])
    assert arguments(got) == (0, [SERVE.split()[1:]])
    assert ("[not-planned]" in got.log, got.groups is not None) == (warns, damage == "true")


def test_a_fault_of_the_launchers_own_stops_no_start(tmp_path, copy):
    with (copy[0] / "placement/planner.py").open("a") as file:
        file.write("\nplace = None\n")
    got = Folder(tmp_path).launched(SERVE.split(), launcher=copy[1])
    assert (arguments(got), "TypeError" in got.log, "Traceback" in got.log) == ((0, [SERVE.split()[1:]]), True, False)


def test_a_fault_in_reading_the_command_stops_no_start(tmp_path, copy):
    with (copy[0] / "command/wrappers.py").open("a") as file:
        file.write("\n_unwrap = None\n")
    got = Folder(tmp_path).launched(SERVE.split(), launcher=copy[1])
    assert (arguments(got), "[not-planned]" in got.log) == ((0, [SERVE.split()[1:]]), True)


def test_a_launch_below_another_fills_in_the_ranks_of_the_settings(tmp_path):
    folder = Folder(tmp_path, {"start.sh": "#!/bin/sh\nexec numalaunch -- echo {ranks}\n", "settings": "ranks: 2"})
    assert folder.launched(["./start.sh"], {"NUMALAUNCH_SETTINGS": "settings"}).output == "2\n"


def test_a_python_without_ctypes_still_places_threads(tmp_path, copy):
    (copy[0].parent / "numalaunch_native/__init__.py").write_text("import no_ctypes\n")
    got = Folder(tmp_path).launched(SERVE.split(), options="--mem-policy bind", launcher=copy[1])
    assert (len(got.groups), "[memory-policy-refused]" in got.log) == (2, True)


@needs_root
@pytest.mark.parametrize("place", ["..", "launch", "launch/hook", "launch/hook/sitecustomize.py"])
@pytest.mark.parametrize(
    "open_up",
    [
        lambda path: os.chown(path, OTHER_USER, 0),
        lambda path: path.chmod(0o757),
        lambda path: (os.chown(path, 0, OTHER_USER), path.chmod(0o775)),
    ],
    ids=["owned", "writable", "group"],
)
def test_a_hook_folder_that_another_user_can_change_is_refused_with_a_warning(tmp_path, copy, place, open_up):
    open_up(copy[0] / place)
    got = Folder(tmp_path).launched(["sh", "-c", 'cd; echo "$PYTHONPATH:$PATH"'], launcher=copy[1])
    assert ("/launch/hook" in got.output, "/launch/shims" in got.output) == (False, "hook" in place)
    assert "warning" in got.log and "another user can change" in got.log


def test_a_hook_that_the_user_has_named_is_trusted(tmp_path, copy):
    copy[0].chmod(0o777)
    env = {"PYTHONPATH": str(copy[0] / "launch/hook")}
    got = Folder(tmp_path).launched(["sh", "-c", f"cd; venv/bin/{SERVE}"], env, launcher=copy[1])
    assert (len(got.groups), "another user" in got.log) == (2, False)


def test_hooks_are_files_of_the_installation(tmp_path, zipapp):
    for launcher, home in ((NUMALAUNCH, Path(numalaunch.__file__).parent), ([sys.executable, zipapp], zipapp)):
        folder = Folder(tmp_path)
        got = folder.launched(["sh", "-c", 'cd; echo "$PYTHONPATH:$PATH"'], launcher=launcher)
        added = set(got.output.strip().split(":")) - set(folder.env["PATH"].split(":"))
        assert added and all(Path(path).is_relative_to(home.resolve()) for path in added)


def test_python_is_the_one_that_path_leads_to_by_then(tmp_path):
    text = "mkdir -p late; printf '#!/bin/sh\\necho late' >late/python3; chmod +x late/python3"
    folder = Folder(tmp_path, {"start.sh": f"#!/bin/sh\n{text}\nexport PYTHONPATH=/app\npython3 -m vllm.entrypoints.x"})
    got = folder.launched(["./start.sh"], {"PATH": f"{tmp_path}/late:{folder.env['PATH']}"})
    assert got.output == "late\n"


@pytest.mark.parametrize("words", ["--version", "serve m -tp 2"])
def test_a_wrapper_that_runs_the_next_program_of_its_name_does_not_loop(tmp_path, words):
    wrapper = """#!/bin/bash
        echo >>turns; (($(wc -l <turns) < 5)) || exit 9
        exec "$(PATH=${PATH/$HOME\\/next:}; type -P vllm)" "$@"
    """
    folder = Folder(tmp_path, {"next/vllm": wrapper})
    got = folder.launched(["sh", "-c", f"cd; vllm {words}"], {"PATH": f"{tmp_path}/next:{folder.env['PATH']}"})
    assert (got.status, (tmp_path / "turns").read_text()) == (0, "\n")


def test_a_debugger_gets_the_program_itself(tmp_path):
    gdb, folder = need_program("gdb", "install gdb"), Folder(tmp_path)
    shutil.copy("/bin/echo", tmp_path / "bin/llama-server")
    got = folder.launched([str(gdb), "-batch", "-ex", "run", "--args", "llama-server", "served"])
    assert "\nserved\n" in f"\n{got.output}" and "gdb needs the program itself" in got.log


def test_a_python_that_is_given_the_shim_runs_the_real_script(tmp_path):
    files = {"start.sh": OUT_OF_SIGHT, "inner": '#!/bin/sh\npython3 -I "$(command -v vllm)" serve m'}
    assert arguments(Folder(tmp_path, files).launched(["./start.sh"])) == (0, [["serve", "m"]])


@pytest.mark.parametrize("change", ["env -i", "PATH=/bin"])
def test_a_shim_that_is_run_under_another_path_finds_its_program(tmp_path, change):
    files = {
        "start.sh": OUT_OF_SIGHT,
        "inner": f'#!/bin/sh\nkept=$(command -v vllm); {change} "$kept" serve m; :',
    }
    assert arguments(Folder(tmp_path, files).launched(["./start.sh"])) == (0, [["serve", "m"]])


def test_a_variable_that_a_shell_would_drop_reaches_the_engine(tmp_path):
    got = Folder(tmp_path).launched(["bash", "-c", f"cd; {SERVE}"], {"odd.name": "kept"})
    assert (got.servers[0]["env"]["odd.name"], len(got.groups)) == ("kept", 2)


@pytest.mark.parametrize("words", ["serve m", "serve m --version"])
@pytest.mark.parametrize("others", ["PYTHONPATH=/app", "-i PATH=$PATH"])
def test_a_shim_drops_no_variable_that_is_set_after_the_launch(tmp_path, words, others):
    variables = {"odd.name": 'it\'s $1\n\\ "two"', "BASH_FUNC_f%%": "() { :; }", "IFS": ",", "OPTIND": "7"}
    assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
    files = {"start.sh": OUT_OF_SIGHT, "inner": f"#!/bin/sh\nexec env {others} {assignments} vllm {words}"}
    (seen,) = Folder(tmp_path, files).launched(["./start.sh"]).servers
    assert variables.items() <= seen["env"].items()
    assert not [name for name in seen["env"] if name.startswith("_nl")]


@needs_root
@pytest.mark.parametrize("tools", ["/bin/sh", "/bin/sh /bin/sed /usr/bin/tr /usr/bin/env"])
def test_a_shim_drops_no_variable_under_busybox(tmp_path, tools):
    busybox = need_program("busybox", "apt-get install busybox-static")
    variables = {"odd.name": 'it\'s $1\n\\ "two" *', "BASH_FUNC_f%%": "() { :; }", "IFS": ","}
    assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
    mounts = f"for tool in {tools}; do mount --bind {busybox} $tool; done"
    inner = f"#!/bin/sh\n{mounts}\nexec env PYTHONPATH=/app {assignments} vllm serve m -tp 2"
    folder = Folder(tmp_path, {"start.sh": OUT_OF_SIGHT, "inner": inner})
    got = folder.launched(["./start.sh"], launcher=["unshare", "--mount", "--propagation=private", *NUMALAUNCH])
    assert variables.items() <= got.servers[0]["env"].items()
    assert len(got.groups) == 2


def test_every_engines_program_has_a_shim():
    programs = {name for engine in all_engines() for name in engine.programs if "." not in name}
    shims = Path(numalaunch.__file__).with_name("launch") / "shims"
    linked = {path.name for path in shims.glob("*/*") if os.access(path, os.X_OK)}
    remedies = [f"mkdir {shims}/{name} && ln -s ../shim {shims}/{name}/{name}" for name in sorted(programs - linked)]
    remedies += [f"rm -r {shims}/{name}" for name in sorted(linked - programs)]
    assert not remedies, "run:\n" + "\n".join(remedies)


@needs_root
@pytest.mark.parametrize(
    ("wrapper", "scratch_mode", "is_edited"),
    [("gosu", 0o1777, True), ("gosu", 0o700, False), ("--engine vllm runuser", 0o1777, False)],
)
def test_an_edited_config_is_readable_by_the_servers_user_or_is_not_used(tmp_path, wrapper, scratch_mode, is_edited):
    drop = '#!/bin/sh\nuser=$1; shift; exec setpriv --reuid "$user" --regid "$user" --clear-groups "$@"\n'
    reads = '#!/bin/sh\nshift 3; path=${1%\\"\\}\\}}; cat "${path##*\\"}"\n'
    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        os.chmod(public, 0o755)
        files = {"bin/gosu": drop, "bin/runuser": drop, "bin/vllm": reads, "ucm.yaml": "ucm_connectors: [{}]\n"}
        folder, scratch = Folder(Path(public), files), Path(public, "scratch")
        scratch.mkdir()
        scratch.chmod(scratch_mode)
        config = f'{{"kv_connector_extra_config":{{"UCM_CONFIG_FILE":"{public}/ucm.yaml"}}}}'
        *options, program = wrapper.split()
        command = [program, str(OTHER_USER), "vllm", "serve", "m", "--kv-transfer-config", config]
        got = folder.launched(command, {"TMPDIR": str(scratch)}, " ".join(["--store-cores=1 --reserve=0", *options]))
        assert (got.status, "cpu_affinity_cores" in got.output) == (0, is_edited), got.log
        assert ("[store-cores-not-bound]" in got.log) != is_edited
        assert {path.stat().st_mode & 0o777 for path in scratch.iterdir()} <= {0o600}
