"""`numalaunch bench` on real nginx and the test server. No test here judges a speed."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import psutil
import pytest

from numalaunch.bench.arms import base
from numalaunch.bench.arms.resources import FreeMemory
from numalaunch.bench.load import Load, round_calls
from numalaunch.bench.request import Request
from numalaunch.model.machine import cpus_of
from numalaunch.system.probe import probe
from numalaunch.system.reader import LiveReader
from support.lab import NUMALAUNCH, ROOT, clean_env, need_cpus
from support.launcher import cpu_ids, install_stand_in, run
from support.replicas import AWKWARD_WORDS, SERVER, wait_for
from support.servers import free_port, serve

pytestmark = pytest.mark.usefixtures("nginx")
SECRET, MARKUP = "sk-do-not-store-4711", "<script>alert(1)</script>[/bold]"


def arms_of(result):
    return {arm["name"]: arm for arm in result["arms"]}


def leftovers(folder):
    """The servers and workers that noted their PID there and still run, and the scratch folders."""
    pids = [int(path.name) for path in folder.iterdir() if path.name.isdigit()]
    return [*filter(psutil.pid_exists, pids), *folder.glob("numalaunch-bench-*")]


@pytest.fixture(scope="module")
def finished(module_bench):
    need_cpus(2)
    folder = module_bench.folder
    server = [*SERVER, "--api-key", SECRET, "--pids", folder, "--requests", folder / "requests", "--note", MARKUP]
    own_arm = ["--arm", "<i>own</i>=SERVER_ARGS=--tokens-per-chunk=3"]
    return module_bench, module_bench.run("--replicas", 2, "--json", *own_arm, "--", *server)


def test_the_json_on_stdout_is_the_saved_result_and_its_ratio_is_planned_over_default(finished):
    bench, done = finished
    result = json.loads(done.stdout)
    arms = arms_of(result)
    assert result == bench.saved()
    assert (result["schema"], result["status"], list(arms)) == (1, "complete", ["default", "planned", "<i>own</i>"])
    assert result["ratio"] == pytest.approx(arms["planned"]["tokens_per_second"] / arms["default"]["tokens_per_second"])
    assert [each["baseline"] for each in result["comparisons"]] == ["default", "<i>own</i>"]
    assert "times the throughput of default" in done.stderr


def test_tokens_come_from_usage_and_both_replicas_serve_in_every_arm(finished):
    for arm in finished[0].saved()["arms"]:
        assert (arm["tokens"], arm["requests"], arm["failures"], len(arm["rounds"])) == (2 * 8 * 6, 16, 0, 2)
        assert [(each["name"], each["tokens"] > 0) for each in arm["replicas"]] == [
            ("replica-0", True),
            ("replica-1", True),
        ]
        assert 0 < arm["time_to_first_token"]["p50"] <= arm["time_to_first_token"]["p99"]


def test_only_the_planned_arm_is_launched_and_its_replicas_share_no_cpu(finished):
    arms = arms_of(finished[0].saved())
    first, second = (set(cpu_ids(plan["affinity"])) for plan in arms["planned"]["plans"].values())
    assert first and second and not first & second
    assert arms["default"]["plans"] == {}


def test_every_arm_gets_the_same_measured_prompts(finished):
    bodies = [json.loads(line) for line in (finished[0].folder / "requests").read_text().splitlines()]
    prompts = [body.pop("prompt") for body in bodies]
    measured = [call for number in (1, 2) for call in round_calls(Load(requests=8), None, f"round {number}", 0)]
    assert {prompts.count(json.loads(call.body)["prompt"]) for call in measured} == {3}
    assert bodies[0] == {
        "model": "test-model",
        "max_tokens": 6,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_nothing_is_left_running(finished):
    folder = finished[0].folder
    assert len([path for path in folder.iterdir() if path.name.isdigit()]) == 12
    assert leftovers(folder) == []


def test_no_file_or_output_holds_the_key_though_the_server_logs_it(finished):
    bench, done = finished
    texts = [path.read_text() for path in bench.out.rglob("*") if path.is_file()]
    assert "server 0 starts with ***\n" in texts
    assert not any(SECRET in text for text in (*texts, done.stdout, done.stderr))


def test_every_file_is_for_its_owner_only(finished):
    assert {path.stat().st_mode & 0o777 for path in finished[0].out.rglob("*") if path.is_file()} == {0o600}


def test_the_report_escapes_users_text_and_needs_no_network(finished):
    page = (finished[0].out / "report.html").read_text()
    assert "&lt;i&gt;own" in page and page.count("<svg") == 3
    assert page.count('<p class="legend') == 3
    assert not any(mark in page for mark in ("<script", "<i>", "src=", "href=", "url(", "@import"))
    chart = ElementTree.parse(finished[0].out / "chart.svg")
    assert {"default", "planned", "<i>own</i>", "replica-1"} <= {each.text for each in chart.iter()}


def test_a_saved_result_draws_the_same_report_again(call, finished, tmp_path):
    out = finished[0].out
    assert "<i>own</i>" in call("bench", "--from", out, "--out", tmp_path).stdout
    assert (tmp_path / "report.html").read_text() == (out / "report.html").read_text()


def test_a_stored_result_of_schema_1_opens_whole(tmp_path):
    stored = ROOT / "tests/bench/result-v1.json"
    shown = run("bench", "--from", stored, "--json", "--out", tmp_path).stdout
    assert json.loads(shown) == json.loads(stored.read_text())
    page = (tmp_path / "report.html").read_text()
    assert "planned gives 1.29 times the throughput of default" in page and "replicas-overlap" in page
    assert 'title="CPU 1">1</span>' in page


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "not a whole bench result"),
        (lambda text: text.replace('"schema": 1', '"schema": 2', 1), "upgrade numalaunch"),
        (lambda text: text.replace('"rounds": [', '"laps": ['), "is damaged"),
    ],
)
def test_a_damaged_or_newer_result_is_refused(call, finished, tmp_path, damage, words):
    (tmp_path / "result.json").write_text(damage((finished[0].out / "result.json").read_text()))
    done = call("bench", "--from", tmp_path / "result.json", check=False)
    assert (done.returncode, words in done.stderr) == (125, True)


def test_an_earlier_result_is_not_overwritten(finished):
    before = finished[0].saved()
    assert "--force" in finished[0].run("--replicas", 2, "--", *SERVER, status=125).stderr
    assert finished[0].saved() == before


def test_cpus_narrows_every_arm_and_arguments_arrive_unchanged(bench):
    cpu = need_cpus(2)[-1]
    noting = ["sh", "-c", 'grep _allowed_list /proc/$$/status >"$0/$$.cpus"; printf "%s\\0" "$@" >"$0/args"; exec "$@"']
    bench.run("--replicas", 1, "--cpus", cpu, "--", *noting, bench.folder, *SERVER, *AWKWARD_WORDS)
    assert [path.read_text().split()[1] for path in bench.folder.glob("*.cpus")] == [str(cpu)] * 2
    assert (bench.folder / "args").read_text().split("\0")[-len(AWKWARD_WORDS) - 1 : -1] == AWKWARD_WORDS


@pytest.mark.engine
def test_nginx_and_the_load_keep_off_the_servers_cores_and_later_arms_get_all_cpus(bench):
    cores = probe(LiveReader()).cores
    need_cpus(len(cores[0].cpus) + 1)
    first, spare = cores[0].cpus[0], cpus_of(cores[1:])
    arms = ["--arm", f"narrow=taskset -c {first}", "--arm", "later=env"]
    with bench.start("--replicas", 1, "--interleave", "--rounds", 60000, *arms, "--", *SERVER) as process:
        try:
            wait_for(lambda: (bench.out / "result.json").exists() and len(bench.saved()["arms"]) == 4, "a round")
            proxies = [each for each in psutil.Process(process.pid).children(True) if each.name() == "nginx"]
            assert sum(set(each.cpu_affinity()) == spare for each in proxies) >= 2
            wait_for(lambda: os.sched_getaffinity(process.pid) == spare, "the load to move")
        finally:
            process.terminate()
            process.communicate()
    arms = arms_of(bench.saved())
    assert arms["narrow"]["cpus"] == {"replica-0": {"allowed": str(first), "pinned": str(first)}}
    assert (arms["narrow"]["load_cpus"], arms["later"]["load_cpus"]) == (str(spare), "")


@pytest.mark.engine
def test_precision_adds_rounds_until_it_is_reached(bench):
    done = bench.run("--replicas", 1, "--precision", 100, "--rate", 100, "--", *SERVER)
    result = bench.saved()
    assert {len(arm["rounds"]) >= 6 for arm in result["arms"]} == {True} and result["load"]["interleave"]
    assert result["comparisons"][0]["interval"][1] <= 2 * result["ratio"]
    assert "100 a second" in done.stdout and "time budget" not in done.stdout


@pytest.mark.engine
def test_precision_ends_with_the_time_budget_and_says_so(bench):
    arms = ["--replicas", "auto", "--without-default", "--arm", "own=env"]
    done = bench.run(*arms, "--precision", 0.1, "--time-budget", 0.001, "--", *SERVER)
    assert (list(arms_of(bench.saved())), bench.saved()["ratio"]) == (["planned", "own"], None)
    assert "before a precision of 0.1% was reached" in done.stdout and "auto chose" in done.stderr


@pytest.mark.parametrize(
    ("cache", "more", "words"),
    [("9999999", [], "too small for 1 replica"), ("", ["--interleave"], "too small for 2 arms at once")],
)
def test_arms_that_cannot_fit_are_refused_before_any_loads(bench, call, tmp_path, cache, more, words):
    env = {**install_stand_in(tmp_path, "vllm"), "VLLM_CPU_KVCACHE_SPACE": cache}
    ranks = len(probe(LiveReader()).usable_nodes)
    args = ["--replicas", 1, "--device", "cpu", *more, "--", "vllm", "serve", "m", "-tp", ranks, "--port", "{port}"]
    done = call(*bench.words(*args), env=env, check=False)
    assert (done.returncode, words in done.stderr, bench.out.exists()) == (125, True, False)


def test_the_size_of_the_first_arm_stops_the_next_from_loading(bench, refusal, monkeypatch):
    monkeypatch.setattr(FreeMemory, "on", lambda _: FreeMemory(1 << 20, 1))
    monkeypatch.setattr(base, "_CHECK_SECONDS", 0.1)
    assert "the default arm holds" in refusal("--replicas", 1, "--interleave", "--", *SERVER)
    assert not list(bench.out.glob("logs/planned-*"))


def test_a_full_disk_is_found_before_a_server_starts(bench):
    limited = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *NUMALAUNCH]
    done = subprocess.run([*limited, *bench.words("--replicas", 1, "--", *SERVER)], capture_output=True, text=True)
    assert (done.returncode, "from --out: File too large" in done.stderr, "starting" in done.stderr) == (
        125,
        True,
        False,
    )


def test_interleaved_arms_take_turns_to_go_first(bench):
    lines = bench.run("--replicas", 1, "--interleave", "--", *SERVER).stderr.splitlines()
    order = [line.partition(":")[0] for line in lines if " of 2: " in line and "tokens/s" in line]
    assert order == ["default", "planned", "planned", "default"]


def test_check_looks_while_the_load_runs(bench):
    cpu = need_cpus(2)[0]
    stacked = f"stacked=taskset -c {cpu}"
    bench.run(
        "--replicas", 2, "--rounds", 1, "--arm", stacked, "--", *SERVER, "--spin", "--delay", "0.02", full_check=True
    )
    arms = arms_of(bench.saved())
    overlaps = {name: [f for f in arm["findings"] if f["code"] == "replicas-overlap"] for name, arm in arms.items()}
    assert [finding["replicas"] for finding in overlaps["stacked"]] == [["replica-0", "replica-1"]]
    assert overlaps["planned"] == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cut", "cut off"),
        ("error-event", "the engine died"),
        ("http-500", "HTTP 500"),
        ("no-usage", "no usage figures"),
        ("garbage", "no completion in JSON"),
    ],
)
def test_a_failed_request_is_counted_and_never_as_tokens(bench, fault, words):
    with serve([*SERVER, "--fault", fault, "--every", 2]) as server:
        done = bench.run("--url", f"{server.url}/v1/", status=1)
    (arm,) = bench.saved()["arms"]
    assert (arm["requests"], arm["failures"], arm["tokens"]) == (16, 8, 8 * 6)
    assert words in done.stdout
    assert (bench.saved()["ratio"], arm["findings"]) == (None, None)


def test_an_endpoint_gets_the_key_the_model_and_the_extra_fields(bench):
    with serve([*SERVER, "--api-key", SECRET, "--requests", bench.folder / "requests"]) as server:
        refused = bench.run("--url", server.url, "--api-key", "wrong-key", status=125).stderr
        extra = ["--model", "m", "--extra-body", '{"ignore_eos": null, "top_p": 0.5}', "--force"]
        bench.run("--url", server.url, *extra, env={"NUMALAUNCH_API_KEY": SECRET})
    assert "HTTP 401" in refused and "--api-key" in refused and "wrong-key" not in refused
    body = json.loads((bench.folder / "requests").read_text().splitlines()[-1])
    assert (body["model"], body["top_p"], "ignore_eos" in body) == ("m", 0.5, False)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("vllm serve meta-llama/m", "VLLM_API_KEY"),
        ("env A=1 llama-server -m vllm/m.gguf", "LLAMA_API_KEY"),
        ("text-embeddings-router", "API_KEY"),
        ("./serve.sh", "VLLM_API_KEY"),
        ("llama-server --api-key typed", "typed"),
    ],
)
def test_of_several_keys_a_server_gets_the_one_that_its_engine_reads(command, key):
    env = {name: name for name in ("VLLM_API_KEY", "LLAMA_API_KEY", "API_KEY")}
    request = Request(command.split(), {}, env, Load(), None, None, 1, api_key=None, force=False, as_json=False)
    assert request.key_for(request.command, env) == key


def in_third_arm(fault):
    return ["--replicas", 2, "--arm", f"faulty=SERVER_ARGS='--only=1 --fault={fault}'"]


def test_a_replica_that_dies_ends_the_run_with_its_log_and_finished_arms_are_kept(bench):
    done = bench.run("--json", *in_third_arm("die"), "--", *SERVER, "--pids", bench.folder, status=125)
    assert "replica-1 of the faulty arm exited with status 3" in done.stderr
    assert "server 1 has the fault die" in done.stderr and "server 0" not in done.stderr
    result = json.loads(done.stdout)
    assert (result["status"], list(arms_of(result)), result["ratio"] > 0) == ("failed", ["default", "planned"], True)
    assert "did not finish" in (bench.out / "report.html").read_text()
    assert leftovers(bench.folder) == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [("stall", "on replica-1 of the default arm a stream stalled after chunk 2"), ("mute", "before its first token")],
)
def test_a_stalled_stream_ends_the_run_with_the_log(bench, fault, words):
    done = bench.run("--replicas", 2, "--stall-timeout", 2, "--", *SERVER, "--only=1", "--fault", fault, status=125)
    assert words in done.stderr and "--stall-timeout" in done.stderr and "server 1 starts" in done.stderr


def test_a_replica_that_fails_to_start_shows_its_last_words(bench):
    done = bench.run("--replicas", 1, "--", "sh", "-c", "echo no model for {port}; kill -KILL $$", status=125)
    assert "was ended by signal 9" in done.stderr and "no model for" in done.stderr


def test_a_replica_whose_own_program_is_missing_says_so(bench):
    done = bench.run("--replicas", 1, "--", "no-server-{replica}", "{port}", status=125)
    assert "exited with status 127" in done.stderr and "cannot run 'no-server-0'" in done.stderr


def test_a_replica_that_never_gets_healthy_is_given_up(bench):
    done = bench.run("--replicas", 1, "--start-timeout", 1, "--", *SERVER, "--fault", "loading", status=125)
    assert "replica-0 of the default arm was not healthy after 1 s" in done.stderr


def test_an_nginx_that_fails_shows_its_own_log(bench):
    done = bench.run("--replicas", 1, "--nginx", "ls", "--", *SERVER, status=125)
    assert "nginx of the default arm exited with status 2" in done.stderr and "default-nginx.log" in done.stderr


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_everything_stops_however_the_bench_ends_and_finished_rounds_are_kept(bench, number, status):
    with bench.start("--replicas", 2, "--rounds", 60000, "--", *SERVER, "--pids", bench.folder) as process:
        try:
            wait_for((bench.out / "result.json").exists, "the first round")
            started = psutil.Process(process.pid).children(recursive=True)
            assert "nginx" in {each.name() for each in started}
        finally:
            os.killpg(process.pid, number)
        assert "Traceback" not in process.communicate(timeout=180)[1]
    assert process.returncode == status
    wait_for(lambda: not any(map(runs, started)), "every process to end")
    assert leftovers(bench.folder) == []
    assert bench.saved()["status"] == ("running" if number == signal.SIGKILL else "interrupted")
    assert bench.saved()["arms"][0]["tokens"] >= 8 * 6


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_busy_port_is_named_before_anything_starts(bench, refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = refusal("--replicas", 2, "--port", port, "--", *SERVER)
    assert f"port {port}: Address already in use" in said
    assert not bench.out.exists()


def test_an_endpoint_that_is_down_is_named(bench):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"{url} from --url does not answer" in bench.run("--url", url, status=125).stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "say what to measure"),
        (["--replicas", 2], "no command was given"),
        (["--replicas", 0, "--", *SERVER], "'0' from --replicas"),
        (["--replicas", 2, "--", "true"], "has no {port}"),
        (["--replicas", 2, "--nginx", "no-nginx", "--", *SERVER], "'no-nginx' from --nginx"),
        (["--replicas", 2, "--port", 65535, "--", *SERVER], "leaves no room"),
        (["--replicas", 1000, "--engine", "vllm", "--device", "cpu", "--ranks", 64, "--", *SERVER], "a core each"),
        (["--replicas", 2, "--stall-timeout", "nan", "--", *SERVER], "'nan' from --stall-timeout"),
        (["--replicas", 2, "--output-tokens", "9-3", "--", *SERVER], "'9-3' from --output-tokens"),
        (["--replicas", 2, "--extra-body", "[]", "--", *SERVER], "not a JSON object"),
        (["--replicas", 2, "--arm", "taskset", "--", *SERVER], "NAME=PREFIX"),
        (["--replicas", 2, "--arm", "Planned=env", "--", *SERVER], "is taken"),
        (["--replicas", 2, "--arm", "a=env 'x", "--", *SERVER], "quote as in sh"),
        (["--replicas", 3, "--arm", "a=env", "--arm", "a=env", "--", *SERVER], "once for each replica"),
        (["--replicas", 2, "--requests", 65535, "--prompt-words", 65535, "--", *SERVER], "words in a round"),
        (["--replicas", 2, "--precision", 0, "--", *SERVER], "'0' from --precision"),
        (["--replicas", 2, "--rate", "inf", "--", *SERVER], "'inf' from --rate"),
        (["--replicas", 2, "--time-budget", 5, "--", *SERVER], "give both"),
        (["--url", "http://127.0.0.1:1", "--precision", 5], "--url does not go with --precision"),
        (["--url", "ftp://127.0.0.1"], "from --url is not valid"),
        (["--url", "http://me:pw@127.0.0.1:1"], "holds a user name"),
        (["--url", "http://127.0.0.1:1", "--reserve", 1], "--url does not go with --reserve"),
        (["--compose", "no-folder"], "from --compose"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(bench, refusal, args, words):
    assert words in refusal(*args)
    assert not bench.out.exists()


def test_bench_runs_from_a_private_installation_beside_modules_that_shadow_its_own(tmp_path):
    shutil.copytree(ROOT / "launcher", tmp_path / "site")
    main = (
        f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); import numalaunch.__main__ as m; exit(m.main())"
    )
    (tmp_path / "psutil.py").write_text("raise SystemExit('shadowed')")
    command = [sys.executable, "-I", "-c", main, "bench", "--replicas=1", "--rounds=1", "--json", "--", *SERVER]
    done = subprocess.run(command, cwd=tmp_path, env=clean_env(PYTHONPATH="."), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    planned = arms_of(json.loads(done.stdout))["planned"]
    assert (planned["requests"], planned["tokens"], list(planned["plans"])) == (48, 48 * 64, ["replica-0"])
    assert len(list(tmp_path.glob("numalaunch-bench-*/report.html"))) == 1


def test_a_missing_server_exits_127(refusal):
    assert "'no-server' from the command" in refusal("--replicas", 1, "--", "no-server", "{port}", status=127)


def test_real_llama_server_replicas(bench, llama_cpp):
    need_cpus(2)
    server = [llama_cpp.server, "-m", llama_cpp.model, "-c", 1024, "--port", "{port}"]
    bench.run("--replicas", 2, "--rounds", 1, "--requests", 4, "--prompt-words", 8, "--", *server)
    for arm in bench.saved()["arms"]:
        assert (arm["tokens"], arm["failures"], len(arm["replicas"])) == (4 * 6, 0, 2)
        assert arm["prompt_tokens"] == pytest.approx(4 * 8, abs=8)
    assert [path.read_text() for path in bench.out.glob("logs/*-nginx.log")] == ["", ""]
