"""--allocator on real programs, judged by what their malloc does."""

import os
import shlex
import subprocess
import sys

import pytest

from numalaunch.launch.workers import _plan_pool
from support import planning
from support.lab import NUMALAUNCH, need_program
from support.launcher import WITNESS, observe, plan, run
from support.machines import LAPTOP

# Prints whether a freed block of 64 MiB is still resident, and whether tcmalloc is loaded.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(void) {
    char *volatile block = malloc(64 << 20), line[4096];
    long pages = 0, tcmalloc = 0;
    memset(block, 1, 64 << 20);
    free(block);
    fscanf(fopen("/proc/self/statm", "r"), "%*d %ld", &pages);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        tcmalloc |= strstr(line, "libtcmalloc") != 0;
    puts(tcmalloc ? "tcmalloc" : pages * 4096 > 60 << 20 ? "keep" : "default");
}
"""
# Prints how many MiB are still resident after a thread has freed four blocks of the size in its argument.
IN_A_THREAD = """
import ctypes, sys, threading

def compute():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size = int(sys.argv[1]) << 20
    blocks = [ctypes.c_void_p(libc.malloc(size)) for _ in range(4)]
    for block in blocks:
        ctypes.memset(block, 1, size)
    for block in blocks:
        libc.free(block)
    print(int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10)

threading.Thread(target=compute).start()
"""
TCMALLOC = "libtcmalloc_minimal.so.4"
CHANGES = ("keep", "tcmalloc")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(*flags, compiler="gcc", source=SOURCE, name="program"):
        path = tmp_path_factory.mktemp("allocator") / name
        command = [need_program(compiler, "install gcc and musl-tools"), "-w", "-o", path, "-xc", "-", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


@pytest.fixture(scope="module")
def program(build):
    return build()


def allocator_variables(found):
    return {
        name: value for name, value in found.items() if name.startswith(("MALLOC_", "LD_PRELOAD", "GLIBC_", "glibc"))
    }


def remarks(found):
    return [(note["level"], note["message"]) for note in found["notes"] if note["code"] == "allocator-unchanged"]


@pytest.mark.parametrize("choice", ["auto", "default", *CHANGES])
def test_the_program_gets_the_allocator(program, choice):
    done = run("--strict", "--allocator", choice, "--", program)
    assert done.stdout.strip() == choice.replace("auto", "default")


@pytest.mark.parametrize("choice", CHANGES)
@pytest.mark.parametrize(
    "own",
    [
        {"MALLOC_TRIM_THRESHOLD_": "100000"},
        {"MALLOC_ARENA_MAX": "2"},
        {"GLIBC_TUNABLES": "glibc.pthread.rseq=0:glibc.malloc.mmap_max=9"},
        {"LD_PRELOAD": "/usr/lib/libjemalloc.so.2"},
        {"LD_PRELOAD": TCMALLOC},
    ],
    ids=str,
)
def test_the_users_own_settings_stay_alone(choice, own):
    seen = observe("--strict", "--allocator", choice, env=own)
    assert allocator_variables(seen.env) == own and "your own" in seen.log


@pytest.mark.parametrize("mebibytes", [40, 80], ids=["within a thread's heap", "beyond it"])
def test_keep_keeps_the_blocks_of_a_thread(mebibytes):
    resident = run("--allocator", "keep", "--", sys.executable, "-c", IN_A_THREAD, mebibytes).stdout
    assert int(resident) >= 4 * mebibytes


@pytest.mark.parametrize("on_its_search_path", [False, True])
def test_a_musl_program_that_a_script_starts_runs_without_tcmalloc(build, program, tmp_path, on_its_search_path):
    installed = subprocess.check_output(["gcc", f"-print-file-name={TCMALLOC}"], text=True).strip()
    (tmp_path / TCMALLOC).symlink_to(installed)
    (tmp_path / "start.sh").write_text(f"{build(compiler='musl-gcc')} && {program}")
    env = {"LD_LIBRARY_PATH": str(tmp_path)} if on_its_search_path else {}
    done = run("--quiet", "--allocator", "tcmalloc", "--", "sh", tmp_path / "start.sh", env=env)
    assert (done.stdout, done.stderr) == ("default\ntcmalloc\n", "")


def test_another_tunable_or_preloaded_library_is_no_obstacle():
    own = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0", "LD_PRELOAD": "libm.so.6"}
    assert observe("--allocator", "keep", env=own).env["MALLOC_MMAP_MAX_"] == "0"
    first, second = observe("--allocator", "tcmalloc", env=own).env["LD_PRELOAD"].split(":")
    assert (first, os.path.basename(second)) == ("libm.so.6", TCMALLOC)


@pytest.mark.parametrize("choice", CHANGES)
@pytest.mark.parametrize(
    "line",
    [
        ': "${MALLOC_TRIM_THRESHOLD_:=100000}"',
        "export GLIBC_TUNABLES=$TUNABLES",
        'export LD_PRELOAD="$LD_PRELOAD:$ALLOCATOR"',
    ],
)
def test_a_scripts_own_settings_stay_alone(tmp_path, choice, line):
    (tmp_path / "tuning.env").write_text(line)
    (tmp_path / "start.sh").write_text(f". {tmp_path}/tuning.env\nexec server\n")
    found = plan("--allocator", choice, "--", "sh", tmp_path / "start.sh")
    assert (allocator_variables(found["env"]), remarks(found)[0][0]) == ({}, "info")


def test_an_allocator_that_the_program_links_stays(build):
    found = plan("--allocator", "keep", "--", build(f"-l:{TCMALLOC}"))
    assert allocator_variables(found["env"]) == {} and f"your own {TCMALLOC}" in remarks(found)[0][1]


@pytest.mark.parametrize("choice", CHANGES)
@pytest.mark.parametrize(("compiler", "flags"), [("gcc", ["-static"]), ("gcc", ["-static-pie"]), ("musl-gcc", [])])
def test_nothing_is_set_on_musl_or_for_a_static_program(build, tmp_path, choice, compiler, flags):
    other = build(*flags, compiler=compiler)
    script = tmp_path / "script"
    script.write_text(f"#!/usr/bin/env {other}\n")
    script.chmod(0o755)
    for command in (other, script):
        assert allocator_variables(plan("--allocator", choice, "--", command)["env"]) == {}
    done = run("--allocator", choice, "--", other)
    assert done.stdout == "default\n" and "warning: the allocator is not changed" in done.stderr


def test_only_glibcs_loader_is_asked(build, tmp_path):
    loader = build("-static", source=f'int main() {{ creat("{tmp_path}/ran", 0600); }}')
    found = plan("--allocator", "keep", "--", build(f"-Wl,--dynamic-linker={loader}"))
    assert remarks(found) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", ["damaged", "incomplete"])
def test_a_library_that_would_not_load_is_not_preloaded(build, program, tmp_path, fault):
    needed = build("-shared", "-Wl,-soname,libgone.so", source="int gone;", name="libgone.so")
    library = build("-shared", "-Wl,--no-as-needed", "-xnone", needed, source="int here;")
    for name in (TCMALLOC, "libtcmalloc.so.4"):
        (tmp_path / name).write_bytes(library.read_bytes() if fault == "incomplete" else b"not a library" * 99)
    done = run("--allocator", "tcmalloc", "--", program, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert done.stdout == "default\n" and f"can load no {TCMALLOC}; install it" in done.stderr


@pytest.mark.parametrize(("choice", "wrapper"), [("keep", "-i"), ("tcmalloc", "LD_PRELOAD=libm.so.6")])
def test_variables_that_the_command_would_drop_are_not_planned(program, choice, wrapper):
    found = plan("--allocator", choice, "--", "env", wrapper, program)
    assert (allocator_variables(found["env"]), remarks(found)[0][0]) == ({}, "warning")


@pytest.mark.parametrize("outer", CHANGES)
@pytest.mark.parametrize("inner", ["", "default", *CHANGES])
def test_a_second_launch_takes_the_first_ones_back(program, tmp_path, outer, inner):
    (tmp_path / "inner").write_text(shlex.join([*NUMALAUNCH, *filter(None, [inner and f"--allocator={inner}"])]))
    (tmp_path / "outer.sh").write_text(f"$(cat {tmp_path}/inner) -- {program}; exit")
    done = run("--allocator", outer, "--", "sh", tmp_path / "outer.sh")
    assert done.stdout.strip() == (inner or outer) and "allocator-unchanged" not in done.stderr


def test_several_tunables_survive_a_hand_over(tmp_path):
    (tmp_path / "vllm").write_text(f"#!{sys.executable}\nimport os\nos.execv({WITNESS[0]!r}, {WITNESS!r})\n")
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "start.sh").write_text(f"{tmp_path}/vllm serve m; exit")
    own = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0:glibc.malloc.mmap_max=9"}
    seen = observe("--allocator", "keep", command=["sh", tmp_path / "start.sh"], env=own)
    assert allocator_variables(seen.env) == own and "vllm rank 0" in seen.log


def test_a_python_module_is_judged_by_its_python():
    assert TCMALLOC in plan("--allocator", "tcmalloc", "--", sys.executable, "-m", "uvicorn")["env"]["LD_PRELOAD"]


def test_a_plan_for_another_machine_names_no_library_of_this_one():
    assert planning.plan(LAPTOP, "--allocator keep server")["env"]["MALLOC_MMAP_MAX_"] == "0"
    found = planning.plan(LAPTOP, "--allocator tcmalloc server")
    assert ("LD_PRELOAD" in found["env"], found.warnings) == (False, [])


def test_a_running_pool_hands_its_workers_no_allocator():
    env = _plan_pool("uvicorn", 2, {"NUMALAUNCH_ALLOCATOR": "keep"}).plan.env
    assert "OMP_NUM_THREADS" in env and not allocator_variables(env)


def test_the_allocators_variables_are_not_taken_for_a_thread_count():
    found = planning.resolved(LAPTOP, "--allocator keep llama-server -m m.gguf")
    only_ours = found.plan._replace(env=allocator_variables(found.plan.env), command=found.plan.typed_command)
    assert only_ours.env and not found.job.engine.describe_threads(only_ours, only_ours.ranks[0], found.job.workload)
