"""Write release_0_2/int4_{avx512,avx2,default}.pt2 with commit b88fa26, which laid int4 out for the CPU at hand.

They stand for users' files: never renew them. Each program holds an input and its result as the buffers `x` and `y`.

cd OLD_CHECKOUT && ATEN_CPU_CAPABILITY=avx2 PYTHONPATH=. python THIS_CHECKOUT/tests/data/write_packed_exports.py
"""

from pathlib import Path

import torch

import moe_compiler
from tests.corpus.idioms import WhereIndexAdd

torch.manual_seed(0)
torch.set_grad_enabled(False)
block, x = WhereIndexAdd(80, 40, experts=2).eval(), torch.randn(1, 5, 80)
moe_compiler.quantize(block, "int4")
block.register_buffer("x", x)
block.register_buffer("y", block(x))
program = torch.export.export(block, (x,))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # it has this machine's paths
    node.meta.pop("from_node", None)  # and this holds addresses
torch.export.save(program, Path(__file__).parent / "release_0_2" / f"int4_{block.fused_weights.packing.lower()}.pt2")
