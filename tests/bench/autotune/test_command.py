"""`numalaunch autotune` on real nginx. The test server sleeps, so that no speed depends on an idle machine."""

import json
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from support.lab import NUMALAUNCH, clean_env, need_cpus
from support.launcher import plan
from support.pools import masks
from support.replicas import SERVER, wait_for
from support.servers import serve

pytestmark = [pytest.mark.usefixtures("nginx"), pytest.mark.engine, pytest.mark.full]  # whole searches are slow
SECRET = "sk-do-not-store-4711"
# Each serves one request at a time, so two replicas are twice as fast. One with a single thread and all CPUs dies.
DIES = '[ "$OMP_NUM_THREADS$(env -i "$(command -v nproc)")" = 12 ] && echo "<b>$((6 * 7))" && exit 3; exec "$@"'
COMMAND = ["sh", "-c", DIES, "sh", *SERVER, "--one-at-a-time", "--delay", "0.02", "--api-key", SECRET]


@dataclass(frozen=True)
class Tuner:
    out: Path

    def words(self, *args, command=COMMAND, allocator=("--allocator", "default")):
        cpus = ",".join(map(str, two_cores()))
        load = ["--requests", 4, "--concurrency", 4, "--output-tokens", 4, "--rounds", 4, "--threads-per-core", 1]
        return ["autotune", *map(str, ["--out", self.out, "--cpus", cpus, *load, *allocator, *args, "--", *command])]

    def run(self, *args, **how):
        return subprocess.run([*NUMALAUNCH, *self.words(*args, **how)], env=clean_env(), capture_output=True, text=True)

    def saved(self):
        return json.loads((self.out / "result.json").read_text())


def two_cores():
    cpus = need_cpus(2)
    return cpus[0], cpus[-1]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A search that is interrupted after its first layout, and then resumed."""
    tuner = Tuner(tmp_path_factory.mktemp("autotune") / "out")
    with subprocess.Popen([*NUMALAUNCH, *tuner.words()], env=clean_env(), stderr=subprocess.PIPE, text=True) as first:
        try:
            wait_for((tuner.out / "result.json").exists, "the first layout")
            started = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.send_signal(signal.SIGINT)
        said = first.communicate()[1]
    assert (first.returncode, tuner.saved()["status"], "to resume" in said) == (130, "interrupted", True)
    assert not any(each.is_running() for each in started) and not (tuner.out / "settings.yaml").exists()
    done = tuner.run("--json")
    assert done.returncode == 0, done.stderr
    return tuner, done


def test_it_resumes_and_confirms_the_faster_layout(tuned):
    tuner, done = tuned
    result = json.loads(done.stdout)
    assert result == tuner.saved() and "From the earlier run: 1 replica runs" in done.stderr
    assert (result["schema"], result["status"], result["winner"]["name"]) == (1, "complete", "2 replicas")
    assert result["confirmation"]["interval"][0] > 1 and "Use 2 replicas." in done.stderr


def test_the_report_has_the_chart_and_the_map_and_no_file_a_secret(tuned):
    page = (tuned[0].out / "report.html").read_text()
    assert page.count("<circle") == 2 and page.count('class="core computes"') == 3
    for path in (path for path in tuned[0].out.rglob("*") if path.is_file()):
        assert SECRET not in path.read_text() and path.stat().st_mode & 0o077 == 0


def test_a_launch_and_compose_take_the_settings(tuned, call, tmp_path):
    settings = tuned[0].out / "settings.yaml"
    assert yaml.safe_load(settings.read_text())["replicas"] == 2
    launched = plan("--settings", settings, "--replica", "1/2", "--", "true")
    assert launched["ranks"] == tuned[0].saved()["winner"]["plans"]["replica-1"]["ranks"]
    call("compose", "--settings", settings, "--image", "image", "--out", tmp_path, "--", "server")
    services = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]
    assert [services[f"replica-{index}"]["cpuset"] for index in (0, 1)] == list(map(str, two_cores()))


def test_a_finished_search_starts_nothing_and_another_is_refused(tuned, call):
    assert "starting" not in call(*tuned[0].words()).stderr
    done = call(*tuned[0].words("--prompt-words", 9), check=False)
    assert (done.returncode, "another command, load" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"duels"', '"duel"', "not a whole autotune result"),
        ('"scores": {', '"scores": {}, "x": {', "not a whole autotune result"),
        ('"won": true', '"won": "yes"', "not a whole autotune result"),
        ('"schema": 1', '"schema": 2', "upgrade numalaunch"),
    ],
)
def test_a_damaged_result_is_not_resumed(tuned, call, tmp_path, old, new, words):
    (tmp_path / "result.json").write_text((tuned[0].out / "result.json").read_text().replace(old, new))
    done = call(*Tuner(tmp_path).words(), check=False)
    assert (done.returncode, words in done.stderr) == (125, True)


def test_a_dry_run_lists_and_estimates_and_writes_nothing(call, tmp_path):
    done = call(*Tuner(tmp_path / "out").words("--dry-run", "--json"))
    result = json.loads(done.stdout)
    assert [each["name"] for each in result["layouts"]] == ["1 replica", "2 replicas", "1 replica, reserve 1"]
    assert result["estimate"]["starts"] == 4 and "About 4 minutes" in done.stderr and not (tmp_path / "out").exists()


def test_a_layout_that_dies_is_a_result_and_a_bound_that_nothing_meets_exits_1(call, tmp_path):
    done = call(*Tuner(tmp_path).words("--replicas", 1, "--max-first-token", "1ms"), check=False)
    assert (done.returncode, "misses the latency bound" in done.stdout) == (1, True)
    plain, dead = Tuner(tmp_path).saved()["layouts"]
    assert (plain["error"], dead["name"]) == (None, "1 replica, reserve 1") and "exited with status 3" in dead["error"]
    assert "&lt;b&gt;42" in (tmp_path / "report.html").read_text()


def test_a_command_that_never_runs_leaves_no_settings(call, tmp_path):
    done = call(*Tuner(tmp_path).words("--max-starts", 1, command=["false", "{port}"]), check=False)
    assert (done.returncode, "no layout ran" in done.stderr) == (125, True)
    assert not (tmp_path / "settings.yaml").exists()


@pytest.mark.parametrize(
    ("args", "command", "words"),
    [
        ([], [], "no command was given"),
        ([], ["true"], "has no {port}"),
        (["--max-first-token", "soon"], COMMAND, "'soon' from --max-first-token"),
        (["--reserve", 2], COMMAND, "leaves no core"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(call, tmp_path, args, command, words):
    done = call(*Tuner(tmp_path / "out").words(*args, command=command), check=False)
    assert (done.returncode, words in done.stderr, (tmp_path / "out").exists()) == (125, True, False)


def test_real_llama_server(tmp_path, llama_cpp):
    tuner = Tuner(tmp_path)
    server = [llama_cpp.server, "-m", llama_cpp.model, "-c", 1024, "--port", "{port}"]
    done = tuner.run("--rounds", 1, "--prompt-words", 4, command=server)
    assert done.returncode == 0, done.stderr
    layouts = tuner.saved()["layouts"]
    assert len(layouts) >= 3 and all(each["tokens_per_second"] and not each["error"] for each in layouts)


# A worker serves one request at a time. Only the first loads at once, and each takes 200 MiB for a moment.
POOL_APP = """
import os, time

try:
    os.mkdir(f"{os.path.dirname(__file__)}/{os.getppid()}-{os.getpgid(0)}")
except FileExistsError:
    end = time.process_time() + 1
    while time.process_time() < end:
        pass
b"x" * (200 << 20)


async def app(scope, receive, send):
    open(f"{os.path.dirname(__file__)}/{os.getpid()}.{scope['type']}", "w").close()
    if scope["type"] == "http":
        time.sleep(0.1 if "MALLOC_MMAP_MAX_" in os.environ else 0.25)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{}"})
"""


def test_a_real_pool_gets_workers_and_an_allocator_and_the_settings_start_them(tmp_path, pypi_servers):
    (tmp_path / "app.py").write_text(POOL_APP)
    (tmp_path / "requests").write_text('{"url": "/embed", "body": {}}')
    pool = [pypi_servers.program("uvicorn"), "app:app", "--app-dir", tmp_path, "--timeout-worker-healthcheck", 300]
    pool += ["--workers", "{ranks}", "--port", "{port}"]
    tuner, load = Tuner(tmp_path / "out"), ["--requests-from", tmp_path / "requests", "--requests", 8, "--rounds", 3]
    done = tuner.run(*load, "--concurrency", 2, "--reserve", 0, command=pool, allocator=())
    assert done.returncode == 0, done.stderr
    winner, layouts = tuner.saved()["winner"], tuner.saved()["layouts"]
    assert (winner["name"], winner["threads"]) == ("1 replica of 2 ranks, allocator keep", 1)
    assert "1 replica of 2 ranks, allocator tcmalloc" in [each["name"] for each in layouts]
    assert all(200 < (each["peak_memory_bytes"] >> 20) / each["ranks"] < 300 for each in layouts)
    assert f"{winner['peak_memory_bytes'] >> 20} MiB" in (tuner.out / "report.html").read_text()

    for path in tmp_path.glob("*.lifespan"):
        path.unlink()
    with serve([*NUMALAUNCH, "--settings", tuner.out / "settings.yaml", "--", *pool]):
        wait_for(lambda: len(list(tmp_path.glob("*.lifespan"))) == 2, "both workers")
        workers = [int(path.stem) for path in tmp_path.glob("*.lifespan")]
        assert masks(workers) == [[cpu] for cpu in two_cores()]
        assert [psutil.Process(pid).environ()["MALLOC_MMAP_MAX_"] for pid in workers] == ["0", "0"]
