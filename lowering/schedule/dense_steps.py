"""Describes the layers and the kernels of experts that all tokens run through, as when a whole batch makes one choice.

Each slot has the same expert for every token, and each temporary tensor is `[slots, tokens, features]`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import Matmul, bias_segments, down_matmul, segments, up_matmul
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.ir.sizes import Size, ceil_div, power_of_two
from moe_compiler.lowering.schedule.choose import COMBINE_COLUMNS
from moe_compiler.lowering.schedule.program import (
    Count,
    KernelStep,
    Launch,
)


@dataclass(frozen=True)
class Linear:
    """One linear layer of an expert: the down projection, gate, up, or gate and up where they form one matrix."""

    names: tuple[str, ...]
    weight: View
    bias: View | None
    outputs: int
    inputs: int
    is_interleaved: bool

    @property
    def name(self) -> str:
        return "_".join(self.names)

    @property
    def pre(self) -> str:
        """The name of the tensor with this layer's results, if they are pre-activations."""
        return f"pre_{self.name}"

    @property
    def transposed(self) -> Linear:
        """The layer that takes the gradient of this one's outputs to that of its inputs."""
        weight = replace(self.weight, out_stride=self.weight.in_stride, in_stride=self.weight.out_stride)
        return replace(self, weight=weight, bias=None, outputs=self.inputs, inputs=self.outputs)


def linears(spec: BlockSpec) -> list[Linear]:
    """Return an expert's linear layers, with the down projection last."""

    def of(matmul: Matmul) -> list[Linear]:
        biases = {each.names: each.view for each in bias_segments(matmul)}
        return [
            Linear(
                each.names,
                each.view,
                biases.get(each.names),
                matmul.width if len(each.names) == 1 else Size(matmul.outputs, "pre_width"),
                matmul.size_k,
                each.pairing == "interleaved",
            )
            for each in segments(matmul)
        ]

    return of(up_matmul(spec)) + of(down_matmul(spec))


def in_slots(spec: BlockSpec, operand: int) -> list[str]:
    """Return the names under which generated code receives each expert's tensor of an operand."""
    return [f"{spec.names[operand]}_{slot}" for slot in range(spec.top_k)]


@dataclass(frozen=True)
class DenseMatmul(KernelStep):
    """A matmul whose programs each take a tile of `rows` tokens and of `columns` of the `width` outputs.

    In training, it is given the tensors of each slot's expert. In inference, it is given all experts', and reads `ids`.
    """

    spec: BlockSpec
    width: int
    is_inference: bool = False
    ids_wrap: bool = False  # negative ids count from the end
    has_few_tokens: bool = False  # tiles are then smaller, so that more of the GPU reads the weights
    depth: ClassVar[int] = 64
    shared_memory: ClassVar[int] = 160 * 1024  # the bytes of a pipeline of five stages

    @property
    def rows(self) -> int:
        return 64 if self.has_few_tokens else 128

    @property
    def columns(self) -> int:
        return 64 if self.has_few_tokens else 128

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.columns)


class DenseUp(DenseMatmul):
    """Computes the activations `h` from the tokens, for all slots. In training, it also stores the pre-activations."""

    @property
    def launch(self) -> Launch:
        warps, stages = (4, 4) if self.has_few_tokens else (8, 3)
        return Launch("dense_up", (Count("tiles", self.strips), self.spec.top_k), warps, stages)


class DenseDown(DenseMatmul):
    """Runs `h` through each slot's down projection, and sums the results into `out`."""

    @property
    def columns(self) -> int:
        return 32 if self.has_few_tokens else 128

    @property
    def launch(self) -> Launch:
        warps, stages = (4, 8) if self.has_few_tokens else (8, 5)
        return Launch("dense_down", (Count("tiles", self.strips),), warps, stages)


class DenseInnerGradient(DenseMatmul):
    """Computes `d_h`, the result's gradient times the down matrix, for all slots."""

    @property
    def launch(self) -> Launch:
        return Launch("dense_inner_gradient", (Count("tiles", self.strips), self.spec.top_k), warps=4, stages=3)


class DenseTokenGradient(DenseMatmul):
    """Takes the pre-activations' gradient back through each slot's first layers, and sums the results into `d_x`."""

    @property
    def launch(self) -> Launch:
        return Launch("dense_token_gradient", (Count("tiles", self.strips),), warps=8, stages=5)


@dataclass(frozen=True)
class ByToken(KernelStep):
    """A kernel whose programs each take a strip of one token's `width` columns."""

    spec: BlockSpec
    width: int

    @property
    def columns(self) -> int:
        return min(power_of_two(self.width), COMBINE_COLUMNS)

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.columns)


class Activate(ByToken):
    """Computes the activations `h` from the pre-activations."""

    @property
    def launch(self) -> Launch:
        return Launch("activate", (Count("tokens", self.strips), self.spec.top_k))


class SumSlots(ByToken):
    """Sums each token's rows of `y` into `out`."""

    @property
    def launch(self) -> Launch:
        return Launch("sum_slots", (Count("tokens", self.strips),))


@dataclass(frozen=True)
class ActivationGradient(KernelStep):
    """Takes `d_h`, the result's gradient times the down matrix, back through the routing weights and the activation.

    A program takes a block of one expert's rows and a strip of columns, and leaves partial sums. Those over its columns
    go to `dots`, for the routing weights' gradient. Those over its rows go to `bias_sums`, where the layers of `summed`
    stand side by side. The last strips are of `d_out`, for the terms that come from the down projection's bias.
    """

    spec: BlockSpec
    stores_h: bool
    stores_dots: bool
    summed: tuple[Linear, ...]
    rows: ClassVar[int] = 32
    columns: ClassVar[int] = 256
    warps: ClassVar[int] = 1  # so that no sum needs a barrier

    @property
    def weighs_bias(self) -> bool:
        """Whether the routing weights' gradient has a term from the down projection's bias."""
        return self.stores_dots and self.spec.down.bias is not None and self.spec.weight_at == "output"

    @property
    def reads_d_out(self) -> bool:
        return self.weighs_bias or linears(self.spec)[-1] in self.summed

    @property
    def inner_strips(self) -> int:
        return ceil_div(self.spec.inner, self.columns)

    @property
    def strips(self) -> int:
        return self.inner_strips + (ceil_div(self.spec.out_features, self.columns) if self.reads_d_out else 0)

    @property
    def dot_strips(self) -> int:
        """The number of partial sums in `dots` for each routing weight."""
        return self.strips if self.weighs_bias else self.inner_strips

    @property
    def bias_width(self) -> int:
        """The number of columns of `bias_sums`."""
        return self.spec.top_k * sum(each.outputs for each in self.summed)

    @property
    def launch(self) -> Launch:
        return Launch("activation_gradient", (Count("blocks", self.strips), self.spec.top_k), self.warps)


@dataclass(frozen=True)
class FinishSums(KernelStep):
    """Adds up the partial sums that `source` has left, into `d_biases` and `d_weights`.

    The first programs each take `columns` of `bias_sums`, and the others each take `pairs` routing weights.
    """

    source: ActivationGradient
    rows: ClassVar[int] = 128
    columns: ClassVar[int] = 32
    pairs: ClassVar[int] = 512

    @property
    def bias_strips(self) -> int:
        return ceil_div(self.source.bias_width, self.columns)

    @property
    def launch(self) -> Launch:
        return Launch("finish_sums", (Count("programs"),))
