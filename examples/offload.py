"""Generate with a model whose experts stay in host memory, and show how the cache on the GPU did. Needs transformers.

`python examples/offload.py openai/gpt-oss-120b` takes a GPU of 16 GB or more, and 64 GB of free host memory.
"""

import argparse
import time

import transformers

import moe_compiler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--quantize", help="a format such as int4, for a checkpoint in 16 bits")
parser.add_argument("--cache", help="the cache's size, such as 600MB; by default, most of the GPU's free memory")
parser.add_argument("--tokens", type=int, default=64)
options = parser.parse_args()

model = moe_compiler.from_pretrained(options.model, options.quantize, offload=True, cache_bytes=options.cache)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
prompt = tokenizer("A cache helps because", return_tensors="pt").to(model.device)

start = time.perf_counter()
ids = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
print(tokenizer.decode(ids[0]), f"\n\nin {time.perf_counter() - start:.1f} s, on {model.device}")

blocks = moe_compiler.status(model).values()
print(f"{sum(block.cache_hits for block in blocks)} hits, and {sum(block.cache_misses for block in blocks)} misses")
