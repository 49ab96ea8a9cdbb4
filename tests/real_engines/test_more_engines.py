"""Real SGLang, Spyre, UCM's store, Ollama and whisper.cpp: /proc must bear out every line that the launcher logs."""

import json
import math
import os
import re
import struct
import subprocess
import urllib.request
import wave
from pathlib import Path

import pytest

from support.lab import LAB, MODEL, NUMALAUNCH, clean_env, need_cpus, need_path
from support.launcher import cpu_ids, run
from support.servers import free_port, serve
from support.threads import busy_threads

pytestmark = [pytest.mark.more_engines, pytest.mark.timeout(1800)]

RANK_LINE = re.compile(
    r"(?P<engine>\w+) rank 0: (?:(?P<threads>\d+) threads? )?(?P<hold>on|within|not pinned, on) "
    r"CPUs (?P<cpus>[\d,-]*\d)"
    r"(?:, store (?P<store>\d+))?(?:, reserved (?P<reserved>\d+))?(?:, memory (?P<memory>\S+))?"
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
OFFLINE["PYTHONDONTWRITEBYTECODE"] = ""  # the engines are installed without bytecode, which is most of a start's time


def folder_of(engine):
    return need_path(LAB / "engines" / engine / "finished", "run scripts/install-engines").parent


def on_two_cpus(options):
    return [*NUMALAUNCH, "--cpus", ",".join(map(str, need_cpus(2)[:2])), *options.split(), "--"]


def logged(server):
    """The rank's line, and the code of every other line but those about whatever else runs on this machine."""
    first, *others = re.findall(r"^numalaunch: (.*)", server.log(), re.MULTILINE)
    line = RANK_LINE.fullmatch(first)
    assert line, first
    others = [other for other in others if not other.endswith("[replicas-overlap]")]
    return line, [re.fullmatch(r"(warning: )?.* \[(.*)\]", other).expand(r"\1\2") for other in others]


def masks_of(threads):
    return sorted(sorted(os.sched_getaffinity(thread)) for thread in threads)


def assert_holds(line, server, worker, computing):
    """Compare each part of a rank's line with the server's processes and with the threads that compute."""
    cpus = cpu_ids(line["cpus"])
    if line["threads"]:
        assert len(computing) == int(line["threads"])
    if line["hold"] == "on":
        assert masks_of(computing) == [[cpu] for cpu in cpus]
    else:
        assert masks_of([server.pid]) == [cpus]
        every_thread = [thread.id for process in server.tree() for thread in process.threads()]
        assert {cpu for mask in masks_of(every_thread) for cpu in mask} == set(cpus)
    if line["reserved"]:
        assert int(line["reserved"]) in os.sched_getaffinity(server.pid) - set(cpus)
    if line["memory"]:
        assert f" {line['memory']} " in Path(f"/proc/{worker.pid}/numa_maps").read_text()
    assert not line["store"]


def titled(server, title):
    (process,) = [process for process in server.tree() if process.name().startswith(title)]
    return process


def read_prompts(server):
    """Reading a prompt is shared among the threads, while most of the time for one more token goes to the first."""
    server.complete([f"{number} {'word ' * 150}" for number in range(3)], max_tokens=1, model="m")


def post(server, path, body, kind="application/json"):
    request = urllib.request.Request(server.url + path, body, {"Content-Type": kind})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=900) as response:
        return json.load(response)


@pytest.mark.parametrize(
    ("binds", "options", "threads"),
    [(False, "", 2), (False, "--num-cpus 1", 1), (True, "", 2), (True, "--reserve 1", 1)],
)
def test_sglang(binds, options, threads):
    folder = folder_of("sglang")
    env = clean_env(**OFFLINE, SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", TORCHDYNAMO_DISABLE="1")
    if binds:
        env["PYTHONPATH"] = str(folder / "binding")
    command = [folder / "bin/sglang", "serve", "--model-path", LAB / MODEL, "--served-model-name=m", "--port={port}"]
    command += ["--device=cpu", "--dtype=float32", "--attention-backend=torch_native", "--grammar-backend=none"]
    command += ["--disable-overlap-schedule", "--max-total-tokens=2048", "--skip-server-warmup"]
    with serve([*on_two_cpus(options), *command], env, health_path="/v1/models") as server:
        assert "Paris" in server.complete(model="m", max_tokens=4)
        line, notes = logged(server)
        scheduler = titled(server, "sglang::sched")
        computing = busy_threads(scheduler, lambda: read_prompts(server))
        assert_holds(line, server, scheduler, computing)
        assert (line["engine"], line["threads"], notes) == ("sglang", str(threads), [])
        assert ("only intel amx backend" not in server.log()) == binds
        assert (line["hold"] == "on") == (binds and "amx_tile" in Path("/proc/cpuinfo").read_text())


@pytest.mark.parametrize(
    ("sets_its_threads", "options", "threads"), [("1", "", 2), ("1", "--num-cpus 1", 1), ("0", "--num-cpus 1", 1)]
)
def test_spyre(sets_its_threads, options, threads):
    env = clean_env(**OFFLINE, MASTER_ADDR="127.0.0.1", SENDNN_INFERENCE_DYNAMO_BACKEND="eager")
    env |= {"SENDNN_INFERENCE_UPDATE_THREAD_CONFIG": sets_its_threads, "MASTER_PORT": str(free_port())}
    command = [folder_of("spyre") / "bin/vllm", "serve", LAB / MODEL, "--served-model-name=m", "--host=127.0.0.1"]
    command += ["--port={port}", "--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=128"]
    with serve([*on_two_cpus(options), *command], env, wait=False) as server:
        server.wait_healthy(1500)
        assert "Paris" in server.complete(model="m", max_tokens=4)
        line, notes = logged(server)
        worker = titled(server, "VLLM::EngineCor")
        assert_holds(line, server, worker, busy_threads(worker, lambda: read_prompts(server)))
        assert (line["engine"], line["threads"], notes) == ("spyre", str(threads), [])
        assert not re.search("VLLM_SPYRE_NUM_CPUS|Recommend setting each threading", server.log())


@pytest.mark.parametrize("io_engine", ["psync", "aio"])
def test_ucms_store(tmp_path, io_engine):
    """No vLLM runs here, so of the rank's line only the mask and the store can be compared."""
    store = {"store_pipeline": "Posix", "storage_backends": str(tmp_path), "io_direct": True}
    connector = {
        "ucm_connector_name": "UcmPipelineStore",
        "ucm_connector_config": store | {"posix_io_engine": io_engine},
    }
    config = {"kv_connector": "UCMConnector", "kv_connector_extra_config": {"ucm_connectors": [connector]}}
    command = [folder_of("ucm") / "bin/vllm", "serve", "m", "--kv-transfer-config", json.dumps(config)]
    in_folder = ["env", "--chdir", tmp_path]  # it writes its log there
    with serve([*in_folder, *on_two_cpus("--store-cores 1"), *command], clean_env(), wait=False) as server:
        server.wait_until(lambda: "gave the block back" in server.log())
        line, notes = logged(server)
        assert notes == ["warning: connector-needs-accelerator"]
        store_cpus, whole = cpu_ids(line["store"]), cpu_ids(f"{line['cpus']},{line['store']}")
        tasks = Path(f"/proc/{server.pid}/task").iterdir()
        threads = [int(task.name) for task in tasks if (task / "comm").read_text().startswith("ucm_")]
        assert masks_of([server.pid]) == [whole]
        assert {tuple(mask) for mask in masks_of(threads)} == {tuple(store_cpus), tuple(whole)}
        run("repin", server.pid)
        assert masks_of(threads) == [store_cpus] * len(threads)


def test_ollama(tmp_path):
    """In a mask of one CPU it is as crowded as the warning says, until the warning's remedy is applied."""
    ollama = folder_of("ollama") / "bin/ollama"
    env = clean_env(HOME=str(tmp_path), OLLAMA_NO_CLOUD="1", OLLAMA_CONTEXT_LENGTH="256")
    command = ["env", "OLLAMA_HOST=127.0.0.1:{port}", *NUMALAUNCH, "--cpus", need_cpus(2)[0], "--", ollama, "serve"]
    with serve(command, env, health_path="/api/version") as server:
        line, notes = logged(server)
        assert (line["engine"], line["threads"], notes) == ("ollama", None, ["warning: no-thread-knob"])

        def threads_of(model, parameter):
            """From its log, since its compute threads last only for one step."""
            (tmp_path / "Modelfile").write_text(f"FROM {LAB / MODEL}.gguf\n{parameter}")
            subprocess.run([ollama, "create", model], cwd=tmp_path, env=env | {"OLLAMA_HOST": server.url}, check=True)
            post(server, "/api/generate", json.dumps({"model": model}).encode())
            assert len(server.tree()) > 1, "no runner has loaded the model"
            assert_holds(line, server, server.tree()[-1], computing=[])
            return int(re.findall(r"NumThreads:(\d+)", server.log())[-1])

        assert threads_of("plain", "") > 1
        assert threads_of("remedied", re.search(r"PARAMETER num_thread \d+", server.log())[0]) == 1
        ask = {"model": "remedied", "prompt": "The capital of France is", "raw": True, "stream": False}
        answer = post(
            server, "/api/generate", json.dumps(ask | {"options": {"num_predict": 4, "temperature": 0}}).encode()
        )
        assert "Paris" in answer["response"]


@pytest.mark.parametrize(("options", "threads"), [("", 2), ("--replica 1/2", 1)])
def test_whispercpp(tmp_path, options, threads):
    with wave.open(str(tmp_path / "tone.wav"), "wb") as tone:
        tone.setparams((1, 2, 16000, 0, "NONE", ""))
        tone.writeframes(b"".join(struct.pack("<h", int(9000 * math.sin(step / 6))) for step in range(32000)))
    part = b'--part\r\nContent-Disposition: form-data; name="file"; filename="tone.wav"\r\n\r\n%b\r\n--part--\r\n'
    body = part % (tmp_path / "tone.wav").read_bytes()
    folder = folder_of("whispercpp")
    command = [folder / "bin/whisper-server", "-m", folder / "whisper-tiny.bin", "--no-fallback", "--port", "{port}"]
    with serve([*on_two_cpus(options), *command], clean_env()) as server:
        line, notes = logged(server)
        (process,) = server.tree()

        def transcribe():
            assert "text" in post(server, "/inference", body, "multipart/form-data; boundary=part")

        assert_holds(line, server, process, busy_threads(process, transcribe))
        assert (line["engine"], line["threads"], notes) == ("whispercpp", str(threads), [])
