"""Declares `Runner`, the interface of a back end that runs one spec's experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..lowering.ir.pairs import SortedPairs
from ..lowering.schedule.program import Needs

Tensors = Sequence[Tensor]
Run = Callable[..., Any]  # the function `run` of a generated file, or one that launches a kernel


class UpResult(NamedTuple):
    """Holds the first layer's results in training. `pre` and `h` have a row for each sorted (token, expert) pair."""

    pre: Tensor  # the pre-activations
    h: Tensor  # the activations
    pairs: SortedPairs


class ForwardResult(NamedTuple):
    """Holds both layers' results in training: the output, and what the backward reads."""

    out: Tensor
    pre: Tensor
    pairs: SortedPairs
    # Each layer's input times its lora_A, if the back end keeps that. Otherwise the backward computes it again.
    up_lora: Tensor | None = None
    down_lora: Tensor | None = None


class Runner(Protocol):
    """Runs one spec's experts on one device, forward and backward. It checks none of its arguments.

    In all methods, `weights` are the routing weights, and `tensors` is the flat list of the experts' tensors: of both
    layers, or of the one that the method runs.
    """

    def infer(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each token's experts, for inference. Write it to `out` if that is given."""

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> ForwardResult:
        """Run both layers for training, as `up` and then `down` would."""

    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> UpResult:
        """Sort the tokens by expert, and run the gate and up projections and the activation."""

    def down(self, h: Tensor, weights: Tensor, pairs: SortedPairs, tensors: Tensors) -> Tensor:
        """Run the second layer on the sorted activations `h`, and return the sum over each token's experts."""

    def down_backward(
        self,
        d_out: Tensor,
        pre: Tensor,
        ids: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        """Go back through the second layer and the activation, and return the gradients that `needs` asks for.

        Their order is: the pre-activations, the routing weights, the layer's operands. `lora` is the forward's
        `down_lora`.
        """

    def up_backward(
        self,
        d_pre: Tensor,
        x: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        """Go back through the first layer, and return the gradients that `needs` asks for.

        Their order is: the tokens, the routing weights, the layer's operands. `lora` is the forward's `up_lora`.
        """
