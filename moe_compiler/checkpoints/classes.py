"""Chooses the transformers class that a checkpoint loads as, and builds it without weights."""

from __future__ import annotations

from typing import Any

import torch

from ..lowering import zero3

# Auto classes, by the part of their names after "AutoModelFor".
_GENERATING = ("CausalLM", "ImageTextToText", "MultimodalLM", "Seq2SeqLM", "SpeechSeq2Seq")
_CONDITIONAL = (*_GENERATING[1:], _GENERATING[0])  # a causal LM would leave out the vision tower


def own_class(config: Any) -> Any:
    """Return the transformers class that a checkpoint was saved from, or else the auto class with the same head.

    A config that names no head gets one that generates text, or `AutoModel` if its family has none. Return None if it
    names a head that transformers does not have.
    """
    import transformers

    names = [str(name) for name in config.architectures or ()]
    for cls in (named_class(name, config) for name in names):
        if cls is not None:
            return cls
    _, names_a_head, head = (names or [""])[0].rpartition("For")
    if names_a_head and head[:1].isupper():
        heads = {"CausalLM": _GENERATING, "ConditionalGeneration": _CONDITIONAL}.get(head, (head,))
        return auto_class(heads, config)
    return auto_class(_GENERATING, config) or transformers.AutoModel


def named_class(name: str, config: Any) -> Any:
    """Return the class of this name if it fits the config, or else None.

    For a model that brings its own code, that is the auto class which stands for it.
    """
    import transformers

    if _is_remote(config):
        autos = (auto for auto, target in config.auto_map.items() if str(target).rpartition(".")[2] == name)
        return next((getattr(transformers, auto) for auto in autos if hasattr(transformers, auto)), None)
    cls = getattr(transformers, name, None)
    return cls if getattr(cls, "config_class", None) in (type(config), type(config.get_text_config())) else None


def auto_class(heads: tuple[str, ...], config: Any) -> Any:
    """Return the first auto class with one of these heads, such as "CausalLM", that takes the config, or else None."""
    import transformers

    for name in (f"AutoModelFor{head}" for head in heads):
        cls = getattr(transformers, name, None)
        if cls and (name in config.auto_map if _is_remote(config) else type(config) in cls._model_mapping):
            return cls
    return None


def _is_remote(config: Any) -> bool:
    return type(config).__module__.startswith("transformers_modules.")


def config_for(cls: Any, config: Any) -> Any:
    """Return the config that a class or an auto class takes: a multimodal model's text config, for its causal LM."""
    if not _is_remote(config) and type(config) in getattr(cls, "_model_mapping", ()):
        cls = cls._model_mapping[type(config)]
    text = config.get_text_config()
    return text if getattr(cls, "config_class", None) is type(text) else config


@zero3.unknown_to_transformers()
def blank_model(cls: Any, config: Any, **options: Any) -> Any:
    """Build a transformers model from its config, on the meta device and in eval mode.

    Initialisation is skipped: even on that device, it would take a minute for 45,000 matrices.
    """
    try:
        from transformers.initialization import no_init_weights
    except ImportError:  # transformers 4
        from transformers.modeling_utils import no_init_weights
    if not hasattr(cls, "from_config"):
        options.pop("trust_remote_code", None)
    build = cls.from_config if hasattr(cls, "from_config") else cls._from_config
    with torch.device("meta"), no_init_weights():
        return build(config_for(cls, config), **options).eval()
