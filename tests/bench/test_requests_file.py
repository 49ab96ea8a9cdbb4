"""The user's own requests: what is sent, what is refused, what stays private, and the memory that they take."""

import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from numalaunch.bench.client import Client, open_session
from numalaunch.bench.load import Load, round_calls
from numalaunch.bench.requests_file import read_requests
from numalaunch.model.errors import LaunchError
from support.replicas import SERVER

PRIVATE = "a-private-word"
# Prints the MiB by which reading the file, and making a round of it, raise this process's peak memory.
GROWTH = """
import pathlib, sys
from numalaunch.bench.load import Load, round_calls
from numalaunch.bench.requests_file import read_requests

def peak():
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

before = peak()
calls = round_calls(Load(own=read_requests(sys.argv[1], {})), None, "", 0)
print(peak() - before)
"""


@pytest.fixture
def write(tmp_path):
    def write(*entries):
        path = tmp_path / "own.jsonl"
        path.write_text("\n".join(map(json.dumps, entries)))
        return str(path)

    return write


def received(path, api_key=None):
    """Send the file's first request to a real HTTP server, and return the request that it got."""
    got = []

    async def handler(request):
        got.append(request)
        return web.Response()

    async def send():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        load = Load(requests=1, own=read_requests(path, {}))
        async with TestServer(app) as server, open_session(api_key) as session:
            await Client(session, str(server.make_url("")), load).send_round(round_calls(load, None, "", 0), [])

    asyncio.run(send())
    return got[0]


def test_headers_are_sent_and_win_over_the_clients_own(write):
    headers = {"X-Tenant": "a b", "X-Priority": 3, "content-type": "application/x-mine", "authorization": "Basic YQ=="}
    got = received(write({"url": "/a", "body": {}, "headers": headers}), api_key="key").headers
    assert {name: got.getall(name) for name in headers} == {name: [str(value)] for name, value in headers.items()}


def test_the_key_and_the_type_stay_beside_other_headers(write):
    got = received(write({"url": "/a", "body": {}, "headers": {"X-Tenant": "a"}}), api_key="key").headers
    assert (got["Authorization"], got["Content-Type"]) == ("Bearer key", "application/json")


def test_params_join_the_query(write):
    params = {"q": "é &=#%2F+", "n": [1, 2.5], "exact": True}
    got = received(write({"url": "/search?page=1", "method": "GET", "params": params}))
    assert list(got.query.items()) == [("page", "1"), ("q", "é &=#%2F+"), ("n", "1"), ("n", "2.5"), ("exact", "true")]


def test_labels_and_empty_parts_change_nothing(write):
    plain = {"url": "/a", "body": {}}
    labelled = plain | {"custom_id": "7", "metadata": {"a": 1}, "headers": None, "params": {}, "cookies": {}}
    first, second = read_requests(write(plain, labelled), {})
    assert first == second


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"headers": [PRIVATE]}, "are not an object"),
        ({"headers": {"X-A": f"{PRIVATE}\r\nX-B: b"}}, "not one line of ASCII text"),
        ({"headers": {"X-A": None}}, "not one line of ASCII text"),
        ({"headers": {"X-A": "a", "x-a": "b"}}, "a name twice"),
        ({"headers": {"x_tenant": PRIVATE}}, "would not pass nginx"),
        ({"headers": {f"Authorization: {PRIVATE}": ""}}, "would not pass nginx"),
        ({"headers": {"Content-Length": "1"}}, "cannot be sent"),
        ({"headers": {"accept-encoding": "gzip"}}, "cannot be sent"),
        ({"params": f"q={PRIVATE}"}, 'the "params" of line 1'),
        ({"params": {"q": {"a": PRIVATE}}}, 'the "params" of line 1'),
        ({"params": {"q": None}}, 'the "params" of line 1'),
        ({"params": {"q": "\ud800"}}, 'the "params" of line 1'),
        *(({name: {"a": PRIVATE}}, "would not be sent") for name in ("Headers", "query", "cookies", "extra_headers")),
    ],
)
def test_a_part_that_cannot_be_sent_is_refused_without_its_value(write, part, words):
    with pytest.raises(LaunchError, match=words) as refusal:
        read_requests(write({"url": "/a", "body": {}, **part}), {})
    assert "line 1" in str(refusal.value)
    assert PRIVATE not in str(refusal.value)


@pytest.mark.usefixtures("nginx")
@pytest.mark.parametrize(
    ("fault", "error"),
    [(["--prefix", "/own/"], "HTTP 404 for line 2"), (["--fault", "cut", "--every", 3], "cut off for line")],
    ids=["missing page", "logged by nginx"],
)
def test_a_failed_requests_path_stays_out_of_all_that_is_written(bench, write, fault, error):
    request = {"body": {"prompt": "a", "max_tokens": 4}, "headers": {"X-User": PRIVATE}, "params": {"user": PRIVATE}}
    path = write({"url": "/own/a", **request}, {"url": f"/users/{PRIVATE}", **request})
    done = bench.run("--replicas", 1, "--rounds", 1, "--requests-from", path, "--", *SERVER, *fault, status=1)
    assert error in done.stdout
    files = [each.read_text() for each in bench.out.rglob("*") if each.is_file()]
    assert PRIVATE not in "".join([done.stdout, done.stderr, *files])


@pytest.mark.parametrize("form", ["{}", "[{}]"], ids=["lines", "array"])
def test_a_file_takes_little_more_memory_than_its_size(tmp_path, form):
    line = json.dumps({"url": "/a", "body": {"input": "\N{ROCKET} " + "é" * 80}}, ensure_ascii=False)
    separator = "\n" if form == "{}" else ","
    path = tmp_path / "own"
    path.write_text(form.format(separator.join([line] * 40_000)), encoding="utf-8")
    growth = float(subprocess.check_output([sys.executable, "-c", GROWTH, path]))
    assert growth < 1.5 * path.stat().st_size / 2**20


@pytest.mark.parametrize("padding", range(4))
def test_a_long_request_is_read_whole_wherever_its_characters_lie(tmp_path, padding):
    bodies = [{"input": "a" * padding + "\N{ROCKET}" * count} for count in (1, 5000, 200)]
    path = tmp_path / "own"
    path.write_text(json.dumps([{"url": "/a", "body": body} for body in bodies], ensure_ascii=False), encoding="utf-8")
    assert [json.loads(call.body) for call in read_requests(str(path), {})] == bodies
