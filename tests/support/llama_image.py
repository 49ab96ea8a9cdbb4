"""An image's layer with the real llama-server, a model small enough for an emulated CPU, and no Python or shell."""

import io
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from support.lab import need_program

MODEL = "/models/random.gguf"
_WIDTH = 512
_HEADS = 8


def find_server():
    return need_program("llama-server", "install conda-forge's llama.cpp (see docs/development.md)")


def layer():
    """Return a tar file with /app/llama-server, its libraries in /lib, and the model."""
    server = find_server()
    linked = subprocess.check_output(["ldd", server], text=True)
    data = io.BytesIO()
    with tempfile.TemporaryDirectory() as work, tarfile.open(fileobj=data, mode="w", dereference=True) as tar:
        tar.add(server, "app/llama-server")  # it looks for its libraries in ../lib
        for library in re.findall(r"=> (/\S+)", linked):
            tar.add(library, f"lib/{Path(library).name}")
        tar.add(re.findall(r"^\t(/\S+) \(", linked, re.MULTILINE)[0])
        _write_model(model := Path(work, "model"))
        model.chmod(0o644)
        tar.add(model, MODEL)
    return data.getvalue()


def _write_model(path):
    """Write one Llama block with random weights, whose words are single letters."""
    import gguf  # only .ci/full has these two
    import numpy

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)

    random = numpy.random.default_rng(0)
    rows = {"token_embd": len(tokens)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        rows[f"blk.0.{name}"] = _WIDTH
    for name, count in rows.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, (count, _WIDTH)).astype("float32"))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(_WIDTH, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
