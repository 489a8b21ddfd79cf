"""The block spec, which holds all that a back end knows about the experts of an MoE block.

For token `t` and each of its slots `k`, with `e = ids[t, k]`:

    out[t] += scale * down[e](activation(gate[e](x[t]), up[e](x[t])))

and the routing weight `weights[t, k]` multiplies the value that `weight_at` names.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeVar

import sympy
import torch

from moe_compiler.lowering.ir import pointwise, serial
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.ir.low_rank import SEED, LowRank, Terms, factor_operands, has_dropout, padded_rank
from moe_compiler.lowering.ir.operands import Operand, Projection, View
from moe_compiler.lowering.ir.sizes import Size, ceil_div, span

MAX_EXPERTS = 4096
MAX_TOP_K = 128

WeightAt = Literal["input", "inner", "output"]
HostMemoryKind = Literal["", "pinned", "pageable"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Routing:
    """Holds the number of experts, and the number that each token chooses.

    The kernels that sort and combine (token, expert) pairs need nothing more.
    """

    experts: int
    top_k: int
    _: KW_ONLY
    # Only about one slot in `sparsity` names one of these experts, as on one of several ranks. Only the choice of a
    # schedule depends on it.
    sparsity: int = 1

    @property
    def has_shared(self) -> bool:
        return False

    @property
    def all_experts(self) -> int:
        """The number of experts, counting any shared expert."""
        return Size(self.experts + 1, "all_experts") if self.has_shared else self.experts

    @property
    def slots(self) -> int:
        """The number of experts that each token runs through, counting any shared expert."""
        return Size(self.top_k + 1, "slots") if self.has_shared else self.top_k

    def rows_per_expert(self, tokens: int) -> float:
        """Return the average number of tokens routed to each expert: `tokens * top_k / (experts * sparsity)`.

        `sparsity` is above 1 if only one choice in that many goes to these experts, as on one of several ranks.
        """
        return tokens * self.top_k / (self.experts * self.sparsity)


@dataclass(frozen=True, kw_only=True)
class Experts(Routing):
    """Describes the tensors that hold the experts' weights. A grouped matmul needs nothing more."""

    dtype: torch.dtype  # of the tokens and the matmuls; weights of another dtype are converted as they are read
    operands: tuple[Operand, ...]
    format: Format | None = None
    names: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # of the operands, in generated code

    def shared_expert_view(self, view: View) -> View | None:
        """Return where the shared expert stores the matrix that corresponds to the routed experts' `view`.

        This base version returns None, which means that there is no such matrix.
        """
        return None

    def gradient_of(self, operand: int) -> str:
        """Return the name that generated code gives to an operand's gradient."""
        return f"d_{self.names[operand]}"

    def parameters(self, operands: Iterable[int]) -> list[str]:
        """Return the parameter names under which generated code receives the given operands.

        An operand with a tensor for each expert is followed by its table of offsets.
        """
        names = {self.names[index]: self.operands[index].per_expert for index in sorted(operands)}
        return [
            each for name, has_table in names.items() for each in ([name, f"{name}_offsets"] if has_table else [name])
        ]

    def gradient_stride(self, view: View) -> int:
        """Return the stride between experts in the gradient of the weight or bias tensor that `view` points into.

        The gradient is one stacked tensor, even if the parameter has a tensor for each expert.
        """
        operand = self.operands[view.operand]
        return span(operand.shape, operand.strides) if operand.per_expert else view.expert_stride


@dataclass(frozen=True, kw_only=True)
class BlockSpec(Experts):
    """Describes a block whose experts are two-layer MLPs: its sizes, its activation, and where its weights lie."""

    hidden: int
    inner: int
    out_features: int
    out_dtype: torch.dtype
    gate: Projection | None
    up: Projection
    down: Projection
    activation: sympy.Expr  # in `pointwise.GATE` and `pointwise.UP`
    weight_at: WeightAt = "output"
    scale: float = 1.0
    # The shared expert's matrix for each projection. Every token runs through that expert, with no routing weight.
    shared: tuple[View, ...] = ()
    terms: tuple[Terms, Terms] = ((), ())  # the LoRA adapters of the first layer, and of the second
    factors_at: int = 0  # the index of LoRA's first operand. Its factors come first, and then any dropout seed
    recomputes: bool = False  # a training step saves only its inputs for the backward. The kernels are the same
    # The kind of host memory that the weights lie in, if they do. The ops then take a layer's key in their place.
    offloaded: HostMemoryKind = ""
    rounds_on_cpu: bool = False  # inference on a CPU may round the activations of quantised experts to 8 bits

    @property
    def has_shared(self) -> bool:
        return bool(self.shared)

    def low_rank(self, layer: int) -> LowRank | None:
        """Return the LoRA factors of layer 0 (gate and up) or layer 1 (down), or None if that layer has no adapter."""
        if not self.terms[layer]:
            return None
        operand, seed = (self.factors_at + 2 * sum(map(bool, self.terms[:before])) for before in (layer, 2))
        return LowRank.at(operand, self.terms[layer], *self._layer_sizes[layer], layer, seed)

    def with_terms(self, terms: tuple[Terms, Terms]) -> BlockSpec:
        """Return a copy of the spec with the given LoRA adapters, whose operands follow the block's own."""
        layers = [(padded_rank(each), *sizes) for each, sizes in zip(terms, self._layer_sizes, strict=True) if each]
        added = [each for layer in layers for each in factor_operands(self.experts, *layer, self.dtype)]
        own = self.operands[: self.factors_at or None]
        seed = [SEED] if any(map(has_dropout, terms)) else []
        return dataclasses.replace(self, operands=(*own, *added, *seed), terms=terms, factors_at=len(own))

    @property
    def _layer_sizes(self) -> list[tuple[int, int]]:
        """The numbers of input and output features of each of the two layers."""
        return [(self.hidden, len(self.branches) * self.inner), (self.inner, self.out_features)]

    @property
    def projections(self) -> list[Projection]:
        return [*self.branches.values(), self.down]

    @property
    def named_projections(self) -> dict[str, Projection]:
        """The block's projections, keyed by `gate` (if there is one), `up` and `down`."""
        return {symbol.name: each for symbol, each in self.branches.items()} | {"down": self.down}

    def shared_expert_view(self, view: View) -> View | None:
        return dict(zip((projection.weight for projection in self.projections), self.shared, strict=False)).get(view)

    @property
    def branches(self) -> dict[sympy.Symbol, Projection]:
        """The projections that feed the activation, keyed by their symbols in its expression."""
        return {pointwise.GATE: self.gate, pointwise.UP: self.up} if self.gate else {pointwise.UP: self.up}

    def group(self, flat: Sequence[Item], operands: Sequence[int] | None = None) -> dict[int, Sequence[Item]]:
        """Split the fused op's flat list of expert tensors into a dict from each parameter's index to its tensors.

        A parameter has one stacked tensor, or one for each expert. `operands` gives the indices, if `flat` has only
        some.
        """
        groups, start = {}, 0
        for index in range(len(self.operands)) if operands is None else operands:
            end = start + (self.experts if self.operands[index].per_expert else 1)
            groups[index], start = flat[start:end], end
        return groups

    @property
    def routed_operands(self) -> tuple[Operand, ...]:
        """The operands with the routed experts' own tensors, which precede those of a shared expert or of LoRA."""
        return self.operands[: min((view.operand for view in self.shared), default=self.factors_at or None)]

    @property
    def tensor_count(self) -> int:
        """The length of the flat list of tensors that the fused op takes."""
        return sum(self.experts if operand.per_expert else 1 for operand in self.operands)

    @functools.cached_property
    def text(self) -> str:
        """The spec as JSON. This text is the fused op's last argument, and so is part of every exported graph."""
        return serial.to_json(
            dataclasses.asdict(dataclasses.replace(self, activation=pointwise.to_json(self.activation)))
        )

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> BlockSpec:
        """Build a spec from its JSON text. Raises `ValueError` if the text is malformed or inconsistent."""
        try:
            return _checked(BlockSpec(**serial.from_json(text)))
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"spec: not a block spec: {error}") from None


def _checked(spec: BlockSpec) -> BlockSpec:
    """Return the spec, or raise `ValueError` if it is inconsistent or a view reaches outside its tensor.

    Kernels trust the spec, and make no such checks themselves.
    """
    if not (1 <= spec.experts <= MAX_EXPERTS and 1 <= spec.top_k <= MAX_TOP_K):
        raise ValueError(f"the limits are {MAX_EXPERTS} experts and {MAX_TOP_K} for each token")
    for term in (term for layer in spec.terms for term in layer):
        if not (term.rank > 0 and math.isfinite(term.scale) and 0 <= term.dropout <= 1):
            raise ValueError(f"LoRA needs a positive rank, a finite scale and a dropout from 0 to 1, got {term}")
    if (any(spec.terms) or spec.factors_at) and (spec.shared or spec != spec.with_terms(spec.terms)):
        raise ValueError(f"LoRA's {spec.terms} do not fit its operands")
    form, sizes = spec.format, [(spec.inner, spec.hidden)] * len(spec.branches) + [(spec.out_features, spec.inner)]
    extents = [(view, 1, *size) for view, size in zip(spec.shared, sizes, strict=bool(spec.shared))]
    for projection, (width, depth) in zip(spec.projections, sizes, strict=True):
        if bool(projection.scales) != bool(form) or projection.first_row < 0 or min(width, depth) < 1:
            raise ValueError(f"{projection} does not fit its sizes or its format")
        if form and form.storage.is_packed:  # the last word of each entry
            last_words = dataclasses.replace(
                projection.weight, offset=projection.weight.offset + form.storage.words - 1
            )
            extents.append((last_words, spec.experts, width, form.padded(depth) // BLOCK))
            depth_in_entries = 1
        else:
            depth_in_entries = depth
        extents.append((projection.weight, spec.experts, width, depth_in_entries))
        if copy := projection.copy:
            if form or spec.shared or copy != dataclasses.replace(projection.weight, operand=copy.operand):
                raise ValueError(f"{projection} has a copy that is unlike its weight")
            extents.append((copy, spec.experts, width, depth))
        if projection.bias:
            extents.append((projection.bias, spec.experts, width, depth))
        if form and projection.scales:
            rows = ceil_div(projection.first_row + width, form.storage.scale_rows)
            extras = bool(projection.zeros), bool(projection.global_scales)
            if extras != (form.storage.has_zeros, form.storage.has_global_scales):
                raise ValueError(f"{projection} does not fit its format")
            extents += [(view, spec.experts, rows, form.groups(depth)) for view in projection.scaling]
    for view, *shape in extents:
        operand = spec.operands[view.operand]
        last = view.offset + span(shape, (view.expert_stride, view.out_stride, view.in_stride))
        if min(dataclasses.astuple(view)) < 0 or last > span(operand.shape, operand.strides):
            raise ValueError(f"{view} lies outside {operand}")
    for ours, theirs in zip(spec.shared, (projection.weight for projection in spec.projections), strict=False):
        if (ours.out_stride, ours.in_stride) != (theirs.out_stride, theirs.in_stride):
            raise ValueError(f"the shared expert's {ours} is laid out unlike {theirs}")
    return spec
