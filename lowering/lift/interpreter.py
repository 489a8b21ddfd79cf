"""This module replays the ATen calls of a traced expert loop (region) on symbolic tensors.

Integer routing code is not modelled, since the trace has recorded its values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import sympy
import torch

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import FACTORIES, Argument, Op, leaves, storage_of
from moe_compiler.lowering.decline import Decline, WrongGuess
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.operands import dtype_name
from moe_compiler.lowering.ir.selection import Comparison
from moe_compiler.lowering.lift import algebra, indexing
from moe_compiler.lowering.lift.field import Buffer, Field, Memory
from moe_compiler.lowering.lift.formulas import FORMULAS, formula_of
from moe_compiler.lowering.lift.regrouping import regrouped
from moe_compiler.lowering.lift.terms import TERM_SHIFT, RoutingWeight, Terms, Total, Unset, feature_axis, is_stored
from moe_compiler.lowering.paths import Path

# For each comparison of a routing weight with a constant, whether it must be negated to keep the heavier weights.
_KEEPS_HEAVY = {"gt": False, "ge": False, "ne": False, "lt": True, "le": True, "eq": True}


class Interpreter:
    """An interpreter runs recorded ATen ops on symbolic tensors, and keeps the contents of each storage."""

    def __init__(
        self, rounded: frozenset[torch.dtype] = frozenset(), width: int = 0, regroups: bool = False, length: int = 1
    ) -> None:
        """Start an empty symbolic replay of ATen ops. Casts count as exact, except to dtypes in `rounded`.

        `width` is the number of features of the result, if that is known. With `regroups`, an op may treat several
        tokens as one row, or one token's features as several axes. Each `length` tokens share their experts.
        """
        self.terms, self.memory, self.rounded = Terms(width), Memory(), rounded
        self._regroups, self._length = regroups, length
        self.casts: set[torch.dtype] = set()
        self.weight_tests: dict[Comparison, None] = {}  # each in the sense that picks the pairs to keep
        self.rankings: set[bool] = set()  # for each sort of routing weights, whether it is stable
        self.summed: set[Path] = set()  # the stored tensors that were added up
        self._draws = 0
        self._fills: Memory = Memory()  # constant tensors; their recorded values may have been overwritten since

    def run(self, op: Op) -> None:
        """Run one recorded ATen op on symbolic tensors, and store its result. Raises `Decline` if it is unsupported."""
        results = [operand.tensor for operand in leaves(op.result, Argument)]
        if results and not any(tensor.numel() for tensor in results):
            return
        if op.is_random and not (op.is_dropout and self._is_symbolic(op.args[0])):
            raise Decline("it draws random numbers, other than for dropout on an expert's features")
        if isinstance(op.target, Contraction):
            return self.memory.define(results[0], self._contraction(op.target, op.args, results[0], **op.kwargs))
        name = op.target.overloadpacket.__name__
        if op.target.overloadpacket in FACTORIES:
            return self._fills.define(results[0], self._filling(name, op))
        if not any(map(self._is_symbolic, op.inputs)):
            return self._follow_fills(name, op, results)
        if self._changes_nothing(name, op):
            return None
        if not self._tests_weights(name, op, results) and not self._ranks_weights(name, op, results):
            name = name.removesuffix("_")
            op = regrouped(op, name, self.memory, self._fills) if self._regroups else op
            self._compute(name, op, next((each.tensor for each in leaves(op.result, Argument)), None))

    def load(self, operand: Argument, positions: Field | None = None) -> Field:
        """Return an op's argument as a symbolic tensor, or the elements at the given `positions` of its storage."""
        tensor = operand.tensor
        if positions is None and not self._is_symbolic(operand) and storage_of(tensor) not in self._fills:
            table = self.terms.constants(indexing.compressed(operand.values))
            return Field(tuple(tensor.shape), table, (0,) * tensor.dim())
        return self._buffer(operand).load(positions or Field.positions(tensor))

    def _is_symbolic(self, operand: Argument) -> bool:
        return operand.version is None or storage_of(operand.tensor) in self.memory

    def _buffer(self, operand: Argument) -> Buffer:
        storage = storage_of(operand.tensor)
        if storage in self.memory or storage in self._fills:
            return self.memory.get(storage) or self._fills[storage]
        values = operand.values
        whole = values.as_strided([values.untyped_storage().nbytes() // values.itemsize], [1], 0)
        return Buffer(whole, Field(tuple(whole.shape), self.terms.constants(whole), (0,)))

    def _filling(self, name: str, op: Op) -> Field:
        if "empty" in name:
            return Field.affine((), self.terms.code(self.terms.symbol(Unset())))
        return self.terms.constant(op.args[-1] if "full" in name else float("ones" in name))

    def _follow_fills(self, name: str, op: Op, results: list[torch.Tensor]) -> None:
        """Update the record of which tensors hold one constant, such as zeros, after an op on non-symbolic inputs.

        A write removes a tensor from the record, and a copy or a gather of a floating one adds the result. So does a
        product or a sum of zeros alone, which is all that is left of a loop whose experts are idle.
        """
        is_idle = name.startswith(("index_", "scatter_")) and not all(each.tensor.numel() for each in op.inputs)
        for operand in () if is_idle else op.written:  # an idle expert writes no rows
            self._fills.pop(storage_of(operand.tensor), None)
        if (
            name in ("index", "index_select", "gather", "clone", "repeat", "_to_copy")
            and results[0].is_floating_point()
        ):
            source = self._fills.get(storage_of(op.args[0].tensor))
            if source and op.args[0].tensor.is_floating_point():
                self._fills.define(results[0], Field.affine((), source.content.table.item()))
        operands = op.args[: 1 if name == "sum" else 2]
        if name in ("mul", "add", "sum") and not op.written and all(map(self._is_filled_with_zeros, operands)):
            self._fills.define(results[0], self.terms.constant(0))

    def _is_filled_with_zeros(self, operand: Any) -> bool:
        is_floating = isinstance(operand, Argument) and operand.tensor.is_floating_point()
        fill = self._fills.get(storage_of(operand.tensor)) if is_floating else None
        return fill is not None and self._is_zero(fill.content)

    def _is_zero(self, field: Field) -> bool:
        return bool((field.table == self.terms.code(sympy.S.Zero)).all())

    def _indices(self, operand: Argument) -> torch.Tensor:
        if self._is_symbolic(operand):
            raise Decline(
                "which rows it takes depends on values other than the experts' ids, and a threshold on their weights"
            )
        return operand.values

    def _index_list(self, indices: list[Argument | None]) -> list[torch.Tensor | None]:
        return [self._indices(index) if index else None for index in indices]

    def _changes_nothing(self, name: str, op: Op) -> bool:
        """Tell whether an in-place op adds a scalar zero, or copies a tensor onto itself.

        `out[0, 0] += 0 * weight.sum()` does both, to a single feature.
        """
        if name not in ("add_", "copy_") or not isinstance(op.args[1], Argument):
            return False
        target, source = op.args[0].tensor, op.args[1].tensor
        if name == "copy_":
            return len({(storage_of(t), t.storage_offset(), t.shape, t.stride()) for t in (target, source)}) == 1
        return source.numel() == 1 and self.load(op.args[1]).table.item() == self.terms.code(sympy.S.Zero)

    def _tests_weights(self, name: str, op: Op, results: list[torch.Tensor]) -> bool:
        """Tell whether an op compares routing weights with a constant, and if so note it in `weight_tests`.

        The op's recorded result is then used as it is. Later traces with other weights show what the test is for.
        """
        is_truth = name == "nonzero" or (name in ("_to_copy", "any", "all") and results[0].dtype == torch.bool)
        is_comparison = name in _KEEPS_HEAVY and isinstance(op.args[1], (int, float))
        if not (is_truth or is_comparison) or not self._holds_weights(op.args[0]):
            return False
        name, constant = (name, op.args[1]) if is_comparison else ("ne", 0)
        dtype = op.args[0].tensor.dtype if constant else None
        self.weight_tests[Comparison(name, constant, dtype, _KEEPS_HEAVY[name])] = None
        return True

    def _ranks_weights(self, name: str, op: Op, results: list[torch.Tensor]) -> bool:
        """Tell whether an op is a sort or a top-k of routing weights, and if so replay it and note it in `rankings`.

        The op's recorded indices are then used as they are. Later traces with other weights show what the ranking is
        for.
        """
        if name not in ("sort", "topk") or not self._holds_weights(source := op.args[0]):
            return False
        place = 2 if name == "topk" else 1
        axis = op.args[place] if len(op.args) > place else op.kwargs.get("dim", -1)
        self.memory.define(results[0], self.load(source, indexing.gathered(source.tensor, axis, results[1])))
        self.rankings.add(bool(op.kwargs.get("stable")))
        return True

    def _holds_weights(self, operand: Argument) -> bool:
        if operand.version is None or (field := self.load(operand)).moving_axes or is_stored(field):
            return False
        expressions = (self.terms.expressions[number] for number in numpy.unique(field.table >> TERM_SHIFT).tolist())
        return all(each.is_number or isinstance(self.terms.atoms.get(each), RoutingWeight) for each in expressions)

    def _compute(self, name: str, op: Op, result: torch.Tensor | None) -> None:
        handler = getattr(self, f"_aten_{name.lstrip('_')}", None)
        if result is None or not (result.is_floating_point() or result.dtype == torch.bool):
            raise Decline("it routes or branches on values other than the experts' ids")
        if name == "convolution":
            raise Decline("an expert mixes tokens, by a convolution with several elements, a stride or groups")
        if name in ("topk", "sort"):
            raise Decline("inside its loop it ranks tokens, other than by their routing weights for a fixed capacity")
        if (handler is None and name not in FORMULAS) or "out" in op.kwargs:
            raise Decline(f"it applies `{name.lstrip('_')}`, which a fused block cannot express")
        field = handler(op, *op.args, **op.kwargs) if handler else self._pointwise(name, op, result.shape)
        if field is not None and result.dtype in self.rounded and not is_stored(field):
            field = algebra.applied(self.terms, "round", field, feature_axis(field), result.dtype)
        if field is not None and op.written:
            self._store(op, Field.positions(result), field)
        elif field is not None:
            self.memory.define(result, field)

    def _pointwise(self, name: str, op: Op, shape: Sequence[int]) -> Field:
        formula: Callable[..., sympy.Expr] = formula_of(name, op.target)
        if name == "add" and op.kwargs.get("alpha", 1) == 1 and len(op.args) == 2:
            formula = lambda left, right, alpha=1: self.terms.add(left, right)  # noqa: E731
        given = [*op.args, *op.kwargs.values()]
        given = [pointwise.number(value) if isinstance(value, (int, float)) else value for value in given]
        places = [place for place, value in enumerate(given) if isinstance(value, Argument)]

        def apply(*rows: sympy.Expr) -> sympy.Expr:
            filled = dict(enumerate(given)) | dict(zip(places, rows, strict=True))
            values = list(filled.values())
            if name == "div" and values[0] != 0 and len(self.terms.columns_in(values[1])) > 1:
                # No result may hold this, and with many experts its terms would take minutes to add up.
                raise WrongGuess("it divides its experts' weights or results by several routing weights")
            return formula(*values[: len(op.args)], **dict(zip(op.kwargs, values[len(op.args) :], strict=True)))

        return self.terms.map(apply, [self.load(given[place]) for place in places], shape)

    def _contraction(
        self,
        contraction: Contraction,
        factors: Sequence[Argument],
        result: torch.Tensor,
        bias: Argument | None = None,
        ends: Argument | None = None,
    ) -> Field:
        if not bias and not all(factor.tensor.numel() for factor in factors):  # a sum of nothing, as at a capacity of 0
            return self.terms.constant(0, result.shape)
        fields = [self.load(factor) for factor in factors[: 1 if ends else None]]
        if ends:
            expert = torch.bucketize(torch.arange(len(result)), self._indices(ends), right=True)
            fields.append(self.load(factors[1], indexing.selected(factors[1].tensor, 0, expert)))
        self.casts.add(result.dtype)
        field = algebra.contracted(self.terms, contraction, fields, result.dtype)
        return self.terms.map(self.terms.add, [field, self.load(bias)], result.shape) if bias else field

    def _store(self, op: Op, positions: Field, values: Field | None, accumulate: bool = False) -> None:
        """Write `values` at `positions` of the op's first argument, or of a copy of it if the op is not in place."""
        destination, source = op.result.tensor, op.args[0]
        if not op.written:
            self.memory.define(destination, self.load(source))
        buffer = self.memory[storage_of(destination)] = (
            self._buffer(source) if op.written else self.memory[storage_of(destination)]
        )
        if values is None or not math.prod(positions.shape):
            return
        if is_stored(buffer.content) or is_stored(values):
            raise Decline("it writes to its weights, or copies them about")
        if accumulate and destination.dtype in self.rounded:
            raise Decline(f"it adds up results in {dtype_name(destination.dtype)}, and so rounds each partial sum")
        if max(buffer.content.steps, default=0) > 1:  # a copy of every second feature, as of interleaved gates
            buffer.content = self.terms.map(lambda row: row, [buffer.content], buffer.content.shape)
        values = self.terms.map(lambda row: row, [values], positions.shape)
        if self._is_zero(values) and (accumulate or self._is_zero(buffer.content)):
            return  # nothing changes, and zeros alone would not show which axis has the features
        axis = feature_axis(values, buffer.load(positions))
        if axis is not None and values.table.shape[axis] > 1:
            raise Decline("it treats single features separately")
        table, index = buffer.open_rows(positions, axis)
        index, new = index.flatten(), numpy.broadcast_to(values.table, index.shape).flatten()
        steps = (0, int(axis is not None))
        width = 1 if axis is None else positions.shape[axis]
        is_first = True
        while len(index):  # rows that share a destination take turns
            order, last = numpy.arange(len(index)), numpy.empty_like(table)
            last[index] = order
            turn = last[index] == order
            here, rows = index[turn], new[turn]
            if accumulate:
                parts = [Field((len(here), width), codes[:, None], steps) for codes in (table[here], rows)]
                rows = self.terms.map(operator.add, parts, parts[0].shape).table.flatten()
            elif not is_first:
                clash = self.terms.symbol(
                    Unset("two slots of a token can write to its row at once, which PyTorch leaves undefined")
                )
                rows = numpy.where(table[here] == rows, rows, self.terms.code(clash))
            table[here] = rows
            index, new, is_first = index[~turn], new[~turn], False

    def _scatter(self, op: Op, positions: Field, source: Argument | float, accumulate: bool, factor: float = 1) -> None:
        if factor != 1:
            raise Decline("it scales a scattered sum with `alpha`")
        values = None
        if math.prod(positions.shape):
            if not isinstance(source, Argument):
                values = self.terms.constant(source)
            else:  # `scatter` may use only a corner of its source
                corner = (
                    [slice(size) for size in positions.shape] if source.tensor.dim() == len(positions.shape) else []
                )
                values = self.load(Argument(source.tensor[tuple(corner)], source.version))
        self._store(op, positions, values, accumulate)

    # One method for each ATen op that is not pointwise, with its signature. It returns the result, or stores it.

    def _aten_clone(self, op: Op, source: Argument, **_: Any) -> Field:
        if op.result.tensor.dtype != source.tensor.dtype:
            self.casts.add(op.result.tensor.dtype)
        return self.load(source)

    _aten_to_copy = _aten_clone

    def _aten_copy(self, op: Op, destination: Argument, source: Argument, *_: Any) -> Field:
        return self._aten_clone(op, source)

    def _aten_index(self, op: Op, source: Argument, indices: list[Argument | None]) -> Field:
        return self.load(source, indexing.advanced(source.tensor, self._index_list(indices)))

    def _aten_index_select(self, op: Op, source: Argument, dim: int, index: Argument) -> Field:
        return self.load(source, indexing.selected(source.tensor, dim, self._indices(index)))

    def _aten_embedding(self, op: Op, source: Argument, index: Argument, *_: Any) -> Field:
        return self._aten_index(op, source, [index])

    def _aten_gather(self, op: Op, source: Argument, dim: int, index: Argument, **_: Any) -> Field:
        return self.load(source, indexing.gathered(source.tensor, dim, self._indices(index)))

    def _aten_masked_select(self, op: Op, source: Argument, mask: Argument) -> None:
        positions = indexing.masked(source.tensor, self._indices(mask))
        self.memory.define(op.result.tensor.view(positions.shape), self.load(source, positions))

    def _aten_masked_scatter(self, op: Op, _: Argument, mask: Argument, source: Argument) -> None:
        positions = indexing.masked(op.result.tensor, self._indices(mask))
        if not source.tensor.is_contiguous():
            raise Decline("it scatters by a mask from a tensor that is not contiguous")
        rows = source.tensor.view(-1)[: math.prod(positions.shape)].view(positions.shape)
        self._scatter(op, positions, Argument(rows, source.version), False)

    def _aten_index_put(
        self, op: Op, _: Argument, indices: list[Argument | None], values: Argument, accumulate: bool = False
    ) -> None:
        positions = indexing.advanced(op.result.tensor, self._index_list(indices))
        self._scatter(op, positions, values, accumulate)

    def _aten_index_add(
        self, op: Op, _: Argument, dim: int, index: Argument, source: Argument, alpha: float = 1
    ) -> None:
        self._scatter(op, indexing.selected(op.result.tensor, dim, self._indices(index)), source, True, alpha)

    def _aten_index_copy(self, op: Op, _: Argument, dim: int, index: Argument, source: Argument) -> None:
        self._scatter(op, indexing.selected(op.result.tensor, dim, self._indices(index)), source, False)

    def _aten_scatter(
        self,
        op: Op,
        _: Argument,
        dim: int,
        index: Argument,
        source: Argument | float,
        reduce: str | None = None,
        include_self: bool = True,
    ) -> None:
        if reduce not in (None, "add", "sum") or not include_self:
            raise Decline(f"it combines results by `{reduce}`" + ("" if include_self else " without `include_self`"))
        self._scatter(op, indexing.gathered(op.result.tensor, dim, self._indices(index)), source, reduce is not None)

    _aten_scatter_reduce = _aten_scatter

    def _aten_scatter_add(self, op: Op, destination: Argument, dim: int, index: Argument, source: Argument) -> None:
        self._aten_scatter(op, destination, dim, index, source, "add")

    def _aten_cat(self, op: Op, parts: list[Argument], dim: int = 0) -> Field:
        fields = [self.load(part) for part in parts if part.tensor.numel()]
        return algebra.concatenated(self.terms, fields, dim % op.result.tensor.dim())

    def _aten_constant_pad_nd(self, op: Op, source: Argument, pad: list[int], value: float = 0) -> Field:
        if min(pad, default=0) < 0:
            raise Decline("it pads by a negative amount")
        if not source.tensor.numel():
            return self.terms.constant(value)
        field = self.load(source)
        for axis, *widths in zip(reversed(range(len(field.shape))), pad[::2], pad[1::2], strict=False):
            before, after = (
                self.terms.constant(value, (*field.shape[:axis], width, *field.shape[axis + 1 :])) for width in widths
            )
            if any(widths):
                parts = [before, field] if widths[0] > 0 else [field]
                if widths[1] > 0:
                    parts.append(after)
                field = algebra.concatenated(self.terms, parts, axis)
        return field

    def _aten_stack(self, op: Op, parts: list[Argument], dim: int = 0) -> Field:
        axes: list[int | None] = list(range(parts[0].tensor.dim()))
        axes.insert(dim := dim % op.result.tensor.dim(), None)
        return algebra.concatenated(self.terms, [self.load(part).arrange(axes) for part in parts], dim)

    def _aten_repeat(self, op: Op, source: Argument, repeats: list[int]) -> Field:
        field = self.load(source).broadcast([*[1] * (len(repeats) - source.tensor.dim()), *source.tensor.shape])
        field = field.tabulate(axis for axis, count in enumerate(repeats) if count > 1)
        counts = [count if size > 1 else 1 for count, size in zip(repeats, field.shape, strict=True)]
        return Field(tuple(op.result.tensor.shape), numpy.tile(field.table, counts), field.steps)

    def _aten_sum(
        self, op: Op, source: Argument, dim: list[int] | None = None, keepdim: bool = False, **_: Any
    ) -> Field:
        if not source.tensor.numel():
            return self.terms.constant(0)
        rank = source.tensor.dim()
        axes = [axis % rank for axis in dim or range(rank)]
        field = self._aten_clone(op, source)
        if is_stored(field):
            self.summed.add(path := self.terms.stored_at(field.first)[0])
            return Field.affine(op.result.tensor.shape, self.terms.code(self.terms.symbol(Total(path))))
        try:
            total = algebra.summed(self.terms, field, sorted(axes, key=lambda axis: axis != feature_axis(field)))
        except Decline:
            if self._holds_weights(source):
                raise Decline(
                    "it adds up the routing weights of different tokens, so one token may change another's result"
                ) from None
            raise
        return total if keepdim else total.arrange([axis for axis in range(rank) if axis not in axes])

    def _aten_mean(self, op: Op, source: Argument, *args: Any, **kwargs: Any) -> Field:
        total, share = (
            self._aten_sum(op, source, *args, **kwargs),
            op.result.tensor.numel() / max(source.tensor.numel(), 1),
        )
        return self.terms.map(lambda row: row * pointwise.number(share), [total], total.shape)

    def _aten_linalg_vector_norm(
        self, op: Op, source: Argument, ord: float = 2, dim: list[int] | None = None, keepdim: bool = False, **_: Any
    ) -> Field:
        axis, *others = [axis % source.tensor.dim() for axis in dim or range(source.tensor.dim())]
        if others or ord < 1:
            raise Decline("it takes a norm over several axes, or of an order under 1")
        norm = algebra.applied(self.terms, "norm", self._aten_clone(op, source), axis, ord)
        return norm if keepdim else norm.arrange([other for other in range(len(norm.shape)) if other != axis])

    def _aten_softmax(self, op: Op, source: Argument, dim: int, *_: Any) -> Field:
        kind: Any = op.target.overloadpacket.__name__.lstrip("_")
        return algebra.applied(self.terms, kind, self._aten_clone(op, source), dim % source.tensor.dim())

    _aten_log_softmax = _aten_softmax

    def _aten_native_layer_norm(
        self, op: Op, source: Argument, shape: list[int], weight: Argument | None, bias: Argument | None, eps: float
    ) -> Field:
        if len(shape) != 1:
            raise Decline("it normalises over more than the features of each token")
        field = algebra.applied(self.terms, "normalize", self.load(source), source.tensor.dim() - 1, eps)
        return self._affine(field, weight, bias)

    def _aten_fused_rms_norm(
        self, op: Op, source: Argument, shape: list[int], weight: Argument | None, eps: float | None
    ) -> Field:
        if len(shape) != 1 or eps is None:
            raise Decline("it normalises over more than the features of each token, or without `eps`")
        rows = self.load(source)
        squares = algebra.summed(
            self.terms, self.terms.map(lambda row: row**2, [rows], rows.shape), [len(rows.shape) - 1]
        )
        share, least = pointwise.number(1 / shape[0]), pointwise.number(eps)
        field = self.terms.map(
            lambda row, total: row / pointwise.call("sqrt", total * share + least), [rows, squares], rows.shape
        )
        return self._affine(field, weight, None)

    def _aten_native_group_norm(self, op: Op, source: Argument, *args: Any) -> Field:
        *vectors, _, _, _, groups, eps = args
        rows = self.terms.map(lambda row: row, [self.load(source)], source.tensor.shape)
        if not algebra.holds_whole_sequences(rows, self._length):
            raise Decline("an expert takes a group norm over other tokens than those that share their experts")
        field = algebra.applied(self.terms, "group_norm", rows, 1, groups, eps)
        return self._affine(field, *(_along_channels(each, source) for each in vectors))

    def _aten_native_batch_norm(self, op: Op, source: Argument, *args: Any) -> Field:
        *vectors, is_training, _, eps = args
        if is_training or vectors[2] is None:
            raise Decline("an expert mixes the values of different tokens, by a batch norm that takes their statistics")
        rows = self.load(source)
        weight, bias, mean, variance = (_along_channels(each, source) for each in vectors)

        def normalised(row: sympy.Expr, mean: sympy.Expr, variance: sympy.Expr) -> sympy.Expr:
            return (row - mean) / pointwise.call("sqrt", variance + pointwise.number(eps))

        field = self.terms.map(normalised, [rows, self.load(mean), self.load(variance)], rows.shape)
        return self._affine(field, weight, bias)

    _aten_cudnn_batch_norm = _aten_miopen_batch_norm = _aten_native_batch_norm

    def _affine(self, field: Field, weight: Argument | None, bias: Argument | None) -> Field:
        for function, vector in ((operator.mul, weight), (operator.add, bias)):
            field = self.terms.map(function, [field, self.load(vector)], field.shape) if vector else field
        return field

    def _aten_dropout(self, op: Op, source: Argument, p: float) -> Field:
        field = self.load(source)
        if (axis := feature_axis(field)) is None:
            raise Decline("it applies dropout to other things than the features of each token")
        # Equal rows, as when a token chooses an expert twice, get masks of their own.
        field = self.terms.map(lambda row: row, [field], field.shape)
        copies = algebra.copy_numbers(field, axis)
        tables = []
        for _ in range(copies.max() + 1):
            self._draws += 1
            tables.append(algebra.applied(self.terms, "dropout", field, axis, p, draw=self._draws).table)
        table = numpy.choose(copies, tables) if len(tables) > 1 else tables[0]
        return Field(field.shape, table, field.steps)

    def _aten_glu(self, op: Op, source: Argument, dim: int = -1) -> Field:
        halves = [self.load(Argument(half, source.version)) for half in source.tensor.chunk(2, dim)]
        return self.terms.map(lambda value, gate: value * pointwise.call("sigmoid", gate), halves, halves[0].shape)


def _along_channels(vector: Argument | None, rows: Argument) -> Any:
    """Return a vector as a view that broadcasts along the second axis of `rows`."""
    return vector and Argument(vector.tensor.view(-1, *[1] * (rows.tensor.dim() - 2)), vector.version)
