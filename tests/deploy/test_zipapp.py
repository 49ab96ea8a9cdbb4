"""scripts/build-zipapp and the file that it makes. No container is needed."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.lab import LAB, NUMALAUNCH, ROOT, clean_env

SCRIPT = ROOT / "scripts" / "build-zipapp"


def run(*command, **options):
    options.setdefault("env", clean_env())
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def find_python(version):
    """One that really runs: a pyenv shim is on PATH for versions that are not selected."""
    name = f"python{version}"
    candidates = [*Path.home().glob(f".pyenv/versions/*/bin/{name}"), *LAB.glob(f"*/bin/{name}"), shutil.which(name)]
    for candidate in filter(None, candidates):
        if (result := run(candidate, "-c", "import sys; print(sys.executable)")).returncode == 0:
            return result.stdout.strip()
    return pytest.skip(f"{name} is not installed")


def full_unless_running(version):
    is_running = version == "{}.{}".format(*sys.version_info)
    return pytest.param(version, marks=[] if is_running else [pytest.mark.full])


@pytest.fixture(params=[full_unless_running(version) for version in ("3.10", "3.11", "3.12", "3.13", "3.14")])
def python(request):
    return find_python(request.param)


@pytest.fixture
def bare_python(tmp_path):
    """A Python with no packages, not even pip."""
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    return tmp_path / "bare" / "bin" / "python"


def test_run_plan_and_snapshot_need_only_the_standard_library(zipapp, python, tmp_path):
    launcher = [python, "-I", "-S", zipapp]
    (tmp_path / "settings.yaml").write_text("engine: generic\nnum-cpus: 1\n")
    settings = f"--settings={tmp_path}/settings.yaml"
    assert output(*launcher, settings, "printenv", "OMP_NUM_THREADS") == "1\n"

    (tmp_path / "machine.json").write_text(output(*launcher, "snapshot"))
    plan = ["plan", "--json", f"--machine={tmp_path}/machine.json", "--", "vllm", "serve", "m"]
    assert json.loads(output(*launcher, *plan)) == json.loads(output(*NUMALAUNCH, *plan))


@pytest.mark.parametrize("spelling", ["{path}", "{name}", "./{name}"])
def test_the_builders_python_uses_the_bytecode_and_any_other_the_sources(zipapp, python, tmp_path, spelling):
    hook = (
        "import os, sys; sys.addaudithook(lambda event, a: event == 'compile' and os.write(1, f'{a[1]}\\n'.encode()))"
    )
    (tmp_path / "sitecustomize.py").write_text(hook)
    path = spelling.format(path=zipapp, name=zipapp.name)
    compiled = output(python, path, "true", env=clean_env(PYTHONPATH=str(tmp_path)), cwd=zipapp.parent).split()
    ours = [name for name in compiled if ".pyz/" in name and not name.endswith("/__init__.py")]
    if Path(python).resolve().name == f"python3.{sys.version_info.minor}":
        assert ours == []
    else:
        assert len(set(ours)) > 10


def test_the_hook_has_bytecode_and_what_no_launch_imports_has_none(zipapp):
    with zipfile.ZipFile(zipapp) as archive:
        names = archive.namelist()
    hook = [name for name in names if re.fullmatch(r"numalaunch/launch/hook/(?!__init__)\w+\.py", name)]
    assert "numalaunch/launch/hook/sitecustomize.py" in hook
    assert all(f"{name}c" in names for name in hook)
    assert not [name for name in names if name.endswith(".pyc") and name.startswith(("click/", "numalaunch/bench/"))]


def test_every_module_compiles(zipapp, python):
    code = """if True:
        import sys, zipfile
        archive = zipfile.ZipFile(sys.argv[1])
        print(len([compile(archive.read(name), name, "exec") for name in archive.namelist() if name.endswith(".py")]))
    """
    assert int(output(python, "-I", "-S", "-W", "error", "-c", code, zipapp)) > 50


@pytest.mark.parametrize("command", [["env"], ["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]])
def test_the_server_starts_just_as_from_the_installed_command(zipapp, command):
    env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": "/nowhere"}
    words = ["--hook=never", *command]  # the hooks name the launcher that left them
    assert output(zipapp, *words, env=env) == output(*NUMALAUNCH, *words, env=env)


def test_sigterm_is_not_left_blocked_for_a_server_that_is_not_pid_1(zipapp):
    def block():
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM, signal.SIGUSR1])

    line = output(sys.executable, zipapp, "grep", "SigBlk", "/proc/self/status", preexec_fn=block)
    assert int(line.split()[1], 16) == 1 << signal.SIGUSR1 - 1


def test_nothing_is_extracted(zipapp, tmp_path):
    copy = shutil.copy(zipapp, tmp_path)
    env = clean_env(HOME=str(tmp_path), TMPDIR=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    output(sys.executable, copy, "plan", env=env, cwd=tmp_path)
    assert os.listdir(tmp_path) == [zipapp.name]


def test_it_holds_the_licences_and_no_native_code(zipapp):
    with zipfile.ZipFile(zipapp) as archive:
        names = archive.namelist()
        assert archive.read("licenses/numalaunch.txt") == (ROOT / "LICENSE").read_bytes()
        assert all(b"Copyright" in archive.read(f"licenses/{name}.txt") for name in ("click", "PyYAML", "tomlkit"))
    top = {name.split("/")[0] for name in names}
    assert top == {
        "__main__.py",
        "__main__.pyc",
        "licenses",
        "numalaunch",
        "numalaunch_native",
        "click",
        "tomlkit",
        "yaml",
    }
    assert not [name for name in names if name.endswith(".so")]


def test_check_needs_only_the_standard_library(zipapp):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server:
        report = output(sys.executable, "-I", "-S", zipapp, "check", str(server.pid), "--json", "--interval=0.1")
    assert json.loads(report)["servers"][0]["pid"] == server.pid


def test_help_needs_no_optional_library(zipapp):
    assert "snapshot" in output(sys.executable, "-I", "-S", zipapp, "--help")


def test_compose_needs_only_the_standard_library_and_copies_the_zipapp(zipapp, tmp_path):
    compose = ["compose", "--replicas=1", "--image=engine", f"--out={tmp_path}/out", "--", "llama-server", "-m", "m"]
    output(sys.executable, "-I", "-S", zipapp, *compose)
    assert [path.read_bytes() for path in tmp_path.rglob("*.pyz")] == [zipapp.read_bytes()]


def test_bench_says_how_to_get_it(zipapp):
    result = run(sys.executable, "-I", zipapp, "bench", "--replicas=2", "--", "true")
    assert (result.returncode, "pip install" in result.stderr) == (125, True)


def test_an_old_python_is_told_so(zipapp):
    code = f"import runpy, sys; sys.version_info = (3, 9); runpy.run_path({str(zipapp)!r}, run_name='__main__')"
    result = run(sys.executable, "-I", "-c", code, "true")
    assert (result.returncode, "3.10 or later" in result.stderr) == (125, True)


def build(*command, **options):
    result = run(*command, **options)
    if "No matching distribution" in result.stderr:
        pytest.skip(f"needs a package index: {result.stderr}")
    assert result.returncode == 0, result.stderr


def test_a_fresh_clone_with_a_bare_environment_gives_the_same_bytes(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in ("launcher", "native", "scripts"):
        shutil.copytree(ROOT / folder, first / folder)
    shutil.copy(ROOT / "LICENSE", first)
    shutil.copytree(first, second, copy_function=shutil.copyfile)
    (second / "launcher/numalaunch/.plan.py.swp").write_text("an editor's")

    with ThreadPoolExecutor() as pool:
        with_this_python = pool.submit(build, sys.executable, first / "scripts/build-zipapp", tmp_path / "a.pyz")
        output(sys.executable, "-m", "venv", tmp_path / "bare")
        command = [tmp_path / "bare/bin/python", "../second/scripts/build-zipapp", "new/b.pyz"]
        build(*command, cwd=tmp_path / "bare", env=clean_env(TZ="Asia/Tokyo", PYTHONOPTIMIZE="2"), umask=0o077)
        with_this_python.result()

    built = tmp_path / "bare/new/b.pyz"
    assert built.read_bytes() == (tmp_path / "a.pyz").read_bytes()
    assert (built.stat().st_mode & 0o777, os.listdir(built.parent)) == (0o755, ["b.pyz"])


def test_a_failed_build_leaves_the_old_file(tmp_path, bare_python):
    out = tmp_path / "out" / "numalaunch.pyz"
    out.parent.mkdir()
    out.write_text("old")
    result = run(bare_python, SCRIPT, out)
    assert result.returncode == 125
    assert re.fullmatch(r"build-zipapp: .* has neither click nor pip; install .*\n", result.stderr)
    assert (out.read_text(), os.listdir(out.parent)) == ("old", [out.name])


@pytest.mark.parametrize("out", [".", "file/numalaunch.pyz"])
def test_an_out_that_cannot_be_written_is_refused(tmp_path, out):
    (tmp_path / "file").touch()
    result = run(sys.executable, SCRIPT, out, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), f"OUT {out}" in result.stderr) == (125, 1, True)
    assert os.listdir(tmp_path) == ["file"]
