"""Write a model's graphs and H100 kernels into a folder, with no GPU and no weights."""

import sys

import torch
from blocks import build

import moe_compiler

folder = sys.argv[1] if sys.argv[1:] else "dump"
with torch.device("meta"):
    model = build().bfloat16()
print(moe_compiler.dump(model, folder, target="sm_90"))
print(f"open {folder}/index.html")
