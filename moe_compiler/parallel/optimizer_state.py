"""Loads optimiser state that was saved over stacked shards into shards that have a parameter for each expert.

Files of release 0.2 hold such state. It records no version, so it is recognised by its number of parameters.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .data_parallel import owners_of
from .shards import EMPTY


def with_stacks_split(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return an optimiser's saved state with each stack's entry split among its experts' parameters.

    State that fits already is returned as it is, and so is state that would not fit then either, for torch to refuse.
    """
    groups = optimizer.param_groups
    sizes = [len(group["params"]) for group in saved.get("param_groups", ())]
    if sizes == [len(group["params"]) for group in groups]:
        return saved
    layouts = [_as_stacked(group["params"]) for group in groups]
    if sizes != list(map(len, layouts)):
        return saved
    state, split_groups, start = {}, [], 0
    for group, old, layout in zip(groups, saved["param_groups"], layouts, strict=True):
        parameters = group["params"]
        for key, (places, is_split) in zip(old["params"], layout, strict=True):
            for slot, place in enumerate(places if key in saved["state"] else ()):
                entry, shape = saved["state"][key], (len(places), *parameters[place].shape)
                state[start + place] = {n: _row(v, slot, shape) for n, v in entry.items()} if is_split else entry
        settings = {name: value for name, value in old.items() if name != "param_names"}
        split_groups.append(settings | {"params": list(range(start, start := start + len(parameters)))})
    return saved | {"state": state, "param_groups": split_groups}


def _as_stacked(parameters: list[Tensor]) -> list[tuple[list[int], bool]]:
    """List the parameters that an optimiser's group would have with stacked shards.

    Each is given as the indices of the `parameters` that stand for it, and whether those are its experts.
    """
    owners, places = owners_of(parameters), {id(each): place for place, each in enumerate(parameters)}
    stacks: dict[int, list[list[int]]] = {}  # by the index of the parameter at which they come
    for shards in dict.fromkeys(owners.values()):
        own = {name: places[id(tensor)] for name, tensor in shards.tensors.items() if id(tensor) in places}
        for _, names in shards.listed.values():
            experts = [own[name] for name in names if name in own]
            stacks.update({place: [] for place in experts})
            if experts or (not names and EMPTY in own):  # a rank with no experts had empty stacks
                stacks.setdefault(experts[0] if experts else own[EMPTY], []).append(experts)
        if EMPTY in own:
            stacks.setdefault(own[EMPTY], [])
    layout: list[tuple[list[int], bool]] = []
    for place in range(len(parameters)):
        layout += [(experts, True) for experts in stacks[place]] if place in stacks else [([place], False)]
    return layout


def _row(value: Any, slot: int, shape: tuple[int, ...]) -> Any:
    """Return one expert's part of an entry in the state of a stack with this shape. A step count is copied."""
    if not isinstance(value, Tensor):
        return value
    if value.dim() and value.shape != shape:
        raise ValueError(
            f"this optimiser state has a tensor of shape {list(value.shape)} for sharded experts of shape "
            f"{list(shape)}, so it cannot be split among them: resume with the mesh and placement that saved it"
        )
    return (value[slot] if value.dim() else value).clone()
