"""What `numalaunch compose` writes, for made-up machines. tests/containers/test_compose.py runs it."""

import itertools
import os
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from numalaunch.config.arguments import parse_run
from numalaunch.deploy.compose import ComposeRequest, compose_stack
from numalaunch.model.errors import LaunchError
from numalaunch.model.options import Given
from numalaunch.resolve.resolution import resolve
from numalaunch.resolve.subject import read_subject
from support import machines
from support.lab import ROOT, clean_env
from support.launcher import cpu_ids, run
from support.replicas import AWKWARD_WORDS, SERVER, listens
from support.servers import free_port, serve

VLLM = ["vllm", "serve", "m"]
SGLANG = ["sglang", "serve", "--mem-fraction-static", "0.2"]
DEFAULTS = ([], "127.0.0.1:8000", None, None, "an/image", "planned", [], None, "4g", "nginx")
SHAPES = {name: shape for name, shape in vars(machines).items() if isinstance(shape, machines.Shape)}
SHAPES["FEW_FAST"] = machines.Shape({0: "0-15"}, slow="3-15")
SHAPES["UNEVEN"] = machines.Shape({0: "0-11", 1: "12-17"})


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Each made-up machine is written once."""
    folders = {}

    def folder_of(shape):
        if repr(shape) not in folders:
            folders[repr(shape)] = shape.write(tmp_path_factory.mktemp("host"))
        return folders[repr(shape)]

    return folder_of


@pytest.fixture(autouse=True)
def pack_the_launcher_once(monkeypatch, zipapp):
    monkeypatch.setattr("numalaunch.deploy.compose.build_zipapp", zipapp.read_bytes)


def load_services(text):
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["services"]


@pytest.fixture
def generate(call, folder_of, tmp_path):
    def generate(*options, command=VLLM, shape=machines.TWO_NODES, replicas=2, **how):
        required = ["--replicas", replicas, "--image", "an/image:1", "--out", tmp_path / "out"]
        return call("compose", *required, "--machine", folder_of(shape), *options, "--", *command, **how)

    return generate


@pytest.fixture
def services(tmp_path):
    return lambda: load_services((tmp_path / "out/compose.yaml").read_text())


def test_each_replica_has_its_node_and_nginx_needs_none_to_start(generate, services):
    done = generate(shape=machines.TWO_SOCKETS_SMT)
    *replicas, proxy = services().values()
    assert [replica["cpuset"] for replica in replicas] == ["0-59,120-179", "60-119,180-239"]
    assert "replica-1: cpuset 60-119,180-239, memory node 1, 1 rank of 59 threads" in done.stdout
    for replica in replicas:
        assert (replica["cap_add"], replica["shm_size"], replica["command"]) == (["SYS_NICE"], "4g", VLLM)
        assert "models:/root/.cache/huggingface" in replica["volumes"] and "ports" not in replica
    assert "depends_on" not in proxy
    assert proxy["ports"] == ["127.0.0.1:8000:8080"]


@pytest.mark.parametrize(
    ("options", "command", "shape", "granted"),
    [
        ([], VLLM, machines.SMT_VM, False),
        (["--mem-policy", "bind"], VLLM, machines.SMT_VM, True),
        (["--mem-policy", "none"], VLLM, machines.TWO_NODES, False),
        (["--placement", "static"], VLLM, machines.TWO_NODES, False),
        (["--placement", "default"], VLLM, machines.TWO_NODES, False),
        (["--placement", "default"], ["numactl", "--interleave=all", *VLLM], machines.TWO_NODES, True),
    ],
)
def test_sys_nice_is_granted_only_where_a_policy_may_be_set(generate, services, options, command, shape, granted):
    generate(*options, command=command, shape=shape)
    assert services()["replica-0"].get("cap_add") == (["SYS_NICE"] if granted else None)


@pytest.mark.parametrize(
    ("image", "placement", "said"),
    [
        ("registry.example:5000/ggml-org/llama.cpp:server-b9222", "planned", True),
        ("ollama/ollama", "planned", True),
        ("ollama/ollama@sha256:abc", "static", True),
        ("huggingface/text-embeddings-inference:cpu-1.8", "planned", True),
        ("openvino/model_server:latest", "planned", True),
        ("localai/localai:latest", "planned", True),
        ("ggml-org/llama.cpp:server", "static", False),
        ("ggml-org/llama.cpp:full", "planned", False),
        ("openvino/model_server:latest-py", "planned", False),
        ("ollama/with-python:1", "planned", False),
    ],
)
def test_an_image_that_is_known_to_lack_python_is_named(generate, image, placement, said):
    done = generate("--image", image, "--placement", placement)
    assert ("--standalone DIR [no-python]" in done.stderr) == said


@pytest.mark.parametrize(("placement", "entrypoint"), [("planned", ["/numalaunch/numalaunch", "--"]), ("static", [])])
def test_the_standalone_launcher_is_mounted_and_asks_the_health(generate, services, tmp_path, placement, entrypoint):
    (folder := tmp_path / "a$b").mkdir()
    (folder / "numalaunch").touch()
    options = ["--standalone", folder, "--image", "ollama/ollama", "--placement", placement]
    assert "no-python" not in generate(*options, command=["ollama", "serve"]).stderr
    replica = services()["replica-0"]
    mount = {"type": "bind", "source": f"{tmp_path}/a$$b", "target": "/numalaunch", "read_only": True}
    assert (replica["entrypoint"], replica["volumes"][0]) == (entrypoint, mount)
    ask = ["CMD", "/numalaunch/numalaunch", "--from-hook", "health", "http://127.0.0.1:11434/api/version"]
    assert replica["healthcheck"]["test"] == ask
    assert not (tmp_path / "out/numalaunch.pyz").exists()


def test_the_launchers_health_check_passes_only_on_200_and_takes_no_proxy():
    def status(port):
        url, env = f"http://127.0.0.1:{port}/health", {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
        done = run("--from-hook", "health", url, env=env, check=False)
        assert "Traceback" not in done.stderr
        return done.returncode

    with serve(SERVER) as ready, serve([*SERVER, "--fault", "loading"], wait=False) as loading:
        loading.wait_until(lambda: listens(loading.port))
        assert [status(port) for port in (ready.port, loading.port, free_port())] == [0, 1, 1]


def planned(flags, command, shape):
    return resolve(read_subject(flags, command, {}, live=False), shape.reader()).plan


def test_the_machine_is_read_once_for_all_replicas():
    reader = machines.SUB_NUMA.reader()
    assert len(compose_stack(ComposeRequest(VLLM, {}, 8, *DEFAULTS), {}, reader).summary) == 8
    assert len(reader.read) == len(set(reader.read))


def ranks_of(plan):
    """Where a cpuset cuts an L3 group, another of a rank's cores may be its reserve."""
    return [(rank.cpus | rank.reserved, len(rank.reserved), rank.nodes, rank.threads) for rank in plan.ranks]


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        (VLLM, {}),
        ([*VLLM, "-tp", "2"], {}),
        (VLLM, {"reserve": "0", "threads-per-core": "2", "mem-policy": "preferred"}),
        (["llama-server"], {}),
        (["./serve"], {"engine": "openmp", "cpus": "0-6"}),
    ],
)
def test_the_launcher_in_a_cpuset_plans_that_replicas_share_of_the_host(name, command, options):
    shape, flags = SHAPES[name], {option: Given(text, "test") for option, text in options.items()}
    for count in (1, 2, 3, 4):
        of_host = {**flags, "device": Given("cpu", "test")}
        try:
            shares = [
                planned({**of_host, "replica": Given(f"{index}/{count}", "test")}, command, shape)
                for index in range(count)
            ]
        except LaunchError:
            continue
        if not shares[0].pinned:
            continue
        files = compose_stack(ComposeRequest(command, flags, count, *DEFAULTS), {}, shape.reader()).files
        replicas = list(load_services(files["compose.yaml"]).values())[:-1]
        for first, second in itertools.combinations(replicas, 2):
            assert set(cpu_ids(first["cpuset"])).isdisjoint(cpu_ids(second["cpuset"]))
        for replica, share in zip(replicas, shares, strict=True):
            container = shape.but(cpuset=replica["cpuset"], gpus=())
            inner_flags, words = parse_run([*replica["entrypoint"][3:], *replica["command"]])
            inner = planned(inner_flags, words, container)
            assert (ranks_of(inner), inner.memory) == (ranks_of(share), share.memory)


def test_options_from_every_source_are_passed_on_but_those_that_the_cpuset_stands_for(generate, services, tmp_path):
    (tmp_path / "settings.yaml").write_text("mem-policy: preferred\n")
    env = {"NUMALAUNCH_RESERVE": "2", "NUMALAUNCH_REPLICA": "3/4", "VLLM_CPU_OMP_THREADS_BIND": "0"}
    generate("--settings", tmp_path / "settings.yaml", "--cpus", "0-7,16-23", env=env)
    replica = services()["replica-1"]
    assert replica["entrypoint"][3:] == ["--reserve=2", "--mem-policy=preferred", "--"]
    assert (replica["cpuset"], "VLLM_CPU_OMP_THREADS_BIND" in replica["environment"]) == ("16-23", False)


@pytest.mark.parametrize(
    ("options", "shape", "replicas", "cpusets"),
    [
        ([], machines.TWO_NODES.but(quota=4), 2, ["0-15", "16-31"]),
        (["--num-cpus", 8], machines.TWO_NODES, 2, ["0-3", "16-19"]),
        (["--num-cpus", 3], machines.SMT_VM, 1, ["0-5"]),
    ],
)
def test_a_budget_limits_the_cpusets_and_the_generators_quota_does_not(
    generate, services, options, shape, replicas, cpusets
):
    generate(*options, shape=shape, replicas=replicas)
    assert [service["cpuset"] for service in list(services().values())[:-1]] == cpusets


def test_gpus_are_granted_in_order_with_the_cores_beside_them(generate, services):
    generate("--device", "cuda", command=[*VLLM, "-tp", "2"], shape=machines.TWO_NODES.but(gpus=(1, 1, 0, 0)))
    found = [
        (service["cpuset"], service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"])
        for service in list(services().values())[:-1]
    ]
    assert found == [("16-31", ["0", "1"]), ("0-15", ["2", "3"])]


@pytest.mark.parametrize(
    ("options", "replicas", "size"), [([], 2, None), ([], 4, "16"), (["--env", "VLLM_CPU_KVCACHE_SPACE=3"], 4, "3")]
)
def test_vllm_replicas_that_share_a_node_get_a_cache_size_that_fits(generate, services, options, replicas, size):
    done = generate(*options, replicas=replicas)
    assert services()["replica-0"]["environment"].get("VLLM_CPU_KVCACHE_SPACE") == size
    assert ("VLLM_CPU_KVCACHE_SPACE=16" in done.stderr, "does-not-fit" in done.stderr) == (size == "16", False)


def test_the_static_placement_writes_the_plan_as_variables_and_needs_no_python(generate, services, tmp_path):
    generate("--placement", "static", command=["/app/llama-server", "-m", "m.gguf"])
    replica = services()["replica-1"]
    assert (replica["cpuset"], replica["entrypoint"]) == ("16-31", [])
    assert (replica["environment"]["LLAMA_ARG_THREADS"], replica["environment"]["LLAMA_ARG_HOST"]) == ("16", "0.0.0.0")
    assert not (tmp_path / "out/numalaunch.pyz").exists()


@pytest.mark.parametrize(("placement", "said"), [("static", True), ("planned", False)])
def test_an_allocator_that_needs_the_launcher_is_not_dropped_in_silence(generate, placement, said):
    done = generate("--placement", placement, "--allocator", "tcmalloc", command=["/app/llama-server", "-m", "m.gguf"])
    assert ("[allocator-unchanged]" in done.stderr) == said


def test_weights_in_a_volume_count_for_the_number_of_replicas_and_are_copied_to_each_node(generate, services, tmp_path):
    (tmp_path / "models").mkdir()
    with open(tmp_path / "models/m.gguf", "wb") as model:
        model.truncate(12 << 30)
    shape = machines.SUB_NUMA.but(gib=dict.fromkeys(range(4), 10))
    how = {"command": ["llama-server", "-m", "/weights/m.gguf"], "replicas": "auto"}
    generate("--volume", f"{tmp_path}/models:/weights:ro", shape=shape, **how)
    assert list(services()) == ["replica-0", "replica-1", "nginx"]
    generate("--force", "--volume", f"{tmp_path}/models:/weights:ro", **how)
    assert services()["replica-1"]["environment"]["LLAMA_ARG_NO_MMAP"] == "1"


def test_sglang_replicas_on_one_node_are_told_their_part_of_its_memory(generate, services):
    generate(command=["sglang", "serve", "--device", "cpu"], replicas=4)
    flag, fraction = services()["replica-0"]["command"][-2:]
    assert flag == "--mem-fraction-static" and 0 < float(fraction) < 0.5


@pytest.mark.parametrize(("replicas", "said"), [(1, False), (2, True)])
def test_replicas_that_read_their_own_weights_say_so(tmp_path, monkeypatch, replicas, said):
    monkeypatch.setattr("numalaunch.deploy.compose.build_zipapp", bytes)
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + bytes(100))
    request = ComposeRequest(("llama-server", "-m", "/models/m.gguf"), {}, replicas, *DEFAULTS)
    generated = compose_stack(replace(request, volume=[f"{tmp_path}:/models"]), {}, machines.TWO_NODES.reader())
    assert ("own-weights" in [note.code for note in generated.notes]) == said


def test_a_forecast_is_called_one_and_gives_no_static_bind_list(generate, services):
    command = ["sh", "-c", ". ./settings.sh; vllm serve m -tp 2"]
    assert "[forecast]" in generate(command=command).stderr
    assert "[no-bind-list]" in generate("--force", "--placement", "static", command=command).stderr
    replica = services()["replica-1"]
    assert (replica["cpuset"], replica["environment"]["VLLM_CPU_OMP_THREADS_BIND"]) == ("16-31", "nobind")
    generate("--force", "--placement", "static", command=[*command[:2], "cd /srv; vllm serve m"], replicas=16)
    assert services()["replica-1"]["environment"]["VLLM_CPU_OMP_THREADS_BIND"] == "nobind"
    generate("--force", "--placement", "static", "--ranks", 2, command=command)
    assert services()["replica-1"]["environment"]["VLLM_CPU_OMP_THREADS_BIND"].count("|") == 1


@pytest.mark.parametrize(
    ("options", "command", "port", "written"),
    [
        ([], [*VLLM, "--port=9001"], 9001, None),
        ([], ["sh", "-c", "exec vllm serve m --port 9002"], 9002, None),
        ([], ["llama-server"], 8080, None),
        (["--env", "OLLAMA_HOST=http://0.0.0.0:9005"], ["ollama", "serve"], 9005, None),
        ([], ["gunicorn", "-b", ":9004", "app:app"], 9004, None),
        ([], ["gunicorn", "app:app"], 8000, ["gunicorn", "app:app", "--bind", "0.0.0.0:8000"]),
        (["--server-port", 9003], [*VLLM, "--port", "{port}", "{replica}"], 9003, [*VLLM, "--port", "9003", "1"]),
        ([], SGLANG, 30000, [*SGLANG, "--host", "0.0.0.0"]),
    ],
)
def test_nginx_and_the_health_check_find_the_server(generate, services, tmp_path, options, command, port, written):
    generate(*options, command=command)
    replica = services()["replica-1"]
    assert (replica["command"], replica["healthcheck"]["test"][-2]) == (written or command, str(port))
    assert f"server replica-1:{port} " in (tmp_path / "out/nginx.conf").read_text()


@pytest.mark.parametrize(
    ("given", "published"), [("9000", "127.0.0.1:9000"), ("0.0.0.0:80", "0.0.0.0:80"), ("[::1]:81", "[::1]:81")]
)
def test_the_port_is_on_loopback_unless_asked(generate, services, given, published):
    generate("--publish", given)
    assert services()["nginx"]["ports"] == [f"{published}:8080"]


def test_every_dollar_is_escaped(generate, services):
    generate("--env", "A=$B", "--cache", "/c$d", "--volume", "/m$n:/m:ro", command=[*VLLM, *AWKWARD_WORDS])
    replica = services()["replica-0"]
    assert replica["command"][3:] == [word.replace("$", "$$") for word in AWKWARD_WORDS]
    assert replica["environment"]["A"] == "$$B"
    assert replica["volumes"][1:] == ["/c$$d:/root/.cache/huggingface", "/m$$n:/m:ro"]


def test_a_variable_passed_by_name_is_not_stored_and_only_the_files_that_containers_read_are_public(generate, tmp_path):
    path = tmp_path / "out/compose.yaml"
    done = generate("--env", "VLLM_API_KEY", env={"VLLM_API_KEY": "hush-1", "HF_TOKEN": "hush-2"})
    assert ("hush" in path.read_text(), "stored-secret" in done.stderr) == (False, False)
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()}
    assert modes == {"compose.yaml": 0o600, "nginx.conf": 0o644, "numalaunch.pyz": 0o644, "start-nginx.sh": 0o644}
    done = generate("--force", command=[*VLLM, "--api-key", "hush-3"])
    assert "stored-secret" in done.stderr and "hush" not in done.stdout + done.stderr


def test_one_existing_file_stops_all_writing_until_force(generate, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/nginx.conf").write_text("mine")
    done = generate(check=False)
    assert (done.returncode, "nginx.conf" in done.stderr, "--force" in done.stderr) == (125, True, True)
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"nginx.conf": "mine"}
    generate("--force")
    assert sorted(os.listdir(tmp_path / "out")) == ["compose.yaml", "nginx.conf", "numalaunch.pyz", "start-nginx.sh"]


@pytest.mark.parametrize(
    ("options", "command", "words"),
    [
        ([], [], "no command was given"),
        ([], ["--model", "m"], "whole command"),
        (["--replicas", 33], VLLM, "cannot have a core each"),
        (["--replicas", 33], ["./serve"], "run fewer replicas"),
        (["--replicas", "two"], VLLM, "'two' from --replicas"),
        (["--image", "a b"], VLLM, "'a b' from --image"),
        (["--publish", "everyone:80"], VLLM, "from --publish"),
        (["--publish", "[fe80::1%eth0]:80"], VLLM, "without a %scope"),
        (["--standalone", "/no/such"], VLLM, "build-standalone"),
        (["--shm-size", "big"], VLLM, "from --shm-size"),
        (["--volume", "/models"], VLLM, "SOURCE:TARGET"),
        (["--env", "A B=1"], VLLM, "from --env"),
        (["--env", "NUMALAUNCH_CPUS=1"], VLLM, "give it as an option"),
        (["--env", "VLLM_CPU_OMP_THREADS_BIND=0-3"], VLLM, "would share CPUs 0-3"),
        (["--pin", "never"], VLLM, "--placement default"),
        (["--device", "cuda"], VLLM, "finds no device"),
        (["--strict", "--replicas", 1], VLLM, "idle-cores"),
        ([], [*VLLM, "--host", "localhost"], "hides a replica from nginx"),
        ([], [*VLLM, "--port", "$PORT"], "--server-port"),
        ([], [*VLLM, os.fsdecode(b"\xff")], "not UTF-8"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(generate, tmp_path, options, command, words):
    done = generate(*options, command=command, check=False)
    assert (done.returncode, words in done.stderr) == (125, True), done.stderr
    assert not (tmp_path / "out").exists()


def test_without_the_bench_extra_compose_works_and_bench_says_what_to_install(tmp_path):
    hide = "import sys; sys.modules.update(aiohttp=None, jinja2=None, rich=None)"
    bare = [sys.executable, "-I", "-c", f"{hide}; from numalaunch.__main__ import main; sys.exit(main())"]
    options = ["--replicas", "1", "--image", "i", "--out", tmp_path]
    subprocess.run([*bare, "compose", *options, "--", *VLLM], check=True, env=clean_env(), capture_output=True)
    done = subprocess.run([*bare, "bench", "--replicas", "1", "--", "true", "{port}"], capture_output=True, text=True)
    assert (done.returncode, "bench extra" in done.stderr) == (125, True)


def test_the_example_is_what_the_command_generates(tmp_path):
    env = clean_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    subprocess.run([ROOT / "compose/generate", tmp_path], check=True, env=env, capture_output=True)

    def texts(folder):
        paths = [path for form in ("planned", "default") for path in (folder / form).iterdir() if path.suffix != ".pyz"]
        return {str(path.relative_to(folder)): path.read_text() for path in paths}

    assert len(texts(tmp_path)) == 6
    assert texts(ROOT / "compose") == texts(tmp_path), "run compose/generate"


@pytest.mark.parametrize(("options", "port"), [([], "3000"), (["--env", "PORT=80"], "80")])
def test_a_port_that_the_image_sets_does_not_hide_the_server(generate, services, options, port):
    generate(*options, command=["text-embeddings-router"])
    replica = services()["replica-1"]
    assert (replica["environment"]["PORT"], replica["healthcheck"]["test"][-2]) == (port, port)
