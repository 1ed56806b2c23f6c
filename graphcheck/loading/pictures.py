"""Makes the inputs of a vision-language model from pictures and a text, or makes them up."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.loading import guard, media, pretrained, prompting, samples, texts, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Preprocess, Sample, Subject
from graphcheck.loading.tokenizing import OWN_WAY

USUAL_PROMPT = "Describe this picture."
MADE_UP = "a made-up picture"  # the name of its sample
_USUAL_PATCH, _USUAL_SIDE = 14, 224  # in pixels, where a configuration names none
# Width and height in patches. Unequal sides show a swap of the two; the small ones are for a short context.
_GRIDS = ((24, 16), (12, 8), (6, 4))
_SHAPES = 12  # discs in a made-up picture, which give it edges
_GRAIN = 4.0  # of 255: about a camera's noise
_TOKENS_WITHOUT_A_TOKENIZER = 8  # after the picture; one more goes before it


@dataclass(frozen=True)
class Pictured:
    """A prompt and the pictures that it is about."""

    pictures: Sequence[Any]  # paths, or Pillow's images
    text: str | None = None  # None for the usual prompt, or that of `--prompt`


def token_of(model: Any) -> int | None:
    """Return the token that stands for a piece of a picture; None if this is no vision-language model."""
    takes = {parameter.name for parameter in trees.parameters(model)}
    if not {"input_ids", "pixel_values"} <= takes:
        return None
    config = getattr(model, "config", None)
    for name in ("image_token_id", "image_token_index"):
        if isinstance(token := getattr(config, name, None), int):
            return token
    return None


def preprocess_for(subject: Subject) -> Preprocess:
    """Return what makes the model's inputs of a `Pictured`, of a picture's path, or of a text."""
    processor = _processor_of(subject)
    if subject.prompting.chat:  # a template that is lacking is said once, and not for each picture
        prompting.in_template(subject, [processor, processor.tokenizer], USUAL_PROMPT)

    def preprocess(item: Pictured | Path | str) -> dict[str, torch.Tensor]:
        if isinstance(item, str):
            item = Pictured([], item)
        elif isinstance(item, Path):
            item = Pictured([item])
        if item.text is None and subject.prompting.text is None:
            samples.note(subject, f'A picture alone got the prompt "{USUAL_PROMPT}"; --prompt sets another.')
        return _inputs(subject, processor, item)

    return preprocess


def made_up(subject: Subject) -> Iterator[Sample]:
    """Yield prompts with a made-up picture, the likeliest to suit a file first."""
    try:
        processor = _processor_of(subject)
    except InputError as error:
        if subject.prompting.text is not None or subject.prompting.chat:
            raise
        yield _without_a_processor(subject, error)
        return

    vision = getattr(subject.module.config, "vision_config", None)
    patch, side = _pixels(vision, "patch_size", _USUAL_PATCH), _pixels(vision, "image_size", _USUAL_SIDE)
    sizes = [*((patch * width, patch * height) for width, height in _GRIDS), (side, side)]
    # Some processors enlarge any picture to a dozen tiles, each of which costs as much as the whole.
    splits = getattr(processor.image_processor, "do_image_splitting", False)
    refusals = []
    for splitting in (False, True) if splits else (False,):
        if splits:
            processor.image_processor.do_image_splitting = splitting
        for size in sizes:
            try:
                yield Sample((), _inputs(subject, processor, Pictured([_painted(*size)])), MADE_UP)
            except InputError as error:  # a smaller picture may leave room
                refusals.append(error)
    if len(refusals) == len(sizes) * (2 if splits else 1):
        raise refusals[0]


def _processor_of(subject: Subject) -> Any:
    if not subject.tokenizer_home:
        raise InputError(f"No processor came with {subject.name}.", OWN_WAY)
    home = texts.without_marks(subject.tokenizer_home, subject.arg.get("subfolder"))
    try:
        with quiet():
            from transformers import AutoProcessor

            processor = AutoProcessor.from_pretrained(
                home, trust_remote_code=False, **pretrained.location(subject.arg)
            )
    except ImportError as error:
        raise RunError(
            f"The processor of {subject.name} needs a package: {first_line(error)}",
            'install that, or run `pip install ".[hub]"` in the clone.',
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot load the processor of {subject.name}: {first_line(error)}", OWN_WAY
        ) from error
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise InputError(f"{subject.name} comes with no processor for pictures and text together.", OWN_WAY)
    return processor


def _inputs(subject: Subject, processor: Any, item: Pictured) -> dict[str, torch.Tensor]:
    """Return the model's inputs. The pictures come before the text, unless that has their placeholders."""
    asked, model = subject.prompting, subject.module
    note = functools.partial(samples.note, subject)
    images = [media.read_image(each, 3, note) if isinstance(each, Path) else each for each in item.pictures]
    text = item.text or asked.text or USUAL_PROMPT
    placeholder = str(getattr(processor, "image_token", None) or processor.tokenizer.decode(token_of(model)))
    unplaced = 0 if placeholder in text else len(images)

    def encode(text: str) -> prompting.Encoded:
        keywords = {}
        if asked.chat:
            owners = [processor, processor.tokenizer]
            text = prompting.in_template(subject, owners, text, pictures=unplaced, placeholder=placeholder)
            start = processor.tokenizer.bos_token
            keywords = {"add_special_tokens": False} if start and text.startswith(start) else {}
        else:
            text = placeholder * unplaced + text
        try:
            with quiet():
                return processor(images=images or None, text=text, return_tensors="pt", **keywords)
        except GraphcheckError:
            raise
        except Exception as error:
            raise InputError(
                f"The processor of {subject.name} raised {first_line(error)}", OWN_WAY
            ) from error

    up_to_the_pictures = "".join(text.rpartition(placeholder)[:2])
    made = prompting.shaped(subject, encode, text, processor.tokenizer, kept=up_to_the_pictures)
    length, context = made["input_ids"].shape[1], prompting.context_of(model.config)
    if context and length > context:
        raise InputError(
            f"The prompt has {length} tokens with its pictures, and the context ends after {context}.",
            "give a smaller picture, or a shorter prompt.",
        )
    takes = {parameter.name for parameter in trees.parameters(model)} - {"labels"}
    inputs = {}
    for name, value in made.items():
        if name in takes:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            inputs[name] = value.to(model.dtype) if is_float else value
    return inputs


def _without_a_processor(subject: Subject, lack: InputError) -> Sample:
    """Return random tokens round a picture, for a model that takes one as a plain square of pixels."""
    model = subject.module
    side = _pixels(getattr(model.config, "vision_config", None), "image_size", _USUAL_SIDE)
    pixels = torch.from_numpy(np.array(_painted(side, side))).movedim(-1, 0).to(model.dtype) / 127.5 - 1
    for pixel_values in (pixels[None], pixels[None, None]):  # the second has an axis for a picture's tiles
        try:
            with guard.preserved(model, seed=0):
                rows = len(features_of(model, {"pixel_values": pixel_values}))
        except Exception:  # it takes another form; if it takes neither, the error below says so
            continue
        length = subject.prompting.length or 1 + rows + _TOKENS_WITHOUT_A_TOKENIZER
        if length < rows + 2:
            raise InputError(f"The picture alone takes {rows} tokens.", "give a greater --prompt-length.")
        first, *rest = prompting.random_tokens(subject, length - rows)
        ids = torch.tensor([[first, *[token_of(model)] * rows, *rest]])
        samples.note(subject, f"The tokens round the picture are random. {lack.cause}")
        return Sample((), {"input_ids": ids, "pixel_values": pixel_values}, MADE_UP)
    raise InputError(
        f"No picture can be made up. {lack.cause}",
        "save the model's processor beside it, or give the tensors of a sample with --inputs.",
    )


def features_of(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Return what a model makes of its pictures: one row for each of their tokens."""
    features = model.base_model.get_image_features(**inputs)
    features = getattr(features, "pooler_output", features)
    if not isinstance(features, torch.Tensor):  # one for each picture
        features = torch.cat([each.reshape(-1, each.shape[-1]) for each in features])
    return features.reshape(-1, features.shape[-1])


def _pixels(config: Any, name: str, usual: int) -> int:
    size = getattr(config, name, None)
    return size if isinstance(size, int) and size > 0 else usual


def _painted(width: int, height: int) -> Any:
    """Return a picture with shades, edges and grain, as a photograph has. No two patches are alike."""
    from PIL import Image

    generator = np.random.default_rng(0)
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    pixels = np.stack([60 + 140 * across, 200 - 120 * down, 90 + 130 * down * across], axis=-1)
    for x, y, radius in generator.random((_SHAPES, 3)):
        pixels[np.hypot(across - x, down - y) < radius / 5] = generator.integers(256, size=3)
    pixels += generator.normal(0, _GRAIN, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
