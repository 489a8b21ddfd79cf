"""Random quantised weights, and a reference that reads them as docs/quantisation.md says. No code of the product's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from moe_compiler import fused_experts
from tests.support.cases import TOLERANCE, assert_slices_close


@dataclass(frozen=True)
class Quantized:
    format: str
    group_size: int | None = None
    activations: str | None = None
    power_of_two_scales: bool = False
    experts: int = 3
    hidden: int = 256
    inner: int = 128
    dtype: torch.dtype = torch.float16

    def __str__(self):
        return ",".join(f"{v}" for k, v in vars(self).items() if v != getattr(Quantized, k, None)).replace("torch.", "")

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("group_size", "activations", "power_of_two_scales")}


def dequantized(values, scales, depth, group_size=None):
    if values.dtype == torch.int8:
        return values.double() * scales[..., None]
    feature = torch.arange(depth, device=values.device)
    if values.dtype == torch.float8_e4m3fn:
        row = torch.arange(values.shape[-2], device=values.device)
        return values.double() * scales[..., row // 128, :][..., feature // 128]
    nibbles = values.movedim(-2, -3)[..., feature // 128, feature % 32].long() >> 4 * (feature % 128 // 32) & 15
    return (nibbles - 8).double() * scales.mT[..., feature // (group_size or 32) * (group_size != -1)]


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
FOUR_BITS = {  # the values of the codes, and the group by default
    "mxfp4": (E2M1, 32),
    "nvfp4": (E2M1, 16),
    "nf4": (NF4, 64),
    "int4_asymmetric": (range(-8, 8), 32),
}
NAMED = (*FOUR_BITS, "fp8_channel", "fp8_group")  # the formats that a dtype does not tell


def dequantized_as(name, depth, group_size, values, scales, zeros=None, global_scales=None):
    feature = torch.arange(depth, device=values.device)
    if name not in FOUR_BITS:
        return values.double() * (scales[..., None] if name == "fp8_channel" else scales.mT[..., feature // 128])
    table, group = FOUR_BITS[name]
    group = feature // (group_size or group) * (group_size != -1)
    codes = values.movedim(-2, -3)[..., feature // 128, feature % 32].long() >> 4 * (feature % 128 // 32) & 15
    matrix = torch.tensor(table, dtype=torch.float64, device=values.device)[codes]
    if name == "mxfp4":
        scales = 2.0 ** (scales.double() - 127)
    if name == "nvfp4":
        scales = scales.view(torch.float8_e4m3fn).double() * global_scales[..., None, :]
    return (matrix if zeros is None else matrix - zeros.mT[..., group]) * scales.mT[..., group]


class QuantizedLayer:
    def __init__(self, case, device):
        self.case, self.tensors = case, {}
        with torch.device(device):
            for name, width, depth in [("13", 2 * case.inner, case.hidden), ("2", case.hidden, case.inner)]:
                values, shape, deviation = self._random(width, depth)
                scales = (0.5 + torch.rand(case.experts, *shape)) * depth**-0.5 / deviation
                scales = scales.to(case.dtype) if case.format.startswith("int4") else scales
                if case.format == "int4_asymmetric":
                    self.tensors[f"w{name}_zero"] = torch.randint(-8, 8, scales.shape, dtype=torch.int8)
                if case.format == "mxfp4":
                    scales = (scales.log2() + 127).round().to(torch.uint8)
                if case.format == "nvfp4":
                    factors = self.tensors[f"w{name}_global_scale"] = (1 + torch.rand(case.experts, width)) / 1000
                    scales = (scales / factors[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
                bias = torch.randn(case.experts, width, dtype=case.dtype) / 2
                self.tensors |= {f"w{name}": values, f"w{name}_scale": scales, f"b{name}": bias}

    def _random(self, width, depth):
        case, blocks = self.case, -(-depth // 128)
        if case.format == "int8":
            return torch.randint(-127, 128, (case.experts, width, depth), dtype=torch.int8), (width,), 73
        if case.format.startswith("fp8"):
            shapes = {"fp8_block": (-(-width // 128), blocks), "fp8_channel": (width,), "fp8_group": (blocks, width)}
            return (64 * torch.randn(case.experts, width, depth)).to(torch.float8_e4m3fn), shapes[case.format], 64
        table, group = FOUR_BITS.get(case.format, FOUR_BITS["int4_asymmetric"])
        groups = 1 if case.group_size == -1 else -(-128 * blocks // (case.group_size or group))
        return (
            torch.randint(-(2**15), 2**15, (case.experts, blocks, width, 32), dtype=torch.int16),
            (groups, width),
            {"int4": 4.6, "int4_asymmetric": 6.5}.get(case.format, max(table) / 2),
        )

    def inputs(self, tokens):
        with torch.device(self.tensors["w2"].device):
            weights, ids = torch.rand(tokens, self.case.experts).topk(2)
            return torch.randn(tokens, self.case.hidden, dtype=self.case.dtype), ids, weights

    def __call__(self, x, ids, weights):
        name = self.case.format if self.case.format in NAMED else None
        return fused_experts(x, ids, weights, **self.tensors, format=name, **self.case.options)

    def reference(self, x, ids, weights, in_8_bits=False):
        """`in_8_bits` rounds the rows of both matmuls, or of the "first"."""
        case = self.case

        def project(name, expert, rows):
            found = (self.tensors.get(f"w{name}{kind}") for kind in ("", "_scale", "_zero", "_global_scale"))
            stored, sizes = [each if each is None else each[expert] for each in found], (rows.shape[1], case.group_size)
            matrix = (
                dequantized_as(case.format, *sizes, *stored)
                if case.format in NAMED
                else dequantized(*stored[:2], *sizes)
            )
            rounds = in_8_bits is True or (in_8_bits and name == "13")
            return (self._rounded(rows) if rounds else rows) @ matrix.T + self.tensors[f"b{name}"][expert]

        out = torch.zeros_like(x, dtype=torch.float64)
        for expert in range(self.case.experts):
            token, slot = torch.where(ids == expert)
            gate, up = project("13", expert, x[token].double()).chunk(2, 1)
            out = out.index_add(0, token, project("2", expert, F.silu(gate) * up) * weights[token, slot, None])
        return out

    def check_gradients(self, x, ids, weights):
        """Compare the result, and the gradients of the tokens and the routing weights."""
        leaves, d_out = [x.requires_grad_(), weights.requires_grad_()], torch.randn_like(x)
        ours, exact = (
            [out := run(x, ids, weights), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]
            for run in (self, self.reference)
        )
        for got, want in zip(ours, exact, strict=True):
            assert_slices_close(got.detach(), want.detach(), 2 * TOLERANCE[self.case.dtype])

    def _rounded(self, rows):
        size = rows.shape[1] if self.case.format == "mxfp4" else 128
        groups = F.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
        scale = groups.abs().amax(2, keepdim=True) / (127 if self.case.format == "int8" else 448)
        scale = 2 ** scale.log2().ceil() if self.case.power_of_two_scales else scale
        steps = (groups / scale).round() if self.case.format == "int8" else (groups / scale).to(torch.float8_e4m3fn)
        return (steps.double() * scale).flatten(1)[:, : rows.shape[1]]


# The format, the tokens' dtype, what is done to the first matmul's scales, and whether the quick kernels can take them.
EXTREME_SCALES = [
    ("mxfp4", torch.bfloat16, ("times", -40), True),
    ("mxfp4", torch.bfloat16, ("times", 50), True),
    ("mxfp4", torch.bfloat16, ("times", -90), False),
    ("mxfp4", torch.bfloat16, ("times", 90), False),
    ("mxfp4", torch.bfloat16, ("zeros", -127), True),
    ("mxfp4", torch.bfloat16, ("zeros", 48), True),
    ("mxfp4", torch.bfloat16, ("zeros", 127), False),
    ("mxfp4", torch.float16, ("zeros", -127), True),
    ("mxfp4", torch.float16, ("zeros", 16), False),
    ("int4", torch.float16, ("times", -10), False),
    ("int4", torch.float16, ("zeros", 20), False),
    ("nf4", torch.bfloat16, ("times", -40), True),
    ("nf4", torch.bfloat16, ("times", -90), False),
    ("nf4", torch.bfloat16, ("times", 90), False),
    ("nf4", torch.bfloat16, ("zeros", -100), True),
    ("nf4", torch.float16, ("zeros", -100), True),
    ("nf4", torch.float16, ("zeros", 20), False),
]


def make_scales_extreme(layer, kind, exponent):
    """Change a 4-bit layer's first scales in place, and return the factor for the tokens that makes up for it.

    "times" multiplies all of them by `2^exponent`. "zeros" makes the first 128 inputs' weights zero, under that scale.
    """
    case, tensors = layer.case, layer.tensors
    scales = tensors["w13_scale"] if case.format == "mxfp4" else tensors["w13_scale"].float()
    tensors["w13_scale"] = scales
    if kind == "times":
        scales.copy_(scales.int() + exponent if case.format == "mxfp4" else scales * 2.0**exponent)
        return 2.0**-exponent
    tensors["w13"][:, 0] = {"mxfp4": 0x0808, "int4": 0x8888 - 2**16, "nf4": 0x7777}[case.format]
    scales[:, : 2 if case.format == "nf4" else 4] = 127 + exponent if case.format == "mxfp4" else 2.0**exponent
    return 1
