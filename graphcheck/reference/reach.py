"""The lengths of text past which a transformers model computes otherwise, by its configuration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from graphcheck.loading import prompting

_SHARE_PAST = 4  # a suggested prompt is longer than a window by one part in so many


class Threshold(NamedTuple):
    """Something that acts only on a text of more than `length` tokens."""

    length: int
    what: str
    enough: int  # a prompt's length that shows it well


def unreached(config: Any, longest: int) -> list[Threshold]:
    """Return what acts within the model's context, and on no text of up to `longest` tokens."""
    if not hasattr(config, "get_text_config"):
        return []
    context = prompting.context_of(config)
    thresholds = set()
    for length, what in _settings(config.get_text_config()):
        if isinstance(length, int) and longest <= length and (context is None or length < context):
            # One token past a window changes too little to see at a low precision. The steps need room.
            room = length if context is None else (context - length) // 2
            thresholds.add(Threshold(length, what, length + max(1, min(room, length // _SHARE_PAST))))
    return sorted(thresholds)


def _settings(config: Any) -> Iterator[tuple[Any, str]]:
    layer_types = getattr(config, "layer_types", None)

    def has_layers(kind: str) -> bool:
        return not layer_types or any(kind in layer_type for layer_type in layer_types)

    if has_layers("sliding") and getattr(config, "use_sliding_window", True):
        yield getattr(config, "sliding_window", None), "sliding window"
    if has_layers("chunked"):
        yield getattr(config, "attention_chunk_size", None), "chunked attention"
    if "local" in getattr(config, "attention_layers", ()):  # as GPT-Neo has it
        yield getattr(config, "window_size", None), "sliding window"

    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    by_layer_type = [each for each in rotary.values() if isinstance(each, Mapping)]
    for settings in by_layer_type or [rotary]:
        # YaRN and Llama 3 name an original length too, and scale every position alike.
        is_longrope = settings.get("rope_type", settings.get("type")) == "longrope"
        if is_longrope or settings.get("llama_4_scaling_beta"):
            original = getattr(config, "original_max_position_embeddings", None)
            yield settings.get("original_max_position_embeddings", original), "rotary scaling"
