"""A server that cannot be believed: each of its answers is a failed request, and none ends the run."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from numalaunch.bench import client
from numalaunch.bench.client import Client, first_model, open_session
from numalaunch.bench.load import Call, Load, round_calls
from numalaunch.bench.results.stats import summarize

TEXT = json.dumps({"choices": [{"text": "a"}]})
DEEP = "[" * 200_000 + "]" * 200_000


def ending(tokens, prompt_tokens=3):
    return [TEXT, f'{{"usage": {{"completion_tokens": {tokens}, "prompt_tokens": {prompt_tokens}}}}}', "[DONE]"]


def ask(handler, job):
    async def run():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        async with TestServer(app) as server, open_session(None) as session:
            return await job(session, str(server.make_url("")))

    return asyncio.run(run())


def streaming(events, then_for_ever=None):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for event in events:
                await response.write(f"data: {event}\n\n".encode())
            while then_for_ever:
                await response.write(f"data: {then_for_ever}\n\n".encode() * 100)
                await asyncio.sleep(0)
        return response

    return handler


def send(handler, count=1, **load):
    async def job(session, url):
        samples, asked = [], Load(requests=count, output_tokens=(8, 8), **load)
        await Client(session, url, asked).send_round(round_calls(asked, "m", "", 0), samples)
        return samples

    return ask(handler, job)


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (streaming(ending(1_000_000)), "more tokens than were asked for"),
        (streaming(ending(9)), "more tokens than were asked for"),
        (streaming(ending("9" * 400)), "more tokens than were asked for"),
        (streaming(ending("9" * 5000)), "no completion in JSON"),
        (streaming(ending("true")), "no usage figures"),
        (streaming(ending("Infinity")), "no usage figures"),
        (streaming([TEXT, DEEP]), "no completion in JSON"),
        (streaming([], then_for_ever=TEXT), "goes on far beyond"),
    ],
)
def test_an_answer_that_cannot_be_true_counts_no_tokens(handler, words):
    (sample,) = send(handler)
    assert (sample.tokens, words in sample.error, len(sample.error) < 3000) == (0, True, True)


@pytest.mark.parametrize(
    ("handler", "extra_body", "tokens", "prompt_tokens"),
    [
        (streaming(ending(8)), {}, 8, 3),
        (streaming(ending(8), then_for_ever="[DONE]"), {}, 8, 3),
        (streaming(ending(8, "9" * 400)), {}, 8, 0),
        (streaming(ending(16)), {"n": 2}, 16, 3),
        (streaming(ending(50)), {"max_tokens": 50}, 50, 3),
        (streaming(ending(50)), {"max_tokens": None}, 50, 3),
    ],
)
def test_all_that_the_request_allows_is_counted(handler, extra_body, tokens, prompt_tokens):
    figures = summarize([send(handler, extra_body=extra_body)])
    assert (figures["tokens"], figures["prompt_tokens"], figures["failures"]) == (tokens, prompt_tokens, 0)


@pytest.mark.parametrize("text", ["<html>", "{}", '{"data": [1], "error": "full"}'])
def test_a_page_or_an_error_is_no_embedding(text):
    async def handler(_):
        return web.Response(text=text)

    assert send(handler, api="embeddings")[0].error == f"the answer holds no result: {text}"


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("plain", 0), ("[[0.5]]", 0), ('{"usage": {"completion_tokens": 7}}', 7), ('{"usage": {"output_tokens": 7}}', 7)],
)
def test_any_answer_serves_a_request_of_the_users(text, tokens):
    async def handler(request):
        return web.Response(text=text, status=201 if (request.method, request.path_qs) == ("GET", "/a?b=1") else 404)

    (sample,) = send(handler, own=(Call("/a?b=1", None, False, "GET", place="line 1"),))
    assert (sample.error, sample.tokens, sample.counts_tokens) == (None, tokens, bool(tokens))


def test_an_answer_without_an_end_fails(monkeypatch):
    monkeypatch.setattr(client, "_LONGEST_ANSWER", 1 << 20)
    assert send(streaming([], "x" * 1000), api="embeddings")[0].error == "the answer is over 1 MiB"


def test_no_redirect_is_followed():
    paths = []

    async def handler(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    assert (send(handler)[0].error, ask(handler, first_model)) == ("HTTP 307", None)
    assert paths == ["/v1/completions", "/v1/models"]


def test_no_connection_is_used_twice():
    connections = set()

    async def handler(request):
        connections.add(request.transport)
        return await streaming(ending(8))(request)

    assert [sample.tokens for sample in send(handler, 5, concurrency=1)] == [8] * 5
    assert len(connections) == 5


def test_a_list_of_models_that_is_deep_or_endless_names_none():
    async def deep(_):
        return web.Response(text=DEEP)

    assert [ask(handler, first_model) for handler in (deep, streaming([], "x" * 1000))] == [None, None]


def test_at_a_fixed_rate_requests_leave_on_schedule_without_waiting_for_answers():
    arrived = []

    async def answers_once_all_have_come(request):
        arrived.append(request)
        while len(arrived) < 5:
            await asyncio.sleep(0.01)
        return await streaming(ending(8))(request)

    samples = send(answers_once_all_have_come, 5, rate=50, concurrency=1)
    starts = sorted(sample.started for sample in samples)
    assert [start - starts[0] for start in starts] == pytest.approx([0, 0.02, 0.04, 0.06, 0.08], abs=0.002)
    assert [sample.tokens for sample in samples] == [8] * 5
