"""The servers that need only a count. None of them runs here: the values follow their source."""

import pytest

from numalaunch.deploy.address import listening_on, port_of
from numalaunch.engines.counted import SERVERS, Counted
from numalaunch.engines.registry import engine_named
from support.launcher import install_stand_in, observe
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES
from support.planning import plan, resolved

TRITON = "tritonserver --model-repository /m"


@pytest.mark.parametrize("server", SERVERS)
def test_a_row_names_only_known_facts(server):
    assert [fact for fact in vars(server) if not hasattr(Counted, fact)] == []


@pytest.mark.parametrize(
    ("command", "engine", "variables"),
    [
        ("local-ai run", "localai", ["LOCALAI_THREADS"]),
        ("text-embeddings-router --model-id m", "tei", ["RAYON_NUM_THREADS", "TOKENIZATION_WORKERS"]),
        (f"/opt/tritonserver/bin/{TRITON}", "triton", ["OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"]),
        ("tensorflow_model_server --port=8500", "tfserving", ["TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]),
        ("/ovms/bin/ovms --model_path /m", "ovms", ["OMP_NUM_THREADS"]),
    ],
)
def test_each_gets_the_quota_in_its_own_variables(command, engine, variables):
    got = plan(SMT_VM.but(quota=4), command)
    assert (got["engine"], got.each("threads"), {got["env"][name] for name in variables}) == (engine, "4", {"4"})
    assert (got["command_changed"], got["affinity"]) == (False, "0-15")


@pytest.mark.parametrize(
    ("command", "env", "variable", "threads"),
    [
        ("text-embeddings-router", {"RAYON_NUM_THREADS": "8"}, "RAYON_NUM_THREADS", "8"),
        ("text-embeddings-router", {"RAYON_NUM_THREADS": "80"}, "RAYON_NUM_THREADS", "32"),
        ("local-ai run", {"THREADS": "6"}, "LOCALAI_THREADS", "6"),
        ("local-ai run -t 6", {}, "LOCALAI_THREADS", "6"),
        ("tensorflow_model_server --tensorflow_intra_op_parallelism=6", {}, "TF_NUM_INTRAOP_THREADS", "6"),
        ("tensorflow_model_server --tensorflow_intra_op_parallelism=0", {}, "TF_NUM_INTRAOP_THREADS", "32"),
    ],
)
def test_the_plan_shows_the_count_that_will_hold_and_other_pools_keep_the_share(command, env, variable, threads):
    got = plan(TWO_NODES, command, env)
    assert (got.each("threads"), got["env"][variable], got["env"]["MKL_NUM_THREADS"]) == (threads, threads, "32")
    assert (got["affinity"], got.warnings) == ("0-31", [])


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ("local-ai models list", "generic"),
        ("local-ai chat", "generic"),
        ("ovms --source_model m --pull", "generic"),
        ("ovms --list_models=true", "generic"),
        ("local-ai", "localai"),
        ("local-ai phi-2", "localai"),
        ("local-ai --models-path models", "localai"),
    ],
)
def test_only_a_command_that_computes_is_the_server(command, engine):
    assert plan(LAPTOP, command)["engine"] == engine


def test_a_flag_that_does_not_fit_is_a_warning():
    assert "set --threads to 4" in plan(LAPTOP.but(quota=4), "local-ai run --threads=8").note("too-many-threads")


@pytest.mark.parametrize(
    ("shape", "line", "level"),
    [
        (TWO_NODES.but(cpuset="0-3"), TRITON, "warning"),
        (LAPTOP.but(cpuset="0-3"), TRITON, "warning"),
        (LAPTOP.but(quota=4), f"{TRITON} --http-thread-count=2", "warning"),
        (GPU_HOST.but(quota=4), TRITON, "info"),
        (SMT_VM, TRITON, None),
        (LAPTOP.but(quota=4), f"{TRITON} --backend-config=onnxruntime,intra_op_thread_count=4", None),
        (LAPTOP, "--num-cpus 4 ovms", "warning"),
        (LAPTOP, "--num-cpus 4 --pin always ovms", None),
        (LAPTOP.but(quota=4), "ovms", "warning"),
        (LAPTOP.but(quota=4).with_files({"/.dockerenv": ""}), "ovms", None),
        (LAPTOP.but(quota=4).with_files({"/run/.containerenv": ""}), "ovms", None),
        (LAPTOP.but(quota=4).with_files({"/proc/self/cgroup": "0::/kubepods/pod1/one"}), "ovms", None),
        (LAPTOP.but(cpuset="0-3"), "ovms", None),
        (LAPTOP, "--num-cpus 4 local-ai", None),
    ],
)
def test_a_pool_that_no_variable_reaches_is_named_with_its_flags(shape, line, level):
    notes = [note for note in plan(shape, line)["notes"] if note["code"] == "no-thread-knob"]
    assert [note["level"] for note in notes] == ([level] if level else [])
    assert all("intra_op_thread_count=4" in note["message"] or '": "4"' in note["message"] for note in notes)


@pytest.mark.parametrize(
    ("text", "engine", "count"),
    [
        ('exec ./local-ai "$@"', "localai", "8"),
        ('exec "$HOME/local-ai" run', "localai", "8"),
        ("export THREADS=2; exec /usr/bin/local-ai run", "localai", None),
        ("ls /build/local-ai ; exec ./server", "generic", None),
    ],
)
def test_a_script_that_becomes_one_by_its_path_gets_its_count(tmp_path, text, engine, count):
    (tmp_path / "entrypoint.sh").write_text(f"{text}\n")
    got = plan(LAPTOP, f"bash {tmp_path}/entrypoint.sh")
    assert (got["engine"], got["env"].get("LOCALAI_THREADS")) == (engine, count)


@pytest.mark.parametrize("name", [".env", "localai.env", "home/localai.env", "home/.config/localai.env"])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("LOCALAI_THREADS=2\n", None),
        ("DEBUG=true\r\nexport THREADS = '2'\r\n", None),
        ("# LOCALAI_THREADS=2\nDEBUG=true\n", "8"),
    ],
)
def test_a_count_in_an_env_file_that_localai_finds_by_itself_stands(tmp_path, monkeypatch, name, text, count):
    (tmp_path / "home/.config").mkdir(parents=True)
    (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert plan(LAPTOP, "local-ai run", {"HOME": f"{tmp_path}/home"})["env"].get("LOCALAI_THREADS") == count


def test_a_script_that_starts_one_by_its_name_hands_over(tmp_path):
    env = install_stand_in(tmp_path, "local-ai")
    seen = observe("--num-cpus=1", command=["sh", "-c", "true; local-ai run"], env=env)
    assert (seen.env["LOCALAI_THREADS"], "localai rank 0: LOCALAI_THREADS=1 " in seen.log) == ("1", True)


@pytest.mark.parametrize(
    ("command", "port"),
    [
        ("local-ai run --address :81", 81),
        ("env PORT=80 text-embeddings-router", 80),
        ("tritonserver --grpc-port 9", 8000),
        ("ovms --port 9000 --rest_port 81", 81),
        ("tensorflow_model_server --port=8500 --rest_api_port=81", 81),
    ],
)
def test_its_http_port(command, port):
    assert port_of(resolved(LAPTOP, command).job.engine) == port


def test_no_port_is_added_where_the_other_ports_would_collide():
    assert listening_on(resolved(LAPTOP, TRITON).job.engine, "127.0.0.1", 81, set_port=True) == ([], {})


@pytest.mark.parametrize(
    ("engine", "setting"),
    [
        ("generic", "OMP_NUM_THREADS=3"),
        ("localai", "LOCALAI_THREADS=3"),
        ("whispercpp", "-t 3"),
        ("ovms", """--plugin_config '{"INFERENCE_NUM_THREADS": "3"}'"""),
        ("ray", ""),
    ],
)
def test_an_engine_says_what_sets_its_count(engine, setting):
    assert engine_named(engine).thread_setting(3) == setting


@pytest.mark.parametrize("flag", ["--config_path {}", "--config_path={}"])
def test_beside_a_config_file_ovms_is_not_told_to_add_a_flag_that_it_refuses(tmp_path, flag):
    config = tmp_path / "config.json"
    config.write_text('{"model_config_list": []}')
    message = plan(LAPTOP.but(quota=4), f"ovms {flag.format(config)}").note("no-thread-knob")
    assert "--plugin_config" not in message
    assert '"plugin_config": {"INFERENCE_NUM_THREADS": "4"} to each model' in message

    config.write_text('{"plugin_config": {"INFERENCE_NUM_THREADS": "4"}}')
    assert plan(LAPTOP.but(quota=4), f"ovms {flag.format(config)}").warnings == []


@pytest.mark.parametrize(
    ("cpus", "env", "workers"), [("0-127", {}, "64"), ("0-7", {}, "8"), ("0-127", {"TOKENIZATION_WORKERS": "96"}, "96")]
)
def test_tei_keeps_its_own_cap_on_tokenizers(cpus, env, workers):
    got = plan(LAPTOP.but(nodes={0: cpus}), "text-embeddings-router --model-id m", env)
    assert got["env"]["TOKENIZATION_WORKERS"] == workers


def test_a_new_server_may_have_several_programs_and_flags_of_its_own(tmp_path, monkeypatch):
    class Example(Counted):
        name = "example"
        programs = ("example-server", "example")
        spellings = {"model": "-m"}

    monkeypatch.setattr("numalaunch.engines.registry.SERVERS", (Example,))
    (tmp_path / "start.sh").write_text("exec /opt/example -m one\n")
    assert plan(LAPTOP, f"sh {tmp_path}/start.sh")["engine"] == "example"
    assert plan(LAPTOP, "./app")["engine"] == "generic"
    assert Example.spellings["model"] == "-m"
