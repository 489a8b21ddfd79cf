"""Record the torch calls of one concrete execution as an FX graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy
import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture import contractions, trace
from moe_compiler.lowering.capture.containers import Containers
from moe_compiler.lowering.capture.fake import Argument, Fake, FakeMode, Op, aten, leaves, map_leaves, storage_of
from moe_compiler.lowering.capture.idle import IdleCalls
from moe_compiler.lowering.capture.mirror import real_class
from moe_compiler.lowering.capture.sandbox import Listener, Sandbox, Spy, current_line, is_sandboxed
from moe_compiler.lowering.capture.scalars import CountArray, IndexList, Integer, Real, Scalar
from moe_compiler.lowering.capture.skipped import Skipped
from moe_compiler.lowering.capture.stacks import Stacks
from moe_compiler.lowering.capture.trace import Call, Effect, Facts, Opaque, Place, facts, tensor_of
from moe_compiler.lowering.decline import OverBudget
from moe_compiler.lowering.example import Example, autocast_of
from moe_compiler.lowering.paths import ABSENT, Item, Path, dotted
from moe_compiler.lowering.privates import outside

MAX_NODES = 100_000
MAX_PARTS = 8192  # of one `split`: torch stores all their sizes with each part of a tensor subclass

Override = Callable[[torch.Tensor], object]  # changes a node's values in place

_SIZES = {"shape", "size", "numel", "nelement", "sym_size", "sym_numel"}
_CONVERSIONS = {"tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__", "__format__"}
_SUBSCRIPTS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}
_AUTOGRAD_EFFECTS = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward", "requires_grad_"}


class Recorder(TorchFunctionMode, Listener):
    """A torch function mode that adds a graph node, with its `Facts`, for each torch call of the sandboxed code.

    It is also the sandbox's listener, so it records module calls, attribute assignments and arithmetic on sizes.
    """

    def __init__(self, example: Example, overrides: Mapping[Place, Override], spies: Mapping[Any, Spy]) -> None:
        TorchFunctionMode.__init__(self)
        Listener.__init__(self)
        self.graph, self.device, self.overrides = Graph(), example.device, overrides
        self.fakes = FakeMode(expects_router=all(tensor.is_floating_point() for tensor in example.tensors))
        self.sandbox = Sandbox(self, example.inference, spies, example.logs)
        self.calls: list[Call] = []
        self.creators: dict[int, Node] = {}
        self.stacks = Stacks()
        self.observer: Callable[[Path, Any, Any], None] | None = None
        self.idle = IdleCalls()
        self.names_writes = False
        self.inverted: Collection[Place] = ()  # the tests of tensors' values that get the opposite outcome
        self.last_test: Place | None = None  # the latest such test, inverted or not
        self.refusal: Exception | None = None  # the last error that a torch call raised
        self.refused = ""  # the name of that call
        self._errors: list[Effect] = []  # errors of torch calls; if the trace completes, the code caught them
        self._containers = Containers(self.sandbox.origin_of)
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}  # holds each tensor, so that its id stays its own
        self._stored: dict[int, Path] = {}
        self._given_lists: list[tuple[list[Any], list[Any]]] = []  # each with its first items
        self._writers: dict[int, Node] = {}
        self._grad_enabled, self._count = example.grad, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if name in _ADDRESSES:
            self.sandbox.note_effect("it hands a tensor's address to code outside PyTorch")
            return Skipped()
        if name in _AUTOGRAD_EFFECTS or getattr(function, "__name__", "") == "__set__":
            self.sandbox.note_effect(f"it changes a tensor through `{name}`")
            return args[0] if name == "requires_grad_" else Skipped()
        if (
            name == "__len__"
            and id(args[0]) not in self._stored
            and isinstance(args[0], Fake)
            and args[0].backing.dim()
        ):
            return int(self._sizes(args[0], "size", args[0].backing.shape[0], 0))
        name = "item" if name == "_local_scalar_dense" else name
        if name in _CONVERSIONS:
            return self._convert(name, *args, **kwargs)
        self.fakes.log, self.fakes.views = [], []
        plain_args, plain_kwargs = map_leaves(args, _TRACKED, _value), map_leaves(kwargs, _TRACKED, _value)
        if name in ("split", "split_with_sizes") and len(leaves((plain_args, plain_kwargs), int)) > MAX_PARTS + 1:
            raise OverBudget(f"it splits a tensor into more than {MAX_PARTS:,} parts", current_line())
        try:
            if name == "one_hot" and args:
                self._check_classes(*plain_args, *plain_kwargs.values())
            result = contractions.run(self.fakes, name, function, plain_args, plain_kwargs)
            if name in ("dropout", "dropout_") and any(op.is_random for op in self.fakes.log):
                self._log_dropout(result, *plain_args, **plain_kwargs)
        except Exception as error:
            self.refusal, self.refused = error, name
            if not isinstance(error, TypeError):  # Python's operators raise and catch those by design
                self._errors.append(Effect(self.call, f"it catches an error of `{name}`", current_line()))
            raise
        if name in _SIZES and id(args[0]) not in self._stored:
            return self._sizes(args[0], name, result, *plain_args[1:], **plain_kwargs)
        if not self.fakes.log and not leaves(result, torch.Tensor):
            return self._query(name, args, result) if is_sandboxed(sys._getframe(1)) else result
        with outside():
            result = self._record(function, name, args, kwargs, result)
            if self.names_writes and name == "__setitem__":
                self._record(aten.alias.default, "alias_", args[:1], {}, args[0])
            return result

    def add_input(self, value: Any) -> Any:
        """Add an FX placeholder for a tensor, a size, or several sizes or counts. Return the value for traced code.

        That is a fake tensor, or numbers whose arithmetic is recorded in the graph.
        """
        with outside():
            node = self._add("placeholder", f"input{len(self.graph.nodes)}")
            if isinstance(value, torch.Tensor):
                return self._bind(node, Fake(self.fakes.stand_in(value, keep_values=True), self.device))
            if isinstance(value, list):  # the counts of grouped rows, which a plan gets as a tensor
                counts = self._convert("tolist", self._bind(node, Fake(torch.tensor(value, device="cpu"), self.device)))
                self._given_lists.append((counts, counts.copy()))
                return counts
            facts(node).value = value
            return self._bind(node, value)

    def finish(self, result: Any) -> None:
        """Add the FX graph's output node for `result`, and log the side effects that only show when tracing ends.

        They are torch errors that the code caught, and lists or dicts that the fused forward could not recreate.
        """
        with outside():
            self._add("output", "output", self._as_arguments(result))
            reason = "it hands on a list or dict that has other uses too, or is of a class of its own"
            self._containers.watch(result, Effect(self.call, reason, None))
            if any(list(map(id, now)) != list(map(id, before)) for now, before in self._given_lists):
                self.sandbox.note_effect("it changes the list of counts that it is given")
            self.sandbox.seen.effects += [*self._containers.effects(), *self._errors]
            self.sandbox.seen.codes, self.sandbox.seen.variables = self.stacks.codes(), set(self.stacks.variables())

    def tensor(self, tensor: torch.Tensor, path: Path) -> Fake:
        """Make a new fake tensor for a real one, such as a parameter, and record that it came from `path`."""
        with outside():
            blank = torch.empty(0) if torch.nn.parameter.is_lazy(tensor) else tensor
            fake = Fake(self.fakes.stand_in(blank), self.device if tensor.is_meta else tensor.device)
        self._stored[id(fake)] = path
        return fake

    def assign(self, path: Path, value: Any) -> None:
        """Add a node to the traced graph which says that the code assigned `value` to the attribute at `path`."""
        with outside():
            about = facts(self._add("call_function", trace.assignment, value))
            about.path = path
            if isinstance(path[-1], Item) and about.place.visit:  # a container that a loop fills is no log
                self.sandbox.note_change(path[:-1])
            owner = dotted(path[:-1] if isinstance(path[-1], Item) else path)
            reason = f"it stores a list or dict in `{owner}` that it goes on to fill, or that has other uses"
            self._containers.watch(value, Effect(self.call, reason, current_line()))

    def call_module(self, path: Path, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a submodule's forward, mark the call in the traced graph, and return its result.

        An expert that gets no tokens is not run if the shape of its empty result is already known.
        """
        if self.observer:
            with outside():
                self.observer(path, args, kwargs)
        if (known := self.idle.result(path, args, kwargs)) is not None:
            facts(self._nodes[id(known[0])][1]).repeats = known[1]
            return known[0]
        result = self._within(call := Call(path, self.call), forward, args, kwargs)
        with outside():
            self.idle.finished(call)
        return result

    def call_function(self, function: type, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a custom autograd function's forward, mark the call in the traced graph, and return its result."""
        return self._within(Call(self.call.path, self.call, function=function), forward, args, kwargs)

    def _within(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self.call = self.call, call
        self.calls.append(call)
        try:
            with outside():
                call.marker = self._add("call_function", trace.module_call, *args, **kwargs)
            result = forward(*args, **kwargs)
            if isinstance(result, Fake) and any(result is argument for argument in args):
                result = result.view_as(result)  # a hook may return something else, so the result needs its own node
            with outside():
                call.result = self._as_arguments(result)
            return result
        finally:
            self.call = outer

    def python_attribute(self, fake: Fake, name: str, is_set: bool) -> Any:
        """Log that traced code sets or looks up a custom Python attribute on a fake tensor.

        For a lookup, return a tracing proxy of the attribute if the real tensor has it. Otherwise return `ABSENT`.
        """
        if not is_sandboxed(sys._getframe(2)):
            return ABSENT
        if is_set:
            self.sandbox.note_effect(f"it sets `{name}` on a tensor")
        elif origin := self.sandbox.origin_of(fake):
            return self.sandbox.read((*origin[1], name), getattr(origin[0], name, ABSENT))
        else:
            self._query("hasattr", (fake, name), False)
        return ABSENT

    def _query(self, name: str, args: Any, answer: Any) -> Any:
        """Record that the code asks for a tensor's dtype, device or similar property, and return the answer."""
        if not args or not isinstance(args[0], torch.Tensor):
            return answer
        if name == "requires_grad" and (origin := self.sandbox.origin_of(args[0])):
            with outside():
                answer = self.sandbox.read((*origin[1], name), origin[0].requires_grad)
        with outside():
            facts(self._add("call_function", trace.query, args[0], name, *args[1:])).reads = []
        return answer

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply `function` to traced numbers, such as sizes, add that call to the FX graph, and return the result.

        Unless it is a bool, the result is wrapped so that arithmetic on it is recorded too.
        """
        value = function(*map_leaves(operands, Scalar, _value))
        with outside():
            node = self._add("call_function", function, *operands)
        facts(node).from_values = any(facts(read).from_values for read in facts(node).reads)
        return self._track(node, value)

    def compare(self, function: Callable[..., Any], left: Any, right: Any) -> bool:
        """Compare traced numbers, such as tensor sizes, add the comparison to the FX graph, and return it as a bool.

        The node is marked as seen by Python, since the code may branch on it.
        """
        outcome = self.compute(function, left, right)
        facts(node := next(iter(reversed(self.graph.nodes)))).escapes = True
        return self._tested(node) if facts(node).from_values else bool(outcome)

    def _tested(self, node: Node) -> bool:
        """Note that a node tests a tensor's values, and return the outcome that the traced code is to see."""
        about = facts(node)
        self.last_test, about.value = about.place, bool(about.value) != (about.place in self.inverted)
        return about.value

    def escape(self, scalar: Scalar, is_key: bool = False) -> Any:
        """Return the plain value of a traced number, such as a size, and note in the graph that Python used it.

        With `is_key`, the use is a lookup in a set or dict.
        """
        with outside():
            node = self._add("call_function", trace.escape, scalar, is_key=is_key)
        facts(node).value, facts(node).escapes = scalar.value, True
        return scalar.value

    def tally(self, value: Any) -> Any:
        """Note the result of a call such as `len` or `sum` if it is a plain number, and return it."""
        self.sandbox.seen.tallies.update(self.stacks.tally(self.call, value))
        return value

    def _log_dropout(self, result: torch.Tensor, input: torch.Tensor, p: float = 0.5, *_: Any, **__: Any) -> None:
        """Log a dropout as one op on any device. ATen may decompose it into noise, a division and a product."""
        with outside():
            source, after = self.fakes.operand(input), Argument(self.fakes.operand(result).tensor, None)
            self.fakes.log = [
                Op(aten.dropout_.default if result is input else aten.dropout.default, (source, p), {}, after)
            ]

    def _check_classes(self, ids: torch.Tensor, classes: Any = -1) -> None:
        """Raise if an id given to `one_hot` is out of range. Under a dispatch mode, `one_hot` skips its own check."""
        with outside():
            values = self.fakes.operand(ids).tensor
            classes = int(self.fakes.operand(classes).values) if isinstance(classes, torch.Tensor) else classes
            if not values.is_meta and ((values < 0) | ((values >= classes) & (classes >= 0))).any():
                raise RuntimeError("one_hot: a class is out of range")

    def _track(self, node: Node, value: Any) -> Any:
        facts(node).value = value = value.item() if isinstance(value, numpy.generic) else value
        return value if isinstance(value, bool) else (Integer if isinstance(value, int) else Real)(value, node, self)

    def _sizes(self, tensor: torch.Tensor, name: str, result: Any, dim: int | None = None) -> Any:
        """Add FX nodes for a read of a tensor's shape, one size or its element count, and return the sizes read.

        They are wrapped so that arithmetic on them is recorded in the graph too.
        """

        def read(method: str, value: int, *args: int) -> Any:
            node = self._add("call_method", method, tensor, *args)
            facts(node).reads = [source for source in node.all_input_nodes if facts(source).ragged]
            facts(node).from_values = facts(node).ragged
            return self._track(node, value)

        with outside():
            if isinstance(result, torch.Size):
                return torch.Size([read("size", size, axis) for axis, size in enumerate(result)])
            return read("numel", result) if dim is None else read("size", result, dim)

    def _convert(self, name: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Record a conversion of a tensor's values to Python, as by `item` or `tolist`, and return its result."""
        with outside():
            operand = self.fakes.operand(tensor)
            values = operand.tensor if operand.version is not None else torch.zeros_like(operand.tensor, device="cpu")
            result = getattr(values.clone(), name)(*args, **kwargs)
            is_tracked = name in ("tolist", "item") and values.dtype != torch.bool
            node = (
                self._add("call_method", name, tensor)
                if is_tracked
                else self._add("call_function", trace.escape, tensor)
            )
            facts(node).ops = [Op(aten._local_scalar_dense.default, (operand,), {}, None)]
            is_index = name == "tolist" and facts(node).ragged and values.dim() == 1 and not values.is_floating_point()
            facts(node).ragged = facts(node).from_values = True
            if is_tracked and is_index:
                facts(node).length = len(result)
                return IndexList(result, node, self)
            if is_tracked:
                return self._bind(node, result)
            facts(node).escapes = True
            facts(node).value = result if isinstance(result, bool) else values.max().item() if values.numel() else 0
            if isinstance(result, bool):
                return self._tested(node)
            is_counts = name == "numpy" and values.dim() == 1 and result.dtype.kind == "i"
            return CountArray.of(result, node, self) if is_counts else result

    def track_items(self, node: Node, values: list[int]) -> list[Any]:
        """Add a graph node for each item of the list that `node` returned, and return them as tracked numbers."""
        with outside():
            return self._bind(node, values)

    def array_item(self, array: Node, value: int) -> Any:
        """Add a graph node for reading one integer from a NumPy array made from a tensor, and return the integer.

        It is wrapped so that arithmetic on it and comparisons of it are recorded too.
        """
        with outside():
            node = self._add("call_function", trace.array_item, array)
        facts(node).from_values = facts(node).is_item = True
        return self._track(node, value)

    def _record(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """Add the FX node for a torch call that has just run, with what it read and wrote, and return its result."""
        ops, self.fakes.log = self.fakes.log, []
        if getattr(function, "__name__", "") == "__get__":
            node = self._add("call_function", getattr, args[0], name)
        elif function in _tensor_methods():
            special = _SUBSCRIPTS.get(name)
            node = self._add("call_function" if special else "call_method", special or name, *args, **kwargs)
        else:
            node = self._add("call_function", function, *args, **kwargs)
        about = facts(node)
        about.ops, about.detaches = ops, name in ("data", "detach_")
        for view in self.fakes.views:
            about.detaches |= view.traits.detaches
            if view.traits.is_partial_view:
                about.views.append(view)
        self.fakes.views = []
        inputs = [(source, tensor_of(source)) for source in about.reads]
        if about.ragged and isinstance(result, Fake) and not any(op.traits.is_gather for op in ops):
            # A sum into an accumulator has a fixed shape. If a gather keeps its source's shape, that is chance.
            fixed = [tensor.shape for source, tensor in inputs if tensor is not None and not facts(source).ragged]
            about.ragged = result.backing.shape not in fixed

        # An argument that lends only its shape or dtype, as in `zeros_like(x)`, is not read.
        storages = set[int]()
        for op in ops:
            about.ragged |= op.is_value_shaped
            for operand in op.written:
                about.writes.append(storage_of(operand.tensor))
            for operand in op.inputs:
                storages.add(storage_of(operand.tensor))
        for fake in leaves(result, Fake):
            storages.add(storage_of(fake.backing))
        about.reads = [
            source
            for source, tensor in inputs
            if tensor is None or storage_of(tensor) in storages or source.target is trace.outside_tensor
        ]
        for storage in storages:
            if storage in self._writers:
                about.reads.append(self._writers[storage])
        for storage in about.writes:
            self._writers[storage] = node

        if not leaves(result, torch.Tensor):
            is_read = any(op.target is aten._local_scalar_dense.default for op in ops) and not about.writes
            about.value, about.escapes = (
                result,
                result is not None or is_read,
            )  # as by `torch.equal`, or `torch._assert`
            return self._tested(node) if isinstance(result, bool) else result
        reshaped_in_place = name.endswith("_") and not ops
        if isinstance(result, Fake) and id(result) in self._nodes and not reshaped_in_place:
            result = Fake(result.backing, result.device)  # the argument keeps its own node
        return self._bind(node, result)

    def _bind(self, node: Node, result: Any) -> Any:
        """Register `node` as the FX node that produced `result`, and return the value for the traced code to use.

        Each item of a sequence gets a `getitem` node, and numbers are wrapped so that their arithmetic is recorded. A
        tensor is overwritten if values, such as forced expert ids, were given for this node.
        """
        if isinstance(result, (tuple, list)):
            items = []
            for index, item in enumerate(result):
                child = self._add("call_function", operator.getitem, node, index)
                facts(child).from_values, facts(child).is_item = facts(node).from_values, True
                items.append(self._bind(child, item))
            return type(result)(items)
        if isinstance(result, Fake):
            self._nodes[id(result)] = result, node
            about = facts(node)
            about.value = result.backing
            self.creators.setdefault(storage_of(result.backing), node)
            if override := self.overrides.get(about.place):
                override(result.backing)
            return result
        return self._track(node, result) if isinstance(result, (int, float)) else result

    def _add(self, kind: str, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        args = tuple(map(self._as_arguments, args))
        kwargs = kwargs and {name: self._as_arguments(value) for name, value in kwargs.items()}
        place, source, invocations = self.stacks.visit()
        budget.check_time()
        if self._count > MAX_NODES:
            raise OverBudget(f"one run takes more than {MAX_NODES:,} torch calls", source)
        node = self.graph.create_node(kind, target, name=f"n{self._count}")
        self._count += 1
        if args:
            node.args = args  # `create_node` would walk them once more, slowly
        if kwargs:
            node.kwargs = kwargs
        about = Facts(self._count, self.call, place, source, autocast_of(self.device), invocations)
        node.meta["facts"], about.reads = about, node.all_input_nodes
        if torch.is_grad_enabled() != self._grad_enabled:
            about.no_grad, about.with_grad = self._grad_enabled, not self._grad_enabled
        for read in about.reads:
            about.ragged |= facts(read).ragged
        if target in (trace.module_call, trace.assignment) or kind == "output":
            storages = [storage_of(tensor) for tensor in map(tensor_of, about.reads) if tensor is not None]
            about.reads += [self._writers[storage] for storage in storages if storage in self._writers]
        return node

    def _as_arguments(self, value: Any) -> Any:
        """Convert a value to an FX node's argument, by replacing its tensors and traced numbers with their nodes."""
        if type(value) is Fake:
            return self._as_argument(value)
        if value is None or type(value) is int:
            return value
        cls = real_class(type(value))
        if cls is not type(value) and self.sandbox.origin_of(value) is None:
            if dataclasses.is_dataclass(cls):
                given = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls) if field.init}
                return self._add("call_function", cls, **given)
            if hasattr(cls, "_fields"):
                return tuple.__new__(cls, map(self._as_arguments, value))
        if cls in (tuple, list) and any(real_class(type(item)) is not type(item) for item in value):
            return cls(map(self._as_arguments, value))
        if cls in (tuple, list, dict, slice) or cls is type(value):
            return map_leaves(value, (torch.Tensor, *_TRACKED, numpy.generic), self._as_argument)
        return Opaque(cls.__name__)

    def _as_argument(self, leaf: Any) -> Any:
        """Return the node of a tensor or a traced number, or a NumPy scalar's value. A new tensor gets a new node."""
        if known := self._nodes.get(id(leaf)):
            return known[1]
        if isinstance(leaf, Scalar):
            return leaf.origin
        if isinstance(leaf, IndexList):
            return leaf.origin if leaf.is_untouched else self._as_arguments(list(leaf))
        if isinstance(leaf, numpy.generic):
            return leaf.item()
        path = self._stored.get(id(leaf))
        node = self._add("call_function", trace.outside_tensor if path is None else trace.stored_tensor)
        facts(node).path, facts(node).value = path, self.fakes.operand(leaf).tensor
        self.creators.setdefault(storage_of(facts(node).value), node)
        self._nodes[id(leaf)] = leaf, node
        return node


_TRACKED = (Scalar, IndexList)
_value = operator.attrgetter("value")


@functools.cache
def _tensor_methods() -> dict[Any, str]:
    attributes = ((name, getattr(torch.Tensor, name, None)) for name in dir(torch.Tensor))
    methods = {method: name for name, method in attributes if callable(method)}
    return methods | {method: name for name, method in vars(torch._C.TensorBase).items() if callable(method)}


def name_of(function: Any) -> str:
    """Return the name of the function, method or property that a torch function mode has been handed."""
    if getattr(function, "__name__", "") in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") or function.__self__.fget.__name__
    return _tensor_methods().get(function) or getattr(function, "overloadpacket", function).__name__
