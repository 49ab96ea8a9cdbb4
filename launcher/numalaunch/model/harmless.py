"""What is known to hold no secret. redact.py hides everything else, so a gap here costs only readability."""

from __future__ import annotations

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHELLS = _words("sh bash dash ash zsh ksh")
# The word after one of these is the model or the next program.
LEADING = _words("-- serve")
_COMMAND_WORDS = SHELLS | _words(
    """
    vllm sglang llama llama-server llama-cli llama-completion ollama whisper-server ray gunicorn uvicorn granian
    numalaunch torchrun srun mpirun uv uvx poetry conda micromamba pixi make docker
    env exec nice nohup setsid stdbuf time timeout taskset numactl chrt ionice tini dumb-init catatonit gosu sudo
    cd echo printf cat curl wget export unset set source eval sleep wait ulimit umask mkdir command test
    if then else elif fi for in while until do done serve server run start launch exit pipefail -- - . [ ] { }
    """
)
# The last word of a flag, variable or key whose value is a setting, a size or a place.
_SETTINGS = _words(
    """
    m model tokenizer revision name dtype type format quantization backend backends device devices method mode
    parser task runner executor connector role policy level class host address bind port url endpoint
    config file keyfile certfile path dir directory folder home root cache preload pythonpath tmpdir
    size len length count num tokens threads cpus cores nodes workers seqs layers rank ranks space utilization
    fraction timeout seed places affinity numa lang term shell hostname
    engine span pin replica settings hook watch
    """
)
_SECRET_WORD = re.compile(
    r"(api|access)?keys?|(hf|auth|access)?token|hft|pwd?|sig(nature)?|salt|bearer|cookies?"
    r"|headers?|.*(secret|passw|passphrase|credential).*|pass|creds?|auth(orization)?"
)
_SHORTENED = re.compile(r"--api[-_]ke?|--hf[-_]to?k?e?")
_FLAG = re.compile(r"--[a-z][a-z0-9]*([-_.][a-z0-9]+)*|-[a-zA-Z]{1,4}\d{0,3}(\.[a-z_]+)?")
_SMALL = re.compile(
    r"-?\d{1,5}(\.\d{1,6})?[kmgs]?|\d{1,3}([-,:|]\d{1,3})+|true|false|on|off|yes|no|none|auto|\{(port|replica|ranks)\}|",
    re.IGNORECASE,
)
_PLAIN = re.compile(r"[\w./:,|+~{}\[\]-]*")
_FILE = re.compile(
    r"@?(\.{0,2}/|~/)?([\w.-]+/)*[\w.-]+\.(py|pyz|sh|gguf|onnx|ya?ml|json|toml|txt|log)|\.{1,2}/[\w./-]+"
)
_IN_A_USUAL_FOLDER = re.compile(
    r"/(app|bin|data|dev|etc|home|mnt|models|opt|root|srv|tmp|usr|var|workspace)(/[\w.-]+)*/?"
)


def _words_in(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower())


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def names_a_secret(name: str) -> bool:
    """Under such a name not even a number is shown."""
    return bool(_SHORTENED.fullmatch(name)) or any(map(_SECRET_WORD.fullmatch, _words_in(name)))


def names_a_setting(name: str) -> bool:
    words = _words_in(name)
    return bool(words) and words[-1] in _SETTINGS and not names_a_secret(name)


def is_small(value: str) -> bool:
    """A short number, a CPU list or a switch."""
    return bool(_SMALL.fullmatch(value))


def is_plain(value: str) -> bool:
    """A name or a path, without the marks of credentials, a query or a text."""
    return bool(_PLAIN.fullmatch(value))


def is_known_word(word: str) -> bool:
    """A well-known program or subcommand, or a path that reads as one."""
    name = word.rpartition("/")[2] if word.startswith("/") and is_plain(word) else word
    is_program = name in _COMMAND_WORDS or re.fullmatch(r"python[23]?(\.\d\d?)?", name)
    return bool(is_program or _FILE.fullmatch(word) or _IN_A_USUAL_FOLDER.fullmatch(word))


def is_secret_itself(name: str) -> bool:
    """--api-key is one, and --api-key-file or --key-cache-size only has to do with one."""
    return bool(_SHORTENED.fullmatch(name)) or any(map(_SECRET_WORD.fullmatch, _words_in(name)[-1:]))


def is_key(key: str) -> bool:
    """Whether a key of a JSON object reads as the name of a field."""
    return bool(re.fullmatch(r"[a-z_]{1,40}|[A-Z_]{1,40}|[A-Z][a-z]*(-[A-Za-z]+)*", key))
