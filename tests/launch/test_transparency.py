"""Apart from the plan, a server starts exactly as under `env COMMAND`. Each test asks the kernel, through /proc."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.lab import NUMALAUNCH, need_cpus, need_program
from support.launcher import cpu_ids, plan

PATH = {"PATH": os.environ["PATH"]}
HOOK_VARIABLES = {
    b"PYTHONPATH",
    *(b"_NUMALAUNCH_HOOK_" + end for end in b"ENGINES LAUNCHER RECORD COUNTS FOLLOWING VISIBLE HEAP".split()),
}
SCRIPT = str(Path(sys.executable).with_name("numalaunch"))


def start(wrapper, *command, env=PATH, **how):
    return subprocess.run([*wrapper, *command], env=env, capture_output=True, timeout=60, **how)


def both(*command, **how):
    """The results under env and under the launcher."""
    return [start(wrapper, *command, **how) for wrapper in (["/usr/bin/env", "--"], [*NUMALAUNCH, "--quiet", "--"])]


def test_the_server_keeps_the_pid_streams_and_exit_status():
    command = [SCRIPT, "--engine=generic", "sh", "-c", "echo $$; cat; exit 7"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        out, log = server.communicate(b"input")
    assert (out, server.returncode) == (b"%d\ninput" % server.pid, 7)
    assert log.startswith(b"numalaunch: generic rank 0:") and log.count(b"\n") == 1


def block_and_ignore():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize("prepare", [None, block_and_ignore])
def test_signal_state(prepare):
    plain, launched = both("grep", "-E", "^(Sig(Blk|Ign)|Umask)", "/proc/self/status", preexec_fn=prepare)
    assert launched.stdout == plain.stdout != b""


def test_no_descriptor_is_added_or_lost():
    with open(os.devnull) as extra:
        plain, launched = both("ls", "/proc/self/fd", pass_fds=[extra.fileno()])
    assert launched.stdout == plain.stdout


@pytest.mark.parametrize("locale", [{}, {b"LC_CTYPE": b"C"}, {b"LC_ALL": b"POSIX"}, {b"LANG": b"C.UTF-8"}])
@pytest.mark.parametrize(("hook", "hooks"), [(b"never", set()), (b"auto", HOOK_VARIABLES)])
def test_the_environment_differs_only_by_the_plan_and_the_hooks(locale, hook, hooks):
    env = {b"PATH": b"/usr/bin:/bin", b"ODD.name": b"\xff\n=", b"EMPTY": b"", b"NUMALAUNCH_HOOK": hook, **locale}
    env[b"NUMALAUNCH_NUM_CPUS"] = b"1"
    plain, launched = (set(done.stdout.split(b"\0")) for done in both("cat", "/proc/self/environ", env=env))
    assert plain <= launched
    added = {entry.partition(b"=")[0] for entry in launched - plain}
    counts = {name.encode() for name in plan("--num-cpus=1", "cat", env=PATH)["env"]}
    assert added == counts | hooks


def test_arguments_need_not_be_text():
    plain, launched = both("sh", "-c", "cat /proc/$$/cmdline; :", b"\xff\xfe", "", "--help", "a\nb")
    assert launched.stdout == plain.stdout != b""


def test_a_script_without_a_shebang_runs_through_sh(tmp_path):
    (tmp_path / "serve").write_text('echo "$0" "$@"')
    (tmp_path / "serve").chmod(0o755)
    plain, launched = both("serve", "x", env={"PATH": str(tmp_path)})
    assert launched.stdout == plain.stdout == f"{tmp_path}/serve x\n".encode()


@pytest.mark.parametrize(
    ("program", "status"), [("absent", 127), ("./absent", 127), ("", 127), ("./lost", 127), ("text", 126), ("/", 126)]
)
def test_a_command_that_cannot_run(tmp_path, program, status):
    (tmp_path / "text").write_text("")
    (tmp_path / "lost").write_text("#!/no/such/interpreter\n")
    (tmp_path / "lost").chmod(0o755)
    plain, launched = both(program, env={"PATH": str(tmp_path)}, cwd=tmp_path)
    assert launched.returncode == plain.returncode == status
    assert launched.stderr.startswith(b"numalaunch: ") and repr(program).encode() in launched.stderr


def test_the_path_search_passes_over_a_file_that_cannot_run(tmp_path):
    (tmp_path / "true").write_text("")
    assert [done.returncode for done in both("true", env={"PATH": f"{tmp_path}:/usr/bin:/bin"})] == [0, 0]


def test_a_closed_or_broken_stderr_stops_nothing():
    reading, writing = os.pipe()
    os.close(reading)
    for how in ({"preexec_fn": lambda: os.close(2)}, {"stderr": writing}):
        assert subprocess.run([*NUMALAUNCH, "echo", "up"], stdout=subprocess.PIPE, **how).stdout == b"up\n"
    os.close(writing)


def test_the_servers_pythonpath_cannot_replace_our_imports(tmp_path):
    for name in ("ctypes", "yaml", "numalaunch_native", "launcher", "native", "textwrap"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported from PYTHONPATH')")
    (tmp_path / "s.yaml").write_text("mem-policy: bind\nverbose: yes")
    env = {**PATH, "PYTHONPATH": str(tmp_path)}
    done = start([SCRIPT, "--settings", tmp_path / "s.yaml"], "printenv", "PYTHONPATH", env=env)
    assert done.stdout.endswith(f"{tmp_path}\n".encode())


def test_the_servers_pythonhome_does_not_reach_an_isolated_launcher():
    assert start(NUMALAUNCH, "printenv", "PYTHONHOME", env={**PATH, "PYTHONHOME": "/nowhere"}).stdout == b"/nowhere\n"


def test_a_launch_imports_no_third_party_package():
    source = os.pathsep.join(str(Path(__file__).parents[2] / folder) for folder in ("launcher", "native"))
    code = "from numalaunch.__main__ import main; main()"
    options = ["--mem-policy=bind", "--engine=vllm", "--pin=never"]  # pinned, it reads any other server's record
    python = [sys.executable, "-S", "-X", "importtime", "-c", code, *options]
    log = start(python, "true", env={**PATH, "PYTHONPATH": source}).stderr.decode()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time")}
    assert "numalaunch.placement.planner" in imported
    assert not imported & {"click", "psutil", "yaml"}


@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "{%d}"}, {"GOMP_CPU_AFFINITY": "%d"}])
def test_a_preloaded_libgomp_does_not_shrink_the_plan(binding):
    cpus = need_cpus(2)
    compiler = need_program("gcc", "install gcc")
    library = subprocess.check_output([compiler, "-print-file-name=libgomp.so"], text=True).strip()
    env = {
        **PATH,
        "LD_PRELOAD": library,
        **{name: value.replace("%d", str(cpus[0])) for name, value in binding.items()},
    }
    mask = ["grep", "Cpus_allowed_list", "/proc/self/status"]
    assert cpu_ids(start([], *mask, env=env).stdout.split()[1].decode()) != cpus
    launched = start([*NUMALAUNCH, "--engine", "vllm", "--pin", "never"], *mask, env=env)
    assert cpu_ids(launched.stdout.split()[1].decode()) == cpus
