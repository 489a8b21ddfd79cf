"""Compile a model whose expert loop Dynamo cannot capture, as one graph."""

import torch
from blocks import build

import moe_compiler.backend  # noqa: F401  (needed only in a checkout that is not installed)

device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = build().to(device).eval(), torch.randn(2, 32, 256, device=device)
with torch.no_grad():
    expected = model(x)
    got = torch.compile(model, backend="moe_compiler", fullgraph=True)(x)
torch.testing.assert_close(got, expected)
print("compiled as one graph, with the same result")
