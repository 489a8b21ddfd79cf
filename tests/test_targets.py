"""Generated kernels compile for cards that are not here, and fit their shared memory."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from moe_compiler.lowering.schedule import token_buckets
from moe_compiler.lowering.target import TARGETS
from tests.cases import Case, Layer
from tests.offline import compile_kernels

QWEN = Case(experts=128, top_k=8, hidden=2048, inner=768, dtype=torch.bfloat16)
OTHERS = [
    Case("interleaved_transposed", 32, 4, 2880, 2880, torch.bfloat16, activation="clamped", bias=True),
    Case("modules", 8, 2, 4096, 14336),
    replace(QWEN, stored=torch.float32),
    replace(QWEN, dtype=torch.float32),
]


def compile_and_check(spec, target, tokens):
    kernels = compile_kernels(spec, tokens, target)
    assert len(kernels) >= 2
    for name, kernel in kernels.items():
        assert kernel.metadata.shared <= TARGETS[target].shared_memory, f"{name} at {tokens} tokens"
    return kernels


@pytest.mark.parametrize("target", TARGETS)
def test_every_bucket_fits(target):
    spec = Layer(QWEN, "meta").spec
    for tokens in token_buckets(spec):
        compile_and_check(spec, target, tokens)


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize("case", OTHERS, ids=str)
def test_other_layouts_and_dtypes_fit(case, target):
    for tokens in (1, 16, 4096):
        compile_and_check(Layer(case, "meta").spec, target, tokens)


@pytest.mark.parametrize("case", [QWEN, OTHERS[1]], ids=str)
def test_hopper_kernels_use_wide_loads_and_no_atomics(case):
    spec = Layer(case, "meta").spec
    decode, prefill = (compile_and_check(spec, "sm_90", tokens) for tokens in (1, 4096))
    assert "ld.global.v4" in decode["up_matvec"].asm["ptx"] and "ld.global.v4" in decode["down_matvec"].asm["ptx"]
    for name in ("up_matmul", "down_matmul"):
        assert "wgmma" in prefill[name].asm["ptx"] and "ld.global.b16" not in prefill[name].asm["ptx"]
    assert not any("atomic" in kernel.asm["ttir"] for kernel in [*decode.values(), *prefill.values()])
