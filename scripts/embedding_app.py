"""The app that bench-embeddings serves: a POST of {"input": [TEXT, ...]} gets embeddings, and a GET the worker's pid.

EMBED_MODEL is an .onnx file or a Transformers folder, and EMBED_TOKENIZER a tokenizer.json. The app leaves threads to
the runtime, unless EMBED_SHARES names a folder of shares: then it pins itself to one, as its author would by hand.
With EMBED_IN_THREADS it computes in a pool of threads, as FastAPI does for a plain `def`.
"""

import asyncio
import json
import os
from pathlib import Path


def take_a_share(folder):
    """Each file holds a thread count and CPUs. Of two workers, only one can rename it."""
    for path in sorted(Path(folder).glob("*.free")):
        try:
            threads, cpus = json.loads(path.rename(path.with_suffix(".taken")).read_text())
        except FileNotFoundError:
            continue
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cpus)
        os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
        return threads
    raise RuntimeError(f"no share is left in {folder}")


def load_onnx(path, threads):
    import numpy
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {name: numpy.array(ids) for name, ids in inputs.items()})[0]


def load_torch(path):
    import torch
    from transformers import BertModel

    model = BertModel.from_pretrained(path, dtype=torch.float32).eval().requires_grad_(False)
    return lambda inputs: model(**{name: torch.tensor(ids) for name, ids in inputs.items()})[0].numpy()


def load():
    threads = take_a_share(os.environ["EMBED_SHARES"]) if "EMBED_SHARES" in os.environ else 0
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(os.environ["EMBED_TOKENIZER"])
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    path = os.environ["EMBED_MODEL"]
    model = load_onnx(path, threads) if path.endswith(".onnx") else load_torch(path)

    def embed(texts):
        batch = tokenizer.encode_batch([texts] if isinstance(texts, str) else texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {name: [getattr(tokens, field) for tokens in batch] for name, field in fields.items()}
        return {"data": [{"embedding": row} for row in model(inputs).mean(axis=1).tolist()]}

    return embed


embed = load()
embed("a first request, which shows at once that it works")


async def app(scope, receive, send):
    text, more = b"", True
    while more:
        message = await receive()
        text, more = text + message.get("body", b""), message.get("more_body")
    if scope["method"] != "POST":
        answer = os.getpid()
    elif "EMBED_IN_THREADS" in os.environ:
        answer = await asyncio.to_thread(embed, json.loads(text)["input"])
    else:
        answer = embed(json.loads(text)["input"])
    body = json.dumps(answer).encode()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})
