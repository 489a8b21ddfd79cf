"""Run PyTorch code without weights: activations have only shapes, while the routing has real values.

A `Fake` looks like a tensor on the model's device. Behind it is a CPU tensor if its values are known, and a meta tensor
if not. So no probe touches a GPU, even if its expert ids are out of range.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture.traits import FACTORIES as FACTORIES
from moe_compiler.lowering.capture.traits import traits_of
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.example import autocast_of
from moe_compiler.lowering.paths import ABSENT
from moe_compiler.lowering.privates import outside

aten = torch.ops.aten

MAX_KNOWN_FLOATS = 2**22
_SMALL = 2**10  # an op whose operands and numbers are all smaller cannot make a large result

_CPU, _META = torch.device("cpu"), torch.device("meta")
_BUILT_INS = (BuiltinFunctionType, MethodDescriptorType)
_NESTS = (tuple, list, dict, slice)

_MAX_INFERRED = 8192
_inferred: dict[Any, Any] = {}  # results on the meta device, by the op and its operands' layouts

# Called when code sets a Python attribute on a fake tensor, or fails to find one: (tensor, name, whether it is set).
attribute_watcher: ContextVar[Callable[[Fake, str, bool], Any] | None] = ContextVar("attribute_watcher", default=None)


class Fake(torch.Tensor):
    """A fake tensor, which reports the model's device but holds no memory there.

    `backing` is a CPU tensor if the values are known, and a meta tensor if not. Ops on it work only under `FakeMode`.
    """

    backing: torch.Tensor

    def __new__(cls, backing: torch.Tensor, device: torch.device) -> Fake:
        fake = torch.Tensor._make_wrapper_subclass(
            cls, backing.shape, backing.stride(), backing.storage_offset(), dtype=backing.dtype, device=device
        )
        vars(fake)["backing"] = backing
        return fake

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("this tensor is a stand-in from moe-compiler's analysis, and has no values")

    def __getattr__(self, name: str) -> Any:
        if (watcher := attribute_watcher.get()) and (value := watcher(self, name, False)) is not ABSENT:
            return value
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if (watcher := attribute_watcher.get()) and not hasattr(torch.Tensor, name):
            watcher(self, name, True)
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fake({list(self.backing.shape)}, {self.backing.dtype})"


@dataclass(eq=False, slots=True)
class Argument:
    """A tensor operand of a logged op, with the tensor's version counter at the time of that op."""

    tensor: torch.Tensor
    version: int | None  # None if its values are unknown

    @property
    def values(self) -> torch.Tensor:
        """Return this operand's tensor, with the values that it had when its op was traced.

        Raises `Decline` if they are unknown, or have been changed in place since.
        """
        if self.version is None:
            raise Decline("it routes by the values of its activations")
        if self.version != self.tensor._version:
            raise Decline("it changes an index tensor in place after using it")
        return self.tensor


class Op:
    """A logged ATen call, with an `Argument` in place of each tensor.

    `inputs` are the tensor operands whose values it reads; a factory such as `zeros_like` has none. `written` are those
    that it changes in place.
    """

    __slots__ = ("args", "inputs", "kwargs", "result", "target", "traits", "written")

    def __init__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = None) -> None:
        self.target, self.args, self.kwargs, self.result = target, args, kwargs, result
        self.traits = traits_of(target)
        self.inputs: list[Argument] = [] if self.traits.is_factory else leaves((*args, *kwargs.values()), Argument)
        self.written: list[Argument] = []
        for place, name in self.traits.written:
            self.written += leaves(args[place] if place < len(args) else kwargs.get(name), Argument)

    @property
    def is_random(self) -> bool:
        return self.traits.is_random

    @property
    def is_dropout(self) -> bool:
        return self.target in (aten.dropout.default, aten.dropout_.default)

    @property
    def has_effect(self) -> bool:
        """Whether the op may matter even if its result is unused, as an assertion or another library's op may."""
        return self.traits.has_effect

    @property
    def is_value_shaped(self) -> bool:
        """Whether the shape of the op's result depends on its operands' values, as for `nonzero`.

        `bincount` is not counted.
        """
        if self.traits.packet is aten.index:
            return any(index is not None and index.tensor.dtype == torch.bool for index in self.args[1])
        return self.traits.is_value_shaped


def storage_of(tensor: torch.Tensor) -> int:
    """Return an integer that identifies a tensor's storage, and is the same for all of its views."""
    return tensor.untyped_storage()._cdata


def map_leaves(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each instance of `kind` in a nest of tuples, lists, dicts and slices, and rebuild the nest.

    This is like pytree's map, but it enters slices too, and is several times faster.
    """
    cls = type(value)
    if cls is tuple or cls is list:
        items = []
        for item in value:  # most items are no nests, and a call for each would double the time
            if issubclass(type(item), kind):
                item = function(item)
            elif issubclass(type(item), _NESTS):
                item = map_leaves(item, kind, function)
            items.append(item)
        return items if cls is list else tuple(items)
    if cls is dict:
        return {key: map_leaves(item, kind, function) for key, item in value.items()} if value else {}
    if issubclass(cls, kind):
        return function(value)
    if issubclass(cls, (tuple, list)):
        items = [map_leaves(item, kind, function) for item in value]
        if hasattr(value, "_fields"):
            return tuple.__new__(type(value), items)
        return (
            items if isinstance(value, list) else tuple(items) if isinstance(value, torch.Size) else type(value)(items)
        )
    if cls is immutable_dict:
        return {key: map_leaves(item, kind, function) for key, item in value.items()}
    if cls is slice:
        return slice(*map_leaves((value.start, value.stop, value.step), kind, function))
    return value


def leaves(value: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """List, in order, the instances of `kind` in a nest of tuples, lists, dicts and slices."""
    cls = type(value)
    if issubclass(cls, kind):
        return [value]
    if not issubclass(cls, (tuple, list)):
        value = (
            value.values() if issubclass(cls, dict) else (value.start, value.stop, value.step) if cls is slice else ()
        )
    found = []
    for item in value:
        if issubclass(type(item), kind):
            found.append(item)
        elif issubclass(type(item), _NESTS):
            found += leaves(item, kind)
    return found


def to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class FakeMode(TorchDispatchMode):
    """A dispatch mode that executes ATen calls on fake tensors, and logs them: views in `views`, the rest in `log`."""

    def __init__(self, expects_router: bool) -> None:
        super().__init__()
        self.log: list[Op] = []
        self.views: list[Op] = []
        self._overwritten: dict[int, torch.Tensor] = {}  # CPU storages that unknown values were written to
        # Until experts are chosen, any matmul may be the router's, so it gets random logits to give real routing.
        self._awaits_routing = expects_router
        self.random = torch.Generator().manual_seed(0)  # the global one is shared with other threads
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled during a trace, and the wrapper would import Dynamo

    def operand(self, tensor: torch.Tensor) -> Argument:
        """Return the op log's record of an operand: its CPU or meta tensor, and its version if its values are known."""
        backing = tensor.backing if isinstance(tensor, Fake) else self.stand_in(tensor, keep_values=True)
        is_known = not backing.is_meta and storage_of(backing) not in self._overwritten
        return Argument(backing, backing._version if is_known else None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors: list[torch.Tensor] = []

        def operand(tensor: torch.Tensor) -> Argument:
            tensors.append(tensor)
            return self.operand(tensor)

        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} if kwargs else {}
        call = Op(op, map_leaves(args, torch.Tensor, operand), kwargs and map_leaves(kwargs, torch.Tensor, operand))
        device = kwargs.get("device") or _device_of(tensors)
        if call.traits.is_view_in_place:
            self.views.append(call)
            vars(args[0])["backing"] = op(aten.alias(args[0].backing), *args[1:], **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, args[0])
        if call.traits.is_view:
            result = _run(call, lambda operand: operand.tensor, None)
            self.views.append(call)
        else:
            result = self._execute(call)
            call.result = map_leaves(result, torch.Tensor, lambda tensor: Argument(tensor, None))
            self.log.append(call)
        if type(result) is torch.Tensor and not call.written:
            return Fake(result, device)
        given = {id(tensor.backing): tensor for tensor in tensors if isinstance(tensor, Fake)} if call.written else {}
        return map_leaves(result, torch.Tensor, lambda t: given[id(t)] if id(t) in given else Fake(t, device))

    def multiply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a torch function that multiplies matrices, such as `linear`. Its ops may go unlogged.

        If one of torch's built-in functions has given a result without values before, on operands of the same layouts
        and under the same modes, a like result is made without dispatching the function's ops again.
        """
        tensors = [each for each in args if each is not None]
        are_plain = all(type(each) is Fake and each.is_floating_point() and not each.requires_grad for each in tensors)
        if kwargs or self._awaits_routing or not are_plain or not isinstance(function, _BUILT_INS):
            return function(*args, **kwargs)
        with outside():
            operands = [None if each is None else self.operand(each) for each in args]
            are_known = tuple(each.version is not None for each in operands if each)
            modes = (autocast_of(tensors[0].device), torch.get_default_dtype())
            key = (function, _layouts(operands), are_known, tuple(each.device for each in tensors), modes)
            if (known := _inferred.get(key)) is not None:
                return Fake(to_meta(known[0]), known[1])
        result = function(*args)
        has_parts = any(view.traits.is_partial_view or view.traits.detaches for view in self.views)
        if type(result) is Fake and result.backing.is_meta and not has_parts:
            with outside():
                _remember(key, (to_meta(result.backing), result.device))
        return result

    def _execute(self, call: Op) -> Any:
        """Compute an op's result: on the CPU if its values are known or needed for routing, else as meta tensors."""
        traits, packet, inputs = call.traits, call.traits.packet, call.inputs
        if traits.has_effect:
            return self._without_running(call)
        if traits.is_matmul and len(dtypes := {operand.tensor.dtype for operand in inputs}) > 1:
            raise TypeError(f"a matmul of {' and '.join(sorted(map(str, dtypes)))}")  # meta kernels allow it
        if traits.is_scatter:  # meta kernels allow mixed dtypes here too
            floats = {each.tensor.dtype for each in inputs if each.tensor.is_floating_point() and each.tensor.dim()}
            if len(floats) > 1:
                raise RuntimeError(f"`{packet.__name__}` of {' and '.join(sorted(map(str, floats)))}")
        if packet is aten.embedding and inputs[1].tensor.is_floating_point():  # torch 2.11's meta kernel allows it
            raise RuntimeError(f"`embedding` takes integer ids, and not {inputs[1].tensor.dtype}")
        if traits.is_random:
            if not (seeded := _with_generator(call, self.random)):
                return self._without_values(call, self._infer(call))
            call = seeded
        if traits.is_factory:
            blank = self._infer(call)
            is_idle = packet is aten.new_empty and not blank.numel()  # it stands for an idle expert's result
            if blank.is_floating_point() and (is_idle or blank.numel() > MAX_KNOWN_FLOATS):
                return blank
            self._spend(blank)
            made = _run(call, lambda operand: to_meta(operand.tensor), "cpu")
            return made.zero_() if "empty" in packet.__name__ else made
        unknown = [operand.tensor for operand in inputs if operand.version is None]
        if unknown:
            inferred = None if traits.needs_values else self._infer(call)
            if inferred is not None and (call.written or not _has_indices(inferred)):
                return self._without_values(call, inferred)
            if any(tensor.numel() > MAX_KNOWN_FLOATS for tensor in unknown):
                if inferred is None:
                    raise Decline("it routes by the values of its activations")
                return self._without_values(call, inferred)
        if not call.written and not call.is_value_shaped and _may_be_large(call):
            with suppress(RuntimeError):  # its size depends on values, so it is no larger than an operand
                self._spend(self._infer(call))
        # An operand that is given twice gets the same values, so that `x == x` finds no NaN.
        invented = {key: self._invent(tensor) for key, tensor in {id(each): each for each in unknown}.items()}
        result = _run(call, lambda each: invented.get(id(each.tensor), each.tensor), "cpu")
        for operand in call.written:  # below autograd, nothing counts versions
            torch.autograd.graph.increment_version(operand.tensor)
        if (
            self._awaits_routing
            and _has_indices(result)
            and any(operand.tensor.is_floating_point() for operand in inputs)
        ):
            self._awaits_routing = False
        return result

    def _spend(self, results: Any) -> None:
        self._bytes += sum(tensor.numel() * tensor.itemsize for tensor in leaves(results, torch.Tensor))
        budget.check_bytes(self._bytes)

    def _without_running(self, call: Op) -> Any:
        """Infer the result's shape for an op that may have side effects, without running the op.

        If the op has no meta kernel, its result is taken to be like its first input.
        """
        if not call.target._schema.returns:
            self._without_values(call, None)
            return None
        try:
            return self._without_values(call, self._infer(call))
        except RuntimeError:
            return to_meta(call.inputs[0].tensor)

    def _without_values(self, call: Op, inferred: Any) -> Any:
        """Return a placeholder result for an op that tracing does not compute, and mark what it writes as unknown.

        The result is the tensors that it changes in place, or else the meta tensor `inferred`. A matmul that may be the
        router's gets random values instead.
        """
        if call.written:
            written = [operand.tensor for operand in call.written]
            self._overwritten.update((storage_of(tensor), tensor) for tensor in written)
            return written[0] if len(written) == 1 else tuple(written)
        is_logits = self._awaits_routing and call.traits.is_matmul
        return self._invent(inferred) if is_logits and inferred.numel() <= MAX_KNOWN_FLOATS else inferred

    def _infer(self, call: Op) -> Any:
        """Return an op's result on the meta device.

        Results are cached, because meta kernels are slow, and the same calls recur across experts and traces.
        """
        if call.traits.takes_masks:
            call = Op(call.target, (call.args[0], _without_masks(call.args[1]), *call.args[2:]), call.kwargs)
        options = [item for item in call.kwargs.items() if item[0] != "generator"] if call.kwargs else ()
        key = (call.traits, _layouts(call.args), _layouts(options), torch.get_default_dtype())
        if (result := _inferred.get(key, ABSENT)) is ABSENT:
            result = _remember(key, _run(call, lambda operand: to_meta(operand.tensor), "meta"))
        return map_leaves(result, torch.Tensor, to_meta)

    def stand_in(self, tensor: torch.Tensor, keep_values: bool = False) -> torch.Tensor:
        """Make the CPU or meta tensor that backs the fake tensor for a real one.

        Integer tensors keep their values unless they are very large, and floating-point vectors get random values near
        1. With `keep_values`, small floating-point tensors keep their values too.
        """
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return torch.empty(0, device="meta")
        if not tensor.is_floating_point():
            if tensor.numel() > 4 * MAX_KNOWN_FLOATS:
                return to_meta(tensor)
            if not is_plain:
                return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            return tensor.detach().to("cpu", copy=True)
        if keep_values and is_plain and tensor.numel() <= MAX_KNOWN_FLOATS:
            return tensor.detach().to("cpu", copy=True)
        if tensor.dim() <= 1 and tensor.is_contiguous() and tensor.itemsize > 1:
            return self._invent(tensor).mul_(0.02).add_(1)  # positive for a scale, and even enough for a router's bias
        return to_meta(tensor)

    def _invent(self, like: torch.Tensor) -> torch.Tensor:
        """Return a CPU tensor shaped like `like`, of random normal values, or of zeros if it is not floating-point."""
        values = (
            torch.empty_like(like, device="cpu")
            if type(like) is torch.Tensor
            else torch.empty(like.shape, dtype=like.dtype, device="cpu")
        )
        if not like.is_floating_point():
            return values.zero_()
        return values.copy_(torch.randn(like.shape, device="cpu", generator=self.random))


def _remember(key: Any, result: Any) -> Any:
    if len(_inferred) >= _MAX_INFERRED:
        _inferred.clear()
    _inferred[key] = result
    return result


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """Return the device of an op's result: that of its first operand which is no scalar, or else of its first."""
    for tensor in tensors:
        if tensor.dim():
            return tensor.device
    return tensors[0].device if tensors else _CPU


def _layouts(values: Sequence[Any]) -> tuple[Any, ...]:
    """Return a hashable description of an op's arguments, which has all but the tensors' values."""
    described: list[Any] = []
    for value in values:
        if type(value) is Argument:
            described.append((value.tensor.dtype, value.tensor.shape, value.tensor.stride()))
        elif isinstance(value, (tuple, list)):
            described.append(_layouts(value))
        else:  # `1`, `1.0` and `True` are equal, but give different dtypes
            described.append(value if type(value) is int else repr(value))
    return tuple(described)


def _run(call: Op, unwrap: Callable[[Argument], torch.Tensor], device: str | None) -> Any:
    args, kwargs = map_leaves(call.args, Argument, unwrap), map_leaves(call.kwargs, Argument, unwrap)
    if device is None:  # a view
        return call.target(*args, **kwargs)
    packet = call.traits.packet
    if kwargs.get("device") or call.traits.is_factory:
        kwargs["device"] = device
    if packet in (aten._softmax, aten._log_softmax) and args[2]:  # `half_to_float` needs a GPU
        args = (args[0].float(), args[1], False)
    if packet is aten.histc and not args[0].is_floating_point():  # integers need a GPU
        return call.target(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if device == "meta" and "generator" in kwargs:
        kwargs["generator"] = None
    return call.target(*args, **kwargs)


def _with_generator(call: Op, generator: torch.Generator) -> Op | None:
    """Return a copy of a random op's call that draws from `generator`, or None if no overload takes a generator."""

    def formals(op: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in op._schema.arguments if each.name != "generator"]

    packet = call.target.overloadpacket
    for overload in (call.target, *(getattr(packet, name) for name in packet.overloads())):
        names = [each.name for each in overload._schema.arguments]
        if "generator" in names and formals(overload) == formals(call.target):
            return Op(overload, call.args[: names.index("generator")], call.kwargs | {"generator": generator})
    return None


def _may_be_large(call: Op) -> bool:
    sizes = [operand.tensor.numel() for operand in call.inputs]
    return max([*sizes, *leaves(call.args, int)], default=0) >= _SMALL


def _has_indices(result: Any) -> bool:
    return any(not tensor.is_floating_point() for tensor in leaves(result, torch.Tensor))


def _without_masks(indices: list[Argument | None]) -> list[Argument | None]:
    """Replace each boolean mask among a tensor's indices with the integer indices of its true elements."""
    expanded: list[Argument | None] = []
    for index in indices:
        if index is not None and index.tensor.dtype == torch.bool:
            expanded += [Argument(part, 0) for part in index.values.nonzero(as_tuple=True)]
        else:
            expanded.append(index)
    return expanded
