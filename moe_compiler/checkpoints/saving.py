"""Implements `save_pretrained` for a transformers model with quantised experts."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..analysis.replicas import as_before
from ..lowering.peft import is_adapter
from ..quantization import convert
from ..stores import STORE
from . import unused
from .blocks import SavedBlock, quantised_stores
from .folders import staged
from .names import Names, check_transformers, is_pretrained_model
from .owners import has_other_saver, owners_of, refuse_to_save
from .resuming import load_checkpoint_keys
from .schemes import scheme_of
from .writers import Tensors, Writer, writers_for

# transformers takes this setting's value for the name of a file, and raises an error that quotes it. Servers ignore it.
STOP = "transformers_weights"
_WHY_STOPPED = "transformers would misread these quantised experts, so load them with moe_compiler.from_pretrained"


def make_savable(model: nn.Module) -> None:
    """Make each transformers model with quantised experts save a standard checkpoint, and load it as a state dict.

    That covers the models within `model`, and those of which it is a part. transformers' own `save_pretrained` would
    write the weight containers' keys, and on loading give the experts random weights. So would that of other
    libraries, which is made to raise.
    """
    for owner in owners_of(model) if quantised_stores(model) else ():
        if not quantised_stores(owner):
            continue
        if is_pretrained_model(owner):
            vars(owner)["save_pretrained"] = functools.partial(save_pretrained, owner)
            _add_load_hook(owner)
        elif has_other_saver(owner):
            vars(owner)["save_pretrained"] = functools.partial(refuse_to_save, owner)


def make_plain(model: nn.Module) -> None:
    """Undo `make_savable` for each model that has no quantised experts left, so that it saves a plain checkpoint.

    A model that carries unused layers keeps our `save_pretrained`, which writes those dequantised.
    """
    for owner in owners_of(model):
        method = getattr(vars(owner).get("save_pretrained"), "func", None)
        if method not in (save_pretrained, refuse_to_save) or quantised_stores(owner):
            continue
        for key in _load_hooks(owner):
            del owner._load_state_dict_pre_hooks[key]
        unused.drop_static_scales(owner)
        if not unused.unused_tensors(owner):
            del vars(owner)["save_pretrained"]
        has_packed_stacks = any(each.dim() == 3 and each.element_size() == 1 for each in owner.parameters())
        if method is save_pretrained and not has_packed_stacks:  # those are transformers' own, and it saves them
            Names(owner).save_experts_as_the_family_does()
            _list_plain_experts(owner)


def _load_hooks(model: nn.Module) -> list[int]:
    hooks = model._load_state_dict_pre_hooks
    return [key for key, hook in hooks.items() if getattr(hook, "hook", None) is load_checkpoint_keys]


def _add_load_hook(model: nn.Module) -> None:
    if not _load_hooks(model):
        model.register_load_state_dict_pre_hook(load_checkpoint_keys)


def _list_plain_experts(model: Any) -> None:
    """Add the stacks of floating experts to the layers that an FP8 config of transformers' leaves unquantised."""
    settings = getattr(model.config, "quantization_config", None)
    if settings is not None and hasattr(settings, "modules_to_not_convert"):
        stacks = (name for name, each in model.named_parameters() if each.dim() == 3 and "_scale" not in name)
        if plain := {name.rpartition(".")[0] for name in stacks if model.get_parameter(name).element_size() > 1}:
            settings.modules_to_not_convert = sorted(plain.union(settings.modules_to_not_convert or ["lm_head"]))


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Save a transformers model with its quantised experts in a standard layout, and a matching `quantization_config`.

    The arguments are those of transformers' method. If it fails, the folder stays as it was. Pickles name this
    function, so it keeps its name and arguments.
    """
    stock = functools.partial(type(model).save_pretrained, model)
    is_quantised = bool(quantised_stores(model))
    if getattr(model, "_hf_peft_config_loaded", False) or not (is_quantised or unused.unused_tensors(model)):
        return stock(*args, **kwargs)  # with adapters of its own, transformers saves only those
    check_transformers("save_pretrained of quantised experts")
    if is_quantised and any(is_adapter(type(module)) for module in model.modules()):
        raise ValueError("the model has adapters: save those through its PeftModel, or unload them first")
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    folder, is_pushed = Path(given["save_directory"]), given.pop("push_to_hub", False)
    if given.get("distributed_checkpoint") or (is_pushed and given.get("variant")):
        raise ValueError("quantised experts cannot be saved with distributed_checkpoint, or pushed as a variant")
    state_dict = dict(given.get("state_dict") or model.state_dict())
    names = Names(as_before(model))
    if is_quantised:
        _add_load_hook(model)  # a pickle of an earlier release has none
        experts = _take_experts(model, names, state_dict)
        state_dict = _without_other_methods(model, experts.blocks[0].writer, state_dict)
    rest = names.as_saved(state_dict) if given.get("save_original_format", True) else state_dict
    given |= {"save_original_format": False}
    with staged(folder, given.get("variant")) as given["save_directory"]:
        if is_quantised:
            _write_quantised(model, experts, state_dict, rest, given)
        else:
            stock(**given | {"state_dict": unused.as_written(model, None, model.dtype) | rest})
    if is_pushed and given.get("is_main_process", True):
        options = {name: given[name] for name in inspect.signature(model.push_to_hub).parameters if name in given}
        model.push_to_hub(**{"repo_id": folder.name} | options)
    return None


class _Experts(NamedTuple):
    """All quantised experts of a model, as they are saved."""

    blocks: list[SavedBlock]
    tensors: Tensors
    static_scales: Tensors  # those that transformers' own FP8 experts have


def _take_experts(model: Any, names: Names, state_dict: Tensors) -> _Experts:
    """Remove the quantised experts from a state dict, and return them in the first layout that holds them exactly.

    The biases go back into the state dict, under their original names.
    """
    stores, stored = quantised_stores(model), {}
    for path, store in stores.items():
        prefix = f"{path}.{STORE}."
        given = {key[len(prefix) :]: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        stored[path] = convert.stored_in(store, given, prefix)
        for name in store.names:  # transformers' own FP8 experts leave their scales behind
            state_dict.pop(f"{path}.{name}_scale_inv", None)
    method, failures = unused.source_settings(model).get("quant_method"), []
    for writers in zip(*(writers_for(it.form, it.dtype, model.config, method) for it in stores.values()), strict=False):
        if any(each.config([]) != writers[0].config([]) for each in writers):
            found = ", ".join(sorted({each.form.label for each in writers}))
            raise ValueError(f"a checkpoint has one format for its experts, and this model has several: {found}")
        blocks = [SavedBlock(path, stores[path], writer, names) for path, writer in zip(stores, writers, strict=True)]
        try:
            tensors = {key: each for block in blocks for key, each in block.tensors(stored[block.path]).items()}
        except ValueError as error:
            failures.append(str(error))
            continue
        for block in blocks:
            biases = convert.original_biases(block.spec, block.store.names, stored[block.path])
            state_dict.update({f"{block.path}.{name}": bias for name, bias in biases.items()})
        return _Experts(blocks, tensors, _take_stacked_scales(blocks, state_dict))
    raise ValueError(failures[0])


def _method_of(quantizer: Any) -> str:
    method = quantizer.quantization_config.quant_method
    return str(getattr(method, "value", method))


def _without_other_methods(model: Any, writer: Writer, state_dict: Tensors) -> Tensors:
    """Dequantise the layers that transformers keeps quantised by another method than the experts'.

    A checkpoint has one method. Raises `ValueError` if those layers cannot be read.
    """
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or (method := _method_of(quantizer)) == writer.config([])["quant_method"]:
        return state_dict
    try:
        scheme = scheme_of(quantizer.quantization_config)
    except ValueError as error:
        found = f"this model has {method} layers and {writer.form.name} experts"
        raise ValueError(f"a checkpoint has one method, and {found}. The layers cannot be read: {error}") from None
    return unused.converted(state_dict, scheme, None, writer.dtype)


def _write_quantised(model: Any, experts: _Experts, own: Tensors, rest: Tensors, options: dict[str, Any]) -> None:
    """Write the experts, the other tensors and those that the model does not use, with a config that describes them.

    The other tensors are given twice: by the model's `own` names, and in `rest` by the checkpoint's. Unquantised layers
    are listed by both, since loaders differ in which they use. `options` are for transformers' `save_pretrained`.
    """
    writer = experts.blocks[0].writer
    others = unused.as_written(model, writer, writer.dtype) | rest
    scales = _take_stacked_scales(experts.blocks, others) | experts.static_scales
    others |= scales
    has_inputs = any(stem + name in others for stem in experts.blocks[0].stems for name in unused.OF_INPUTS)
    config = writer.config(_plain_layers(model, own, others))
    config = unused.with_static_scales(config, unused.source_settings(model), has_inputs, others)
    with _as_unloaded(model, _merged(model, config)):
        type(model).save_pretrained(model, **options | {"state_dict": others | experts.tensors})
    file = options["save_directory"] / "config.json"
    if file.exists() and (scales or any(block.is_misread for block in experts.blocks)):
        settings = json.loads(file.read_bytes()) | {STOP: _WHY_STOPPED}
        file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _take_stacked_scales(blocks: list[SavedBlock], tensors: Tensors) -> Tensors:
    """Remove the static scales of stacks whose matrices are saved apart, and return one for each matrix, by key.

    A server would take a stack's key to mean that the weights are stacked too.
    """
    result = {}
    for block in blocks:
        experts = block.spec.experts
        for target, matrices in block.keys.items():
            for name in unused.OF_INPUTS if matrices != [target] else ():
                if (key := f"{target}_{name}") in tensors and tensors[key].numel() in (1, experts):
                    scales = tensors.pop(key).flatten().expand(experts)
                    for index, matrix in enumerate(matrices):
                        result[matrix.removesuffix("weight") + name] = scales[index % experts].clone()
    return result


def _plain_layers(model: Any, *state_dicts: Tensors) -> list[str]:
    """Return the names of the layers whose weights are not quantised in these state dicts."""
    plain = {
        key.removesuffix(".weight")
        for state_dict in state_dicts
        for key, tensor in state_dict.items()
        if tensor.dim() > 1 and tensor.dtype.itemsize > 1 and tensor.is_floating_point() and "_scale" not in key
    }
    plain |= {
        name.rpartition(".")[0] for name, tensor in model.named_parameters() if tensor.dim() == 3 and name in plain
    }
    return sorted(plain)


def _merged(model: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Return the experts' `quantization_config`, merged with that of any layers which transformers keeps quantised."""
    if (quantizer := getattr(model, "hf_quantizer", None)) is None or _method_of(quantizer) != config["quant_method"]:
        return config
    theirs = quantizer.quantization_config.to_dict()  # of the layers that transformers has kept quantised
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
