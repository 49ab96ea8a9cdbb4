"""Images without Python on a real engine, placed by the runtime and by the standalone launcher's mount."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import requests
from docker.errors import APIError

from numalaunch import __version__
from support.lab import ROOT, need_program
from support.runtime import LAUNCHER, SERVER, compiled, env_of

POLICY = {"NUMALAUNCH_MEM_POLICY": "bind", "NUMALAUNCH_MEM_NODES": "0"}
CONFINED = {"user": "12345:12345", "read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}
STOPS_THE_LOADER = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["pread64"], "action": "SCMP_ACT_KILL"}]}
both_ways = pytest.mark.parametrize("way", ["runtime", "mount"])


@pytest.fixture(scope="module")
def musl_image(from_files, tmp_path_factory):
    program = compiled(tmp_path_factory.mktemp("musl"), "musl-gcc")
    (loader,) = Path("/lib").glob("ld-musl-*.so.1")
    return from_files({SERVER: program, loader: loader.read_bytes()})


@pytest.fixture
def place(run_container, runtime_folder):
    """place(way, image, *arguments, **options) -> a Container, with only what that way adds."""

    def run(way, image, *arguments, entrypoint=(SERVER,), **options):
        if way == "mount":
            options["volumes"] = [*options.get("volumes", ()), (str(runtime_folder), "/numalaunch", "ro")]
            return run_container(image, *arguments, entrypoint=[LAUNCHER, "--", *entrypoint], **options)
        if entrypoint != (SERVER,):
            options["entrypoint"] = list(entrypoint)
        return run_container(image, *arguments, runtime="numalaunch", **options)

    yield run
    for setting in (runtime_folder / "etc").iterdir():
        setting.unlink()


def is_placed(report):
    return env_of(report).get("LLAMA_ARG_THREADS") == "1"


@both_ways
@pytest.mark.parametrize("kind", ["static_image", "musl_image"])
def test_the_server_is_placed_as_pid_1_with_its_own_signals_and_exit_code(place, way, kind, request):
    image, arguments = request.getfixturevalue(kind), ["-m", "a b", "", "--alias", "$HOME"]
    options = {**CONFINED, "cap_add": ["SYS_NICE"], "env": POLICY | {"NUMALAUNCH_CPUS": "1"}}
    container = place(way, image, *arguments, **options)
    report = container.report()
    assert (report["pid"], report["uid"], report["held_signals"]) == (1, 12345, 0)
    assert (report["affinity"], report["policy"], is_placed(report)) == ([1], "bind:0", True)
    assert (report["argv"], container.stop()) == ([SERVER, *arguments], 7)


@both_ways
def test_a_real_llama_server_answers_from_an_image_without_python(place, from_files, llama_cpp, way):
    prefix = llama_cpp.server.resolve().parents[1]
    libraries = [*prefix.glob("lib/libggml*.so"), *prefix.glob("bin/libggml*.so")]
    linked = subprocess.check_output(["ldd", llama_cpp.server, *libraries], text=True)
    system = [path for path in re.findall(r"[ \t](/\S+) \(0x", linked) if not path.startswith(str(prefix))]
    image = from_files({path: Path(path).read_bytes() for path in system} | {SERVER: llama_cpp.server.read_bytes()})
    # Only its libraries are mounted, since they are large.
    files = {Path(path).resolve(): os.path.normpath(path) for path in re.findall(rf"({prefix}\S+) \(0x", linked)}
    mounts = [(str(real), name, "ro") for real, name in files.items()] + [(str(llama_cpp.model), "/m.gguf", "ro")]
    mounts += [(str(path), str(path), "ro") for path in libraries if str(path) not in files.values()]
    env = POLICY | {"NUMALAUNCH_CPUS": "1", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    options = {"env": env, "volumes": mounts, "ports": [8080], "cap_add": ["SYS_NICE"]}
    container = place(way, image, "-m", "/m.gguf", "--host", "0.0.0.0", "--port", "8080", "-c", "256", **options)
    container.wait_until(lambda: "listening on" in container.stderr())

    started, request = container.testcontainer, {"prompt": "The capital of France is", "n_predict": 6, "temperature": 0}
    with requests.Session() as session:
        session.trust_env = False
        url = f"http://{started.get_container_host_ip()}:{started.get_exposed_port(8080)}"
        container.wait_until(lambda: session.get(f"{url}/health", timeout=60).ok)
        assert "Paris" in session.post(f"{url}/completion", json=request, timeout=300).json()["content"]
    assert "n_threads = 1 " in container.stderr()
    process = Path("/proc", str(container.raw.attrs["State"]["Pid"]))
    assert (process / "cmdline").read_text().startswith(f"{SERVER}\0")
    assert all(os.sched_getaffinity(int(task.name)) == {1} for task in (process / "task").iterdir())
    assert {line.split()[1] for line in (process / "numa_maps").read_text().splitlines()} == {"bind:0"}
    assert container.stop() == 0


@both_ways
def test_the_images_libraries_and_variables_reach_only_the_server(
    place, run_container, from_files, static_program, way, tmp_path
):
    (tmp_path / "exits.c").write_text("__attribute__((constructor)) void quit(void) { _exit(9); }")
    exits = compiled(tmp_path, "gcc", "-shared", "-fPIC", source=tmp_path / "exits.c")
    files = {f"/lib/{name}": exits for name in ("exits.so", "libc.so.6", "libz.so.1", "libnuma.so.1", "libffi.so.8")}
    files |= {f"/app/{name}.py": b"raise SystemExit(9)" for name in ("os", "sitecustomize", "numalaunch", "yaml")}
    files |= {"/etc/ld.so.preload": b"/lib/exits.so\n", "/settings": b"mem-policy: bind\nmem-nodes: 0\n"}
    image = from_files(files | {SERVER: static_program, "/pyvenv.cfg": b"home = /app\n"}, "WORKDIR /app")
    env = dict.fromkeys(("LD_PRELOAD", "LD_AUDIT"), "/lib/exits.so") | {"LD_LIBRARY_PATH": "/lib", "LANG": "xx_XX.none"}
    env |= dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "PYTHONEXECUTABLE", "PYTHONMALLOC", "PYTHONIOENCODING"), "/app")
    env |= {"~odd.name": "é=\n", "EMPTY": "", "NUMALAUNCH_SETTINGS": "/settings"}
    options = {"env": env, "hostname": "same", "cpuset_cpus": "1", "cap_add": ["SYS_NICE"]}
    plain, container = run_container(image, **options).report(), place(way, image, **options)
    report = container.report()
    planned = json.loads(container.exec(LAUNCHER, "plan", "--json", "--", SERVER)[1])["env"]
    assert env_of(report) == env_of(plain) | planned
    assert report["policy"] == "bind:0"


def test_check_repin_and_the_watcher_work_in_an_empty_image(place, static_image):
    def check(container):
        return container.exec(LAUNCHER, "check", "--only=cpuset-changed", "--interval=0.1")[0]

    alone = place("runtime", static_image, cpuset_cpus="0-1", **CONFINED)
    watched = place("runtime", static_image, cpuset_cpus="0-1", env={"NUMALAUNCH_WATCH": "repin"}, **CONFINED)
    for container in (alone, watched):
        container.report()
        assert check(container) == 0
        container.raw.update(cpuset_cpus="1")
    assert (check(alone), alone.exec(LAUNCHER, "repin")[0], check(alone)) == (1, 0, 0)
    watched.wait_until(lambda: check(watched) == 0)
    assert "numalaunch: watcher: " in watched.stderr() and "Traceback" not in watched.stderr()
    assert watched.stop() == 7


@both_ways
@pytest.mark.parametrize("start", ["vllm", "/usr/local/bin/vllm"], ids=["shim", "sitecustomize"])
def test_the_hooks_hand_a_scripts_engine_over_with_nothing_writable(place, engine_image, way, start):
    entrypoint = ["sh", "-c", f'eval "exec {start} serve m -tp $((1 + 1))"']
    report = place(way, engine_image, entrypoint=entrypoint, cpuset_cpus="0-1", ipc_mode="none", **CONFINED).report()
    assert (report["pid"], report["env"]["VLLM_CPU_OMP_THREADS_BIND"]) == (1, "0|1")
    assert "numalaunch" not in str(report["env"]).lower()


def test_a_shim_hands_a_compiled_engine_over_and_nothing_is_written(place, from_files, static_program):
    shell = need_program("busybox", "apt-get install busybox-static").read_bytes()
    image = from_files({"/bin/sh": shell, "/bin/llama-server": static_program, "/tmp/kept": b""})
    container = place("runtime", image, entrypoint=["sh", "-c", 'eval "exec llama-server"'], cpuset_cpus="1")
    assert (container.report()["pid"], "numalaunch: llamacpp rank 0" in container.stderr()) == (1, True)
    assert [change["Path"] for change in container.raw.diff()] == ["/numalaunch"]


@both_ways
def test_a_stop_while_the_launcher_starts_is_not_lost(place, static_image, way, tmp_path):
    os.mkfifo(tmp_path / "settings")
    options = {"env": {"NUMALAUNCH_SETTINGS": "/held/settings"}, "volumes": [(str(tmp_path), "/held", "ro")]}
    container = place(way, static_image, **options)
    with open(tmp_path / "settings", "w"):  # it returns once the launcher has opened the other end
        assert (container.stop(), container.stdout()) == (143, "")


def test_one_copy_from_the_installer_is_enough(run_container, build_image, static_image, installer_image):
    shipped = (ROOT / "docker" / "Dockerfile.llamacpp").read_text()
    (lines,) = re.findall(r"```dockerfile\n(COPY --from.*?)```", (ROOT / "docs" / "containers.md").read_text(), re.S)
    guide = f"FROM {static_image}\n" + lines.replace(f"numalaunch-installer:{__version__}", installer_image)
    for dockerfile in (guide, shipped):
        image = build_image(dockerfile, BASE_IMAGE=static_image, INSTALLER_IMAGE=installer_image)
        container = run_container(image, "-m", "m.gguf", cpuset_cpus="1", **CONFINED)
        report = container.report()
        assert (report["argv"], report["pid"], is_placed(report)) == ([SERVER, "-m", "m.gguf"], 1, True)
    assert container.exec("numalaunch", "--version") == (0, f"numalaunch {__version__}\n")


def test_init_stays_pid_1_and_exec_is_left_alone(place, engine_image):
    container = place("runtime", engine_image, "m", init=True, env={"NUMALAUNCH_CPUS": "1"})
    report = container.report()
    assert (report["pid"] > 1, report["affinity"], report["blocked"]) == (True, [1], [])
    assert container.exec("cat", "/proc/1/cmdline")[1].startswith("/sbin/docker-init\0")
    assert container.exec("sh", "-c", "echo run $OMP_NUM_THREADS; nproc") == (0, f"run\n{os.cpu_count()}\n")
    assert container.stop() == 7


def test_a_restarted_container_is_placed_in_the_same_way(place, static_image):
    container = place("runtime", static_image, cpuset_cpus="1")
    first = container.report()
    container.raw.restart()
    container.wait_until(lambda: container.stdout().count("}\n") == 2)
    assert is_placed(first) and json.loads(container.stdout().splitlines()[1]) == first
    assert container.exec(LAUNCHER, "--version")[0] == 0


@pytest.mark.parametrize("how", ["zipapp", "copied", "mounted"])
def test_an_image_that_has_the_launcher_is_placed_once(
    place, image, extend, engine_image, installer_image, runtime_folder, how
):
    options = {"env": {"NUMALAUNCH_REPLICA": "1/2"}, "cpuset_cpus": "0-1"}
    if how != "zipapp":
        image, options["entrypoint"] = engine_image, [LAUNCHER, "--", "vllm", "serve"]
    if how == "copied":
        image = extend(engine_image, f"COPY --from={installer_image} /numalaunch /numalaunch")
    if how == "mounted":
        options["volumes"] = [(str(runtime_folder), "/numalaunch", "ro")]
    container = place("runtime", image, "m", **options)
    report = container.report()
    assert (report["pid"], report["affinity"], container.stderr().count("rank 0")) == (1, [1], 1)


def test_an_images_own_file_at_that_path_is_not_hidden(place, from_files, static_program):
    image = from_files({"/numalaunch": static_program})
    report = place("runtime", image, entrypoint=["/numalaunch"], env={"NUMALAUNCH_CPUS": "1"}).report()
    assert (report["argv"], report["affinity"]) == (["/numalaunch"], [1])


@pytest.mark.parametrize(
    ("options", "reason", "is_created"),
    [
        ({"env": {"NUMALAUNCH_RESERVE": "many"}}, "NUMALAUNCH_RESERVE", True),
        ({"security_opt": [f"seccomp={json.dumps(STOPS_THE_LOADER)}"]}, "does not run", True),
        ({"mem_limit": "16m"}, "memory limit", False),
    ],
    ids=["no plan", "no launcher", "no wrapping"],
)
def test_a_failure_is_a_warning_unless_strict(place, run_container, static_image, options, reason, is_created):
    options = {"env": {}, "hostname": "same", **options}
    container = place("runtime", static_image, **options)
    assert container.report() == run_container(static_image, **options).report()
    assert re.search(f"warning: .*{reason}.*not-planned", container.stderr())

    options["env"] = options["env"] | {"NUMALAUNCH_STRICT": "1"}
    if is_created:
        strict = place("runtime", static_image, **options)
        assert (strict.exit_code(), strict.stdout(), reason in strict.stderr()) == (125, "", True)
    else:
        with pytest.raises(APIError, match=reason):
            place("runtime", static_image, **options)


def test_a_container_that_opts_out_is_left_alone(place, run_container, static_image):
    options = {"env": {"NUMALAUNCH_DISABLE": "true", "NUMALAUNCH_STRICT": "1"}, "hostname": "same"}
    container = place("runtime", static_image, **options)
    assert container.report() == run_container(static_image, **options).report()
    assert (container.stderr(), container.raw.diff()) == ("", None)


@pytest.mark.parametrize("program", ["/other", "/script", "/text"])
def test_a_program_that_this_machine_cannot_run_fails_as_without_the_runtime(
    place, run_container, from_files, static_program, program
):
    for_no_machine = static_program[:18] + b"\xfe\xfe" + static_program[20:]
    image = from_files({"/other": for_no_machine, "/script": b"#!/other\n", "/text": b"x", "/bin/sh": static_program})
    plain, container = run_container(image, entrypoint=[program]), place("runtime", image, entrypoint=[program])
    assert (container.exit_code(), container.stderr().lower()) == (plain.exit_code(), plain.stderr())


@pytest.mark.parametrize(("program", "status"), [("absent", 127), ("/absent", 127), ("/app", 126)])
def test_a_missing_program_gives_dockers_exit_code(place, static_image, program, status):
    container = place("runtime", static_image, entrypoint=[program])
    assert (container.exit_code(), container.stderr().startswith(f"exec {program}: ")) == (status, True)


def test_the_operator_can_allow_a_memory_policy_without_a_capability(place, runtime_folder, static_image):
    before = place("runtime", static_image, env=POLICY, **CONFINED)
    (runtime_folder / "etc" / "allow-mempolicy").touch()
    after = place("runtime", static_image, env=POLICY, **CONFINED)
    assert (before.report()["policy"], after.report()["policy"]) == ("default", "bind:0")
    after.raw.reload()
    assert "Seccomp:\t2" in Path(f"/proc/{after.raw.attrs['State']['Pid']}/status").read_text()


def test_the_engine_shows_why_the_named_runtime_is_missing(place, runtime_folder, static_image):
    (runtime_folder / "etc" / "runtime").symlink_to("/absent")
    with pytest.raises(APIError, match="etc/runtime"):
        place("runtime", static_image)
