"""Show of a command what is known to be harmless, and hide the rest. So a gap in the lists costs only readability."""

import json
import re
import shlex
from collections.abc import Sequence

from .patterns import lazy_pattern

HIDDEN = "***"
_ASSIGNMENT = lazy_pattern(r"([A-Z_][A-Z0-9_]*|(?:https?|no|all)_proxy)=([^=].*)", re.DOTALL)
_URL = lazy_pattern(r"([a-z][a-z0-9+]{0,15}://)(?:([^?#]*)@)?([^/?#]*)([^?#]*)([?#].*)?", re.DOTALL)
_HOST = lazy_pattern(r"([\w.-]*|\[[0-9a-f:]+\])(:(\d{1,5}|\{port\}))?")
# A quote that is never closed runs to the end.
_SHELL_PIECE = lazy_pattern(
    r"""(?P<blank>(?:[ \t]|\\\n)+)|(?P<operator>\d?[\n;&|<>()`]+)"""
    r"""|(?:"(?:\\.|[^"\\])*"?|'[^']*'?|\\.?|[^ \t\n;&|<>()`"'\\])+""",
    re.DOTALL,
)
_REFERENCE = lazy_pattern(r'"?\$([A-Z_]+|\{[A-Z_]+\}|[@*0-9])"?')
# JSON that is nested deeper than this is hidden unread.
_DEEPEST = 20
# A shell's -c, alone or among other letters, as in -exc.
_SHELL_TEXT_FLAG = lazy_pattern(r"-[a-z]*c[a-z]*")
_PYTHON = lazy_pattern(r"python[23]?(\.\d\d?)?")
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh"}
# The word after one of these is the model or the next program.
_LEADING = ("--", "serve")
_COMMAND_WORDS = """
    vllm sglang llama llama-server llama-cli llama-completion ollama whisper-server ray gunicorn uvicorn granian
    numalaunch torchrun srun mpirun uv uvx poetry conda micromamba pixi make docker
    env exec nice nohup setsid stdbuf time timeout taskset numactl chrt ionice tini dumb-init catatonit gosu sudo
    cd echo printf cat curl wget export unset set source eval sleep wait ulimit umask mkdir command test
    if then else elif fi for in while until do done serve server run start launch exit pipefail -- - . [ ] { }
"""
# The last word of a flag, variable or key whose value is a setting, a size or a place.
_SETTINGS = """
    m model tokenizer revision name dtype type format quantization backend backends device devices method mode
    parser task runner executor connector role policy level class host address bind port url endpoint
    config file keyfile certfile path dir directory folder home root cache preload pythonpath tmpdir
    size len length count num tokens threads cpus cores nodes workers seqs layers rank ranks space utilization
    fraction timeout seed places affinity numa lang term shell hostname
    engine span pin replica settings hook watch
"""
_SECRET_WORD = lazy_pattern(
    r"(api|access)?keys?|(hf|auth|access)?token|hft|pwd?|sig(nature)?|salt|bearer|cookies?"
    r"|headers?|.*(secret|passw|passphrase|credential).*|pass|creds?|auth(orization)?"
)
# argparse also takes these abbreviations of --api-key and --hf-token.
_SHORTENED = lazy_pattern(r"--api[-_]ke?|--hf[-_]to?k?e?")
_FLAG = lazy_pattern(r"--[a-z][a-z0-9]*([-_.][a-z0-9]+)*|-[a-zA-Z]{1,4}\d{0,3}(\.[a-z_]+)?")
_SMALL = lazy_pattern(
    r"-?\d{1,5}(\.\d{1,6})?[kmgs]?|\d{1,3}([-,:|]\d{1,3})+|true|false|on|off|yes|no|none|auto|\{(port|replica|ranks)\}|",
    re.IGNORECASE,
)
# A name or a path, without the marks of credentials, a query or a text.
_PLAIN = lazy_pattern(r"[\w./:,|+~{}\[\]-]*")
_JSON_KEY = lazy_pattern(r"[a-z_]{1,40}|[A-Z_]{1,40}|[A-Z][a-z]*(-[A-Za-z]+)*")
_FILE = lazy_pattern(
    r"@?(\.{0,2}/|~/)?([\w.-]+/)*[\w.-]+\.(py|pyz|sh|gguf|onnx|ya?ml|json|toml|txt|log)|\.{1,2}/[\w./-]+"
)
_IN_A_USUAL_FOLDER = lazy_pattern(
    r"/(app|bin|data|dev|etc|home|mnt|models|opt|root|srv|tmp|usr|var|workspace)(/[\w.-]+)*/?"
)


def redact_command(words: Sequence[str]) -> list[str]:
    return Redactor().command(words)


def redact_text(text: str) -> str:
    """Redact one value that a user typed: a URL, JSON, or a command as a shell would take it."""
    if _looks_like_json(text) or _URL.match(text):
        return Redactor().value("url", text)
    return Redactor().shell_text(text, is_command=True)


class Redactor:
    """This redacts, and remembers what it hid.

    `hidden` collects every hidden text, and `secrets` those of them that were named as keys, passwords or the like.
    """

    def __init__(self) -> None:
        self.hidden: list[str] = []
        self.secrets: list[str] = []

    def command(self, words: Sequence[str]) -> list[str]:
        walk = _Walk(self, previous="--")
        return [walk.word(word) for word in words]

    def shell_text(self, text: str, is_command: bool = False) -> str:
        """Redact a script. The start of a line is not taken for a program: it may be a comment or a here-document."""
        walk = _Walk(self, previous="--" if is_command else "", in_text=True)
        shown = []
        for match in _SHELL_PIECE.finditer(text):
            piece = match[0]
            if match["operator"]:
                walk = _Walk(self, previous="", in_text=True)
            elif _REFERENCE.fullmatch(piece):
                walk.previous = ""
            elif not match["blank"]:
                word = _unquoted(piece)
                redacted = walk.word(word)
                if redacted != word:
                    piece = shlex.quote(redacted) if " " in redacted else redacted
            shown.append(piece)
        return "".join(shown)

    def value(self, name: str, value: str) -> str:
        """Redact the value of a flag, a variable or a JSON key."""
        if _names_a_secret(name):
            if value and _is_secret_itself(name):
                self.secrets.append(value)
            return self.hide(value)
        is_setting = _names_a_setting(name)
        if url := _URL.fullmatch(value):
            return self._url(url, is_setting)
        if is_small(value) or (is_setting and _PLAIN.fullmatch(value)):
            return value
        if _looks_like_json(value):
            return self._json(name, value)
        return self.hide(value)

    def hide(self, value: str) -> str:
        """Remember a text, and return what stands in its place. An empty one stays empty."""
        self.hidden.append(value)
        return HIDDEN if value else ""

    def _url(self, url: re.Match[str], shows_path: bool) -> str:
        """Show a URL's scheme and host, and its path if that is a plain setting. Hide its credentials and query."""
        scheme, credentials, host, path, query = url.groups("")
        if credentials:
            self.secrets.append(credentials.partition(":")[2] or credentials)
        # What looks like the host may be part of a password, a path or a query.
        if "/" in credentials or "@" in query or not _HOST.fullmatch(host):
            return scheme + self.hide(url[0].removeprefix(scheme))
        if not (shows_path and _PLAIN.fullmatch(path)):
            path = path[:1] + self.hide(path[1:])
        login = self.hide(credentials) + "@" if credentials else ""
        return f"{scheme}{login}{host}{path}{query[:1]}{self.hide(query[1:])}"

    def _json(self, name: str, text: str) -> str:
        """Redact a JSON text. One with nothing to hide keeps its layout."""
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError):
            return self.hide(text)
        shown = self._json_value(name, document, 0)
        return text if shown == document else json.dumps(shown, separators=(",", ":"))

    def _json_value(self, name: str, value: object, depth: int) -> object:
        """Redact one value of a JSON document, which stands under the key `name`."""
        if isinstance(value, (list, dict)) and depth >= _DEEPEST:
            return HIDDEN
        if isinstance(value, list) and not _names_a_secret(name):
            return [self._json_value(name, item, depth + 1) for item in value]
        if isinstance(value, dict) and not _names_a_secret(name):
            return {self._json_key(key): self._json_value(key, item, depth + 1) for key, item in value.items()}
        if isinstance(value, str):
            # JSON inside a string is not read, since it could nest without end.
            return self.hide(value) if _looks_like_json(value) else self.value(name, value)
        if value is None:
            return None
        # What is left is a number, a boolean, or a list or object under a secret's name.
        text = json.dumps(value, ensure_ascii=False)
        return value if self.value(name, text) == text else HIDDEN

    def _json_key(self, key: str) -> str:
        return key if _JSON_KEY.fullmatch(key) else self.hide(key)


class _Walk:
    """This goes through one command. A flag governs the words up to the next flag, since it may take several."""

    def __init__(self, redactor: Redactor, previous: str, in_text: bool = False) -> None:
        self.redactor = redactor
        self.previous = previous
        # The words come from a shell's text, and a further text inside that is not read as a command.
        self.in_text = in_text
        self.flag = ""
        self.after_shell = False

    def word(self, word: str) -> str:
        """Return the next word of the command as it may be shown."""
        shown = self._flag(word) if self._is_flag(word) else self._operand(word)
        self.previous = word
        return shown

    def _is_flag(self, word: str) -> bool:
        """Return whether a word is a flag. One that follows --api-key may be a key that begins with a dash."""
        if word == "--":
            return True
        name = word.partition("=")[0]
        expects_a_secret = self.previous == self.flag and _is_secret_itself(self.flag)
        may_be_the_secret = expects_a_secret and not _names_a_setting(name)
        return bool(_FLAG.fullmatch(name)) and not may_be_the_secret

    def _flag(self, word: str) -> str:
        self.flag, equals, value = word.partition("=")
        if not equals:
            return word
        return f"{self.flag}={self.redactor.value(self.flag, value)}"

    def _operand(self, word: str) -> str:
        """Redact a word that is no flag: a flag's value, a shell's text, an assignment, a program or a model."""
        redactor = self.redactor
        if _names_a_secret(self.flag):
            return redactor.value(self.flag, word)
        is_shell_text = self.after_shell and _SHELL_TEXT_FLAG.fullmatch(self.previous)
        if is_shell_text and not self.in_text:
            return redactor.shell_text(word)
        if assignment := _ASSIGNMENT.fullmatch(word):
            name, value = assignment.groups()
            return f"{name}={redactor.value(name, value)}"
        if _is_known_word(word):
            self.after_shell |= word.rpartition("/")[2] in _SHELLS
            return word
        if self.previous not in _LEADING:
            follows_its_flag = self.previous == self.flag
            return redactor.value(self.flag if follows_its_flag else "", word)
        if " " in word and not self.in_text:  # a whole command that was quoted as one word
            return redactor.shell_text(word, is_command=True)
        return redactor.value("model", word)


def _looks_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _unquoted(piece: str) -> str:
    try:
        (word,) = shlex.split(piece)
    except ValueError:
        return piece
    return word


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a JSON object with a repeated key, whose earlier value would be shown unchecked."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _words_in(name: str) -> list[str]:
    """Split a name into its words in lower case, whether dashes, underscores or capitals part them."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower())


def _names_a_secret(name: str) -> bool:
    """Return whether a name has to do with a secret. Under such a name not even a number is shown."""
    return bool(_SHORTENED.fullmatch(name)) or any(map(_SECRET_WORD.fullmatch, _words_in(name)))


def _names_a_setting(name: str) -> bool:
    words = _words_in(name)
    return bool(words) and words[-1] in _SETTINGS.split() and not _names_a_secret(name)


def is_small(value: str) -> bool:
    """Return whether a value is a short number, a CPU list or a switch."""
    return bool(_SMALL.fullmatch(value))


def _is_known_word(word: str) -> bool:
    """Return whether a word is a well-known program or subcommand, or an ordinary path."""
    is_absolute_path = word.startswith("/") and _PLAIN.fullmatch(word)
    name = word.rpartition("/")[2] if is_absolute_path else word
    is_program = name in _SHELLS or name in _COMMAND_WORDS.split() or _PYTHON.fullmatch(name)
    return bool(is_program or _FILE.fullmatch(word) or _IN_A_USUAL_FOLDER.fullmatch(word))


def _is_secret_itself(name: str) -> bool:
    """Return whether a name's value is the secret, as for --api-key but not for --api-key-file."""
    return bool(_SHORTENED.fullmatch(name)) or any(map(_SECRET_WORD.fullmatch, _words_in(name)[-1:]))
