"""What is shown of a command, and what of a log."""

import json
import shlex

import pytest

from numalaunch.model.phrases import quoted, quoted_program
from numalaunch.model.redact import redact_command, redact_text
from numalaunch.replicas.secrets import scrub, secrets_in
from support.secret_forms import IN_ARGUMENTS, IN_SHELL_TEXT, planted


@pytest.mark.parametrize("secret", ["hunter2", "482913570", "p@ss/hunter2", "aHVudGVyMg==", "-hunter2", "a hunter2;b"])
def test_a_secret_is_hidden_in_every_form(secret):
    core = max(secret.replace("/", " ").replace(";", " ").split(), key=len).strip("-=")
    commands = [["./serve", *planted(form, secret)] for form in IN_ARGUMENTS]
    commands += [["sh", "-c", shlex.join(words)] for words in commands]
    commands += [["bash", "-ec", form.replace("SECRET", secret)] for form in IN_SHELL_TEXT]
    for words in commands:
        shown = redact_command([*words, "--port", "8000"])
        assert (core in " ".join(shown), shown[-2:]) == (False, ["--port", "8000"]), shown
        assert core not in redact_text(shlex.join(words)) + quoted_program(shlex.join(words))


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve org/model -tp 2 --dtype float32 --max-model-len 131072 --enforce-eager --port {port}",
        "vllm serve m --tokenizer t --max-num-batched-tokens 131072 --ssl-keyfile=k.pem --api-server-count 2",
        "vllm serve /models/m --numa-bind --numa-bind-cpus 0-14 16-30 --served-model-name chat --host 0.0.0.0",
        "env OMP_NUM_THREADS=4 HF_HOME=/cache taskset -c 0-3 /app/llama-server -m m.gguf -c 4096 -ngl 0",
        "python3.12 -m sglang.launch_server --model-path Qwen/Qwen3-8B --mem-fraction-static 0.8 --device cpu",
        "numalaunch --mem-policy=bind --pin always --replica 0/2 -- my-server --model https://host:8443/a/m.gguf",
        """bash -lc 'cd /srv && . ./env.sh; exec vllm serve "$MODEL" -tp 2 --api-key "$KEY" 2>&1'""",
        """vllm serve m --kv-transfer-config '{"kv_connector": "UCM", "extra": {"cpu_affinity_cores": [1, 2]}}'""",
    ],
)
def test_ordinary_commands_stay_readable(line):
    assert redact_command(shlex.split(line)) == shlex.split(line)


@pytest.mark.parametrize(
    ("word", "shown"),
    [
        ("REDIS_PASS=1234", "REDIS_PASS=***"),
        ("--url=redis://me:p/s@host", "--url=redis://***"),
        ("--url=redis://me:p@ss@host:6379/0?a=b", "--url=redis://***@host:6379/0?***"),
        ("--notify=https://host/hooks/abc", "--notify=https://host/***"),
        ('{"dtype": "half", "redis": {"word": "x y"}}', '{"dtype":"half","redis":{"word":"***"}}'),
        ("[" * 5000, "***"),
    ],
)
def test_the_shape_of_a_hidden_value_stays(word, shown):
    assert redact_command(["env", word]) == ["env", shown]


def test_messages_name_values_and_paths_whole():
    for text in ("0-3 8", "4 GB", "/my models/out", "two"):
        assert quoted(text) == repr(text)
    assert quoted_program("HF_TOKEN=abc") == "'HF_TOKEN=***'"


def test_a_log_loses_each_hidden_value_and_its_parts_and_keeps_the_rest(tmp_path):
    command = ["vllm", "serve", "org/model", "-H", "X-Sign: one-4711", "--db", "pg://me:two%2D4711@host"]
    command += ["--extra", json.dumps({"word": "three-4711"})]
    secrets = secrets_in([command], {"ODD": "line\nfour-4711", "HOME": str(tmp_path), "LANG": "en_US.UTF-8"})
    assert "4711" not in scrub("one-4711 two-4711 three-4711 four-4711 {'api_key': ['five-4711']}", secrets)
    plain = f"loading org/model from {tmp_path}/cache in en_US.UTF-8: 12 tokens/s, max_tokens=16"
    assert scrub(plain, secrets) == plain
