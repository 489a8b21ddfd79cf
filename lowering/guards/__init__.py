"""Generate a plan's guard: the function that checks, on each call, everything that the analysis assumed.

It is plain Python with few calls, so it is quick in eager mode, and torch.compile turns it into guards of its own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node

from moe_compiler.lowering import peft
from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import leaves
from moe_compiler.lowering.capture.forwards import (
    TRANSFORMERS_IMPLEMENTATIONS,
    only_moves_inputs,
    picks_implementation,
    unfused,
)
from moe_compiler.lowering.capture.library import is_patched
from moe_compiler.lowering.capture.trace import GRADIENT_QUERIES, TYPE_MEMBERS, Call, facts
from moe_compiler.lowering.decline import Decline, Impure
from moe_compiler.lowering.detect.kept_calls import relied_on
from moe_compiler.lowering.detect.region import Region
from moe_compiler.lowering.example import Example, Held
from moe_compiler.lowering.guards.layouts import KnownLayouts
from moe_compiler.lowering.guards.rolling import roll
from moe_compiler.lowering.guards.settings import Settings
from moe_compiler.lowering.guards.writer import GuardWriter
from moe_compiler.lowering.ir.grouping import covers, is_list_of_integers
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.paths import Item, Path, dotted, is_in_argument, is_in_block, resolve
from moe_compiler.lowering.peft import is_adapter, name_past_adapters
from moe_compiler.lowering.privates import is_autocasting
from moe_compiler.lowering.size_expressions import Axes, Expression, to_source

PLAIN_TENSORS = (nn.Parameter, torch.Tensor, FakeTensor, FunctionalTensor)  # the last two while exporting
STORE = "fused_weights"
_IMPLEMENTATION = "_experts_implementation_internal"  # of a transformers config

# (module, argument values, keywords) -> the experts' weights or their weight container, or None if the guard fails
Guard = Callable[[nn.Module, tuple[Any, ...], tuple[str, ...]], Any]

# The answers to these follow from the dtypes, devices and shapes, which are tested anyway.
_SETTLED_QUERIES = {
    *("dtype", "device", "layout", "type", "dim", "ndim", "ndimension", "shape", "size", "numel", "nelement"),
    *("is_cuda", "is_cpu", "is_mps", "is_xpu", "is_meta", "is_sparse", "is_nested", "is_quantized"),
    *("is_floating_point", "is_complex", "is_signed", "element_size", "itemsize", "result_type"),
}


def guard_source(
    module: nn.Module,
    example: Example,
    regions: Sequence[Region],
    weights: Sequence[Path],
    size_tests: Sequence[Expression],
    store_at: Path | None,
    adapters: peft.Adapters,
    shared: int = 0,
    checks_counts: bool = False,
) -> tuple[str, dict[str, Any], Settings]:
    """Return the source and globals of the guard: the function that checks, on each call, that fusion is still valid.

    The third result lists the numbers and strings that it tests. Raises `Decline` if the module is in a state that
    cannot be fused. If the weights have been quantised or sharded, `store_at` is the path of the module that has a
    weight container (the child named `STORE`) in their place. `adapters` are the LoRA layers on the weights.
    The last `shared` of `weights` are those of a shared expert, which stay in their modules. With `checks_counts`, the
    counts of grouped rows are read even if they are on a GPU.
    """
    writer = _GuardWriter(module, example, set(weights))
    writer.shapeless = _shapeless_arguments(example, regions)
    writer.arguments(size_tests, counts := _argument_with_counts(example, regions[0]))
    if counts is not None:
        writer.counts(counts, regions[0].layout.axes[0], checks_counts)
    for region in regions:
        writer.region(region)
    writer.tensor_methods()
    writer.adapters(adapters)
    for path in weights:
        writer.variable(path)
    roll(writer, weights)
    if store_at is not None:
        writer.store(store_at, weights[: len(weights) - shared], weights[len(weights) - shared :])
    # No probe covers a call with zero tokens, so that runs the user's loop, which then has next to nothing to do.
    has_tokens = f"0 not in shape{example.main}"
    is_real = f"not is_traced_now and type(a{example.main}) is Tensor"  # so its sizes are numbers, and quick to test
    writer.require(f"({is_real} and {has_tokens}) or torch.compiler.is_compiling() or {has_tokens}")
    writer.layouts(weights)
    body = "".join(f"        {line}\n" for line in writer.lines)
    source = (
        f"def guard(module, values, keywords):\n    try:\n{body}        return weights\n"
        "    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):\n        return None\n"
    )
    return source, writer.namespace, Settings(writer.settings)


def _argument_with_counts(example: Example, region: Region) -> int | None:
    """Return the index of the argument that divides grouped rows among the experts, or None if there is none."""
    if region.layout.form is not Form.GROUPED or region.ids.op != "placeholder":
        return None
    return list(filter(example.is_traced, range(len(example.values))))[region.trace.inputs.index(region.ids)]


def _shapeless_arguments(example: Example, regions: Sequence[Region]) -> set[int]:
    """Return the indices of the tensors of fixed shape that no trace uses other than for their dtypes and devices."""

    def lends_type(node: Node) -> bool:
        names = (user.args[1] if user.target is targets.query else user.target for user in node.users)
        is_owner = all(node not in leaves((user.args[1:], user.kwargs), Node) for user in node.users)
        return is_owner and all(name in TYPE_MEMBERS for name in names)

    traced = list(filter(example.is_traced, range(len(example.values))))
    fixed = (
        (place, index) for place, index in enumerate(traced) if not example.growth[index] and index != example.main
    )
    return {index for place, index in fixed if all(lends_type(each.trace.inputs[place]) for each in regions)}


def check_guardable(module: nn.Module, example: Example, region: Region) -> None:
    """Raise `Decline` if a traced expert loop has side effects, or relies on state that no run-time guard can check."""
    _GuardWriter(module, example, set()).region(region)


class _GuardWriter(GuardWriter):
    """Writes a plan's whole guard: the tests of the arguments, the modes, the traced code and the experts' weights."""

    def __init__(self, module: nn.Module, example: Example, weights: set[Path]) -> None:
        super().__init__(module, weights)
        self.example, self.logs = example, example.logs
        self.namespace |= {"PLAIN_TENSORS": PLAIN_TENSORS, "hooks": nn.modules.module, "Tensor": torch.Tensor}
        self._inputs = [f"a{n}" for n, value in enumerate(example.values) if isinstance(value, torch.Tensor)]
        self.shapeless: set[int] = set()  # the arguments that lend only their dtypes and devices
        self._called: set[Path] = set()
        self._methods: set[str] = set()

    def arguments(self, size_tests: Sequence[Expression], counts: int | None) -> None:
        """Add run-time guard lines that check autocast, the default dtype, and arguments' dtypes, devices and shapes.

        Also add a line for each condition on the token counts in `size_tests`. The argument at `counts` may be on the
        CPU, wherever the tokens are.
        """
        example = self.example
        self.lines[f"{', '.join(f'a{index}' for index in range(len(example.values)))}, = values"] = None
        self.lines["is_traced_now = torch.compiler.is_dynamo_compiling()"] = None
        self.require(f"keywords == {example.keywords!r}")
        device_type, main = example.device.type, f"a{example.main}"
        is_autocast = f"torch.is_autocast_enabled({device_type!r})"
        if example.autocast:
            self.require(f"{is_autocast} and torch.get_autocast_dtype({device_type!r}) == {example.autocast}")
        elif device_type in ("cpu", "cuda"):  # asking about all devices is quicker, but Dynamo cannot trace it
            self.forbid(f"(is_traced_now or {self.constant(is_autocasting)}()) and {is_autocast}")
        else:
            self.forbid(is_autocast)
        self.require(f"torch.get_default_dtype() == {torch.get_default_dtype()}")
        self.lines[f"device, grad = {main}.device, torch.is_grad_enabled()"] = None
        is_there = f"{main}.is_{device_type}" if device_type in ("cpu", "cuda") else f"device.type == {device_type!r}"
        self.require(f"{is_there} or {main}.is_meta")  # a device's name is slow to make
        products: dict[Axes, str] = {}
        for index, value in enumerate(example.values):
            name = f"a{index}"
            if isinstance(value, Held):
                self.require(f"{name} is {self.variable(value.path)}")
            elif isinstance(value, torch.Tensor):
                self.require(f"type({name}) in PLAIN_TENSORS and {name}.dtype == {value.dtype}")
                if name != main:
                    self.require(f"{name}.device == device" + (f" or {name}.is_cpu" if index == counts else ""))
                if index not in self.shapeless:
                    self.lines[f"shape{index} = {name}.shape"] = None
                    self._sizes(f"shape{index}", example.factors(index), products)
            elif example.groupings(index):
                self.require(f"{self.constant(is_list_of_integers)}({name}) and len({name}) == {len(value)}")
            elif example.growth[index]:
                self._sizes(f"({name},)" if type(value) is int else name, example.factors(index), products)
        for axes, product in products.items():
            if len(axes) > 1 and all((axis,) in products for axis in axes):
                self.require(f"{product} == {' * '.join(products[axis,] for axis in axes)}")
        for test in size_tests:
            self.require(to_source(test, functools.partial(_product_name, products), self.constant))

    def counts(self, index: int, grouping: int, is_needed: bool) -> None:
        """Add a run-time guard line that checks that the argument at `index` gives each row to exactly one expert.

        Unless that `is_needed`, it is checked only where reading the counts waits for no device.
        """
        name = f"a{index}"
        covers_rows = f"{self.constant(covers)}({name}, {int(grouping)}, shape{self.example.main}[0])"
        is_real = f"not torch.compiler.is_compiling() and type({name}) is Tensor"
        if isinstance(self.example.values[index], list):
            self.require(covers_rows)
        elif is_needed:
            self.require(f"{is_real} and ({name}.is_meta or {covers_rows})")
        else:
            self.forbid(f"{is_real} and {name}.is_cpu and not {covers_rows}")

    def _sizes(self, sizes: str, factors: list[tuple[int, Axes]], products: dict[Axes, str]) -> None:
        """Add run-time guard lines that check one argument's rank, and that each size is fixed or follows the tokens.

        The first size that scales with some token axes defines their product, and all later ones must agree with it.
        `products` is updated with the source text for each such product.
        """
        if not factors:
            return self.require(f"len({sizes}) == 0")
        names = [f"size{len(self.lines)}_{axis}" for axis in range(len(factors))]
        self.require(f"len({sizes}) == {len(names)}")
        self.lines[f"{', '.join(names)}, = {sizes}"] = None
        for name, (factor, axes) in zip(names, factors, strict=True):
            if axes and axes not in products:
                products[axes] = name if factor == 1 else f"({name} // {factor})"
            if name != products.get(axes):
                self.require(f"{name} == {factor}" + (f" * {products[axes]}" if axes else ""))

    def region(self, region: Region) -> None:
        """Add run-time guard lines to check that the values, modules and global state a traced loop used are unchanged.

        Raises `Decline` if the code that fusion replaces had side effects.
        """
        seen, self.aliases = region.trace.seen, region.trace.seen.aliases
        for effect in seen.effects:
            if effect.by in region.inlined:
                raise Impure(effect.reason, effect.source)
        for call in region.trace.calls:
            if call in region.inlined and not call.function and call.path not in self._called:
                self._called.add(call.path)
                self._call(call)
        self._own_forward((), "it")
        self._reads(region)
        self._kept_calls(region)
        for question in seen.questions:
            if question.by in region.inlined and question.function is torch.is_grad_enabled:
                self.require(f"grad is {self.example.grad}")
            elif question.by in region.inlined:
                given = [
                    *map(self.constant, question.args),
                    *(f"{k}={self.constant(v)}" for k, v in question.kwargs.items()),
                ]
                self.require(
                    f"{self.constant(question.function)}({', '.join(given)}) == {self.constant(question.answer)}"
                )
        self._nodes(region)

    def _call(self, call: Call) -> None:
        """Add run-time guard lines that check that a submodule bypassed by fusion has the same forward, and no hooks.

        They also reject a wrapped forward. Raises `Decline` if the submodule has a hook or wrapper already.
        """
        module, name, label = self.lookup(call.path), self.variable(call.path), f"`{dotted(call.path)}`"
        cls, source = type(module), facts(call.marker).source if call.marker else None
        if module._forward_hooks or module._forward_pre_hooks or (self.example.grad and _has_backward_hooks(module)):
            raise Decline(f"{label} has hooks, which a fused block would not fire", source)
        is_wrapped = "forward" in vars(module) and not only_moves_inputs(module)
        if is_wrapped or any(is_patched(each) for each in (cls.__call__, cls._call_impl)):
            raise Decline(f"the call of {label} is wrapped, as it is for offloading", source)
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            raise Decline("global module hooks are registered, which a fused block would not fire", source)
        self.forbid("hooks._global_forward_hooks or hooks._global_forward_pre_hooks")
        self.forbid("grad and (hooks._global_backward_hooks or hooks._global_backward_pre_hooks)")
        own = self.variable((*call.path, "__dict__"))
        self.forbid(f"{own}['_forward_hooks'] or {own}['_forward_pre_hooks']")
        self.forbid(f"grad and ({own}['_backward_hooks'] or {own}['_backward_pre_hooks'])")
        self.forbid(f"'forward' in {own} and not {self.constant(only_moves_inputs)}({name})")
        self.test(call.path)
        for method in ("forward", "__call__", "_call_impl"):
            self.member(cls, method)
        self.member(unfused(cls), "forward")  # a rewritten class inherits the other two
        self._own_forward(call.path, label)

    def _own_forward(self, path: Path, label: str) -> None:
        """Add run-time guard lines that check which experts implementation transformers picks for a module.

        Tracing bypasses that choice. Raises `Decline` if the chosen implementation is not a supported one.
        """
        module, name = self.lookup(path), self.variable(path)
        if picks_implementation(type(module)):
            if (chosen := module.config._experts_implementation) not in TRANSFORMERS_IMPLEMENTATIONS:
                raise Decline(f"{label} runs its experts with the implementation {chosen!r}")
            is_supported = f"{name}.config._experts_implementation in {TRANSFORMERS_IMPLEMENTATIONS!r}"
            if vars(module.config).get(_IMPLEMENTATION, "") == chosen:  # the property takes microseconds to read this
                stored = f"object.__getattribute__({name}.config, '__dict__')[{_IMPLEMENTATION!r}]"
                is_supported = f"(not is_traced_now and {stored} in {TRANSFORMERS_IMPLEMENTATIONS!r}) or {is_supported}"
            self.require(is_supported)

    def adapters(self, adapters: peft.Adapters) -> None:
        """Add run-time guard lines that check that the LoRA layers can be fused, and are alike for all experts."""
        for _, paths in adapters:
            self.require(f"{self.constant(peft.can_fuse)}([{', '.join(map(self.variable, paths))}])")

    def _reads(self, region: Region) -> None:
        """Add run-time guard lines that check that each attribute and global read by the replaced code is unchanged.

        Raises `Impure`, a refusal to fuse, if that code changes any state.
        """
        seen, nodes = region.trace.seen, region.trace.graph.nodes
        assignments = {facts(node).path: node for node in nodes if node.target is targets.assignment}
        reads = {
            read.path: line for read, line in seen.reads.items() if read.by in region.inlined and not read.written_by
        }
        # A change in place is allowed only if a kept call read the object, and the replaced code did not.
        for changed in seen.changes:
            paths = [changed, *(path for path, first in seen.aliases.items() if first == changed)]
            holders = [path[:length] for path in paths for length in range(len(path), 0, -1)]
            holders = [path for path in holders if path in reads and not isinstance(self.lookup(path), nn.Module)]
            kept = {read.path for read in seen.reads if read.by not in region.inlined}
            if holders or not any(changed[:length] in kept for length in range(1, len(changed) + 1)):
                raise Impure(f"each call changes `{dotted(changed)}`", reads[holders[0]] if holders else None)
        for path, line in reads.items():
            if path in assignments and not isinstance(self.lookup(path), torch.Tensor):
                raise Impure(f"each call changes `{dotted(path)}`", facts(assignments[path]).source)
            try:
                self.test(path)
            except Impure as decline:
                raise Impure(decline.reason, decline.source or line) from None

    def _kept_calls(self, region: Region) -> None:
        """Add run-time guard lines that fix the output dtype and shape of submodules that still run, such as a router.

        For each whose result the fused code relies on, they check its class, its tensors and its integer and dtype
        attributes. It is too late to fall back once it has run, so a forward hook, which might change either, is
        refused.
        """
        calls, nodes = relied_on(region), region.trace.graph.nodes
        for call in (call for call in region.trace.calls if call in calls):
            module, own = self.lookup(call.path), self.variable((*call.path, "__dict__"))
            if module._forward_hooks or module._forward_pre_hooks:
                source = facts(call.marker).source if call.marker else None
                raise Impure(f"`{dotted(call.path)}` has hooks, which might change what the fused block reads", source)
            self.forbid(f"{own}['_forward_hooks'] or {own}['_forward_pre_hooks']")
            self.require(f"type({self.variable(call.path)}) is {self.constant(type(module))}")
        assigned = {facts(node).path for node in nodes if node.target is targets.assignment}
        for read in region.trace.seen.reads:
            path = read.path
            if read.by not in calls or not is_in_block(path) or path in assigned or read.written_by:
                continue
            if isinstance(value := self.lookup(path), torch.Tensor) or type(value) in (int, torch.dtype):
                self.test(path)

    def _nodes(self, region: Region) -> None:
        """Add run-time guard lines that check that an input changed in place shares memory with no other input.

        Also check the tensor properties that the replaced code asked for, such as `is_contiguous`, and collect the
        names of the tensor methods that it called, for `tensor_methods`.
        """
        given = [
            f"a{n}"
            for n, value in enumerate(self.example.values)
            if isinstance(value, torch.Tensor) or self.example.groupings(n)
        ]
        inputs = {storage: name for name, storage in zip(given, region.input_storages, strict=False)}
        for node in region.trace.graph.nodes:
            about = facts(node)
            for written in {inputs[storage] for storage in about.writes if storage in inputs}:
                for other in set(self._inputs) - {written}:
                    self.forbid(f"{self.constant(share_memory)}({written}, {other})")
            if about.call not in region.inlined:
                continue
            if node.op == "call_method" or node.target in (operator.getitem, operator.setitem):
                self._methods.add(getattr(node.target, "__name__", node.target))
            elif node.target is targets.query:
                self._query(node)

    def _query(self, node: Any) -> None:
        subject, name, *rest = node.args
        path = facts(subject).path
        if name in _SETTLED_QUERIES or (path and name == "requires_grad"):
            return
        if path and name in ("is_contiguous", "stride") and path not in self.weights:
            self.require(f"{self.variable(path)}.stride() == {self.lookup(path).stride()}")
        elif name == "is_contiguous" and not path:
            self.require(" and ".join(f"{each}.is_contiguous()" for each in self._inputs))
        elif name == "hasattr":
            self.forbid(" or ".join(f"hasattr({each}, {rest[0]!r})" for each in self._inputs))
        elif name in GRADIENT_QUERIES and not path:  # a call with gradients is not fused
            self.forbid(f"not grad and ({' or '.join(f'{each}.requires_grad' for each in self._inputs)})")
        elif name not in ("is_contiguous", "stride") or not path:
            raise Impure(f"it asks for a tensor's `{name}`", facts(node).source)

    def tensor_methods(self) -> None:
        """Add a run-time guard line that checks that no `torch.Tensor` method called by the replaced code is patched.

        A patched method would have to be called. The test is skipped under Dynamo, which would not call it anyway.
        """
        spellings = ("{}", "__{}__", "__r{}__", "__i{}__")
        names = {
            spelling.format(name.strip("_") if spelling != "{}" else name)
            for name in self._methods
            for spelling in spellings
        }
        if names := {name for name in names if hasattr(torch.Tensor, name)}:
            read = operator.attrgetter(*sorted(names))
            is_same = f"{self.constant(read)}(Tensor) == {self.constant(read(torch.Tensor))}"
            self.require(f"is_traced_now or {is_same}")

    def store(self, block: Path, weights: Sequence[Path], shared: Sequence[Path]) -> None:
        """Add a guard line that returns the container of quantised or sharded expert weights, instead of plain tensors.

        The container is used only if it holds these very weights, and none of them has been set on the module again.
        """
        names = [name_past_adapters(self.lookup(block), dotted(path[len(block) :])) for path in weights]
        while is_adapter(type(self.lookup(block))):
            block = (*block, "_modules", Item(peft.BASE_LAYER))
        children = self.variable((*block, "_modules"))
        gone, store = " and ".join(f"{self.variable(path)} is None" for path in weights), f"{children}[{STORE!r}]"
        tests, result = [gone, f"{store}.names == {self.constant(names)}", *map(self._has_layout, shared)], store
        if shared:
            result += f".with_shared_expert([{', '.join(map(self.variable, shared))}])"
        self.lines[f"if {' and '.join(tests)}: return {result}"] = None

    def _has_layout(self, path: Path) -> str:
        """Return the test that a weight has the class, dtype, device, shape and strides that it was traced with."""
        tensor, name = self.lookup(path), self.variable(path)
        check_plain(self.module, path)
        layout = f"{name}.shape == {tuple(tensor.shape)} and {name}.stride() == {tensor.stride()}"
        return (
            f"type({name}) in PLAIN_TENSORS and {name}.dtype == {tensor.dtype} and {name}.device == device and {layout}"
        )

    def layouts(self, weights: Sequence[Path]) -> None:
        """Add run-time guard lines that check each expert weight's class, dtype, device, shape and strides.

        The guard skips them if weights of exactly these layouts have passed before.
        """
        known = self.constant(KnownLayouts())
        tests = [f"if not ({self._has_layout(path)}): return None" for path in weights]
        lines = [
            f"weights = [{', '.join(map(self.variable, weights))}]",
            f"for has_passed, _ in () if is_traced_now else {known}.entries.get(device, ()):",
            "    if has_passed(*weights): return weights",
            *tests,
            f"if not is_traced_now: {known}.add(weights, device, True)",
        ]
        self.lines |= dict.fromkeys(lines)


def _product_name(products: dict[Axes, str], axes: Axes) -> str:
    """Return source for the product of some token axes' sizes, such as batch * length, in the guard's variables."""
    if axes in products:
        return products[axes]
    return f"({' * '.join(products[axis,] for axis in axes)})"


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two tensors share a storage or, while compiling, are views of the same base."""
    if torch.compiler.is_compiling():
        return (first if first._base is None else first._base) is (second if second._base is None else second._base)
    return first.untyped_storage() is second.untyped_storage()


def _has_backward_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    return bool(everywhere or module._backward_hooks or module._backward_pre_hooks)


def check_plain(module: nn.Module, path: Path) -> None:
    """Decline unless the weight at `path` is a plain tensor or parameter, and is not reached through an argument.

    A tensor subclass may be packed or sharded, so that its bytes are not the matrix that it stands for.
    """
    if is_in_argument(path):
        raise Decline("its experts' weights are in an argument, and not in the module")
    if (kind := type(resolve(module, path))) not in PLAIN_TENSORS:
        raise Decline(f"`{dotted(path)}` is a {kind.__name__}, and not a plain tensor")
