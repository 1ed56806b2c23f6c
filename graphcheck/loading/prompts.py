"""The tokens that a transformers encoder-decoder starts to decode from."""

from __future__ import annotations

from typing import Any

_LANGUAGE, _TASK = "en", "transcribe"  # where the model would detect one, or has a choice


def decoder_start(model: Any) -> list[int]:
    """Return the start token; for Whisper also its language, its task and "no timestamps"."""
    generation = getattr(model, "generation_config", None)
    decoder = getattr(model.config, "decoder", model.config)
    names = ("decoder_start_token_id", "bos_token_id")
    starts = (getattr(owner, name, None) for name in names for owner in (generation, model.config, decoder))
    start = next((token for token in starts if isinstance(token, int)), 0)
    rest = [*_language_and_task(generation), getattr(generation, "no_timestamps_token_id", None)]
    known = [token for token in rest if token is not None and token < decoder.vocab_size]
    return [min(start, decoder.vocab_size - 1), *known]


def _language_and_task(generation: Any) -> list[int | None]:
    if not getattr(generation, "is_multilingual", True):
        return []
    forced = [token for _, token in getattr(generation, "forced_decoder_ids", None) or ()]

    def pick(table: dict[str, int] | None, named: str | None, default: str) -> int | None:
        table = table or {}
        chosen = next((token for token in forced if token in table.values()), table.get(default))
        return table.get(named or "", chosen)

    language = _code(getattr(generation, "language", None))
    return [
        pick(getattr(generation, "lang_to_id", None), language, f"<|{_LANGUAGE}|>"),
        pick(getattr(generation, "task_to_id", None), getattr(generation, "task", None), _TASK),
    ]


def _code(language: Any) -> str | None:
    """A fine-tuned model names its language as "german", "de" or "<|de|>"."""
    if not isinstance(language, str):
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.lower().strip("<|>")
    return f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
