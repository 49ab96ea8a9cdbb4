"""Find a model's weights: in one file, in a folder, or in a repository of the Hugging Face cache."""

import json
import os

from ..model.parsers import natural
from ..model.workload import Weights
from ..system.reader import Reader

_FILES = Reader("")
_DEFAULT_QUANTISATION = "Q4_K_M"


def read_weights(path: str, revision: str) -> Weights:
    """Find the weights at a path.

    For a repository of GGUF files, `revision` may instead name a file or a quantisation.
    """
    if os.path.isdir(f"{path}/snapshots"):
        path = _snapshot(path, revision)
    files = _shards(path) if os.path.isfile(path) else _files_in(path, revision)
    try:
        return Weights(tuple(files), sum(map(os.path.getsize, files)), _heads(path))
    except OSError:
        return Weights()


def _snapshot(repository: str, revision: str) -> str:
    """Return a cached repository's folder for a revision, or else for main, or else the first that it has."""
    commits = _FILES.names(f"{repository}/snapshots")
    for name in filter(None, (revision, "main")):
        commit = (_FILES.text(f"{repository}/refs/{name}") or name).strip()
        if commit in commits:
            return f"{repository}/snapshots/{commit}"
    return f"{repository}/snapshots/{commits[0] if commits else ''}"


def _files_in(folder: str, quantisation: str) -> list[str]:
    """List the weights in a folder: its safetensors, or else its .bin files, or else one GGUF model."""
    entries = _FILES.names(folder)
    tensors = [entry for entry in entries if entry.endswith(".safetensors")]
    # Some repositories hold the same weights twice.
    unconsolidated = [entry for entry in tensors if not entry.startswith("consolidated")]
    binaries = [entry for entry in entries if entry.endswith(".bin")]
    if names := unconsolidated or tensors or binaries:
        return [os.path.join(folder, name) for name in names]

    # A large model's shards lie in a folder for each quantisation.
    entries += [f"{entry}/{name}" for entry in entries for name in _FILES.names(f"{folder}/{entry}")]
    wanted = (quantisation or _DEFAULT_QUANTISATION).upper()
    models = [entry for entry in entries if entry.endswith(".gguf") and "mmproj" not in entry]
    chosen = [entry for entry in models if wanted in entry.upper()]
    if not chosen and not quantisation:
        chosen = models
    return _shards(os.path.join(folder, chosen[0])) if chosen else []


def _shards(path: str) -> list[str]:
    """Return a file, or all the shards of a model if it is the first of them."""
    folder, name = os.path.split(path)
    stem, is_first_shard, _ = name.rpartition("-00001-of-")
    names = [name]
    if is_first_shard:
        names = [entry for entry in _FILES.names(folder or ".") if entry.startswith(f"{stem}-0")]
    return [os.path.join(folder, name) for name in names]


def _heads(folder: str) -> int:
    """Return the attention heads of the model's text part, or 0 if its config does not say."""
    try:
        config = json.loads(_FILES.text(f"{folder}/config.json") or "")
        return natural(str((config.get("text_config") or config).get("num_attention_heads"))) or 0
    except (ValueError, AttributeError, RecursionError):
        return 0
