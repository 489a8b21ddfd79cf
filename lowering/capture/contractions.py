"""Log every spelling of a matmul as one einsum, before ATen folds its axes together."""

from __future__ import annotations

import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moe_compiler.lowering.capture.fake import Fake, FakeMode, Op, leaves


@dataclass(frozen=True)
class Contraction:
    """A matmul in einsum notation, as the target of a logged op.

    The op's arguments are the factors, and it may have the keywords `bias` and `ends`. With `ends`, it is a grouped
    matmul: rows up to `ends[e]` use matrix `e`.
    """

    inputs: tuple[str, ...]
    output: str


def run(fakes: FakeMode, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a torch function and return its result. If it is a matmul, log it as one einsum in place of its ATen ops."""
    parse = _PARSERS.get(name)
    if parse and isinstance(out := kwargs.get("out"), Fake):
        result = run(fakes, name, function, args, {key: value for key, value in kwargs.items() if key != "out"})
        if (result.shape, result.dtype) == (out.shape, out.dtype):  # or else torch resizes `out`, or raises
            return out.copy_(result)
        fakes.log = []
    try:
        parsed = parse(*args, **kwargs) if parse else None
    except TypeError:  # a form that we do not model: its ATen calls are logged, and declined if they matter
        parsed = None
    if parsed is None:
        return function(*args, **kwargs)
    contraction, factors, extras = parsed
    if "ends" in extras:  # the real op wants a GPU, and bf16
        result = factors[0].new_empty(factors[0].shape[0], factors[1].shape[2]) + factors[0].sum()
    else:
        result = fakes.multiply(function, args, kwargs)
    if all(isinstance(tensor, Fake) for tensor in leaves((factors, extras), torch.Tensor)):
        operands = {key: fakes.operand(tensor) for key, tensor in extras.items() if tensor is not None}
        fakes.log = [Op(contraction, tuple(map(fakes.operand, factors)), operands, fakes.operand(result))]
    return result


Parsed = tuple[Contraction, tuple[torch.Tensor, ...], dict[str, Any]]


def _batch(count: int) -> str:
    """Return einsum letters for `count` batch axes, ordered so that operands of different ranks align on the right."""
    return string.ascii_uppercase[: max(count, 0)][::-1]


def _matmul(input: torch.Tensor, other: torch.Tensor, bias: torch.Tensor | None = None) -> Parsed:
    rows = "m" if input.dim() > 1 else ""
    columns = "n" if other.dim() > 1 else ""
    inputs = (_batch(input.dim() - 2) + rows + "k", _batch(other.dim() - 2) + "k" + columns)
    return (
        Contraction(inputs, _batch(max(input.dim(), other.dim()) - 2) + rows + columns),
        (input, other),
        {"bias": bias},
    )


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Parsed:
    batch = _batch(input.dim() - 1)
    columns = "n" if weight.dim() > 1 else ""
    return Contraction((batch + "k", columns + "k"), batch + columns), (input, weight), {"bias": bias}


def _convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Parsed | None:
    """Parse a convolution whose kernel has one element as a linear layer over the channels. Otherwise return None."""
    places = "xyz"[: weight.dim() - 2]
    keeps_places = set(leaves(stride, int)) <= {1} and not any(leaves(padding, int))
    if weight.shape[2:].numel() != 1 or groups != 1 or not keeps_places:
        return None
    batch = _batch(input.dim() - len(places) - 1)
    contraction = Contraction((batch + "k" + places, "nk"), batch + "n" + places)
    column = None if bias is None else bias.view(-1, *[1] * len(places))
    return contraction, (input, weight.flatten(1)), {"bias": column}


def _grouped(
    rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor | None, bias: Any = None, out_dtype: Any = None
) -> Parsed | None:
    is_plain = offs is not None and bias is None and out_dtype in (None, rows.dtype)
    is_modelled = is_plain and (rows.dim(), matrices.dim()) == (2, 3)
    return (Contraction(("mk", "mkn"), "mn"), (rows, matrices), {"ends": offs}) if is_modelled else None


def _einsum(equation: Any, *factors: Any) -> Parsed | None:
    if not isinstance(equation, str):
        return None
    factors = tuple(factors[0]) if isinstance(factors[0], (list, tuple)) else factors
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spare = [letter for letter in string.ascii_letters if letter not in equation]
    widths = [
        factor.dim() - len(term) + 3 if "..." in term else 0 for term, factor in zip(terms, factors, strict=False)
    ]

    def spell(term: str, width: int) -> str:
        return term.replace("...", "".join(spare[:width][::-1]))

    return Contraction(tuple(map(spell, terms, widths)), spell(output, max(widths))), factors, {}


_PARSERS: dict[str, Callable[..., Parsed | None]] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv"), lambda input, other: _matmul(input, other)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), lambda bias, left, right: _matmul(left, right, bias)),
    **dict.fromkeys(("_grouped_mm", "grouped_mm"), _grouped),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "linear": _linear,
    "einsum": _einsum,
}
