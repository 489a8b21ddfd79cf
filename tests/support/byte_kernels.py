"""Checks in Triton's interpreter that the kernels read a weight container's bytes rightly, and do not keep them."""

import gc
import weakref

import torch

import moe_compiler
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.runtime.portable import Portable
from tests.corpus.idioms import WhereIndexAdd

if __name__ == "__main__":
    torch.manual_seed(0)
    x, routing = torch.randn(2, 32).half(), (torch.tensor([[0, 1], [1, 0]]), torch.rand(2, 2))
    for form in ["fp8_block", "int4"]:
        moe_compiler.quantize(block := WhereIndexAdd(experts=2).half(), form)
        store = block.fused_weights
        spec = BlockSpec.parse(store.resolve(routing[0], store.spec).spec)
        want = Portable(spec).infer(x, *routing, list(store.stored().values()))
        for trains in (False, False, True):
            got = store.run(x.clone().requires_grad_(trains), *routing, store.spec).detach()
            torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-3)
        memory = weakref.ref(store.w2.untyped_storage())
        store.w2.data = store.w2.data.clone()  # as offloading does
        gc.collect()
        assert memory() is None
        torch.testing.assert_close(store.run(x, *routing, store.spec), want, rtol=1e-2, atol=1e-3)
