"""An error about a config file points into it, and quotes nothing that could be a secret."""

import json
import shlex

import pytest

from support.machines import LAPTOP
from support.planning import refusal

SECRET = "hunter2swordfish"
BROKEN = [
    "api-key: {secret}: more",
    'api-key: "{secret}',
    "api-key: [{secret}",
    "api-key: *{secret}",
    "api-key: &{secret} 1\nother: &{secret} 2",
    "api-key: !{secret}!x y",
    "api-key: {secret}\x00",
    "%{secret}",
    "{secret}",
]
BADLY_TAGGED = [
    "api-key: !{secret} x",
    *(f"api-key: !!{tag} {{secret}}" for tag in ("int", "float", "bool", "timestamp", "set", "omap", "python/name:x")),
    "api-key: !!timestamp {{=: {secret}}}",
    "? [{secret}]\n: 1",
]
MISPLACED = [
    "{key}: {secret}",
    "{key}: 2\n  {secret}",
    "{key}: [{secret}, 1]",
    "{key}: !!str {secret}",
    "{key}: {{model: {secret}}}",
    "api-key: &key {secret}\n{key}: *key",
]


@pytest.fixture
def check(tmp_path):
    def check(command, content, key=""):
        path = tmp_path / "config.yaml"
        path.write_text(content.format(secret=SECRET, key=key))
        message = refusal(LAPTOP, command.replace("THE_PATH", str(path)))
        assert "config.yaml" in message
        assert SECRET not in message

    return check


@pytest.mark.parametrize(
    "content",
    [
        *BROKEN,
        *BADLY_TAGGED,
        "{secret}: 1",
        "api-key {secret}: 1",
        "{secret}:\n  a: 1",
        "reserve: 1\nreserve: {secret}",
    ],
)
def test_a_bad_settings_file(check, content):
    check("--settings THE_PATH ./app", content)


@pytest.mark.parametrize("key", ["reserve", "span", "cpus", "device", "switches"])
@pytest.mark.parametrize("content", MISPLACED)
def test_a_secret_in_place_of_a_setting(check, content, key):
    check("--settings THE_PATH ./app", content, key)


@pytest.mark.parametrize(("line", "shown"), [("span: nodes", "'nodes' from"), ("cpus: 5-2", "'5-2' from")])
def test_a_typo_is_still_quoted(tmp_path, line, shown):
    (tmp_path / "s.yaml").write_text(line)
    assert shown in refusal(LAPTOP, f"--settings {tmp_path}/s.yaml ./app")


UCM = shlex.quote(json.dumps({"kv_connector_extra_config": {"UCM_CONFIG_FILE": "THE_PATH"}}))
VLLM, SGLANG = "vllm serve m --config THE_PATH", "python -m sglang.launch_server --config THE_PATH"


@pytest.mark.parametrize("command", [VLLM, SGLANG, f"--store-cores 1 vllm serve m --kv-transfer-config {UCM}"])
@pytest.mark.parametrize("content", [*BROKEN, *BADLY_TAGGED])
def test_an_engines_file_that_cannot_be_read(check, command, content):
    check(command, content)


@pytest.mark.parametrize(("command", "key"), [(VLLM, "tensor-parallel-size"), (SGLANG, "tp-size")])
@pytest.mark.parametrize("content", MISPLACED)
def test_a_secret_in_place_of_an_engines_count(check, command, key, content):
    check(command, content, key)
