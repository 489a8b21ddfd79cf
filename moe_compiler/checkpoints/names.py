"""Between a checkpoint's keys and a transformers model's own. All use of its weight conversions is here."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

OLDEST_TRANSFORMERS = (5, 17)
_KEEP_ROWS = ("MergeModulelist", "Concatenate", "Transpose", "Force16BytesAlignment")  # of transformers' conversions


def check_transformers(purpose: str) -> None:
    try:
        import transformers
    except ImportError:
        raise ImportError(f'{purpose} needs transformers: install it, or the extra ".[transformers]"') from None
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ImportError(f"{purpose} needs transformers {oldest} or later, and this is {transformers.__version__}")


def is_pretrained_model(module: nn.Module) -> bool:
    """Asks without importing transformers."""
    bases = ((base.__module__, base.__name__) for base in type(module).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in bases


class Destination(NamedTuple):
    """Where a checkpoint's tensor goes."""

    target: str
    converter: Any = None
    pattern: str = ""  # the converter's source that it is

    @property
    def operations(self) -> list[str]:
        return [type(each).__name__ for each in getattr(self.converter, "operations", ())]

    @property
    def keeps_rows(self) -> bool:
        """Does the conversion leave each output's weights together, and in order?"""
        return not self.converter or (len(self.targets) == 1 and set(self.operations) <= set(_KEEP_ROWS))

    @property
    def part(self) -> tuple[int, int]:
        """Which of how many runs of the target's outputs it is."""
        sources = self.converter.source_patterns if self.converter else [""]
        return sources.index(self.pattern), len(sources)

    @property
    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [self.target]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]

    def expert(self, key: str) -> int | None:
        return int(re.findall(r"\.(\d+)(?=\.)", key)[-1]) if "MergeModulelist" in self.operations else None


class Names:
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
        """Its target need not be one of the model's tensors."""
        prefix = self._model.base_model_prefix
        target, pattern = self._loading.rename_source_key(key, self._renamings, self._converters, prefix, self.own)
        if target not in self.own and key in self.own:
            return Destination(key)
        return Destination(target, self._by_pattern[pattern], pattern) if pattern else Destination(target)

    def converted(self, target: str, keys: list[str], read: Callable[[str], Tensor]) -> Tensor:
        """The model's tensor, from all the keys that go into it."""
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
        """The keys under which this family's checkpoints hold one of the model's tensors."""
        return list(self._reverted({target: torch.empty(self.own[target].shape, device="meta")}, self._all))

    def as_saved(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under the keys that the model was loaded from."""
        if (used := getattr(self._model, "_weight_conversions", None)) is not None:  # but for a quantizer's own
            used = [it for it in used if not any(hasattr(op, "hf_quantizer") for op in getattr(it, "operations", ()))]
        return self._reverted(state_dict, used)

    def _reverted(self, state_dict: dict[str, Tensor], conversions: list[Any] | None) -> dict[str, Tensor]:
        model = object.__new__(type(self._model))
        vars(model).update(vars(self._model), _weight_conversions=conversions)
        return self._loading.revert_weight_conversion(model, state_dict)
