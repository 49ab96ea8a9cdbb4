"""Requests that are too long to decode at once: the memory that they take, and that they are read as short ones are."""

import asyncio
import json
import random
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.http import StreamWriter
from aiohttp.test_utils import TestServer

from numalaunch.bench import json_values
from numalaunch.bench.autotune.result import _text_of
from numalaunch.bench.client import Client, open_session
from numalaunch.bench.load import Load, LongBody, round_calls
from numalaunch.bench.requests_file import read_requests
from numalaunch.model.errors import LaunchError

SIZE = 8 << 20
# What the decoding window, the connections and the server take, whatever the size of the file.
SPARE = 12 << 20
# Reads a file, spells it out for a fingerprint, and sends it on four connections at once to a server that drops it.
# Prints the bytes by which that raises this process's peak memory, and how it ended.
GROWTH = """
import asyncio, pathlib, sys
from aiohttp import web
from aiohttp.test_utils import TestServer
from numalaunch.bench.autotune.result import _text_of
from numalaunch.bench.client import Client, open_session
from numalaunch.bench.load import Load, round_calls
from numalaunch.bench.requests_file import read_requests
from numalaunch.model.errors import LaunchError

def peak():
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

async def drop(request):
    while await request.content.readany():
        pass
    return web.Response()

async def send(load):
    app = web.Application()
    app.router.add_post("/a", drop)
    samples = []
    async with TestServer(app) as server, open_session(None) as session:
        await Client(session, str(server.make_url("")), load).send_round(round_calls(load, None, "", 0), samples)
    return [sample.error for sample in samples]

before = peak()
try:
    own = read_requests(sys.argv[1], {"model": "mine"})
    assert sum(map(len, _text_of(own)))
    assert asyncio.run(send(Load(requests=4, own=own))) == [None] * 4
    ending = "sent"
except LaunchError as error:
    ending = error
print(peak() - before, ending)
"""


def repeated(unit, size):
    return unit * (size // len(unit.encode()))


def request(value):
    return '{"url": "/a", "body": {"input": ' + value + "}}"


SHAPES = {
    "base64": lambda size: request('"' + repeated("QUJD", size) + '"'),
    "not ASCII": lambda size: request('"\N{ROCKET}' + repeated("ж", size) + '"'),
    "escapes": lambda size: request('"' + repeated(r"\ud83d\ude80\n\"", size) + '"'),
    "token ids": lambda size: request("[" + repeated("1234,", size) + "1]"),
    "tensor in an array": lambda size: "[" + request("[" + repeated("[[0.5,1.5],[2.5,3.5]],", size) + "[]]") + "]",
    "small objects": lambda size: request("[" + repeated('{"a":"],","b":[1]},', size) + "{}]"),
    "many fields": lambda size: request("{" + ",".join(f'"{number:07}":1.5' for number in range(size // 14)) + "}"),
    "from Windows": lambda size: "\ufeff" + request("[" + repeated('\r\n    "é",', size) + "1]") + "\r\n",
    "label": lambda size: '{"url": "/a", "body": {}, "label": [' + repeated("1234,", size) + "1]}",
}
MALFORMED = {
    "cut text": lambda size: request("1") + "\n" + SHAPES["not ASCII"](size)[:-3],
    "cut array": lambda size: request("1") + "\n" + SHAPES["token ids"](size)[:-3],
    "cut line": lambda size: request("1") + "\n" + request("1")[:-1] + repeated("\n" + request('"\N{ROCKET}"'), size),
}


def saved(folder, text):
    path = folder / "own"
    path.write_bytes(text.encode(errors="surrogateescape"))
    return str(path)


def growth_and_ending(path):
    growth, ending = subprocess.check_output([sys.executable, "-c", GROWTH, path], text=True).split(maxsplit=1)
    return int(growth), ending.strip()


@pytest.mark.parametrize("shape", SHAPES)
def test_one_long_request_takes_about_twice_its_size_at_most(tmp_path, shape):
    growth, ending = growth_and_ending(saved(tmp_path, SHAPES[shape](SIZE)))
    assert ending == "sent"
    assert growth < 2 * SIZE + SPARE


@pytest.mark.parametrize("shape", MALFORMED)
def test_a_malformed_file_is_refused_in_little_more_than_its_size(tmp_path, shape):
    growth, ending = growth_and_ending(saved(tmp_path, MALFORMED[shape](SIZE)))
    assert "line 2 is not valid JSON; write one request on each line" in ending
    assert growth < 1.7 * SIZE


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_request_arrives_whole_with_its_length(tmp_path, shape):
    text = SHAPES[shape](300 << 10)
    got = []

    async def handler(request):
        got.append((request.content_length, await request.read()))
        return web.Response()

    async def send():
        app = web.Application()
        app.router.add_post("/a", handler)
        load = Load(requests=2, own=read_requests(saved(tmp_path, text), {"model": "mine"}))
        async with TestServer(app) as server, open_session(None) as session:
            await Client(session, str(server.make_url("")), load).send_round(round_calls(load, None, "", 0), [])

    asyncio.run(send())
    entry = json.loads(text.strip("\ufeff[]"))
    assert [json.loads(body) for _, body in got] == [entry["body"] | {"model": "mine"}] * 2
    assert [length for length, _ in got] == [len(body) for _, body in got]


def test_a_refusal_that_comes_before_the_bodys_end_keeps_its_status(tmp_path, monkeypatch):
    """uvicorn and gunicorn send a 401 or a 404 without reading the body, and then reset the connection."""
    load = Load(requests=1, own=read_requests(saved(tmp_path, SHAPES["base64"](1 << 20)), {}))
    write = StreamWriter.write
    samples = []

    async def write_and_be_refused(writer, block):
        monkeypatch.undo()
        await write(writer, block, drain=False)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n")

    async def send(url):
        async with open_session(None) as session:
            await Client(session, url, load).send_round(round_calls(load, None, "", 0), samples)

    monkeypatch.setattr(StreamWriter, "write", write_and_be_refused)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(send(f"http://127.0.0.1:{listener.getsockname()[1]}"))
    assert samples[0].error.startswith("HTTP 401")


def test_long_requests_are_equal_if_their_bodies_are(tmp_path):
    lines = [SHAPES["base64"](size) for size in (300 << 10, 300 << 10, 301 << 10)]
    first, same, other = read_requests(saved(tmp_path, "\n".join(lines)), {})
    assert isinstance(first.body, LongBody)
    assert first == same != other
    assert hash(first) == hash(same)


def test_a_long_value_may_lie_deep(tmp_path):
    text = request("[" * 600 + '"' + "a" * (300 << 10) + '"' + "]" * 600)
    (call,) = read_requests(saved(tmp_path, text), {})
    assert b"".join(call.body.spell_out()) == json.dumps(json.loads(text)["body"]).encode()


CHARACTERS = [*"a',]}[{: é\x7f\N{ROCKET}", r"\"", r"\\", r"\/", r"\n", r"\u00e9", r"\ud83d", r"\ude80"]
SCALARS = ["0", "-0", "1.50", "1E5", "-2e-7", "1" * 30, "true", "false", "null"]
NAMES = ['"a"', r'"\u0061"', '"b"', '"model"', '"gone"', '"stream"', '"' + "é" * 20 + '"']
FAULTS = ["", ",", "]", "}", '"', "\\", ":", "\n", "x", "NaN", "1e999", "\udce9", "\x0b"]


def random_json(chance, depth, kind=None):
    """Return JSON with repeated names, and with every way to spell a text, a number and a space."""
    kind = kind or chance.choice(["scalar", "text", "array", "object"] if depth else ["scalar", "text"])
    if kind == "scalar":
        return chance.choice(SCALARS)
    if kind == "text":
        return '"' + "".join(chance.choices(CHARACTERS, k=chance.randrange(30))) + '"'
    space = chance.choice(["", "", " ", "\r\n\t", " " * 40])
    members = [random_json(chance, depth - 1) for _ in range(chance.randrange(6))]
    if kind == "array":
        return f"[{space}{f'{space},{space}'.join(members)}{space}]"
    fields = [f"{chance.choice(NAMES)}{space}:{space}{member}" for member in members]
    return f"{{{space}{f'{space},{space}'.join(fields)}{space}}}"


def random_file(chance):
    body = random_json(chance, 3, chance.choice(["array", "object", "object"]))
    label = chance.choice(["NaN", random_json(chance, 1)])
    text = f'{{"label": {label}, "url": "/v1/completions", "params": {{"q": "a text of some length"}}, "body": {body}}}'
    if chance.random() < 0.4:
        place = chance.randrange(len(text))
        text = text[:place] + chance.choice(FAULTS) + text[place + chance.randrange(2) :]
    return chance.choice(["{0}", "{0}\n{0}", "[{0},\n{0}]"]).format(text)


def outcome(path, changes):
    """Return the text of the fingerprint and the values that are sent, or else the refusal."""
    try:
        calls = read_requests(path, changes)
    except LaunchError as error:
        return str(error)
    bodies = [b"".join(call.body.pieces) if isinstance(call.body, LongBody) else call.body for call in calls]
    return "".join(_text_of(calls)), [json.dumps(json.loads(body)) for body in bodies]


@pytest.mark.parametrize("seed", range(4))
def test_a_request_that_is_read_in_runs_gives_what_it_gives_when_read_whole(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    for _ in range(250):
        path = saved(tmp_path, random_file(chance))
        changes = chance.choice([{}, {"model": "mine", "gone": None}, {"stream": True}])
        with monkeypatch.context() as patch:
            patch.setattr(json_values, "_FIRST_WINDOW", 16)
            patch.setattr(json_values, "_LAST_WINDOW", 16)
            patch.setattr(json_values, "_LONGEST_RUN", chance.randrange(8, 80))
            in_runs = outcome(path, changes)
        at_once = outcome(path, changes)
        if "is not UTF-8" in at_once:  # runs may meet another fault first
            assert "is not UTF-8" in in_runs or "is not valid JSON" in in_runs
        else:
            assert in_runs == at_once
