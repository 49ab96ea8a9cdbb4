"""The Dockerfiles under docker/, built and run on a real engine."""

import json
import re

import pytest
from docker.errors import DockerException

from support.lab import ROOT

BIND = "VLLM_CPU_OMP_THREADS_BIND"
POLICY = {"NUMALAUNCH_MEM_POLICY": "bind"}


def test_a_cpuset_becomes_the_bind_list_and_the_server_is_pid_1(run_container, image):
    report = run_container(image, "m", cpuset_cpus="1").report()
    assert (report["env"][BIND], report["affinity"], report["pid"]) == ("1", [1], 1)


def test_a_quota_gives_one_unpinned_thread(run_container, image, engine_image):
    plain = run_container(engine_image, "m", nano_cpus=10**9).report()
    report = run_container(image, "m", nano_cpus=10**9).report()
    assert (report["env"][BIND], report["env"]["OMP_NUM_THREADS"]) == ("nobind", "1")
    assert report["affinity"] == plain["affinity"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["m", "--port", "8000"],
        ["--model", "m", "--dtype=float32"],
        ["--help"],
        ["plan", "--strict", "--quiet", "--", "--chat-template", "{{ '$HOME' }} `a b`", ""],
        [],
    ],
)
def test_the_base_images_arguments_keep_working(run_container, image, arguments):
    assert run_container(image, *arguments).report()["argv"] == ["serve", *arguments]


def test_only_the_plan_is_added_to_the_environment(run_container, image, engine_image):
    options = {"cpuset_cpus": "1", "hostname": "same"}
    plain = run_container(engine_image, "m", **options).report()
    report = run_container(image, "m", **options).report()
    planner = run_container(image, "plan", "--json", "--", "vllm", "serve", "m", entrypoint="numalaunch", **options)
    assert planner.exit_code() == 0
    assert report["env"] == plain["env"] | json.loads(planner.stdout())["env"]


def test_a_non_root_user_on_a_read_only_root(run_container, image):
    options = {"user": "12345:12345", "read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}
    container = run_container(image, "m", cpuset_cpus="1", **options)
    report = container.report()
    assert (report["uid"], report["env"][BIND]) == (12345, "1")
    status, output = container.exec("numalaunch", "check", "--json", "--interval=0.1")
    assert status == 0, output
    assert [server["pid"] for server in json.loads(output)["servers"]] == [1]


@pytest.mark.parametrize("more", [{}, {"ipc_mode": "none"}], ids=["with /dev/shm", "with nothing writable"])
def test_a_script_hands_over_as_a_non_root_user_on_a_read_only_root(run_container, image, more):
    entrypoint = ["python3", "-I", "/usr/local/bin/numalaunch", "--", "sh", "-c", "exec vllm serve m -tp $((1 + 1))"]
    options = {"user": "12345:12345", "read_only": True, "cap_drop": ["ALL"], "cpuset_cpus": "0-1", **more}
    report = run_container(image, entrypoint=entrypoint, **options).report()
    assert (report["pid"], report["env"][BIND]) == (1, "0|1")
    assert "numalaunch" not in str(report["env"]).lower() and "OMP_NUM_THREADS" not in report["env"]


def test_a_base_with_a_non_root_user_keeps_it(run_container, wrap, extend, engine_image):
    report = run_container(wrap(extend(engine_image, "USER 12345")), "m", cpuset_cpus="1").report()
    assert (report["uid"], report["env"][BIND]) == (12345, "1")


def test_with_nowhere_at_all_to_write(run_container, image):
    container = run_container(image, "m", cpuset_cpus="1", user="12345", read_only=True, ipc_mode="none")
    assert container.report()["env"][BIND] == "1"


def test_memory_is_bound_without_libnuma(run_container, wrap, extend, engine_image):
    image = wrap(extend(engine_image, "RUN rm /usr/lib/*/libnuma.so* && ldconfig"))
    container = run_container(image, "m", env=POLICY | {"NUMALAUNCH_MEM_NODES": "0"}, cap_add=["SYS_NICE"])
    assert container.report()["policies"] == ["bind:0"]
    assert container.exec("python3", "-c", "import ctypes; ctypes.CDLL('libnuma.so.1')")[0] == 1


def test_the_images_pythonpath_reaches_only_the_server(run_container, extend, image):
    names = ["numalaunch", "numalaunch_native", "launcher", "native", "yaml", "click", "psutil", "ctypes"]
    files = {f"app/{name}.py": b"raise SystemExit('imported from PYTHONPATH')" for name in names}
    files["app/settings.yaml"] = b"mem-policy: bind\nmem-nodes: 0\n"
    lines = "COPY app /app\nWORKDIR /app\nENV PYTHONPATH=/app NUMALAUNCH_SETTINGS=/app/settings.yaml"
    container = run_container(extend(image, lines, files), "m", cpuset_cpus="1", cap_add=["SYS_NICE"])
    report = container.report()
    assert (report["env"]["PYTHONPATH"], report["env"][BIND], report["policies"]) == ("/app", "1", ["bind:0"])
    # Run by its shebang, the file has no -I.
    status, output = container.exec("numalaunch", "check", "--only=cpuset-changed", "--interval=0.1")
    assert status == 0, output


def test_the_guides_two_lines_are_enough(run_container, extend, engine_image, zipapp):
    (lines,) = re.findall(
        r"```dockerfile\n(COPY numalaunch.pyz .*?)```", (ROOT / "docs" / "containers.md").read_text(), re.DOTALL
    )
    image = extend(engine_image, lines, {"numalaunch.pyz": zipapp.read_bytes()})
    container = run_container(image, "m", cpuset_cpus="1")
    assert (len(lines.splitlines()), container.report()["env"][BIND], container.stop()) == (2, "1", 7)


def test_the_sglang_image_takes_a_whole_command(run_container, wrap, engine_image):
    command = ["sglang", "serve", "--model-path", "m", "--device", "cpu"]
    image = wrap(engine_image, "Dockerfile.sglang")
    report = run_container(image, *command, cpuset_cpus="1", env={"SGLANG_USE_CPU_ENGINE": "1"}).report()
    assert (report["argv"], report["env"]["SGLANG_CPU_OMP_THREADS_BIND"], report["pid"]) == (command[1:], "1", 1)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("rm /usr/bin/python3", "has no python3"),
        ("rm /usr/lib/python3.*/lib-dynload/_ctypes.*", "has a Python without ctypes"),
        ("ln -s /bin/false /usr/local/bin/env", "has an env without --block-signal"),
    ],
)
def test_an_unfit_base_fails_the_build(wrap, extend, base_image, damage, complaint):
    unfit = extend(base_image, f"RUN {damage}")
    with pytest.raises(DockerException, match=complaint):
        wrap(unfit)
