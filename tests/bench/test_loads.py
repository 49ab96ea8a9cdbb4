"""The loads beside plain completions: other APIs, the user's own requests, and what is said about them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from numalaunch.bench.autotune.trials import Goal, Score
from numalaunch.bench.client import address
from numalaunch.bench.requests_file import MOST_MEBIBYTES, read_requests
from support.lab import need_cpus
from support.launcher import run
from support.replicas import SERVER
from support.servers import serve

pytestmark = pytest.mark.usefixtures("nginx")
PRIVATE = "a-private-sentence"
ENTRIES = [{"url": "/own/embed", "body": {"input": f"{PRIVATE} é\u2028{number}"}} for number in range(20)]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in ENTRIES]
GOOD = LINES[0].encode() + b"\n\n"


def requests_file(folder, lines=LINES):
    path = folder / "own.jsonl"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def received(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def all_output(folder, done):
    return "".join([done.stdout, done.stderr, *(path.read_text() for path in folder.rglob("*") if path.is_file())])


@contextmanager
def other_work():
    busy = [sys.executable, "-c", "while True: pass"]
    # The scheduler may share the CPUs out by session, and each server has its own.
    processes = [subprocess.Popen(busy, start_new_session=True) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\n".join(LINES) + "\n\t\n",
        "\n\ufeff".join(LINES),
        json.dumps(ENTRIES),
        "\ufeff" + json.dumps(ENTRIES, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps({"custom_id": "a", "method": "POST", **entry}, indent=2) for entry in ENTRIES),
    ],
    ids=["windows", "blank lines", "joined", "array", "indented array", "indented batch"],
)
def test_a_file_as_people_save_it_gives_the_same_requests(tmp_path, text):
    calls = read_requests(str(requests_file(tmp_path, [text])), {})
    assert [{"url": call.path, "body": json.loads(call.body)} for call in calls] == ENTRIES


def test_only_the_fields_that_options_name_are_changed(tmp_path):
    path = requests_file(tmp_path, ['{"url": "/a", "body": {"model": "theirs", "kept": null, "gone": 1}}'])
    (call,) = read_requests(str(path), {"model": "mine", "gone": None})
    assert json.loads(call.body) == {"model": "mine", "kept": None}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "holds no request"),
        (GOOD + LINES[1][:-1].encode() + b"\n" + GOOD, "line 3 is not valid JSON"),
        (b"[\n" + GOOD + GOOD + b"]", "line 4 is not valid JSON"),
        (GOOD + b"[" * 200_000, "line 3 is not valid JSON"),
        (GOOD + b'{"url": "/a", "body": {"a": NaN}}', "line 3 is not valid JSON"),
        (GOOD + b'{"url": "/a", "body": {"a": "\xe9"}}', "line 3 is not UTF-8"),
        (LINES[0].encode("utf-16"), "line 1 is not UTF-8"),
        (GOOD + json.dumps(ENTRIES[0]["body"]).encode(), 'line 3 has no "url"'),
        (json.dumps([ENTRIES[0], PRIVATE]).encode(), 'item 2 of the array at line 1 has no "url"'),
        (GOOD + b'{"url": "/a"}', 'line 3 has no "body"'),
        (GOOD + b'{"url": "/a", "method": "DELETE", "body": {}}', '"method" of line 3'),
        *(
            (GOOD + json.dumps({"url": url, "body": {}}).encode(), '"url" of line 3 is not a path')
            for url in ("http://127.0.0.1:1/a", "//127.0.0.1:1/a", "@127.0.0.1:1/a", "/\\a", "/a\r\nb", "/\0", "")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_but_not_quoted_before_anything_starts(bench, refusal, data, words):
    (bench.folder / "own").write_bytes(data)
    said = refusal("--replicas", 1, "--requests-from", bench.folder / "own", "--", *SERVER)
    assert (words in said, PRIVATE in said, bench.out.exists()) == (True, False, False)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--requests-from", "/dev/zero"], f"over {MOST_MEBIBYTES} MiB"),
        (["--requests-from", "/"], "Is a directory"),
        (["--requests-from", "/dev/null", "--api", "chat"], "leave one of them out"),
        (["--api", "chat"], "names the route of embeddings"),
        (["--max-latency", "soon"], "'soon' from --max-latency"),
    ],
)
def test_bad_options_are_refused(refusal, args, words):
    assert words in refusal("--url", "http://127.0.0.1:1/v1/embeddings", *args)


@pytest.mark.parametrize(
    ("given", "path", "is_own", "expected"),
    [
        ("", "/completions", False, "/v1/completions"),
        ("/v1", "/embeddings", False, "/v1/embeddings"),
        ("/team/a", "/embeddings", False, "/team/a/v1/embeddings"),
        ("/v3", "/completions", False, "/v3/completions"),
        ("/embeddings", "/embeddings", False, "/embeddings"),
        ("/a/v1/chat/completions", "/models", False, "/a/v1/models"),
        ("", "/predict?a=1", True, "/predict?a=1"),
        ("/team", "/teams", True, "/team/teams"),
        ("/a/v1", "/v1/embeddings", True, "/a/v1/embeddings"),
        ("/v1/embeddings", "/v1/rerank", True, "/v1/rerank"),
        ("/predict", "/predict", True, "/predict"),
    ],
)
def test_a_path_in_the_url_is_kept(given, path, is_own, expected):
    assert address(f"http://127.0.0.1:1{given}", path, is_own) == f"http://127.0.0.1:1{expected}"


def test_the_route_in_the_url_chooses_the_api(bench):
    with serve([*SERVER, "--requests", bench.folder / "got"]) as server:
        bench.run("--url", f"{server.url}/v1/chat/completions/")
    result, body = bench.saved(), received(bench.folder / "got")[-1]
    assert (result["measure"], result["load"]["api"], result["arms"][0]["tokens"]) == ("tokens_per_second", "chat", 96)
    assert (body["model"], body["messages"][0]["role"]) == ("test-model", "user")
    assert result["arms"][0]["time_to_first_token"]


def test_embeddings_are_measured_in_requests_and_held_to_the_bound(bench):
    done = bench.run("--replicas", 2, "--api", "embeddings", "--max-latency", "1ms", "--", *SERVER, status=1)
    result = bench.saved()
    default, planned = result["arms"]
    assert (result["measure"], planned["tokens_per_second"], planned["failures"]) == ("requests_per_second", 0, 0)
    assert result["ratio"] == pytest.approx(planned["requests_per_second"] / default["requests_per_second"])
    assert [each["requests_per_second"] * each["seconds"] for each in planned["rounds"]] == pytest.approx([8, 8])
    for shown in (done.stdout, (bench.out / "report.html").read_text()):
        assert "requests/s" in shown and "from --max-latency" in shown and "token" not in shown


def test_every_arm_gets_the_files_requests_in_order_from_a_service_with_no_other_page(bench):
    got = bench.folder / "got"
    server = [*SERVER, "--prefix", "/own/", "--loading-for", 3, "--print-bodies", "--requests", got]
    own = ["--requests-from", requests_file(bench.folder), "--concurrency", 1, "--max-latency", 600]
    done = bench.run("--replicas", 1, *own, "--", *server)
    bodies = [entry["body"] for entry in ENTRIES]
    assert [body for body in received(got) if body != bodies[-1]] == bodies[:16] * 2
    assert [arm["repeated_requests"] for arm in bench.saved()["arms"]] == [0, 0] and "repeat" not in done.stdout
    assert "server 0 starts" in all_output(bench.out, done) and PRIVATE not in all_output(bench.out, done)


def test_repeats_and_the_line_that_fails_are_told_without_the_body(bench):
    lines = [json.dumps({"url": "/a", "body": {"invalid": PRIVATE}}), *LINES[:7]]
    with serve(SERVER) as server:
        done = bench.run("--url", server.url, "--requests-from", requests_file(bench.folder, lines), status=1)
    (arm,) = bench.saved()["arms"]
    assert (arm["errors"], arm["repeated_requests"]) == ({"HTTP 422 for line 1": 2}, 12)
    assert "prefix cache" in done.stdout and PRIVATE not in all_output(bench.out, done)


def test_the_users_streams_count_tokens(bench):
    body = {"prompt": "a", "stream": True, "max_tokens": 5}
    path = requests_file(bench.folder, [json.dumps({"url": "/v1/completions", "body": body})])
    with serve([*SERVER, "--most-tokens", 3]) as server:
        bench.run("--url", server.url, "--requests-from", path)
    (arm,) = bench.saved()["arms"]
    assert (arm["measure"], arm["tokens"], arm["short_answers"]) == ("tokens_per_second", 16 * 3, 0)


@pytest.mark.parametrize(("more", "measure"), [([], "tokens"), (["--fault", "no-usage"], "requests")])
def test_short_answers_are_told_and_streams_without_usage_are_served(bench, more, measure):
    with serve([*SERVER, "--most-tokens", 3, *more]) as server:
        done = bench.run("--url", server.url)
    (arm,) = bench.saved()["arms"]
    assert (arm["measure"], arm["failures"], arm["short_answers"]) == (f"{measure}_per_second", 0, 16)
    assert arm["time_between_tokens"] and "shorter than asked for" in done.stdout


def test_bench_tells_of_other_work(bench):
    with other_work():
        started = bench.run("--replicas", 1, "--rounds", 1, "--", *SERVER, "--delay", 0.04)
        assert "Other work took" in (bench.out / "chart.svg").read_text()
        assert ">disturbed</strong>" in (bench.out / "report.html").read_text()
        with serve(SERVER) as server:
            running = bench.run("--url", server.url, "--force")
    assert "Other work took" in started.stdout and "Other work took" in running.stdout


@pytest.mark.engine
@pytest.mark.full  # a whole search is slow
def test_autotune_takes_the_users_requests_and_confirms_nothing_beside_other_work(tmp_path):
    cpus, out = need_cpus(2), tmp_path / "out"
    words = ["--out", out, "--cpus", f"{cpus[0]},{cpus[-1]}", "--requests", 8, "--rounds", 3, "--max-latency", 60]
    words += ["--requests-from", requests_file(tmp_path), "--reserve", 0, "--threads-per-core", 1]
    words += ["--", *SERVER, "--one-at-a-time", "--delay", 0.025, "--print-bodies"]
    with other_work():
        done = run("autotune", *words)
    result, shown = json.loads((out / "result.json").read_text()), all_output(out, done)
    assert (result["measure"], result["winner"]["replicas"]) == ("requests_per_second", 2)
    assert result["confirmation"]["ratio"] > 1 and not result["confirmation"]["confirmed"]
    assert all(words in done.stdout for words in ("not confirmed", "Other work took", "Requests repeat", "requests/s"))
    assert not any(words in shown for words in (PRIVATE, "is confirmed", "beyond the rounds' noise", "<strong>"))
    assert "starting" not in run("autotune", *words).stderr
    requests_file(tmp_path, LINES[1:])
    assert "another command, load" in run("autotune", *words, check=False).stderr


def test_real_llama_server_serves_every_chat_request_without_a_proxy(bench, llama_cpp):
    with serve([llama_cpp.server, "-m", llama_cpp.model, "-c", 1024, "-t", 1, "--port", "{port}"]) as server:
        bench.run("--url", server.url, "--api", "chat", "--requests", 16, "--rounds", 1, "--prompt-words", 4)
    (arm,) = bench.saved()["arms"]
    assert (arm["measure"], arm["tokens"], arm["short_answers"]) == ("tokens_per_second", 16 * 6, 0)
    assert arm["time_to_first_token"] and arm["time_between_tokens"]


def test_real_llama_server_embeddings(bench, llama_cpp):
    server = [llama_cpp.server, "-m", llama_cpp.model, "--embeddings", "--pooling", "mean", "--port", "{port}"]
    bench.run("--replicas", 1, "--api", "embeddings", "--prompt-words", 8, "--", *server, "-c", 1024)
    assert (bench.saved()["measure"], bench.saved()["ratio"] > 0) == ("requests_per_second", True)
    assert [(arm["requests"], arm["failures"]) for arm in bench.saved()["arms"]] == [(16, 0)] * 2


def test_a_layout_with_more_requests_a_second_wins_unless_it_is_over_the_bound():
    quick, busy = (
        [Score(0, 1, 0, 1, 1, requests_per_second=rate, request_latency=p99)] for rate, p99 in ((10, 0.1), (20, 0.3))
    )
    wins = [Goal(request_latency=bound).beats(busy, quick, True, 0) for bound in (None, 0.4, 0.2)]
    assert wins == [True, True, False]
