"""Make real libraries compute, and count the threads that each uses. This runs in the servers' Python."""

import os
import resource
import tempfile


def thread_names():
    names = []
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as file:
            names.append(file.read().strip())
    return names


def started_by(work):
    """How many threads `work` starts."""
    before = set(os.listdir("/proc/self/task"))
    work()
    return len(set(os.listdir("/proc/self/task")) - before)


def openblas():
    """Its pool starts as it loads, and the caller computes too."""
    return 1 + started_by(lambda: __import__("numpy"))


def opencv():
    import cv2
    import numpy

    image = numpy.ones((1500, 1500, 3), "uint8")
    return 1 + started_by(lambda: cv2.resize(image, (2000, 2000), interpolation=cv2.INTER_CUBIC))


def opencv_faults():
    """How many page faults one job on an image takes, once the first jobs have sized the heap."""
    import cv2
    import numpy

    image = numpy.ones((960, 1280, 3), "uint8")

    def job():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        cv2.Canny(cv2.GaussianBlur(cv2.flip(image, 0), (7, 7), 0), 50, 150)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    return [job() for _ in range(6)][-1]


def kept_after_a_burst(threads=12):
    """How many MiB stay resident once these threads have each, in turn, used and freed 24 MiB in small blocks."""
    import threading

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize() >> 20

    turn = threading.Lock()
    all_done = threading.Barrier(threads)

    def work():
        with turn:
            [b"x" * (1 << 20) for _ in range(24)]
        all_done.wait()

    before = resident()
    started = [threading.Thread(target=work) for _ in range(threads)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()
    return resident() - before


def polars():
    import polars

    polars.DataFrame({"a": range(100_000)}).group_by(polars.col("a") % 7).len()
    return sum(name.removeprefix("polars-").isdigit() for name in thread_names())


def rayon():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    return started_by(lambda: tokenizer.encode_batch(["word"] * 1000))


def ctranslate2():
    """It computes in a thread of its own, and that thread's OpenMP team."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        _save_tiny_model(folder)
        generator = ctranslate2.Generator(folder)
    return 1 + started_by(lambda: generator.generate_batch([["<s>"] * 64] * 16, max_length=66))


def _save_tiny_model(folder, width=128):
    import numpy
    from ctranslate2.specs import TransformerDecoderModelSpec

    def ones(*shape):
        return numpy.full(shape, 0.01, "float32")

    words = ["<s>", "</s>", "<unk>", "word"]
    spec = TransformerDecoderModelSpec.from_config(num_layers=1, num_heads=2)
    decoder = spec.decoder
    (layer,) = decoder.layer
    decoder.embeddings.weight = ones(len(words), width)
    decoder.projection.weight = ones(len(words), width)
    layer.self_attention.linear[0].weight = ones(3 * width, width)
    for linear in (layer.self_attention.linear[1], layer.ffn.linear_0, layer.ffn.linear_1):
        linear.weight = ones(width, width)
    for norm in (decoder.layer_norm, layer.self_attention.layer_norm, layer.ffn.layer_norm):
        norm.gamma = ones(width)
        norm.beta = ones(width)
    spec.register_vocabulary(words)
    spec.validate()
    spec.save(folder)


def counts():
    return {library.__name__: library() for library in (openblas, opencv, polars, rayon, ctranslate2)}


def report(measure=counts):
    """Leave the counts, or another result, in a file that is named after this process."""
    seen = measure()
    with open(f"{os.getpid()}.part", "w") as file:
        print(seen, file=file)
    os.rename(file.name, f"{os.getpid()}.worker")
