"""An fp8 checkpoint loads rightly, or is refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from tests.corpus.idioms import Block
from tests.support.quantized import dequantized

pytestmark = pytest.mark.usefixtures("shared_analyses")


class GateThenUp(Block):
    def make_experts(self, hidden, inner):
        self.w13 = nn.Parameter(torch.randn(self.n, 2 * inner, hidden))
        self.w2 = nn.Parameter(torch.randn(self.n, hidden, inner))

    def matrices(self, expert):
        return self.w13[expert], self.w2[expert]

    def mix(self, x, ids, weights):
        out = torch.zeros_like(x)
        for expert in range(self.n):
            token, slot = torch.where(ids == expert)
            first, second = self.matrices(expert)
            gate, up = F.linear(x[token], first).chunk(2, 1)
            out.index_add_(0, token, F.linear(F.silu(gate) * up, second) * weights[token, slot, None])
        return out


class Flat(GateThenUp):
    def make_experts(self, hidden, inner):
        super().make_experts(hidden, inner)
        self.w13 = nn.Parameter(self.w13.data.flatten(0, 1))

    def matrices(self, expert):
        return self.w13.view(self.n, -1, self.w13.shape[1])[expert], self.w2[expert]


def checkpoint(block, apart=False, **options):
    """Quantises the block, and returns a state dict under its original keys."""
    state = {"router.weight": block.router.weight}
    for name, weight in [("w13", block.w13), ("w2", block.w2)]:
        parts = weight.view(-1, *weight.shape[-2:]).chunk(1 + (apart and name == "w13"), 1)
        values, scales = zip(*(moe_compiler.quantize(part, "fp8_block", **options) for part in parts), strict=True)
        state[name], state[f"{name}_scale_inv"] = (torch.cat(each, 1).squeeze(0) for each in (values, scales))
    moe_compiler.quantize(block, "fp8_block")
    return state


def assert_loads(block, state, want):
    block.load_state_dict(state)
    got = dequantized(*map(block.fused_weights.state_dict().get, ("w13", "w13_scale")), want.shape[-1])
    assert (got.view(want.shape) - want).norm() < 0.04 * want.norm()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.bfloat16])
def test_scales_that_are_powers_of_two(dtype):
    want = (block := GateThenUp(160, 128, 4)).w13.detach()
    state = checkpoint(block, power_of_two_scales=True)
    scales = {name: value for name, value in state.items() if "scale" in name}
    for name, value in scales.items():
        state[name] = value.to(dtype) if dtype.itemsize > 1 else (value.log2() + 127).to(torch.uint8).view(dtype)
    assert_loads(block, state, want)
    assert torch.equal(block.state_dict()["fused_weights.w2_scale"], scales["w2_scale_inv"])


@pytest.mark.parametrize(
    ("keys", "dtype", "message"),
    [
        (["w2_scale_inv"], torch.int32, "w2_scale_inv is torch.int32"),
        (["w2_scale_inv"], torch.float8_e4m3fn, "w2_scale_inv is torch.float8_e4m3fn"),
        (["w2"], torch.float8_e5m2, "must all be e4m3"),
        (["w13", "w2"], torch.bfloat16, "have been converted to torch.bfloat16"),
    ],
)
def test_other_dtypes_are_refused(keys, dtype, message):
    state = checkpoint(block := GateThenUp(160, 128, 4))
    with pytest.raises(RuntimeError, match=message):
        block.load_state_dict(state | {key: state[key].to(dtype) for key in keys})


@pytest.mark.parametrize(("inner", "apart"), [(256, True), (256, False), (160, False), (200, False), (96, False)])
def test_gate_and_up_load_if_their_blocks_are_the_stores(inner, apart):
    want = (block := GateThenUp(160, inner, 4)).w13.detach()
    want[:, inner:] *= 3
    assert_loads(block, checkpoint(block, apart), want)


@pytest.mark.parametrize("power_of_two_scales", [False, True])
@pytest.mark.parametrize("inner", [96, 160, 200])
def test_gate_and_up_that_were_quantised_apart_in_short_blocks_are_refused(inner, power_of_two_scales):
    state = checkpoint(block := GateThenUp(160, inner, 4), apart=True, power_of_two_scales=power_of_two_scales)
    before = block.fused_weights.w13_scale.clone()
    with pytest.raises(RuntimeError, match="quantised apart"):
        block.load_state_dict(state)
    assert torch.equal(block.fused_weights.w13_scale, before)


def test_experts_in_one_matrix_load_only_if_each_starts_a_block():
    want = (block := Flat(160, 64, 2)).w13.detach()
    assert_loads(block, checkpoint(block), want)
    state = checkpoint(block := Flat(160, 112, 2))
    with pytest.raises(RuntimeError, match="no block of scales across two matrices"):
        block.load_state_dict(state)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_fused_experts_refuses_scales_in_bytes(dtype):
    state = checkpoint(GateThenUp(160, 128, 4), power_of_two_scales=True)
    inputs = (torch.randn(1, 160), torch.tensor([[0]]), torch.ones(1, 1), state["w13"], state["w2"])
    with pytest.raises(TypeError, match="w2_scale: expected"):
        moe_compiler.fused_experts(*inputs, w13_scale=state["w13_scale_inv"], w2_scale=state["w2_scale_inv"].to(dtype))
