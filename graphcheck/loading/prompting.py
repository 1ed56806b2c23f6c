"""Shapes a prompt as the options ask: in the model's chat template, and of a chosen length."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphcheck.errors import InputError, first_line
from graphcheck.loading.subject import Subject

USUAL_TEXT = "The ferry left the harbour at dawn, and reached the island by noon."
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PER_TOKEN = ("input_ids", "attention_mask", *TOKEN_TYPES)  # the inputs that have one entry for each token

# Sentences are made of one choice from each. The budgets of a low precision are for prose, and a text that
# repeats itself would hide which of its tokens an attention sees.
_CLAUSES = (
    ("The ferry", "A baker", "My neighbour", "The old dog", "Her cousin", "A tired nurse", "The last train"),
    ("waited", "stopped", "turned round", "arrived", "rested", "appeared", "slowed down", "stayed"),
    ("at the harbour", "near the bridge", "behind the school", "in the valley", "by the market", "outside"),
    ("at dawn.", "before noon.", "on Monday.", "after the storm.", "in May.", "for an hour.", "once more."),
)
_FIRST_ORDINARY_TOKEN = 4  # without a tokenizer to ask: padding, start, end and unknown tend to come first

Encoded = Mapping[str, torch.Tensor]


def context_of(config: Any) -> int | None:
    """Return the most tokens that a transformers configuration allows, if it has such a bound."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def require_within(length: int, context: int | None, subject: Subject) -> None:
    """Raise if `--prompt-length` asks for more than the model takes."""
    if context and length > context:
        raise InputError(
            f"--prompt-length {length} is past the context of {subject.name}, which ends after {context} "
            "tokens.",
            f"ask for fewer than {context}, which leaves room for the steps.",
        )


def in_template(
    subject: Subject, owners: Sequence[Any], text: str, *, pictures: int = 0, placeholder: str = ""
) -> str:
    """Return a text as the user's turn of a chat, up to where the model's answer starts.

    Args:
        subject: The model.
        owners: Processors and tokenizers, of which the first with a template is taken.
        text: What the user says.
        pictures: How many come before it.
        placeholder: What stands for one of them in a text.
    """
    owner = next((owner for owner in owners if getattr(owner, "chat_template", None)), None)
    if owner is None:
        raise InputError(
            f"--chat needs a chat template, and {subject.name} comes with none.",
            "leave --chat out, or name the model's instruction-tuned variant.",
        )
    # A template reads a turn as a string or as a list of parts. Given the other, many drop it in silence.
    as_string = placeholder * pictures + text
    as_parts = [*[{"type": "image"}] * pictures, {"type": "text", "text": text}]
    why = "it leaves out the text or a picture"
    for content in (as_parts, as_string) if pictures else (as_string, as_parts):
        turn = [{"role": "user", "content": content}]
        try:
            rendered = owner.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, which may raise anything
            why = first_line(error)
            continue
        has_the_pictures = not pictures or rendered.count(placeholder) == pictures
        if text.strip() in rendered and has_the_pictures:
            return rendered
    raise InputError(
        f"The chat template of {subject.name} does not take a user's turn: {why}",
        "leave --chat out, and write the template into the prompt.",
    )


def of_length(
    subject: Subject, length: int, encoded: Encoded, frame: Encoded, tokenizer: Any
) -> dict[str, torch.Tensor]:
    """Return a prompt of `length` tokens: with other text before its own, or with the end of that cut off.

    `frame` is the same prompt without its text: the special tokens, the template and the pictures.
    """
    if not encoded["input_ids"].numel():
        raise InputError("The tokenizer makes no token of it.")
    ids, framing = encoded["input_ids"][0].tolist(), frame["input_ids"][0].tolist()
    if length <= len(framing):
        raise InputError(
            f"{length} tokens leave no room for a text: the prompt's template, pictures and special tokens "
            f"take {len(framing)}.",
            "give a greater --prompt-length.",
        )
    start = _common_start(ids, framing)
    end = len(ids) - _common_start(ids[start:][::-1], framing[start:][::-1])
    missing = length - len(ids)
    if missing < 0:
        places = [*range(end + missing), *range(end, len(ids))]
    else:  # a new token has the mask and the type of the text's first
        places = [*range(start), *[min(start, len(ids) - 1)] * missing, *range(start, len(ids))]

    resized = dict(encoded)
    for name in PER_TOKEN:
        if name in encoded:
            resized[name] = encoded[name][:, places]
    if missing > 0:
        resized["input_ids"][0, start : start + missing] = torch.tensor(_filler(subject, tokenizer, missing))
    return resized


def random_tokens(subject: Subject, count: int) -> list[int]:
    """Return tokens for a model without a tokenizer, of which its configuration gives none a role."""
    config = subject.module.config
    settings = {**config.to_dict(), **config.get_text_config().to_dict()}
    roles = [value for name, value in settings.items() if name.endswith(("token_id", "token_index"))]
    special = {*range(_FIRST_ORDINARY_TOKEN), *(token for token in roles if isinstance(token, int))}
    ordinary = _ordinary(config.get_text_config().vocab_size, special)
    return random.Random(count).choices(ordinary, k=count)


def _common_start(first: list[int], second: list[int]) -> int:
    """Return how many tokens two lists share from their start."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def _filler(subject: Subject, tokenizer: Any, count: int) -> list[int]:
    """Return so many tokens of made-up prose. A random one stands for each that the model does not know."""
    generator = random.Random(count)
    vocabulary = len(tokenizer)
    if hasattr(subject.module, "config"):
        vocabulary = min(vocabulary, subject.module.config.get_text_config().vocab_size)
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    # Not every tokenizer says which token stands for an unknown word.
    unusable = special.union(tokenizer("\N{SNOWMAN}", add_special_tokens=False)["input_ids"])
    ordinary = _ordinary(vocabulary, unusable)

    tokens: list[int] = []
    for sentence in _sentences(generator):
        for token in tokenizer(sentence, add_special_tokens=False)["input_ids"] or [vocabulary]:
            is_known = token not in unusable and token < vocabulary
            tokens.append(token if is_known else generator.choice(ordinary))
        if len(tokens) >= count:
            break
    return tokens[-count:]  # so it ends with a whole sentence


def _sentences(generator: random.Random) -> Iterator[str]:
    while True:
        yield "".join(f" {generator.choice(choices)}" for choices in _CLAUSES)


def _ordinary(vocabulary: int, special: Collection[int]) -> list[int]:
    return [token for token in range(vocabulary) if token not in special] or [0]


def shaped(
    subject: Subject, encode: Callable[[str], Encoded], text: str, tokenizer: Any, *, kept: str = ""
) -> Encoded:
    """Return the encoded text at the length that was asked for, if any was. Its start `kept` is never cut."""
    length = subject.prompting.length
    if length is None:
        return encode(text)
    return of_length(subject, length, encode(text), encode(kept), tokenizer)
