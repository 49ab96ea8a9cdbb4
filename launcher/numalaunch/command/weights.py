"""Find a model's weights: in one file, in a folder, or in a repository of the Hugging Face cache."""

from __future__ import annotations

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
    """By searching the text, since the json package would take longer to import than all the rest."""
    config = _FILES.text(f"{folder}/config.json") or ""
    _, _, rest = config[max(0, config.find('"text_config"')) :].partition('"num_attention_heads"')
    return natural(rest.partition(",")[0].partition("}")[0].strip(": \t\r\n")) or 0
