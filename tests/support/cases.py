"""Specs in every layout, with random weights and an fp64 reference that shares no code with the product."""

import copy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.low_rank import Term, padded_rank
from moe_compiler.lowering.ir.operands import Operand, Projection, View
from moe_compiler.lowering.ir.pointwise import GATE, UP, call
from moe_compiler.runtime.dropout import draws

LAYOUTS = [
    "stacked",
    "transposed",
    "interleaved",
    "interleaved_transposed",
    "up_first",
    "separate",
    "modules",
    "offset",
]

ACTIVATIONS = {
    "swiglu": (call("silu", GATE) * UP, lambda g, u: F.silu(g) * u),
    "clamped": (
        (call("maximum", call("minimum", UP, 1.0), -1.0) + 1)
        * call("minimum", GATE, 1.0)
        * call("sigmoid", 1.702 * call("minimum", GATE, 1.0)),
        lambda g, u: (u.clamp(-1, 1) + 1) * g.clamp(max=1) * torch.sigmoid(1.702 * g.clamp(max=1)),
    ),
    "relu2": (call("relu", UP) ** 2, lambda g, u: u.relu() ** 2),
}

# Relative error of each output row: a few roundings to the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2, torch.float64: 1e-12}


@dataclass(frozen=True)
class Case:
    layout: str = "stacked"
    experts: int = 8
    top_k: int = 2
    hidden: int = 64
    inner: int = 96
    dtype: torch.dtype = torch.float16
    stored: torch.dtype | None = None
    activation: str = "swiglu"
    bias: bool = False
    weight_at: str = "output"
    scale: float = 1.0
    shared: bool = False
    ranks: tuple = (0, 0)  # for each layer a rank, or (rank, scale, dropout) for each of its terms

    def __str__(self):
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k)]
        return ",".join(changed).replace("torch.", "") or "default"


def terms_of(ranks):
    layers = [[(each,)] * bool(each) if isinstance(each, int) else each for each in ranks]
    return tuple(tuple(Term(*term) for term in layer) for layer in layers)


class Layer:
    """`matrices[name]` is a list of each expert's matrix or bias: views of the tensors in `tensors`."""

    def __init__(self, case, device="cpu"):
        self.case, self.device, self.seeds = case, device, []
        self.tensors, self.operands, self.views, self.matrices = [], [], {}, {}
        gated = ACTIVATIONS[case.activation][0].has(GATE)
        self._allocate(["gate", "up"] if gated else ["up"], case.inner, case.hidden)
        self._allocate(["down"], case.hidden, case.inner)
        self.spec = BlockSpec(
            case.experts, case.top_k, hidden=case.hidden, inner=case.inner, out_features=case.hidden,
            dtype=case.dtype, out_dtype=case.dtype, operands=tuple(self.operands),
            gate=self._projection("gate") if gated else None, up=self._projection("up"), down=self._projection("down"),
            activation=ACTIVATIONS[case.activation][0], weight_at=case.weight_at, scale=case.scale,
        )  # fmt: skip
        if case.shared:
            self._add_shared_expert()
        if any(case.ranks):
            self._add_factors()

    def _add_factors(self):
        """The first layer's wide factor has its rows in the order of the base's."""
        case, names = self.case, [name for name in self.views if name in ("gate", "up")]
        layers = [(names, case.hidden, case.inner), (["down"], case.inner, case.hidden)]
        self.terms = terms_of(case.ranks)
        for rank, (names, depth, width) in zip(map(padded_rank, self.terms), layers, strict=True):
            for part, shape in [("a", (rank, depth)), ("b", (len(names) * width, rank))] if rank else ():
                tensor = torch.randn(case.experts, *shape, device=self.device, dtype=case.dtype) * shape[1] ** -0.5
                for index, name in enumerate(names):
                    rows = (
                        tensor[:, index :: len(names)]
                        if "interleaved" in case.layout
                        else tensor.chunk(len(names), 1)[index]
                    )
                    rows = rows if part == "b" else tensor
                    self.views[f"{name}_{part}"] = View(len(self.operands), rows.storage_offset(), *rows.stride())
                    self.matrices[f"{name}_{part}"] = rows.unbind()
                self.operands.append(Operand.of(tensor))
                self.tensors.append(tensor)
        self.spec = self.spec.with_terms(self.terms)
        self.seed = torch.randint(2**62, (1,), device=self.device)
        self.seeds = [self.seed] * (len(self.spec.operands) - len(self.operands))

    def _add_shared_expert(self):
        views = []
        for name, view in self.views.items():
            like = self.matrices[name][0]
            tensor = like.new_empty_strided(like.shape, like.stride()).normal_(std=like.shape[1] ** -0.5)
            views.append(replace(view, operand=len(self.operands), offset=0, expert_stride=0))
            self.matrices[name].append(tensor)
            self.operands.append(Operand.of(tensor))
            self.tensors.append(tensor)
        self.spec = replace(self.spec, operands=tuple(self.operands), shared=tuple(views))

    def _projection(self, name):
        return Projection(self.views[name], self.views.get(f"{name}_bias"))

    def _allocate(self, names, rows, depth):
        layout = self.case.layout
        for group in [[name] for name in names] if layout in ("separate", "modules") else [names]:
            group = group[::-1] if layout == "up_first" else group
            self._add(group, (len(group) * rows, depth), depth**-0.5)
            if self.case.bias:
                self._add([f"{name}_bias" for name in group], (len(group) * rows,), 0.5)

    def _add(self, names, shape, deviation):
        case = self.case

        def random(*size):
            spare = int(case.layout == "offset")  # start one element into the storage
            flat = torch.empty(torch.Size(size).numel() + spare, device=self.device, dtype=case.stored or case.dtype)
            return flat.normal_(std=deviation)[spare:].view(size)

        if case.layout == "modules":
            tensors = whole = [random(*shape) for _ in range(case.experts)]
        elif "transposed" in case.layout and len(shape) == 2:
            tensors = [random(case.experts, *shape[::-1])]
            whole = tensors[0].mT.unbind()
        else:
            tensors = [random(case.experts, *shape)]
            whole = tensors[0].unbind()
        for index, name in enumerate(names):
            interleaved = "interleaved" in case.layout
            parts = [w[index :: len(names)] if interleaved else w.chunk(len(names))[index] for w in whole]
            offset = parts[0].storage_offset() - tensors[0].storage_offset()
            expert_stride = 0 if case.layout == "modules" else tensors[0].stride(0)
            self.views[name] = View(len(self.operands), offset, expert_stride, *parts[0].stride())
            self.matrices[name] = parts
        self.operands.append(Operand.of(tensors[0], case.layout == "modules"))
        self.tensors += tensors

    def inputs(self, tokens):
        case = self.case
        x = torch.randn(tokens, case.hidden, device=self.device, dtype=case.dtype)
        weights, ids = torch.rand(tokens, case.experts, device=self.device).topk(case.top_k)
        return x, ids, weights

    def __call__(self, x, ids, weights):
        return torch.ops.moe_compiler.experts(x, ids, weights, self.tensors + self.seeds, self.spec.text)

    def reference(self, x, ids, weights):
        case, out = self.case, torch.zeros_like(x, dtype=torch.float64)

        def project(name, expert, rows):
            if name not in self.matrices:
                return None
            bias = self.matrices[f"{name}_bias"][expert].double() if case.bias else 0
            result = rows @ self.matrices[name][expert].double().T + bias
            first_row = int(((ids >= 0) & (ids < expert)).sum())
            return result + self._lora(name, expert, rows, first_row) if f"{name}_a" in self.matrices else result

        if case.shared:
            ids, weights = (
                F.pad(ids.where(ids < case.experts, -1), (0, 1), value=case.experts),
                F.pad(weights, (0, 1), value=1),
            )
        for expert in range(case.experts + case.shared):
            token, slot = torch.where(ids.long() == expert)
            factor = {at: 1 for at in ("input", "inner", "output")} | {
                case.weight_at: weights[token, slot, None].double()
            }
            rows = x[token].double() * factor["input"]
            inner = ACTIVATIONS[case.activation][1](project("gate", expert, rows), project("up", expert, rows))
            out.index_add_(0, token, project("down", expert, inner * factor["inner"]) * factor["output"])
        return out * case.scale

    def _lora(self, name, expert, rows, first_row):
        """The draws are the product's, and have tests of their own."""
        narrow, wide = (self.matrices[f"{name}_{part}"][expert].double() for part in "ab")
        layer, total, start = int(name == "down"), 0, 0
        for index, (rank, scale, chance) in enumerate(self.terms[layer]):
            own = slice(start, None if index == len(self.terms[layer]) - 1 else (start := start + rank))
            drawn = draws(self.seed, range(first_row, first_row + len(rows)), rows.shape[1], index, layer)
            kept = rows * (drawn >= chance * 2**16) / (1 - chance) if chance < 1 else rows * 0
            total = total + scale * kept @ narrow[own].T @ wide[:, own].T
        return total

    def gradients(self, x, ids, weights, d_out, wanted=None):
        """Ours and the reference's, of the tokens, the routing weights and each tensor; or of those in `wanted`."""
        results = []
        for is_ours in (True, False):
            leaves = [
                tensor.detach() if is_ours else tensor.detach().double() for tensor in (x, weights, *self.tensors)
            ]
            asked = [leaves[index].requires_grad_() for index in wanted or range(len(leaves))]
            twin = copy.copy(self)
            twin.tensors, twin.matrices = leaves[2:], {}
            for name, view in self.views.items() if not is_ours else ():
                group, like = self.spec.group(leaves[2:])[view.operand], self.matrices[name][0]
                starts = [view.offset + expert * view.expert_stride for expert in range(self.case.experts)]
                twin.matrices[name] = [
                    group[e % len(group)].as_strided(like.shape, like.stride(), start) for e, start in enumerate(starts)
                ]
            out = (twin if is_ours else twin.reference)(leaves[0], ids, leaves[1])
            results.append([out.detach(), *torch.autograd.grad(out, asked, d_out.to(out.dtype))])
        return results

    def check_gradients(self, x, ids, weights, wanted=None):
        for got, want in zip(*self.gradients(x, ids, weights, torch.randn_like(x), wanted), strict=True):
            assert_slices_close(got, want, 2 * TOLERANCE[self.case.dtype])

    def check(self, x, ids, weights, got=None):
        got = self(x, ids, weights) if got is None else got
        assert_rows_close(got, self.reference(x, ids, weights), TOLERANCE[self.case.dtype])


def assert_rows_close(got, want, tolerance):
    """Each row on its own, so that one wrong row cannot hide. A row of zeros must be exact."""
    assert got.shape == want.shape
    error, size = (got.double() - want.double()).norm(dim=-1), want.double().norm(dim=-1)
    wrong = ~(error <= tolerance * size)
    assert not wrong.any(), f"{int(wrong.sum())} wrong rows; worst relative error {(error / size)[wrong].max():.2e}"


def assert_slices_close(got, want, tolerance):
    """Each token or expert on its own. Its terms may cancel, so it is held to the typical size; zeros must be exact."""
    assert got.shape == want.shape
    got, want = (tensor.double().reshape(len(tensor), -1) for tensor in (got, want))
    error, size = (got - want).norm(dim=1), want.norm(dim=1)
    wrong = ~(error <= tolerance * size.maximum(size.mean()) * (size > 0))
    assert not wrong.any(), f"{int(wrong.sum())} of {len(size)} are wrong, by up to {error.max() / size.mean():.2e}"


CASES = [
    *(Case(layout, bias=index % 2 == 0) for index, layout in enumerate(LAYOUTS)),
    *(Case(layout, experts=5, top_k=3, hidden=67, inner=37, bias=True) for layout in LAYOUTS),
    Case("interleaved_transposed", hidden=200, inner=136, activation="clamped", bias=True),
    Case(hidden=328, inner=264, weight_at="input", bias=True),
    Case("modules", activation="relu2", weight_at="inner", bias=True, scale=2.5),
    Case("transposed", activation="relu2", top_k=1),
    Case(dtype=torch.float32, hidden=72, inner=40),
    Case("modules", dtype=torch.float32, bias=True),
    Case(stored=torch.float32, bias=True),
    Case(experts=1, top_k=1),
]
