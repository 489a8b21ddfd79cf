"""A format that the product does not have, added as one record and one reader."""

import torch
import torch.nn.functional as F

import moe_compiler
from moe_compiler.codegen.formats import READERS
from moe_compiler.codegen.formats.reader import FormatReader
from moe_compiler.codegen.parts.source import triton_type
from moe_compiler.lowering.ir.formats import FORMATS, WeightFormat
from tests.support.cases import TOLERANCE, assert_rows_close

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = WeightFormat("toy_e2m1", 99, torch.uint8, -6, 6, per_word=2, table=(*_SIZES, *(-n for n in _SIZES)), group=64)


class E2M1Reader(FormatReader):
    def emit_dequantize(self, source, to):
        with source.kernel(
            "dequantize", ["words", "SHIFT: tl.constexpr"], "A sign, two bits of exponent, and one more."
        ):
            source.add(f"""
                code = (words >> SHIFT).to(tl.uint16)
                bits = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
                return (bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0).to({triton_type(to.dtype)})
            """)


def _e2m1_values(words, scales, depth):
    feature = torch.arange(depth, device=words.device)
    codes = words.movedim(1, 2)[..., feature // 128, feature % 64].long() >> 4 * (feature % 128 // 64) & 15
    return torch.tensor(E2M1.table, dtype=torch.float64, device=words.device)[codes] * scales[..., feature // 64]


def test_a_format_is_one_record_and_one_reader(device, monkeypatch):
    monkeypatch.setitem(FORMATS, E2M1.name, E2M1)
    monkeypatch.setitem(READERS, E2M1, E2M1Reader)
    experts, hidden, inner, tensors, matrices = 3, 200, 72, {}, []
    for name, shape in [("w13", (2 * inner, hidden)), ("w2", (hidden, inner))]:
        original = torch.randn(experts, *shape, device=device) * shape[1] ** -0.5
        tensors[name], tensors[f"{name}_scale"] = moe_compiler.quantize(original, E2M1.name)
        matrices.append(_e2m1_values(tensors[name], tensors[f"{name}_scale"], shape[1]))
        assert (matrices[-1] - original).norm() < 0.13 * original.norm()
    for tokens in (1, 9, 12, 80, 150):  # matrix-vector kernels, tiles of three heights, and at 12 a training step
        x = torch.randn(tokens, hidden, dtype=torch.float16, device=device)
        weights, ids = torch.rand(tokens, experts, device=device).topk(2)
        x.requires_grad_(tokens == 12)
        gate, up = torch.einsum("th,tkoh->tko", x.double(), matrices[0][ids]).chunk(2, 2)
        want = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, matrices[1][ids], weights.double())
        assert_rows_close(got := moe_compiler.fused_experts(x, ids, weights, **tensors), want, TOLERANCE[torch.float16])
        if x.requires_grad:
            gradients = (torch.autograd.grad(each.square().sum(), x)[0] for each in (got, want))
            assert_rows_close(*gradients, 2 * TOLERANCE[torch.float16])
