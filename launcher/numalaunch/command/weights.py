"""Find a model's weights: in one file, in a folder, or in a repository of the Hugging Face cache."""

import json
import os

from ..model.parsers import natural
from ..model.plan import Weights
from ..system.reader import Reader

_FILES = Reader("")
_DEFAULT_QUANTISATION = "Q4_K_M"


def read_weights(path: str, revision: str) -> Weights:
    """For a repository of GGUF files, `revision` may instead name a file or a quantisation."""
    if os.path.isdir(f"{path}/snapshots"):
        path = _snapshot(path, revision)
    files = _shards(path) if os.path.isfile(path) else _files_in(path, revision)
    try:
        return Weights(tuple(files), sum(map(os.path.getsize, files)), _heads(path))
    except OSError:
        return Weights()


def _snapshot(repository: str, revision: str) -> str:
    commits = _FILES.names(f"{repository}/snapshots")
    named = (_FILES.text(f"{repository}/refs/{name}") or name for name in (revision, "main") if name)
    commit = next((name.strip() for name in named if name.strip() in commits), commits[0] if commits else "")
    return f"{repository}/snapshots/{commit}"


def _files_in(folder: str, quantisation: str) -> list[str]:
    entries = _FILES.names(folder)
    tensors = [entry for entry in entries if entry.endswith(".safetensors")]
    # Some repositories hold the same weights twice.
    names = [entry for entry in tensors if not entry.startswith("consolidated")] or tensors
    if names := names or [entry for entry in entries if entry.endswith(".bin")]:
        return [os.path.join(folder, name) for name in names]
    # A large model's shards lie in a folder for each quantisation.
    entries += [f"{entry}/{name}" for entry in entries for name in _FILES.names(f"{folder}/{entry}")]
    wanted = (quantisation or _DEFAULT_QUANTISATION).upper()
    models = [entry for entry in entries if entry.endswith(".gguf") and "mmproj" not in entry]
    chosen = [entry for entry in models if wanted in entry.upper()] or ([] if quantisation else models)
    return _shards(os.path.join(folder, chosen[0])) if chosen else []


def _shards(path: str) -> list[str]:
    folder, name = os.path.split(path)
    stem, split, _ = name.rpartition("-00001-of-")
    names = [entry for entry in _FILES.names(folder or ".") if entry.startswith(f"{stem}-0")] if split else [name]
    return [os.path.join(folder, name) for name in names]


def _heads(folder: str) -> int:
    """The attention heads of the model's text part, or 0 if its config does not say."""
    try:
        config = json.loads(_FILES.text(f"{folder}/config.json") or "")
        return natural(str((config.get("text_config") or config).get("num_attention_heads"))) or 0
    except (ValueError, AttributeError, RecursionError):
        return 0
