"""Translates between a checkpoint's keys and the names of a transformers model's tensors.

All use of transformers' weight conversions is in this module.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

OLDEST_TRANSFORMERS = (5, 17)
_KEEP_ROWS = ("MergeModulelist", "Concatenate", "Transpose", "Force16BytesAlignment")  # of transformers' conversions
_INDEX_LAST = re.compile(r"(?P<owner>.+)\.(?P<name>\w+)\.(?P<index>\d+)\.(?P<leaf>weight|bias)")


def check_transformers(purpose: str) -> None:
    """Raise `ImportError`, naming `purpose`, unless a recent enough transformers is installed."""
    try:
        import transformers
    except ImportError:
        raise ImportError(f'{purpose} needs transformers: install it, or the extra ".[transformers]"') from None
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ImportError(f"{purpose} needs transformers {oldest} or later, and this is {transformers.__version__}")


def is_pretrained_model(module: nn.Module) -> bool:
    """Tell whether a module is a transformers `PreTrainedModel`, without importing transformers."""
    bases = ((base.__module__, base.__name__) for base in type(module).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in bases


class Destination(NamedTuple):
    """The model's tensor that a checkpoint's tensor loads into, and any transformers converter on the way."""

    target: str
    converter: Any = None
    pattern: str = ""  # the converter's source pattern that the key matches

    @property
    def operations(self) -> list[str]:
        return [type(each).__name__ for each in getattr(self.converter, "operations", ())]

    @property
    def keeps_rows(self) -> bool:
        """Tell whether loading this checkpoint tensor keeps each output feature's weights together and in order."""
        return not self.converter or (len(self.targets) == 1 and set(self.operations) <= set(_KEEP_ROWS))

    @property
    def part(self) -> tuple[int, int]:
        """Return (index, count) of this checkpoint tensor among those that transformers joins, as gate and up."""
        sources = self.converter.source_patterns if self.converter else [""]
        return sources.index(self.pattern), len(sources)

    @property
    def targets(self) -> list[str]:
        """Return the names of all of the model's tensors that transformers makes from this checkpoint tensor."""
        patterns = self.converter.target_patterns if self.converter else [self.target]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]

    def expert(self, key: str) -> int | None:
        """Return the expert's index in a key if the conversion stacks a tensor from each expert, or else None."""
        return int(re.findall(r"\.(\d+)(?=\.)", key)[-1]) if "MergeModulelist" in self.operations else None


class Names:
    """The mapping between a transformers model's tensors and its checkpoints' keys. `own` is the model's state dict."""

    def __init__(self, model: Any, key_mapping: Mapping[str, str] | None = None) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._loading, self.own = model, core_model_loading, model.state_dict()
        conversions = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
        self._all = [
            each
            for each in conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
            if type(each).__name__ != "PrefixChange" and "Transpose" not in Destination("", each).operations
        ]
        self._renamings = [each for each in conversions if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, core_model_loading.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def place(self, key: str) -> Destination:
        """Return the name of the tensor that transformers loads a checkpoint's key into, with any conversion.

        The model need not have a tensor of that name. A key with the expert's index after the projection's name, as in
        `experts.up_proj.3.weight`, goes where `experts.3.up_proj.weight` would.
        """
        place = self._place(key)
        if place.target not in self.own and (found := _INDEX_LAST.fullmatch(key)):
            swapped = self._place(found.expand(r"\g<owner>.\g<index>.\g<name>.\g<leaf>"))
            return swapped if swapped.target in self.own or found["name"].endswith("_proj") else place
        return place

    def _place(self, key: str) -> Destination:
        prefix = self._model.base_model_prefix
        target, pattern = self._loading.rename_source_key(key, self._renamings, self._converters, prefix, self.own)
        if target not in self.own and key in self.own:
            return Destination(key)
        return Destination(target, self._by_pattern[pattern], pattern) if pattern else Destination(target)

    def converted(self, target: str, keys: list[str], read: Callable[[str], Tensor]) -> Tensor:
        """Build the model's tensor `target` from all the checkpoint `keys` that go into it, each given by `read`."""
        places = {key: self.place(key) for key in sorted(keys, key=self._loading.dot_natural_key)}
        first = next(iter(places.values()))
        if not first.converter:
            return read(keys[0])
        converter = copy.deepcopy(first.converter)
        for key, place in places.items():
            converter.add_tensor(place.target, key, place.pattern, lambda key=key: read(key))
        result = converter.convert(first.target, model=self._model, config=self._model.config)[target]
        return result[0] if isinstance(result, list) else result

    def saved_keys(self, target: str) -> list[str]:
        """Return the keys under which this model family's checkpoints hold one of the model's tensors."""
        return list(self._reverted({target: torch.empty(self.own[target].shape, device="meta")}, self._all))

    def as_saved(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's state dict back to the keys and layouts of the checkpoint that it was loaded from."""
        if (used := getattr(self._model, "_weight_conversions", None)) is not None:  # undo all but a quantizer's
            used = [it for it in used if not any(hasattr(op, "hf_quantizer") for op in getattr(it, "operations", ()))]
        return self._reverted(state_dict, used)

    def save_experts_as_the_family_does(self) -> None:
        """Make transformers' `save_pretrained` give the experts this family's keys, though it has not loaded them.

        It reverts only the conversions that it has used.
        """
        if (used := getattr(self._model, "_weight_conversions", None)) is not None:
            known = [each.source_patterns for each in used]
            unused = [each for each in self._all if each.source_patterns not in known]
            self._model._weight_conversions = [
                *used,
                *(each for each in unused if "expert" in str(each.target_patterns)),
            ]

    def _reverted(self, state_dict: dict[str, Tensor], conversions: list[Any] | None) -> dict[str, Tensor]:
        model = object.__new__(type(self._model))
        vars(model).update(vars(self._model), _weight_conversions=conversions)
        return self._loading.revert_weight_conversion(model, state_dict)
