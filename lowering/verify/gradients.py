"""Checks whether the fused block's gradients would equal the original's. Equal results do not imply that."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from moe_compiler.lowering.capture.fake import Op, storage_of
from moe_compiler.lowering.capture.trace import GRADIENT_QUERIES, facts, query, stored_tensor, tensor_of
from moe_compiler.lowering.decline import Decline, Impure
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import Region, is_alias, tensor
from moe_compiler.lowering.paths import Path, dotted

_GRADIENT_OPTIONS = ("padding_idx", "scale_grad_by_freq", "sparse", "sparse_grad")
# The ops whose zeros have no gradient, and those whose zeros are their operands'.
_FLAT_AT_ZERO = {"relu", "softmax", "sigmoid", "exp", "masked_fill", "where", "scatter", "index_put"}
_KEEPING_ZEROS = {"to_copy", "clone", "mul", "div", "topk", "max", "gather", "index", "index_select"}


def why_untrainable(
    region: Region, tensors: Sequence[Path], trusts_zeros: bool, drops_zeros: bool, true_derivatives: set[type]
) -> Decline | None:
    """Return a `Decline` that says why the fused op's gradients would differ from a traced loop's, or None.

    `tensors` are the weights that the fused op takes. The autograd functions in `true_derivatives` may be
    differentiated like any other code. With `drops_zeros`, the fused op leaves out pairs of weight zero that the loop
    computes.
    """
    flow = Dataflow(region.trace)
    for call in region.inlined:
        if call.function and call.marker and call.function not in true_derivatives:
            return Decline(
                f"`{call.function.__name__}` has a backward of its own, not shown to be its derivative",
                facts(call.marker).source,
            )
    for node in flow.nodes:
        if node.target is query and node.args[1] in GRADIENT_QUERIES and facts(node).call in region.inlined:
            return Decline("it asks whether a tensor has a gradient", facts(node).source)
    for node in _detaching_the_sum(region):
        return Decline("it detaches its sum before that is complete", facts(node).source)
    if region.no_grad:  # the fused op then runs without gradients too
        for node in _summing(region):
            if node in flow.from_floats and not facts(node).no_grad:
                return Decline("it switches gradients off for only a part of its sum", facts(node).source)
        return None
    for node in region.nodes:
        if node in flow.from_floats and (option := next(filter(None, map(_gradient_option, facts(node).ops)), "")):
            return Decline(f"it looks values up with `{option}`, which changes their gradient", facts(node).source)

    def stops(node: Node) -> bool:
        if any(
            call.function in true_derivatives and call.marker and not facts(call.marker).no_grad
            for call in facts(node).call.chain
        ):
            return False
        return node in flow.from_floats and (facts(node).detaches or facts(node).no_grad)

    def is_cut_off(view: Node) -> bool:
        return stops(view) or any(is_cut_off(read) for read in view.all_input_nodes[:1] if is_alias(read, view))

    edges = [region.x, *region.edges.weights, *region.extra_inputs]
    inside, fused = set(region.nodes), set(tensors)
    for node in _floating_sources(region.out, inside):
        if node in inside and (path := facts(node).path) and "_parameters" in path and path not in fused:
            reason = f"`{dotted(path)}` adds nothing to its result, but gets a gradient of zeros"
            return Decline(reason, facts(next(iter(node.users))).source)
        edge = next((edge for edge in edges if is_alias(node, edge)), None) if node not in inside else None
        if is_cut_off(node) != is_cut_off(edge) if edge else stops(node):
            return Decline("it stops a gradient inside its experts", facts(node).source)
    # A zero may still carry a gradient, as in a straight-through estimator.
    for weights in region.edges.weights if region.dense or trusts_zeros else ():
        for node in filter(stops, _floating_sources(weights, set(flow.nodes))):
            return Decline("its gates may pass gradients to experts that were not chosen", facts(node).source)
        if drops_zeros and _zeros_pass_gradients(flow, weights):
            reason = "it runs experts on tokens whose gates are zero, and those gates may need their gradients"
            return Decline(reason, facts(region.out).source)
    return None


def _summing(region: Region) -> list[Node]:
    """List the nodes of a traced loop that make its result or change it in place. Each may give it a gradient."""
    total = storage_of(tensor(region.result))
    return [node for node in region.nodes if total in facts(node).writes or region.trace.creators.get(total) is node]


def _detaching_the_sum(region: Region) -> list[Node]:
    """List the nodes that detach a view of a loop's result, after any base that it starts from and before its end."""
    total, start = storage_of(tensor(region.result)), facts(region.edges.base).index if region.edges.base else 0
    during = (node for node in region.trace.graph.nodes if start < facts(node).index < facts(region.out).index)
    return [node for node in during if facts(node).detaches and storage_of(tensor(node)) == total]


def _zeros_pass_gradients(flow: Dataflow, node: Node) -> bool:
    """Tell whether a zero in a node's tensor may pass a gradient on, unlike one that a mask or a ReLU has made."""
    about = facts(node)
    names = {op.traits.packet.__name__.strip("_") if op.traits.packet else "matmul" for op in about.ops}
    sources = [read for read in about.reads if tensor_of(read) is not None or read in flow.from_floats]
    is_masked = "mul" in names and any(read not in flow.from_floats and tensor(read).numel() > 1 for read in sources)
    if is_masked or node not in flow.from_floats or (names and names <= _FLAT_AT_ZERO):
        return False
    if not sources or not names <= _KEEPING_ZEROS:
        return True
    return any(_zeros_pass_gradients(flow, read) for read in (sources[:1] if "div" in names else sources))


def _gradient_option(op: Op) -> str:
    """Return the name of a non-default argument that alters an op's gradient, such as `padding_idx`, or ""."""
    schema = getattr(op.target, "_schema", None)
    for index, formal in enumerate(schema.arguments if schema else ()):
        value = op.args[index] if index < len(op.args) else op.kwargs.get(formal.name, formal.default_value)
        if formal.name in _GRADIENT_OPTIONS and value != formal.default_value:
            return formal.name
    return ""


def check_grad_mode(region: Region) -> None:
    """Raise `Impure` if a traced expert loop switches gradients on for a value that is used outside it.

    Code may switch them on, as `inference_mode(False)` does, for values that stay inside the loop.
    """
    inside, nodes = set(region.nodes), region.trace.graph.nodes
    leaving = {
        region.out,
        *_summing(region),
        *(read for node in nodes if node not in inside and node.target is not query for read in facts(node).reads),
    }
    for node in nodes:
        about = facts(node)
        is_value = (about.ops or tensor_of(node) is not None) and node.target is not stored_tensor
        if about.with_grad and is_value and about.call in region.inlined and (node not in inside or node in leaving):
            raise Impure("it switches gradients on", about.source)


def _floating_sources(last: Node, within: set[Node]) -> list[Node]:
    """List the nodes that reach `last` through floating values, up to and including the first outside `within`."""
    found, pending = dict[Node, None](), [last]
    while pending:
        if (node := pending.pop()) not in found and (is_float(node) or facts(node).value is None):
            found[node] = None
            pending += facts(node).reads if node in within else []
    return list(found)
