"""This package works out what a traced expert loop (region) computed for each token, by replaying it symbolically."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
import sympy
import torch
from torch.fx import Node

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture.fake import Argument, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.decline import ChecksValues, Decline, Impure, WrongGuess
from moe_compiler.lowering.detect.dataflow import Dataflow
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir.selection import Comparison, Form
from moe_compiler.lowering.ir.sizes import span
from moe_compiler.lowering.lift import pairs
from moe_compiler.lowering.lift.experts import ExpertReader, Summand
from moe_compiler.lowering.lift.field import Buffer, Field, Table
from moe_compiler.lowering.lift.interpreter import Interpreter
from moe_compiler.lowering.lift.terms import (
    COLUMN_BITS,
    MAX_FEATURES,
    MAX_TOKENS,
    TERM_SHIFT,
    TOKEN_BITS,
    Input,
    RoutingWeight,
    distinct_rows,
    for_tokens,
)
from moe_compiler.lowering.paths import Path


@dataclass(frozen=True)
class Reading:
    """A reading is the set of assumptions under which a region is replayed. The verifier tries the plainest first."""

    rounded: frozenset[torch.dtype] = frozenset()  # a cast to one of these counts as a step of an expert
    adds_base: bool | None = None  # whether the sum starts from the base; None if that is still to be seen
    trusts_zeros: bool = False  # a recorded routing weight of zero is taken to mark a dropped pair


@dataclass
class Lifted:
    """This class holds the outcome of a region's symbolic replay: the experts that each token's result is a sum of."""

    ids: torch.Tensor  # [tokens, slots]
    mixtures: list[list[Summand]]  # the distinct results of tokens, each as the experts that it sums
    mixture_of: torch.Tensor  # for each token, its index in `mixtures`
    adds_base: bool
    casts: set[torch.dtype]  # the dtypes that casts and matmuls gave
    weight_tests: list[Comparison]  # comparisons of routing weights with constants
    rankings: set[bool]  # for each sort or top-k of routing weights, whether it is stable
    summed: set[Path]  # the stored tensors that were added up, as in `0 * weight.sum()`
    undefined: set[int]  # the indices in `mixtures` of results that PyTorch leaves undefined, if those are excused
    table_size: int  # the elements of the largest `Field.table` in the replay's memory


def lift(region: Region, reading: Reading, excuses_undefined: bool = False) -> Lifted:
    """Replay a traced expert loop (region) symbolically, and return which experts make up each token's result.

    Raises `Decline`, with the user's line, if the region does something that a fused block cannot express. Unless
    `excuses_undefined`, that includes leaving a token's result undefined.
    """
    regroups = any(each.width or each.features for each in (region.layout.tokens, region.layout.result))
    length = region.tokens // region.choice_count if region.layout.form is Form.SEQUENCES else 1
    interpreter = Interpreter(reading.rounded, region.result_rows.shape[-1], regroups, length)
    terms, ids = interpreter.terms, pairs.ids_of(region)
    tokens = _define_rows(interpreter, region.values(region.x), "x")
    inputs = [
        tokens
        if edge is region.edges.base and region.has_tokens_as_base
        else _define_rows(interpreter, region.values(edge), str(number))
        for number, edge in enumerate(region.extra_inputs)
    ]
    base = inputs[0] if region.edges.base else sympy.S.Zero
    if region.weights:
        _define_weights(interpreter, region, ids, reading.trusts_zeros)

    for node in region.nodes:
        about = facts(node)
        try:
            budget.check_time()
            if about.path and about.value is not None:
                flat = torch.empty(span(about.value.shape, about.value.stride()), device="meta")
                interpreter.memory[storage_of(about.value)] = Buffer(flat, terms.stored(about.path, len(flat)))
            for op in about.ops:
                interpreter.run(op)
        except Decline as decline:
            raise _kind_of(decline, region, node)(decline.reason, about.source) from None

    try:
        if region.result_rows.shape[:-1].numel() != region.tokens:
            raise WrongGuess("its result does not have a row for each token")
        reader = ExpertReader(terms, tokens, region.layout.weights == "token", ids.shape[1] == 1 and not region.weights)
        keys, mixture_of = distinct_rows([_result_terms(interpreter, region.result_rows)])
        rows = [terms.expressions[key] for (key,) in keys]
        undefined = {n for n, row in enumerate(rows) if excuses_undefined and terms.why_undefined(row)}
        adds_base = base != 0 and all(base in sympy.Add.make_args(row) for row in rows)
        adds_base = adds_base if reading.adds_base is None else reading.adds_base
        rows = [sympy.S.Zero if n in undefined else row - base if adds_base else row for n, row in enumerate(rows)]
        mixtures = [list(reader.summands(row)) for row in rows]
    except Decline as decline:
        raise type(decline)(decline.reason, facts(region.out).source) from None
    largest = max(buffer.content.table.size for buffer in interpreter.memory.values())
    seen = (interpreter.casts, list(interpreter.weight_tests), interpreter.rankings, interpreter.summed)
    return Lifted(ids, mixtures, torch.from_numpy(mixture_of), adds_base, *seen, undefined, largest)


def _kind_of(decline: Decline, region: Region, node: Node) -> type[Decline]:
    """Return the class for a node's `Decline`. A test of values may be a check that a shorter span leaves out."""
    value = tensor_of(node)
    is_test = value is not None and value.dtype == torch.bool and value.numel() == 1
    if type(decline) is Decline and is_test and not Dataflow(region.trace).feeds(region.ids, node):
        return ChecksValues
    return Impure if facts(node).escapes and type(decline) is Decline else type(decline)


def pointwise_terms(trace: Trace) -> tuple[list[sympy.Symbol], list[sympy.Expr]]:
    """Return the symbols of a traced pointwise function's arguments, and its results as expressions in them.

    Raises `Decline` if the function is not pointwise, or rounds to a narrow dtype that no argument has.
    """
    interpreter, (*nodes, output) = Interpreter(), trace.graph.nodes
    inputs = [_define_rows(interpreter, tensor(node), node.name) for node in trace.inputs]
    for op in (op for node in nodes for op in facts(node).ops):
        interpreter.run(op)
    rows = [numpy.unique(_result_terms(interpreter, tensor(node))) for node in output.args[0]]
    results = [interpreter.terms.expressions[row[0]] for row in rows]
    is_exact = interpreter.casts <= {
        torch.float32,
        torch.float64,
        torch.bool,
        *(tensor(node).dtype for node in trace.inputs),
    }
    if not is_exact or any(len(row) > 1 for row in rows) or any(each.free_symbols - set(inputs) for each in results):
        raise Decline("it is not pointwise")
    return inputs, results


def _define_rows(interpreter: Interpreter, rows: torch.Tensor, name: str) -> sympy.Symbol:
    """Define an input tensor in the interpreter's memory as one symbolic row for each token. Return its symbol."""
    if rows.shape[-1] >= MAX_FEATURES:
        raise Decline(f"its tokens have {MAX_FEATURES:,} features or more")
    if rows.shape[:-1].numel() > MAX_TOKENS:
        raise Decline(f"a probe of it has more than {MAX_TOKENS:,} tokens")
    if storage_of(rows) in interpreter.memory:
        raise Decline("two of the experts' inputs are parts of one tensor")
    symbol = interpreter.terms.symbol(Input(name, rows.shape[-1], rows.shape[-1]))
    table = for_tokens(interpreter.terms.code(symbol), rows.shape[:-1])
    interpreter.memory.define(rows, Field(tuple(rows.shape), table, (*[0] * (rows.dim() - 1), 1)))
    return symbol


def _define_weights(interpreter: Interpreter, region: Region, ids: torch.Tensor, trusts_zeros: bool) -> None:
    """Store a traced loop's routing weights in the symbolic interpreter, as one symbol for each of a token's weights.

    A weight that is known to be zero, because its expert is not chosen or is dropped, is stored as the constant 0.
    """
    terms = interpreter.terms
    for edge, columns in zip(region.edges.weights, pairs.columns_of(region), strict=True):
        weights, zero = region.values(edge), terms.code(sympy.S.Zero)
        count = int(columns.max()) + 1 if columns.numel() else 1
        codes = torch.tensor([terms.code(terms.symbol(RoutingWeight(column))) for column in range(count)])
        table = codes[columns] + (pairs.owners_of(region, weights) << COLUMN_BITS)
        if trusts_zeros and not weights.is_meta:
            table = torch.where(weights == 0, zero, table)
        elif region.dense and not weights.is_meta and region.layout.form is not Form.GATES:
            # The ids were forced, whatever the router's scores. So a zero that follows them is there by construction.
            rows = ids[:: len(ids) // (weights.numel() // weights.shape[-1])]
            chosen = (rows[:, :, None] == torch.arange(weights.shape[-1])).any(1).view(weights.shape)
            if not weights[~chosen].any():
                table = torch.where(chosen, table, zero)
        interpreter.memory.define(weights, Field(tuple(weights.shape), table.numpy(), (0,) * weights.dim()))


def _result_terms(interpreter: Interpreter, result: torch.Tensor) -> Table:
    """Return, for each token, the index in `terms.expressions` of the sympy expression for its row of `result`.

    Raises `Decline` if a row was computed from another token, or if the features are not on the last axis.
    """
    terms = interpreter.terms
    field = terms.map(lambda row: row, [interpreter.load(Argument(result, None))], result.shape)
    if field.moving_axes not in ([], [result.dim() - 1]):
        raise Decline("the features of its result are not on the last axis")
    if not field.is_long(result.dim() - 1):
        raise Decline("it treats single features separately")
    codes = numpy.broadcast_to(field.table, (*result.shape[:-1], 1)).flatten()
    owner = (codes >> COLUMN_BITS) % (1 << TOKEN_BITS)
    if ((owner != 0) & (owner != 1 + numpy.arange(len(codes)))).any():
        raise Decline("its results do not return to their own tokens")
    return codes >> TERM_SHIFT
