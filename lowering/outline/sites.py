"""Search for loop sites: the statements that could hold a traced expert loop (region), and the calls to them."""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import FACTORIES, aten, storage_of
from moe_compiler.lowering.capture.forwards import original_class, traced_forward
from moe_compiler.lowering.capture.mirror import member_of
from moe_compiler.lowering.capture.trace import TYPE_MEMBERS, Frame, facts, tensor_of
from moe_compiler.lowering.decline import (
    NoExperts,
)
from moe_compiler.lowering.detect.choices import sparse_softmax_behind
from moe_compiler.lowering.detect.dataflow import Dataflow
from moe_compiler.lowering.detect.id_history import history_of
from moe_compiler.lowering.detect.propose import Candidate, Extent, Provenance
from moe_compiler.lowering.detect.region import Region, is_alias, origin_of, tensor
from moe_compiler.lowering.example import Example, Held, bind, parameter_names
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.lift.router import find_router
from moe_compiler.lowering.marks import original_forward
from moe_compiler.lowering.outline.arguments import Arguments, Key, OwnTokenArguments, Watch
from moe_compiler.lowering.outline.liveness import assigned_in
from moe_compiler.lowering.outline.source import Syntax, source_of
from moe_compiler.lowering.outline.splice import stopping_at
from moe_compiler.lowering.outline.statements import Position, Statements, as_function, covering, end_of, start_of


@dataclass(frozen=True, eq=False)
class Site:
    """A loop site: code that a plan may replace, and the calls that lead to it from the block's forward."""

    function: types.FunctionType
    code: types.CodeType  # the function's, when it was analysed
    statements: Statements | None  # None for all of the function
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    example: Example  # a call of the statements, as a function of the inputs
    method: str = "forward"  # the block's method that leads there
    calls: tuple[tuple[types.FunctionType, Position], ...] = ()  # each further call: its caller, and where it ends
    usual: Provenance = field(default_factory=Provenance)  # what the code before it was seen to do to the ids
    leaves_weights_in_use: bool = False  # other code of the block touches the experts' weights
    takes_capacity_buffers: bool = False  # the code before it has put the tokens into capacity buffers, or sorted them
    untrainable: str = ""  # why the code around it rules out a fused backward, if so

    @property
    def key(self) -> tuple[Any, ...]:
        """Return a key that is equal for spans of code with the same function, statements and input variables."""
        return self.function, self.code, self.statements, self.inputs


def holds(site: Site, frame: Frame) -> bool:
    """Tell whether a stack frame recorded in tracing was executing one of the statements that `site` would replace."""
    if frame.code != id(site.code):
        return False
    if site.statements is None or (source := source_of(site.function)) is None:
        return True
    body, part = site.statements.find(source.tree)
    return site.statements.first[0] <= frame.line <= end_of(body[part][-1])[0]


def encloses(outer: Site, inner: Site) -> bool:
    """Tell whether `inner` is a shorter run of the statements of `outer`, so that running those leads to it."""
    source = source_of(outer.function) if outer.function is inner.function and outer.code is inner.code else None
    if source is None or source.code != outer.code or not outer.statements or not inner.statements:
        return False
    (body, whole), (other, part) = outer.statements.find(source.tree), inner.statements.find(source.tree)
    return body is other and whole != part and whole.start <= part.start and part.stop <= whole.stop


def whole_forward(module: nn.Module, example: Example) -> Site:
    """Return a `Site`, a span of code that fusion may replace, that covers the whole of a module's forward."""
    cls = type(module)
    call = replace(
        example,
        values=(Held(()), *example.values),
        growth=((), *example.growth),
        main_index=example.main + 1,
        function=traced_forward(cls),
    )
    forward: Any = original_forward(cls)
    return Site(forward, forward.__code__, None, (), (), call)


class SiteSearch:
    """A search for the loop sites that could hold one candidate's traced expert loop (region)."""

    def __init__(
        self,
        module: nn.Module,
        example: Example,
        candidate: Candidate,
        owns_weights: bool,
        has_own_tokens: bool = False,
    ) -> None:
        self.module, self.example, self.candidate, self.has_own_tokens = module, example, candidate, has_own_tokens
        region = self.region = candidate.region
        self.trace, self.takes_capacity_buffers = region.trace, region.layout.form.is_dispatched
        matmuls = [node for node in region.nodes if candidate.projections >> facts(node).index & 1]
        self.weight_users = _weight_users(region)
        self.work = _work(region)
        self.usual = candidate.ids
        if region.layout.form.has_ids and candidate.ids.choices is None:
            self.usual = history_of(region) or candidate.ids
        self.essential = [*matmuls, region.out, *(self.weight_users if owns_weights else ())]
        if region.layout.form is Form.LISTS or len(region.edges.ids) > 1:  # only their makers show them to be ids
            self.essential += region.edges.ids
        if region.layout.form is Form.GATES:
            self.essential += sparse_softmax_behind(self.trace, region.ids)
        if Extent.ROUTER in candidate.extent:
            self.essential += find_router(region).nodes
        if Extent.SHARED_EXPERT in candidate.extent:
            self.essential += self.work

    def sites(self, last_was_impure: Callable[[], bool]) -> Iterator[Site]:
        """Yield spans of statements that may hold the expert loop, from the innermost function doing all its work.

        Spans that also include the choice of experts come last. `last_was_impure` tells whether the previous span was
        refused for side effects or uncheckable state, in which case shorter spans of the same function are tried.
        """
        with_choice = [] if self.takes_capacity_buffers else [[*self.essential, origin_of(self.region.ids)]]
        for essential in (self.essential, *with_choice):
            stacks = [_stack(node) for node in essential]
            depth = 0
            while all(len(stack) > depth and stack[depth][1] == stacks[0][depth][1] for stack in stacks):
                depth += 1
            for level in reversed(range(depth)):
                if self.trace.seen.functions.get(stacks[0][level][0].code) and (way := self._way_to(stacks[0], level)):
                    with suppress(NoExperts):
                        yield from self._sites_in(stacks[0], level, essential, way, last_was_impure)

    def _way_to(self, stack: list[tuple[Frame, int]], level: int) -> dict[str, Any] | None:
        """Return a dict that says how a block's code reaches the frame at `level` of a traced call stack.

        `method` is the innermost method looked up on the block, if not `forward`. `calls` holds (caller, source
        position) for each call from there to the frame. Return None if one of those calls cannot be found in the
        source.
        """
        functions, calls = self.trace.seen.functions, list[tuple[types.FunctionType, Position]]()
        looked_up: list[Any] = [read.path[1] for read in self.trace.seen.reads if read.path[:1] == ("__dict__",)]
        methods = {
            member_of(type(self.module), step.key): step.key for step in looked_up if _is_method(self.module, step)
        }
        while level:
            frame, caller = stack[level][0], stack[level - 1][0]
            if name := methods.get(functions[frame.code]):
                return {"method": name, "calls": tuple(calls)}
            function = functions.get(caller.code)
            source = function and frame.is_direct and source_of(function)
            if not function or not source or not (end := _call_at(source, caller, functions[frame.code].__name__)):
                return None
            calls.append((function, end))
            level -= 1
        return {"calls": tuple(calls)}

    def _sites_in(
        self,
        stack: list[tuple[Frame, int]],
        level: int,
        essential: list[Node],
        way: dict[str, Any],
        last_was_impure: Callable[[], bool],
    ) -> Iterator[Site]:
        """Yield spans of statements, in the function at `level` of a stack, that made the `essential` traced nodes.

        The first also covers the statements that prepare the expert loop's inputs. One that ends later, and those that
        start later, follow only if it was refused for side effects or uncheckable state.
        """
        function, invocation = self.trace.seen.functions[stack[level][0].code], stack[level][1]
        source = source_of(function)

        def position(node: Node) -> Position | None:
            own = _stack(node)
            return _position(own[level][0]) if len(own) > level and own[level][1] == invocation else None

        def finished(site: Site, first: Position, last: Position) -> Site:
            def is_outside(node: Node) -> bool:
                return (at := position(node)) is None or not first[0] <= at[0] <= last[0]

            is_plain = all(_only_copies(node) for node in self.work if is_outside(node))
            usual = self.usual if is_plain else Provenance()
            is_in_use = any(map(is_outside, self.weight_users))
            return replace(
                site,
                usual=usual,
                leaves_weights_in_use=is_in_use,
                takes_capacity_buffers=self.takes_capacity_buffers,
                **way,
            )

        if source is None or isinstance(source.tree, ast.Lambda):
            yield finished(self._whole(function), (0, 0), (2**31, 0))
            return
        needed = [at for at in map(position, essential) if at]
        wanted = [at for at in map(position, self.work) if at and at <= max(needed)] + needed
        run = covering(source.tree, min(wanted), max(wanted))
        body, part = run.find(source.tree)
        latest = covering(source.tree, min(needed), max(needed))
        starts = [start_of(each) for each in body[part] if start_of(each) <= latest.first]
        runs = [Statements(start, run.last) for start in starts]
        # A test after the loop may ask whether any expert has run, which no plan could tell it.
        runs[1:1] = [
            covering(source.tree, run.first, start_of(each)) for each in body[part.stop :][:1] if type(each) is ast.If
        ]
        for index, each in enumerate(dict.fromkeys([*runs, latest])):
            if index == 1 and not last_was_impure():
                return
            if site := self._site(function, source, each):
                body, part = site.statements.find(source.tree)  # type: ignore[union-attr]
                yield finished(site, start_of(body[part.start]), end_of(body[part][-1]))

    def _site(self, function: types.FunctionType, source: Syntax, run: Statements) -> Site | None:
        """Return a `Site` for replacing the statements `run`: their input and output variables, and an example call.

        The span is extended backwards until it includes the assignment of each value that cannot be passed in. Return
        None if there is no such assignment.
        """
        while True:
            arguments = self._arguments(function, _stopping(source, run))
            reads, outputs = run.variables(source)
            order = list(dict.fromkeys(source.code.co_varnames + source.code.co_cellvars))
            inputs: list[Any] = [name for name in order if name in reads and name in arguments.keys]
            body, part = run.find(source.tree)
            arguments.shapeless = {name for name in inputs if _lends_only_its_type(name, body[part])}
            if not (unfit := set(arguments.unfit(inputs))):
                core = as_function(function, source, run, inputs, outputs)
                example = arguments.example(inputs, (), core, self.region.hidden)
                return Site(function, function.__code__, run, tuple(inputs), tuple(outputs), example)
            tree: Any = source.tree
            makers = [
                start_of(node)
                for node in ast.walk(tree)
                if isinstance(node, (ast.Name, ast.FunctionDef))
                and node is not tree
                and start_of(node) < run.first
                and assigned_in([node]) & unfit
            ]
            if not makers:
                return None
            run = covering(tree, max(makers), run.last)

    def _arguments(self, function: types.FunctionType, watch: Watch) -> Arguments:
        if self.has_own_tokens:
            return OwnTokenArguments(self.module, self.example, function, watch, self.region)
        return Arguments(self.module, self.example, function, watch)

    def _whole(self, function: types.FunctionType) -> Site:
        """Return a `Site`, a span of code that fusion may replace, for all of a lambda or a function without source.

        Raises `NoExperts` if one of its arguments cannot be recreated for tracing the function alone.
        """
        names = parameter_names(function)

        def watch(_: Any, report: Callable[..., None]) -> Callable[..., Any]:
            def spy(*args: Any, **kwargs: Any) -> None:
                values, keywords = bind(names, args[1:], kwargs)
                values = (*args[:1], *values)
                report(dict(zip([*range(len(values) - len(keywords)), *keywords], values, strict=True)))

            return spy

        arguments = self._arguments(function, watch)
        keys: list[Key] = arguments.keys
        if arguments.unfit(keys):
            raise NoExperts("its loop is given objects that the code before it has made")
        keywords = tuple(key for key in keys if isinstance(key, str))
        return Site(
            function,
            function.__code__,
            None,
            (),
            (),
            arguments.example(keys, keywords, function, self.region.hidden),
        )


def _stopping(source: Syntax, run: Statements) -> Callable[..., Any]:
    return lambda stand_in, report: stopping_at(stand_in, source, run, report)


def _lends_only_its_type(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Tell whether statements use a variable only as in `x.dtype`, `x.device` or `x.new_zeros(...)`."""
    nodes = [node for each in statements for node in ast.walk(each)]
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in TYPE_MEMBERS]
    return all(node in owners for node in nodes if isinstance(node, ast.Name) and node.id == name)


def _is_method(module: nn.Module, step: Any) -> bool:
    """Tell whether `step.key` names a plain method that the module's class has unchanged from before `rewrite`.

    A subclass of the original class can override such a method.
    """
    member = member_of(type(module), str(step.key))
    return isinstance(member, types.FunctionType) and member is member_of(original_class(type(module)), str(step.key))


def _stack(node: Node) -> list[tuple[Frame, int]]:
    """Return the call stack that made a traced node, as (frame, call id) pairs from the outermost inwards.

    It stops where the block calls a child module.
    """
    about = facts(node)
    outermost = [call.marker for call in about.call.chain if call.marker][-1:]
    depth = len(facts(outermost[0]).place.site) if outermost else None
    return list(zip(about.place.site, about.invocations, strict=True))[:depth]


def _position(frame: Frame) -> Position:
    has_columns = isinstance(frame.span, tuple) and None not in frame.span
    return (frame.span[0], frame.span[2]) if has_columns else (frame.line, -1)


def _call_at(source: Syntax, frame: Frame, callee: str) -> Position | None:
    """Return the (line, column) at which a frame's current call expression ends, or None if it is not unique.

    Python 3.10 records only the line, so there the callee's name decides between several calls. A callee whose name
    starts with `__` gives None too.
    """
    calls = [node for node in ast.walk(source.tree) if isinstance(node, ast.Call)]
    if _position(frame)[1] >= 0:
        found = [call for call in calls if end_of(call) == (frame.span[1], frame.span[3])]
    else:
        found = [call for call in calls if call.lineno <= frame.line <= end_of(call)[0]]
        found = [call for call in found if len(found) == 1 or ast.unparse(call.func).endswith(callee)]
    return end_of(found[0]) if len(found) == 1 and not callee.startswith("__") else None


def _work(region: Region) -> list[Node]:
    """List the traced nodes whose statements fusion should replace: the expert loop's, and those that prepare for it.

    The latter make views of its inputs and output, or build dense routing weights. Arithmetic on sizes is left out,
    since its results can be passed in.
    """
    work = [
        node
        for node in region.nodes
        if node.target is not targets.stored_tensor
        and (tensor_of(node) is not None or facts(node).from_values or facts(node).ops)
    ]
    for edge in replace(region.edges, base=None):
        # An earlier write to the edge counts among a node's reads, but is no variable that the node uses.
        used = (read for node in work for read in facts(node).reads if read in node.all_input_nodes)
        views = {read for read in used if is_alias(read, edge)}
        work += sorted(views - set(work), key=lambda node: facts(node).index)[1:]  # they would pass for separate inputs
    # Only the ops that build dense routing weights show that they are zero for the experts that were not chosen.
    if region.dense and region.weights and region.layout.form is not Form.GATES:
        flow = Dataflow(region.trace)
        storage = storage_of(tensor(region.weights))
        ends = [region.weights, *(node for node in flow.nodes if storage in facts(node).writes)]
        makers = [node for node in flow.nodes if flow.ancestors(ends) >> facts(node).index & 1 and facts(node).ops]
        spread = [node for node in makers if flow.feeds(region.ids, node)]
        work += spread + [read for node in spread for read in facts(node).reads if _is_factory(read)]
    return work


def _weight_users(region: Region) -> list[Node]:
    """List the nodes of a block's whole trace that use a parameter or buffer which its expert loop (region) reads."""
    stored = {node for node in region.nodes if node.target is targets.stored_tensor}
    return [node for node in region.trace.graph.nodes if stored.intersection(node.all_input_nodes)]


def _is_factory(node: Node) -> bool:
    return any(getattr(op.target, "overloadpacket", None) in FACTORIES for op in facts(node).ops)


def _only_copies(node: Node) -> bool:
    """Tell whether a node cannot alter expert ids: it only views, copies or casts, or its result is floating-point."""
    is_copy = all(getattr(op.target, "overloadpacket", None) in (aten._to_copy, aten.clone) for op in facts(node).ops)
    return is_copy or ((value := tensor_of(node)) is not None and value.is_floating_point())
