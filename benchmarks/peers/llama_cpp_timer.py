"""Times llama.cpp in process, through llama-cpp-python, for `compare.py --timer`. No HTTP or detokenizing is counted.

python llama_cpp_timer.py model.gguf THREADS < workload.json
"""

import json
import sys
import time

from llama_cpp import Llama

threads, workload = int(sys.argv[2]), json.load(sys.stdin)
model = Llama(sys.argv[1], n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)


def generate(ids: list[int], count: int) -> None:
    model.reset()
    for _ in zip(range(count), model.generate(ids, temp=0), strict=False):
        pass


prompts = []
for messages in workload["prompts"]:
    turns = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
    prompts.append(model.tokenize(f"{turns}<|im_start|>assistant\n".encode(), add_bos=False, special=True))
generate(model.tokenize(b"Warm up the kernels."), 8)
start = time.perf_counter()
for ids in prompts:
    generate(ids, workload["output_tokens"])
seconds = time.perf_counter() - start
output_tokens, prompt_tokens = len(prompts) * workload["output_tokens"], sum(map(len, prompts))
print(json.dumps({"output_tok_s": output_tokens / seconds, "prompt_tok_s": prompt_tokens / seconds}))
