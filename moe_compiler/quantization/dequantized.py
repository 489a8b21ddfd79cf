"""Defines `DequantizedWeight`, the tensor that stands in a quantised or offloaded weight's place.

It is an instance attribute of the weight's module, and so hides the None in `_parameters`. The user's own code finds
it. `parameters()`, state dicts, DDP, FSDP and the plans' guards do not.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from ..lowering.privates import is_transformed
from ..runtime.matrices import Matrices
from ..stores import Store, owner_of, registry_of, unsharded_store_of
from . import tracing
from .originals import Layout, Original, Window, device_of, matrices_of, originals_of

_NEED_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__, Tensor.__dlpack__)


@dataclass(frozen=True)
class Source:
    """Identifies the weight that a `DequantizedWeight` and all its views stand for."""

    store: Store
    name: str  # within the block
    original: Original
    registry: dict[str, Any]  # the parameter or buffer dict that held it
    refusal: str = ""  # why it must not be written, if so
    is_detached: bool = False

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def bias(self) -> Tensor | None:
        """The container's tensor that holds this bias and takes its gradient. None for a matrix, or once detached."""
        stored, is_offloaded = self.original.parts[0].stored, self.store.holder is not self.store
        return self.store.tensors[stored] if stored.startswith("b") and not (self.is_detached or is_offloaded) else None

    @property
    def described(self) -> str:
        """The start of a message about this weight, such as "`down_proj` is quantised"."""
        return f"`{self.name}` is {self.store.description}"


class DequantizedWeight(Tensor):
    """Stands for a quantised or offloaded weight, as a tensor with its original layout and dtype, and no memory.

    An op that reads it dequantises the experts that it covers, and an op that writes to it rounds them again. A view is
    another such tensor. So `weight[expert]` costs one expert, and autograd saves no dequantised copy.
    """

    _source: Source
    _view: Layout | None  # None for the module's attribute itself
    _matrices: Matrices | None  # the tensors that an op has read through this one, for its backward to read again

    def __new__(cls, source: Source, view: Layout | None = None, matrices: Matrices | None = None) -> DequantizedWeight:
        (shape, strides, offset), store = view or source.original.layout, source.store
        self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=store.dtype, device=device_of(store))
        self._source, self._view, self._matrices = source, view, matrices
        return self

    @property
    def _layout(self) -> Layout:
        return self._view or self._source.original.layout

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._source.store.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return device_of(self._source.store)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(f"{self._source.described}, and keeps its block's shape, dtype and device")
        is_alias = isinstance(value, DequantizedWeight) and value._source.registry is self._source.registry
        if not (is_alias and (value._source.name, value._layout) == (self._source.name, self._layout)):  # type: ignore[attr-defined]
            self.detach().copy_(value.detach())

    @property
    def requires_grad(self) -> bool:
        return (bias := self._source.bias) is not None and bias.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> DequantizedWeight:
        """Freeze or unfreeze a bias, for all experts of its block together. A matrix can only stay frozen."""
        if isinstance(self, nn.Parameter):  # PEFT would not save the bias that it asks to train
            return self
        if (bias := self._source.bias) is not None:
            bias.requires_grad_(requires_grad)
        elif requires_grad:
            raise RuntimeError(f"{self._source.described}, and has no gradient: `restore` the model first")
        return self

    def dequantize(self) -> Tensor:
        """Return the values as a plain tensor, which shares no memory with the block."""
        return self._window().values

    def _window(self) -> Window:
        matrices = self._matrices or matrices_of(self._source.store)
        return Window(matrices, self._source.original.parts, self._layout, self.device)

    def _constant(self) -> Tensor:
        with tracing.untraced():
            matrices = matrices_of(tracing.with_real_tensors(self._source.store))
            return DequantizedWeight(self._source, self._layout, matrices).dequantize().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._view is None:
            return load_weight, (self._source.store, self._source.name, self._source.registry)
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._view is None:
            return load_weight(*copy.deepcopy((self._source.store, self._source.name, self._source.registry), memo))
        return self._plain_copy()

    def _plain_copy(self) -> Tensor:
        values = self.dequantize().detach()
        return nn.Parameter(values, requires_grad=False) if isinstance(self, nn.Parameter) else values

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Bring each argument up to date with its container, above autograd, and then run the function."""
        is_lookup = func is Tensor.__getitem__ and isinstance(args[0], cls) and _is_one_index(args[1])
        stores = {each._source.store for each in tree_leaves((args, kwargs)) if _takes_gradient(each)}
        args, kwargs = tree_map_only(cls, lambda each: each._for_call(func, is_lookup), (args, kwargs or {}))
        hides_lookup = is_lookup and isinstance(args[0], cls) and tracing.is_traced()
        with tracing.untraced() if hides_lookup else nullcontext(), torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        for store in stores if type(result) is Tensor and result.is_floating_point() else ():
            result = store.depending(result)
        return result

    def _for_call(self, func: Any, is_lookup: bool) -> Tensor:
        """Return the tensor that a torch function gets in this one's place.

        That is usually a new one of this class, since the container's dtype, device and tensors may have changed. It
        is a plain one for a tracer, and for a bias that needs a gradient, unless the function only looks up one expert.
        """
        source = self._source
        if self._view is None and (assigned := source.registry.get(source.key)) is not None:
            return assigned  # as by `functional_call`, which leaves the attribute alone
        if func is Tensor.detach:
            source = replace(source, is_detached=True)
        current = DequantizedWeight(source, self._layout)
        if is_lookup:
            return current
        if func in _NEED_MEMORY:
            return current.dequantize().detach()
        if tracing.is_traced():
            return current._constant() if tracing.needs_constants() else current.dequantize()
        needs_gradient = (torch.is_grad_enabled() and current.requires_grad) or is_transformed()
        return current.dequantize() if needs_gradient and source.bias is not None else current

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an op below autograd: make a view, or else dequantise the arguments, and store those that it writes."""
        kwargs = kwargs or {}
        if op.is_view and isinstance(args[0], cls) and op is not torch.ops.aten.view.dtype:
            result = op.decompose(*args, **kwargs)  # in inference mode, ops that may copy arrive whole
            return args[0]._viewed(op, args[1:], kwargs) if result is NotImplemented else result
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        written = [each for each in tree_leaves([given.get(name) for name in names]) if isinstance(each, cls)]
        windows = {id(each): each._window_to_write(op) for each in written}

        def plain(tensor: DequantizedWeight) -> Tensor:
            return windows[id(tensor)].values if id(tensor) in windows else tensor._read()

        result = op(*tree_map_only(cls, plain, args), **tree_map_only(cls, plain, kwargs))
        for each in written:
            if not windows[id(each)].write_back(each._source.store):
                warnings.warn("a change to quantised experts was too small to survive rounding", stacklevel=2)
        owners = {id(windows[id(each)].values): each for each in written}
        return tree_map_only(Tensor, lambda each: owners.get(id(each), each), result) if written else result

    def _viewed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of a view op, whose layout is worked out on the meta device."""

        def wrapped(view: Tensor) -> Tensor:
            layout = Layout(tuple(view.shape), view.stride(), int(view.storage_offset()))
            return DequantizedWeight(self._source, layout, self._matrices)

        memory = torch.empty(self._source.original.layout.end, dtype=self.dtype, device="meta")
        return tree_map_only(Tensor, wrapped, op(memory.as_strided(*self._layout), *args, **kwargs))

    def _read(self) -> Tensor:
        if self._view is not None and self._matrices is None:
            self._matrices = matrices_of(self._source.store)
        with torch.no_grad():
            return self.dequantize()

    def _window_to_write(self, op: Any) -> Window:
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{self._source.described}, and keeps its layout: `restore` the model first")
        if self._source.refusal:
            raise RuntimeError(self._source.refusal)
        with torch.no_grad():
            return self._window()


def _takes_gradient(value: Any) -> bool:
    return isinstance(value, DequantizedWeight) and not value._source.is_detached


def _is_one_index(index: Any) -> bool:
    """Tell whether indexing by this value selects one entry of the first axis, and so gives a view."""
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype == torch.int64 and not (is_transformed() or tracing.is_traced())
    return type(index) is int


def load_weight(store: Store, name: str, registry: dict[str, Any]) -> DequantizedWeight:
    """Return the tensor that stands for the weight `name` of a container's block, which `registry` held.

    Pickles name this function, so it keeps its name and arguments.
    """
    return DequantizedWeight(Source(store, name, originals_of(store.spec, tuple(store.names))[name], registry))


def expose_weights(block: nn.Module) -> None:
    """Put a `DequantizedWeight` wherever a quantised block lacks a weight. Any other module is left alone."""
    if (store := unsharded_store_of(block)) is None:
        return
    for name in store.names:
        with suppress(AttributeError, KeyError):  # the user has removed this expert
            owner, key = owner_of(block, name)
            if (registry := registry_of(owner, key))[key] is None and key not in vars(owner):
                vars(owner)[key] = load_weight(store, name, registry)


def exposed_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, DequantizedWeight]]:
    """Yield (module, attribute, tensor) for each `DequantizedWeight` that stands for a weight of the model."""
    for module in model.modules():
        for key in (*module._parameters.keys(), *module._buffers.keys()):
            if isinstance(weight := vars(module).get(key), DequantizedWeight):
                yield module, key, weight


def stores_behind(model: nn.Module) -> list[Store]:
    """Return the containers that a write to the model's weights can change, even if they lie outside the model."""
    return list(dict.fromkeys(weight._source.store for _, _, weight in exposed_weights(model)))


@contextmanager
def as_parameters(model: nn.Module, refusal: str = "") -> Iterator[None]:
    """Register the model's `DequantizedWeight`s as parameters for a `with` block, for code that seeks weights there.

    With a `refusal`, a write to one of them raises that message.
    """
    weights = [each for each in exposed_weights(model) if each[0]._parameters.get(each[1], True) is None]
    try:
        for module, key, weight in weights:
            source = replace(weight._source, refusal=refusal, is_detached=True)
            module._parameters[key] = nn.Parameter(DequantizedWeight(source, weight._layout), requires_grad=False)
            del vars(module)[key]
        yield
    finally:
        for module, key, weight in weights:
            if isinstance(module._parameters.get(key), DequantizedWeight):
                vars(module)[key], module._parameters[key] = weight, None
