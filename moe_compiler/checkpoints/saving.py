"""Implements `save_pretrained` for a transformers model with quantised experts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK
from ..lowering.ir.matmuls import Matmul
from ..lowering.peft import is_adapter
from ..quantization import convert
from ..quantization.coded import Coded, each_expert, matmuls_of
from ..quantization.store import QuantizedWeights
from ..stores import STORE, store_of
from .contents import TRIPWIRE, role_key, with_expert
from .experts import axes_of
from .names import Names, check_transformers, is_pretrained_model
from .writers import GptOss, Tensors, Writer, writer_for


def make_savable(model: nn.Module) -> None:
    """Give each transformers model with quantised experts a `save_pretrained` that writes a standard checkpoint.

    transformers' own would write the weight containers' keys, and on loading give the experts random weights.
    """
    for module in model.modules():
        if is_pretrained_model(module) and _stores(module):
            vars(module)["save_pretrained"] = functools.partial(save_pretrained, module)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Save a transformers model with its quantised experts in a standard layout, and a matching `quantization_config`.

    The arguments are those of transformers' method. Pickles name this function, so it keeps its name and arguments.
    """
    stock = functools.partial(type(model).save_pretrained, model)
    if getattr(model, "_hf_peft_config_loaded", False) or not (stores := _stores(model)):  # only adapters are saved
        return stock(*args, **kwargs)
    check_transformers("save_pretrained of quantised experts")
    if any(is_adapter(type(module)) for module in model.modules()):
        raise ValueError("the model has adapters: save those through its PeftModel, or unload them first")
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    state_dict = dict(given.get("state_dict") or model.state_dict())
    names, writers = Names(model), [writer_for(each.form, each.dtype, model.config) for each in stores.values()]
    if any(each.config([]) != writers[0].config([]) for each in writers):
        found = ", ".join(sorted({each.form.label for each in writers}))
        raise ValueError(f"a checkpoint has one format for its experts, and this model has several: {found}")
    experts: Tensors = {}
    for (path, store), writer in zip(stores.items(), writers, strict=True):
        experts |= _Block(path, store, writer, names).tensors(state_dict)
    rest = names.as_saved(state_dict) if given.get("save_original_format", True) else state_dict
    config = _config(model, writers[0], state_dict, rest)
    with _as_unloaded(model, config):
        return stock(**given | {"state_dict": rest | experts, "save_original_format": False})


def _stores(model: nn.Module) -> dict[str, QuantizedWeights]:
    stores = {path: store_of(module) for path, module in model.named_modules()}
    return {path: store for path, store in stores.items() if isinstance(store, QuantizedWeights)}


def _config(model: Any, writer: Writer, *state_dicts: Tensors) -> dict[str, Any]:
    """Return the `quantization_config` to save, merged with that of any layers which transformers keeps quantised.

    Unquantised layers are listed by both the model's names and the checkpoint's, since loaders differ in which they
    use.
    """
    plain = {
        key.removesuffix(".weight")
        for state_dict in state_dicts
        for key, tensor in state_dict.items()
        if tensor.dim() > 1 and tensor.dtype.itemsize > 1 and tensor.is_floating_point() and "_scale" not in key
    }
    plain |= {
        name.rpartition(".")[0] for name, tensor in model.named_parameters() if tensor.dim() == 3 and name in plain
    }
    config = writer.config(sorted(plain))
    if (quantizer := getattr(model, "hf_quantizer", None)) is None:
        return config
    theirs = quantizer.quantization_config.to_dict()  # of the layers that transformers has kept quantised
    if (method := getattr(theirs["quant_method"], "value", theirs["quant_method"])) != config["quant_method"]:
        raise ValueError(
            f"a checkpoint has one method, and this model has {method} layers and {writer.form.name} experts"
        )
    return theirs | {key: value for key, value in config.items() if key not in theirs or "modules" in key}


@contextmanager
def _as_unloaded(model: Any, quantization_config: dict[str, Any]) -> Iterator[None]:
    """Give a model this `quantization_config` and no quantizer, for the length of a `with` block.

    A quantizer would save its own state dict in place of ours.
    """
    changes = [(vars(model.config), "quantization_config", quantization_config), (vars(model), "hf_quantizer", None)]
    earlier = [{key: table[key]} if key in table else {} for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        yield
    finally:
        for (table, key, _), before in zip(changes, earlier, strict=True):
            table.pop(key, None)
            table.update(before)


class _Block:
    """Converts one block's quantised experts into a checkpoint's tensors."""

    def __init__(self, path: str, store: QuantizedWeights, writer: Writer, names: Names) -> None:
        self._path, self._store, self._writer, self._names = path, store, writer, names
        self._spec, self._originals = BlockSpec.parse(store.spec), store.originals()
        names.own.update({f"{path}.{name}": like for name, like in self._originals.items()})

    def tensors(self, state_dict: Tensors) -> Tensors:
        """Remove the block's quantised experts from a state dict, and return them under a checkpoint's keys and layout.

        The biases go back into the state dict, under their original names.
        """
        prefix, spec, result = f"{self._path}.{STORE}.", self._spec, Tensors()
        stored = {key[len(prefix) :]: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        if missing := self._store.tensors.keys() - stored.keys():
            raise ValueError(f"state_dict: {prefix}{min(missing)} is missing")
        for name in self._store.names:  # transformers' own FP8 experts leave their scales behind
            for suffix in ("_scale_inv", "_activation_scale"):
                state_dict.pop(f"{self._path}.{name}{suffix}", None)
        for name, bias in convert.original_biases(spec, self._store.names, stored).items():
            state_dict[f"{self._path}.{name}"] = bias
        for suffix, matmul in matmuls_of(spec):
            matrices = each_expert(stored, f"w{suffix}", self._store.form, matmul.size_k)
            result |= (self._stacked if isinstance(self._writer, GptOss) else self._apart)(matmul, matrices)
        return result

    def _written(self, key: str, matrix: Coded) -> Tensors:
        tensors = self._writer.tensors(key, matrix)
        return {key: each.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, each in tensors.items()}

    def _targets(self, matmul: Matmul, name: str) -> list[str]:
        operand = dict(matmul.projections)[name].weight.operand
        return [f"{self._path}.{each}" for each in self._spec.group(self._store.names)[operand]]

    def _stacked(self, matmul: Matmul, matrices: Iterator[Coded]) -> Tensors:
        """Return one expert layer's quantised weights and scales by checkpoint key, each stacked over the experts.

        The output features are put in the order that the model's original parameter has.
        """
        (target,) = self._targets(matmul, matmul.results[0])
        order = torch.empty(len(matmul.results) * matmul.width, dtype=torch.long, device="cpu")
        for rows, (_, projection) in zip(torch.arange(len(order)).split(matmul.width), matmul.projections, strict=True):
            order[axes_of(self._spec, matmul, projection.weight, target).chosen] = rows
        parts = [self._written(target, matrix.rows(order)) for matrix in matrices]
        return {key: torch.stack([part[key] for part in parts]) for key in parts[0]}

    def _apart(self, matmul: Matmul, matrices: Iterator[Coded]) -> Tensors:
        """Return one expert layer's quantised weights and scales, under separate checkpoint keys for each expert.

        Where transformers would load them wrongly, a misshapen tensor is added to make it fail instead.
        """
        width, form, result = matmul.width, self._store.form, Tensors()
        shares_blocks = len(matmul.results) > 1 and form.storage.scale_rows > 1 and width % BLOCK and 2 * width > BLOCK
        own = {name: self._own_keys(matmul, name) for name in matmul.results}
        owner = self._targets(matmul, matmul.results[0])[0].rpartition(".")[0]
        is_own = all(own.values()) and not shares_blocks
        is_list = len(self._targets(matmul, matmul.results[0])) > 1
        if is_list and not is_own:
            raise ValueError(f"the experts of {self._path} share blocks of scales in a way that no checkpoint can hold")
        for expert, matrix in enumerate(matrices):
            if shares_blocks:
                result |= self._written(role_key(owner, expert, "gate_up"), matrix)
            for index, name in enumerate(() if shares_blocks else matmul.results):
                key = own[name][expert] if is_own else role_key(owner, expert, name)
                result |= self._written(key, matrix.rows(slice(index * width, (index + 1) * width)))
        if not is_own:  # transformers does not know these keys
            result |= {self._targets(matmul, name)[0]: torch.zeros(TRIPWIRE, device="cpu") for name in matmul.results}
        elif not is_list and self._writer.is_misread(
            width, matmul.size_k
        ):  # an extra, empty expert makes stacking fail
            keys = [key for key in result if key.startswith(own[matmul.results[0]][0].removesuffix("weight"))]
            result |= {with_expert(key, self._spec.experts): result[key].new_zeros(TRIPWIRE) for key in keys}
        return result

    def _own_keys(self, matmul: Matmul, name: str) -> list[str]:
        """Return each expert's key for a projection in this model family's checkpoints.

        The list is empty if those checkpoints have no key for this projection alone.
        """
        names, targets = self._names, self._targets(matmul, name)
        keys = [key for target in targets for key in names.saved_keys(target)]
        try:
            axes = axes_of(self._spec, matmul, dict(matmul.projections)[name].weight, targets[0])
        except ValueError:
            return []
        place = names.place(keys[0])
        if axes.is_transposed or axes.outputs != matmul.width * place.part[1] or not place.keeps_rows:
            return []
        if len(targets) > 1:
            return keys
        part = axes.chosen.start // matmul.width
        by_expert = {place.expert(key): key for key in keys if (place := names.place(key)).part[0] == part}
        return [] if None in by_expert else [by_expert[expert] for expert in range(self._spec.experts)]
