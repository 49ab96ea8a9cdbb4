"""The app that bench-embeddings serves. A POST of {"input": [TEXT, ...]} gets embeddings.

EMBED_MODEL is an .onnx file or a Transformers folder, and EMBED_TOKENIZER a tokenizer.json.
"""

import os

import pool_app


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
    threads = pool_app.take_a_share()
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
app = pool_app.serving(embed)
