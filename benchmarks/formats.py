"""Time our weight formats against int4 and against bf16, with float activations: `python -m benchmarks.formats`.

The layers are `fused_experts` on random codes, since some formats come only from checkpoints.
"""

from __future__ import annotations

import argparse
from functools import partial

import torch

from benchmarks import table
from benchmarks.inputs import SHAPES, make_calls, make_weights
from benchmarks.peers import Layer
from benchmarks.timing import environment, graph_us
from moe_compiler import fused_experts
from tests.support.quantized import Quantized, QuantizedLayer

FORMATS = ("int4", "int4_asymmetric", "mxfp4", "nvfp4", "nf4", "int8", "fp8_block")


def random_layer(format: str, hidden: int, inner: int, experts: int, device: str) -> Layer:
    """Build a layer of random codes and scales, with no biases."""
    sizes = {"experts": experts, "hidden": hidden, "inner": inner}
    activations = "float" if format == "fp8_block" else None
    layer = QuantizedLayer(Quantized(format, activations=activations, dtype=torch.bfloat16, **sizes), device)
    del layer.tensors["b13"], layer.tensors["b2"]
    return layer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-30b", "gpt-oss-20b", "dsv3-tp8"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096, 16384])
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    rows = []
    for shape in args.shapes:
        w13, w2 = make_weights(shape)
        layers = {"bf16": partial(fused_experts, w13=w13, w2=w2)}
        layers |= {format: random_layer(format, *SHAPES[shape][:3], "cuda") for format in args.formats}
        for tokens in args.tokens:
            calls = make_calls(shape, tokens)
            for name, layer in layers.items():
                rows.append({"shape": shape, "tokens": tokens, "peer": name, "device_us": graph_us(layer, calls)})
    print(environment())
    for baseline in (name for name in ("int4", "bf16") if name in layers):
        for format in (name for name in args.formats if name != baseline):
            print(f"\n{format} over {baseline}\n\n{table.speedups(rows, format, [baseline])}")


if __name__ == "__main__":
    main()
