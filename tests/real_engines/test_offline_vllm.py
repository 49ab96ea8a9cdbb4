"""`numalaunch.place` before a real offline `vllm.LLM`, and after a real PyTorch."""

import ast
import shutil

from support import threads
from support.placed import finished, printed, two_cpus

# A module of the user's, where no launcher could see the engine.
ANSWERS = """
import os, psutil, vllm
from threads import busy_threads

def answer_and_masks(model):
    llm = vllm.LLM(model, dtype="float32", max_model_len=256, enforce_eager=True)
    greedy = vllm.SamplingParams(max_tokens=8, temperature=0)
    answer = llm.generate("The capital of France is", greedy)[0].outputs[0].text
    (worker,) = [each for each in psutil.Process().children(recursive=True) if each.name().startswith("VLLM::Worker")]
    computing = busy_threads(worker, lambda: llm.generate([f"{number} {'word ' * 200}" for number in range(2)], greedy))
    return answer, [sorted(os.sched_getaffinity(thread)) for thread in computing]
"""


def test_the_worker_of_an_offline_engine_computes_on_the_planned_cpu(vllm_cpu, tmp_path):
    """vLLM's processes import the script again, and so call `place` too."""
    shutil.copy(threads.__file__, tmp_path)
    (tmp_path / "answers.py").write_text(ANSWERS)
    code = f"""
    plan = numalaunch.place(engine="vllm", replica=(1, 2), reserve=0)
    # With both CPUs in the mask again, only the bind list can put the worker on its CPU.
    if __name__ == "__main__":
        os.sched_setaffinity(0, [FIRST, SECOND])
        import answers
        result = (list(plan.ranks[0].cpus), plan.enforced_by, *answers.answer_and_masks({str(vllm_cpu.model)!r}))
        with open("result", "w") as file:
            print(result, file=file)
    """
    finished(tmp_path, code, python=vllm_cpu.prefix / "bin/python", env=vllm_cpu.env)
    planned, enforced_by, answer, masks = ast.literal_eval((tmp_path / "result").read_text())
    assert (planned, enforced_by, masks) == ([two_cpus()[1]], "engine", [planned])
    assert "Paris" in answer


def test_a_loaded_pytorch_is_resized_for_new_threads_too(vllm_cpu, tmp_path):
    code = """
    import torch
    from concurrent.futures import ThreadPoolExecutor
    before = torch.get_num_threads()
    numalaunch.place(num_cpus=1)
    print((before > 1, torch.get_num_threads(), ThreadPoolExecutor().submit(torch.get_num_threads).result()))
    """
    assert printed(tmp_path, code, python=vllm_cpu.prefix / "bin/python") == (True, 1, 1)
