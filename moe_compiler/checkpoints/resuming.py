"""Lets `load_state_dict` of a transformers model take the tensors that its `save_pretrained` wrote.

`Trainer` resumes in this way, with one call for each shard. The experts are read as `from_pretrained` reads them.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor

from ..analysis.replicas import as_before
from ..lowering.ir.operands import FLOAT_DTYPES
from ..lowering.peft import is_adapter
from ..quantization import convert
from ..quantization.store import QuantizedWeights
from ..stores import STORE
from . import unused
from .blocks import SavedBlock, quantised_stores
from .contents import TRIPWIRE, BlockContents, Contents
from .names import Names
from .schemes import scheme_of
from .writers import Tensors, writers_for


def load_checkpoint_keys(model: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Convert a state dict's entries under a checkpoint's keys into those of a model with quantised experts.

    This is the model's pre-hook for `load_state_dict`. Pickles name this function, so it keeps its name and arguments.
    """
    *_, missing, _, errors = rest
    given = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
    given = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    held = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    if given.keys() <= dict(held).keys() or any(f".{STORE}." in key for key in given):
        return
    if not (stores := quantised_stores(model)) or any(is_adapter(type(module)) for module in model.modules()):
        return
    for key in given:
        del state_dict[prefix + key]
    given = {key: tensor for key, tensor in given.items() if tensor.shape != TRIPWIRE}
    names, method = Names(as_before(model)), unused.source_settings(model).get("quant_method")
    unused.take_unused(model, given, [key for key in given if names.place(key).target not in names.own])
    layouts = {}
    for path, store in stores.items():
        with suppress(ValueError):  # experts that cannot be saved have no keys in a checkpoint
            writers = writers_for(store.form, store.dtype, model.config, method)
            layouts[path] = [SavedBlock(path, store, writer, names) for writer in writers]
    experts = _take_experts(layouts, given, names)
    if any(experts.values()) or any(key not in names.own and names.place(key).target in names.own for key in given):
        given = _renamed(model, names, given, errors)
    for path, blocks in layouts.items():
        try:
            absent = _load_block(model, blocks, names, experts[path], given)
        except ValueError as error:
            errors.append(f"{prefix}{path}: {error}")
        else:
            missing.extend(prefix + key for key in absent)
    state_dict.update({prefix + key: tensor for key, tensor in given.items()})


def _take_experts(layouts: dict[str, list[SavedBlock]], given: Tensors, names: Names) -> dict[str, Tensors]:
    """Remove the experts' weights and scales from a checkpoint's tensors, and return them by the path of their block.

    Floating weights under the model's own names stay, for the block's own hook.
    """
    paths = {stem: path for path, blocks in layouts.items() for block in blocks for stem in block.stems}
    experts: dict[str, Tensors] = {path: {} for path in layouts}
    for key, tensor in given.items():
        stems = (key.partition(".weight")[0] + ".", key.rpartition(".")[0] + ".", key.rpartition("_")[0])
        if not key.endswith("bias") and (stem := next((each for each in stems if each in paths), None)):
            experts[paths[stem]][key] = tensor
    for tensors in experts.values():
        if all(key in names.own and tensor.dtype in FLOAT_DTYPES for key, tensor in tensors.items()):
            tensors.clear()
        for key in tensors:
            del given[key]
    return experts


def _renamed(model: Any, names: Names, given: Tensors, errors: list[str]) -> Tensors:
    """Return a checkpoint's tensors under the model's names, converted as transformers' loader converts them.

    If a shard has only some of the parts that make up a tensor, the model's present values stand in for the others. A
    tied weight, which is saved once, gets each of its names.
    """
    result, parts = Tensors(), defaultdict[str, Tensors](dict)
    for key, tensor in given.items():
        if (place := names.place(key)).target not in names.own:
            result[key] = tensor
        elif not place.converter or (place.target == key and tensor.shape == names.own[key].shape):
            result[place.target] = tensor
        else:
            for target in place.targets:
                parts[target][key] = tensor
    for target, tensors in parts.items():
        try:
            own, first = names.own[target], next(iter(tensors))
            present = {} if own.is_meta else names.as_saved({it: names.own[it] for it in names.place(first).targets})
            if tensors.keys() < present.keys():
                tensors = {key: each.to(tensors[first].device) for key, each in present.items()} | tensors
            result[target] = names.converted(target, list(tensors), tensors.__getitem__)
        except (RuntimeError, ValueError) as error:
            errors.append(f"{target} cannot be made of the checkpoint's tensors: {error}")
    tied = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied[id(parameter)].append(name)
    for group in tied.values():
        if found := [result[name] for name in group if name in result]:
            result |= {name: found[0] for name in group if name not in result}
    return result


def _load_block(model: Any, layouts: list[SavedBlock], names: Names, experts: Tensors, given: Tensors) -> list[str]:
    """Read one block's `experts`, and put them into `given` under the keys of its container, in place of its biases.

    A shard may hold any part of a block. The block's present tensors then stand in for the rest, and the result lists
    their keys. Raises `ValueError` if the tensors do not fit the block's sizes and format.
    """
    first = layouts[0]
    path, store = first.path, first.store
    biases = [target for name in store.names if (target := f"{path}.{name}") not in first.keys]
    if not experts and (not any(name in given for name in biases) or any(name in given for name in first.keys)):
        return []
    tensors = experts | {name: given.pop(name) for name in biases if name in given}
    failures, absent = [], []
    for block in layouts:
        try:
            result = _read(model, block, names, tensors)
            break
        except ValueError as error:
            failures.append(error)
    else:
        block, present = _present(layouts, tensors, failures[0])
        result, absent = _read(model, block, names, present | tensors), [key for key in present if key not in tensors]
    given.update({f"{path}.{STORE}.{name}": each for name, each in convert.state_of(store, result).items()})
    for name in (f"{target}_{kind}" for target in first.keys for kind in ("scale_inv", "activation_scale")):
        if name in names.own:  # transformers' own FP8 experts leave these behind, and nothing reads them
            given.setdefault(name, names.own[name])
    return absent


def _present(layouts: list[SavedBlock], given: Tensors, failure: ValueError) -> tuple[SavedBlock, Tensors]:
    """Return a layout of a block that has all of the `given` keys, and the block's present tensors in that layout.

    Raises `failure` if there is none.
    """
    store: QuantizedWeights = layouts[0].store
    stored, device = store.stored(), next(iter(given.values())).device
    for block in () if stored["w2"].is_meta else layouts:
        biases = convert.original_biases(block.spec, store.names, stored)
        try:
            present = block.tensors(stored) | {f"{block.path}.{name}": bias for name, bias in biases.items()}
        except ValueError:
            continue
        if given.keys() < present.keys():
            return block, {key: tensor.to(device) for key, tensor in present.items()}
    raise failure


def _read(model: Any, block: SavedBlock, names: Names, tensors: dict[str, Any]) -> Tensors:
    """Return a whole block's tensors by their names in its container. Floating weights are quantised."""
    form, targets = block.store.form, [f"{block.path}.{name}" for name in block.store.names]
    scheme = scheme_of(block.writer.config([]), getattr(model.config, "expert_dtype", None))
    contents = Contents(tensors, names, scheme)
    if (found := BlockContents(contents, block.spec, targets, None)).form is None:
        found = BlockContents(contents, block.spec, targets, form)
    assert found.form
    return convert.in_format(block.spec, found.read(next(iter(tensors.values())).device), found.form, form)
