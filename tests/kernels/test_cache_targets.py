"""The kernels of the cache of offloaded experts, and those that read its slots, compile for cards that are not here."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime.offload.layout import Layout
from moe_compiler.runtime.offload.pool import SlotPool
from moe_compiler.runtime.offload.runner import _SlotLauncher
from moe_compiler.runtime.rounding import make_format
from tests.support.cases import Case, Layer
from tests.support.offline import compiling_for, spilled_bytes

META = torch.device("meta")


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_the_cache_compiles_with_wide_loads_and_no_spills(target, monkeypatch):
    monkeypatch.setattr("moe_compiler.runtime.offload.pool.is_capturing", lambda _: True)  # so that kernels do all
    spec = Layer(Case(experts=128, top_k=8, hidden=2048, inner=768, dtype=torch.bfloat16), "meta").spec
    spec = quantized_spec(spec, make_format("int4", None, None, False))
    layout = Layout.of(spec)
    pool, buffer = SlotPool(layout, 48, 4000, META), torch.empty(layout.size, dtype=torch.uint8, device=META)
    pool._constants = *pool._constants[:2], TARGETS[target].dependent_launch
    layer = SimpleNamespace(index=3, is_pageable=False, memory=SimpleNamespace(bytes=buffer))
    x, ids = torch.empty(1, 2048, dtype=spec.dtype, device=META), torch.empty(1, 8, dtype=torch.int64, device=META)
    with compiling_for(target) as compiled:
        pool.copy_layer(layer, buffer)
        with pool.holding(layer, ids) as table:
            arguments = [each for stack in pool.stacks for each in (stack, table)]
            _SlotLauncher(spec, layout, META).infer(x, ids, ids.to(x.dtype), arguments)
    assert {"claim_chosen", "claim_layer", "copy_experts", "release", "up_matvec"} <= compiled.keys()
    assert not any(map(spilled_bytes, compiled.values()))
    assert "ld.global.v4.b32" in compiled["copy_experts"].asm["ptx"]
    assert "ld.global.b8" not in compiled["copy_experts"].asm["ptx"]
