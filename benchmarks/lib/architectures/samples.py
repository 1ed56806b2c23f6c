"""Guesses inputs for a model of transformers, from its stratum, its config and the names of its arguments.

All values come from torch's global generator, as do the weights after them. So one more guess, or another
order of guesses, changes the model that a seed stands for.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from architectures.configs import PLAIN_TOKENS
from architectures.running import in_brief

BATCH = 2
_FIRST_PLAIN_TOKEN = 5  # most vocabularies start with a few special ones

Keywords = dict[str, torch.Tensor]


def guesses(model: torch.nn.Module, stratum: str) -> Iterator[Keywords]:
    """Yield samples that might suit the model, the likeliest first."""
    arguments = inspect.signature(model.forward).parameters
    if stratum == "series":
        samples = _series(model.config)
    elif stratum == "audio":
        samples = _sounds(model.config, arguments)
    elif stratum in ("text", "moe", "ssm"):
        samples = [_text(model.config), _text(model.config, length=64)]
    else:
        samples = _pictures(model, arguments)
    for sample in samples:
        if "decoder_input_ids" in arguments:
            sample["decoder_input_ids"] = torch.randint(_FIRST_PLAIN_TOKEN, 30, (BATCH, 6))
        yield {name: value for name, value in sample.items() if name in arguments}


def _setting(config: Any, key: str, default: Any = None) -> Any:
    """Return a config's value, or else that of the first sub-config that has one."""
    if getattr(config, key, None) is not None:
        return getattr(config, key)
    for inner in vars(config).values():
        if hasattr(inner, "model_type") and (value := _setting(inner, key)) is not None:
            return value
    return default


def _text(config: Any, length: int = 12) -> Keywords:
    """Return two rows of tokens with their mask. The last third of the second row is padding."""
    shorter = length * 2 // 3
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, shorter:] = 0

    top = min(PLAIN_TOKENS, _setting(config, "vocab_size", PLAIN_TOKENS))
    tokens = torch.randint(min(_FIRST_PLAIN_TOKEN, top - 1), top, (BATCH, length))
    end = _setting(config, "eos_token_id")
    if isinstance(end, int) and end < _setting(config, "vocab_size", 0):
        tokens[0, -1] = end
        tokens[1, shorter - 1] = end
    padding = max(_setting(config, "pad_token_id", 0), 0)
    return {"input_ids": tokens.masked_fill(mask == 0, padding), "attention_mask": mask}


def _series(config: Any) -> list[Keywords]:
    past = _setting(config, "context_length", 32) + max(_setting(config, "lags_sequence", [0]))
    future = _setting(config, "prediction_length", 8)
    with_time_features = {
        "past_values": torch.randn(BATCH, past),
        "past_time_features": torch.randn(BATCH, past, 1),
        "past_observed_mask": torch.ones(BATCH, past),
        "future_values": torch.randn(BATCH, future),
        "future_time_features": torch.randn(BATCH, future, 1),
    }
    with_channels = {"past_values": torch.randn(BATCH, past, _setting(config, "num_input_channels", 1))}
    with_frequency = {"past_values": torch.randn(BATCH, 96), "freq": torch.zeros(BATCH, dtype=torch.long)}
    return [with_time_features, with_channels, with_frequency]


def _sounds(config: Any, arguments: Collection[str]) -> list[Keywords]:
    """Return waveforms and spectrograms, and then each with a text if the model takes one."""
    keys = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    declared_bins = [_setting(config, key) for key in keys]
    frames = 2 * _setting(config, "max_source_positions", 32)
    shapes = [(4000,), (8000,)]
    for bins in {*declared_bins, 80, 128, 160} - {None}:
        shapes += [(frames, bins), (bins, frames)]
    shapes.append((_setting(config, "max_length", 64), declared_bins[0] or 80))

    samples = []
    for shape in shapes:
        sound = torch.randn(BATCH, *shape)
        samples += [{name: sound} for name in ("input_values", "input_features") if name in arguments]
    if "input_ids" in arguments:
        samples += [sample | _text(config) for sample in samples]
    return samples


def _pictures(model: torch.nn.Module, arguments: Collection[str]) -> list[Keywords]:
    """Return images and clips, each with a text if the model takes one."""
    generates_text = "logits_to_keep" in arguments
    samples = []
    for image in _images_and_clips(model.config):
        if generates_text:
            try:
                samples.append(_prompt_around(image, model))
            except Exception as error:  # a model may raise anything at a wrong guess
                print(f"No prompt for an image of {list(image.shape)}: {in_brief(error)}")
        sample = {}
        if "input_ids" in arguments:
            sample = _text(model.config)
        samples.append(sample | {"pixel_values": image, "pixel_values_videos": image})
    return samples


def _images_and_clips(config: Any) -> Iterator[torch.Tensor]:
    declared = _setting(getattr(config, "vision_config", config), "image_size", 64)
    channels = _setting(config, "num_channels", 3)
    for size in (declared, 128, 224):
        sides = size if isinstance(size, list | tuple) else (size, size)
        yield torch.randn(BATCH, channels, *sides)
        yield torch.randn(BATCH, _setting(config, "num_frames", 4), channels, *sides)


def _prompt_around(image: torch.Tensor, model: torch.nn.Module) -> Keywords:
    """Return the image with a text that holds as many image tokens as the model makes of it."""
    config = model.config
    features = model.get_image_features(pixel_values=image)
    features = getattr(features, "pooler_output", features)
    slots = sum(tensor.numel() // tensor.shape[-1] for tensor in tree_leaves(features)) // BATCH
    text = _text(config, length=2 * slots + 6)
    image_token = _setting(config, "image_token_id") or _setting(config, "image_token_index")
    text["input_ids"][:, 1 : 1 + slots] = image_token
    return text | {"pixel_values": image}
