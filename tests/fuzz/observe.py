"""This module records all that a call of a block does."""

import sys
from dataclasses import dataclass, field

import torch
from torch import nn

_NOT_THE_USERS = set(vars(nn.Module()))


@dataclass
class Outcome:
    """An outcome holds a call's error, or else its values by name."""

    error: Exception | None = None
    results: dict = field(default_factory=dict)
    effects: dict = field(default_factory=dict)
    backward_error: Exception | None = None
    gradients: dict = field(default_factory=dict)


def _flatten(name, value):
    if isinstance(value, (list, tuple, dict)):
        yield name, f"a {type(value).__name__} of {len(value)}"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}[{key!r}]", item)
    elif not callable(value):
        yield name, value


def _attributes(block):
    return {
        name: value
        for name, value in vars(block).items()
        if name not in _NOT_THE_USERS and not name.startswith("_moe_compiler") and not callable(value)
    }


def _global_lists(block):
    # A rewritten block's class is a subclass, made elsewhere.
    module = next(cls.__module__ for cls in type(block).__mro__ if cls.__module__.startswith("mutant_"))
    return {name: value for name, value in vars(sys.modules[module]).items() if name in ("LOG", "BALANCE_TERMS")}


def state_of(block):
    """Give the block's attributes, parameters and buffers, and its file's lists, flattened and by name."""
    values = _attributes(block) | _global_lists(block) | dict(block.named_parameters()) | dict(block.named_buffers())
    values["training"] = block.training
    return {key: leaf for name, value in values.items() for key, leaf in _flatten(name, value)}


def copied(values):
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in values.items()}


def _forget_graphs(block):
    """Empty the lists and dicts and detach the tensors, as a trainer does between steps."""
    for name, value in (_attributes(block) | _global_lists(block)).items():
        if isinstance(value, (list, dict)):
            value.clear()
        elif torch.is_tensor(value) and value.requires_grad:
            setattr(block, name, value.detach())
        elif isinstance(value, tuple):
            setattr(block, name, None)


def copy_state(source, target):
    """Make the target's state equal the source's again, after an error or a difference."""
    target.load_state_dict(source.state_dict())
    for name in _attributes(target).keys() - _attributes(source).keys():
        delattr(target, name)
    for name, value in _attributes(source).items():
        if torch.is_tensor(value):
            setattr(target, name, value.clone())
        elif not isinstance(value, (list, dict)) or not hasattr(target, name):
            setattr(target, name, value)


def _loss(values):
    """Project the values that have a graph. The directions depend only on each value's name and shape."""
    terms = []
    for name, value in values.items():
        if torch.is_tensor(value) and value.grad_fn is not None:
            generator = torch.Generator().manual_seed(sum(name.encode()))
            terms.append((value * torch.randn(value.shape, generator=generator).to(value)).sum())
    return sum(terms) if terms else None


def observe(block, call, arguments, device):
    """Call the block on copies of the arguments, and differentiate its results and all that it has stored."""
    block.train(call.training)
    if next(block.parameters()).dtype != call.dtype:
        block.to(call.dtype)
    if hasattr(block, "flag"):
        block.flag = call.flag
    leaves, inputs = dict(block.named_parameters()), []
    for number, value in enumerate(arguments):
        if torch.is_tensor(value):
            value = value.detach().to(device)
            if call.grad and value.is_floating_point():
                leaves[f"argument {number}"] = value.requires_grad_()
            value = value.clone()
        inputs.append(value)
    outcome = Outcome()
    torch.manual_seed(call.seed)
    try:
        with torch.set_grad_enabled(call.grad):
            outcome.results = dict(_flatten("result", block(*inputs)))
    except Exception as error:
        outcome.error = error
    else:
        state = state_of(block)
        outcome.effects = copied(state | dict(_flatten("arguments", inputs)))
        for place in ("cpu", device):
            outcome.effects[f"the next random number on {place}"] = torch.randint(2**30, (), device=place)
        if call.grad and (loss := _loss(outcome.results | state)) is not None:
            try:
                gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
                outcome.gradients = dict(zip(leaves, gradients, strict=True))
            except Exception as error:
                outcome.backward_error = error
    _forget_graphs(block)
    return outcome
