"""Finds a model's tokenizer, and makes tokens of a text or of a pair of texts."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphcheck.errors import InputError, RunError, first_line
from graphcheck.files import StrPath
from graphcheck.loading import pretrained, prompting, samples, specs, texts
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Subject

OWN_WAY = "define preprocess(item) in a model file, or pass preprocess= from Python."
_FILES = ("tokenizer.json", "tokenizer_config.json")
_USUAL_FOLDER = "onnx"  # where a repository keeps its graphs, below its tokenizer


class NoTokenizer(InputError):
    """A model comes with none that can be read."""


def home_beside(*graphs: StrPath | None) -> str | None:
    """Return the folder of the first of these local ONNX files that came with a tokenizer."""
    for graph in filter(None, graphs):
        if specs.on_hub(graph):
            continue
        path = Path(graph).absolute()
        folder = path if path.is_dir() else path.parent
        places = [folder, folder.parent] if folder.name.lower() == _USUAL_FOLDER else [folder]
        for place in places:
            if any((place / name).is_file() for name in _FILES):
                return str(place)
    return None


def tokenizer_of(subject: Subject) -> Any:
    """Return the model's tokenizer, or raise an error that says why it has none."""
    if not subject.tokenizer_home:
        raise NoTokenizer(f"No tokenizer came with {subject.name}.", OWN_WAY)
    home = texts.without_marks(subject.tokenizer_home, subject.arg.get("subfolder"))
    try:
        with quiet():
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(
                home, trust_remote_code=False, **pretrained.location(subject.arg)
            )
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # transformers makes one up for want of any
            raise FileNotFoundError("it has no vocabulary")
    except ImportError as error:
        raise RunError(
            f"Text for {subject.name} needs a package: {first_line(error)}",
            'run `pip install ".[hub]"` in the clone.',
        ) from error
    except Exception as error:
        cause = f"Cannot load the text processor of {subject.name}: {first_line(error)}"
        raise NoTokenizer(cause, OWN_WAY) from error
    return tokenizer


def tokenize_for(subject: Subject, *, length: int | None = None, **keywords: Any) -> Callable[[Any], Any]:
    """Return what makes a batch of one of a text or a pair; of a fixed `length`, if the model has one."""
    tokenizer = tokenizer_of(subject)
    limit = length or min(n for n in (_positions(subject), tokenizer.model_max_length) if n > 0)
    keywords["return_tensors"] = "pt"
    if length:
        keywords |= {"padding": "max_length", "max_length": length}

    if subject.prompting.chat or subject.prompting.length:
        return _prompt_maker(subject, tokenizer, limit, length, keywords)

    def tokenize(item: str | tuple[str, str]) -> Any:
        parts = (item,) if isinstance(item, str) else item
        tokens = tokenizer(*parts, verbose=False, truncation=False, **keywords)
        if not tokens["input_ids"].numel():
            raise InputError("The tokenizer makes no token of it.")
        if tokens["input_ids"].shape[1] <= limit:
            return tokens
        samples.note(subject, f"Texts were cut to {limit} tokens, which is all that the model takes.")
        return tokenizer(*parts, **keywords | {"truncation": True, "max_length": limit})

    return tokenize


def _prompt_maker(
    subject: Subject, tokenizer: Any, limit: int, fixed_length: int | None, keywords: dict[str, Any]
) -> Callable[[str], Any]:
    """Return what makes a prompt of a text, in the chat template or of the length that was asked for."""
    asked = subject.prompting
    if fixed_length:
        raise InputError(
            f"{subject.name} takes exactly {fixed_length} tokens.", "leave --chat and --prompt-length out."
        )
    if asked.length:
        prompting.require_within(asked.length, _positions(subject), subject)

    def encode(text: str) -> Any:
        if asked.chat:  # a template has the special tokens in it
            text = prompting.in_template(subject, [tokenizer], text)
        return tokenizer(text, verbose=False, truncation=False, add_special_tokens=not asked.chat, **keywords)

    def make(text: str) -> Any:
        tokens = prompting.shaped(subject, encode, text, tokenizer)
        if asked.length or tokens["input_ids"].shape[1] <= limit:
            return tokens
        samples.note(subject, f"Texts were cut to {limit} tokens, which is all that the model takes.")
        return prompting.of_length(subject, limit, tokens, encode(""), tokenizer)

    if asked.chat:
        encode(prompting.USUAL_TEXT)  # a template that is lacking is said once, and not for each text
    return make


def _positions(subject: Subject) -> int:
    """Return the most tokens that the model's configuration allows; 0 if it does not say."""
    config = getattr(subject.module, "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        return getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    file = Path(subject.tokenizer_home or "", subject.arg.get("subfolder") or "", "config.json")
    if not file.is_file():
        return 0
    return json.loads(file.read_bytes()).get("max_position_embeddings") or 0  # the tokenizer has read it too
