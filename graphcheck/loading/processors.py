"""Turns images, sound and text into a model's inputs: as its hub does, or plainly where there is none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.files import StrPath
from graphcheck.loading import hub_files, items, media, pretrained, prompts, samples, tokenizing, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Preprocess, Sample, Subject
from graphcheck.loading.tokenizing import OWN_WAY

_USUAL_SIDE = 224  # ImageNet's, which nearly every convolutional network takes


def in_dtype_of(model: torch.nn.Module, inputs: Any) -> Any:
    """Return inputs whose floats have the dtype of a hub's model, which `--arg dtype` may have chosen."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    return trees.map_tensors(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs
    )


def of_transformers(subject: Subject, kind: str, name: str) -> Preprocess:
    """Return the repository's tokenizer, image processor or feature extractor, as a function of one item."""
    model = subject.module
    takes = {parameter.name for parameter in trees.parameters(model)}
    wanted, load = _TRANSFORMERS.get(kind, ((), None))
    if load is None or takes.isdisjoint(wanted):
        raise _cannot(subject, kind)
    try:
        with quiet():
            process = load(subject, name)
    except GraphcheckError:
        raise
    except ImportError as error:
        raise RunError(
            f"{kind.capitalize()} for {subject.name} needs a package: {first_line(error)}",
            'run `pip install ".[hub]"` in the clone.',
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot load the {kind} processor of {subject.name}: {first_line(error)}", OWN_WAY
        ) from error
    own = subject.samples[0].kwargs if subject.samples else {}

    def preprocess(item: Any) -> dict[str, Any]:
        # One item has no padding, so a mask that the model can do without says nothing.
        made = {k: v for k, v in process(item).items() if k in own or (k in takes and not k.endswith("mask"))}
        if "token_type_ids" in own and "input_ids" in made:
            made.setdefault("token_type_ids", torch.zeros_like(made["input_ids"]))
        if "decoder_input_ids" in own or (not own and "decoder_input_ids" in takes and model.can_generate()):
            made["decoder_input_ids"] = torch.tensor([prompts.decoder_start(model)])
        if kept := [key for key in own if key not in made]:
            samples.note(subject, f"Every sample has the made-up {', '.join(kept)} beside its {kind}.")
        return {**{key: own[key][:1] for key in own}, **in_dtype_of(model, made)}

    return preprocess


def _tokenizer(subject: Subject, name: str) -> Preprocess:
    return tokenizing.tokenize_for(subject)


def _image_processor(subject: Subject, name: str) -> Preprocess:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(
        name, trust_remote_code=False, **pretrained.location(subject.arg)
    )
    channels = getattr(subject.module.config, "num_channels", 3)
    return lambda path: processor(images=_image(subject, path, channels), return_tensors="pt")


def _feature_extractor(subject: Subject, name: str) -> Preprocess:
    import scipy  # noqa: F401  # if it is missing, that is said once and not for each file
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(
        name, trust_remote_code=False, **pretrained.location(subject.arg)
    )
    rate, most = extractor.sampling_rate, getattr(extractor, "n_samples", None)

    def extract(path: Path) -> Any:
        sound = media.read_sound(path, rate)
        if most and len(sound) > most:
            samples.note(subject, f"Sound was cut to {most / rate:g} s, which is all that the model takes.")
        return extractor(sound, sampling_rate=rate, return_tensors="pt")

    return extract


_TRANSFORMERS: dict[str, tuple[tuple[str, ...], Callable[[Subject, str], Preprocess] | None]] = {
    items.TEXT: (("input_ids",), _tokenizer),
    items.PAIR: (("input_ids",), _tokenizer),
    items.IMAGE: (("pixel_values",), _image_processor),
    items.SOUND: (("input_features", "input_values"), _feature_extractor),
}


def of_onnx(subject: Subject, kind: str, length: int | None) -> Preprocess:
    """Return the tokenizer that came with an ONNX reference, whose texts may have a fixed `length`."""
    if kind not in (items.TEXT, items.PAIR):
        return plain(subject, kind)
    ports = subject.samples[0].kwargs
    if "input_ids" not in ports:
        raise _cannot(subject, kind)
    if not subject.tokenizer_home:
        raise InputError(
            f"No tokenizer lies beside {subject.name}, so nothing makes tokens of a text.",
            "save the model's tokenizer in that folder, name the model as hf:ID, or pass preprocess= from "
            "Python.",
        )
    tokenize = tokenizing.tokenize_for(
        subject, length=length, return_attention_mask=True, return_token_type_ids="token_type_ids" in ports
    )
    samples.note(subject, f"Texts went through the tokenizer of {subject.tokenizer_home}.")

    def preprocess(item: Any) -> dict[str, Any]:
        made = dict(tokenize(item))
        made["position_ids"] = (made["attention_mask"].cumsum(-1) - 1).clamp(min=0)
        for name, like in ports.items():
            if name.startswith("past") and like.ndim > 2:  # a prompt has no cache yet
                made[name] = like[:1, ..., :0, :].clone()
            elif name not in made:
                raise InputError(f"The tokenizer gives nothing for the input {name}.", OWN_WAY)
        return {name: made[name].to(like.dtype) for name, like in ports.items()}

    return preprocess


def of_timm(subject: Subject, kind: str) -> Preprocess:
    """Return the transform that timm evaluates this model with."""
    from timm import data

    channels, *size = subject.samples[0].args[0].shape[1:]
    if kind != items.IMAGE or channels not in media.MODES:
        raise _cannot(subject, kind)
    config = data.resolve_model_data_config(subject.module)
    config |= {key: (tuple(config[key]) * channels)[:channels] for key in ("mean", "std")}
    transform = data.create_transform(**config | {"input_size": (channels, *size)})
    return lambda path: in_dtype_of(subject.module, transform(_image(subject, path, channels))[None])


def of_torchvision(subject: Subject, kind: str, weights: Any, task: str) -> Preprocess:
    """Return the transform of torchvision's default weights."""
    if kind != items.IMAGE or weights is None or task in ("video", "optical_flow"):
        raise _cannot(subject, kind)
    transform = weights.transforms()
    if task == "detection":
        return lambda path: ([transform(_image(subject, path))],)
    return lambda path: transform(_image(subject, path))[None]


def likely_image(module: torch.nn.Module, onnx: StrPath | None) -> list[Sample]:
    """A model with no sample of its own takes images if its first layer does; its file may say their size."""
    first = next((part for part in module.modules() if next(part.parameters(False), None) is not None), None)
    if not isinstance(first, torch.nn.Conv2d) or first.in_channels not in media.MODES:
        return []
    batch, sides = 1, (_USUAL_SIDE, _USUAL_SIDE)
    if onnx is not None and (path := hub_files.local(onnx)).is_file():
        from graphcheck.loading import onnx_inputs

        declared = onnx_inputs.placeholder(onnx_inputs.read_model(path), path)
        for like in (tensor for tensor in trees.tensors(declared) if tensor.ndim == 4):
            batch = len(like)
            sides = like.shape[2:] if like.shape[1] == first.in_channels else like.shape[1:3]
    return [Sample((first.weight.new_zeros(batch, first.in_channels, *sides),))]


def plain(subject: Subject, kind: str) -> Preprocess:
    """For a model whose one input is plainly an image, fit images to its own sample."""
    leaves = trees.named_inputs(subject, subject.samples[0]) if subject.samples else []
    like = leaves[0][1] if kind == items.IMAGE and len(leaves) == 1 else None
    is_image = isinstance(like, torch.Tensor) and like.ndim == 4
    axes = (
        [axis for axis in (1, 3) if like.shape[axis] in media.MODES] if is_image and like is not None else []
    )
    if like is None or len(axes) != 1 or not (like.is_floating_point() or like.dtype == torch.uint8):
        raise _cannot(subject, kind)
    batch, channels, height, width = like.movedim(axes[0], 1).shape
    steps = [
        f"made {'RGB' if channels == 3 else 'grey'}",
        f"resized to {height} x {width} (bilinear, no crop)",
        "scaled to 0..1 with no mean or deviation" if like.is_floating_point() else "kept at 0..255",
        *([f"repeated {batch} times"] if batch > 1 else []),
        f"given as {'NCHW' if axes == [1] else 'NHWC'}",
    ]
    samples.note(subject, f"Each image was {', '.join(steps)}. For anything else, define preprocess(item).")
    return functools.partial(_plain_image, subject, like, axes[0])


def _plain_image(subject: Subject, like: torch.Tensor, axis: int, path: Path) -> Any:
    from PIL import Image

    _, channels, height, width = like.movedim(axis, 1).shape
    image = _image(subject, path, channels).resize((width, height), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(image)).reshape(1, height, width, channels).movedim(3, axis)
    values = (pixels / 255 if like.is_floating_point() else pixels).to(like).expand_as(like).contiguous()
    sample = trees.map_tensors(lambda _: values, subject.samples[0])
    return sample.args or sample.kwargs


def _image(subject: Subject, path: Path, channels: int = 3) -> Any:
    return media.read_image(path, channels, functools.partial(samples.note, subject))


def _cannot(subject: Subject, kind: str) -> InputError:
    known = {
        items.IMAGE: "an image",
        items.SOUND: "a sound",
        items.TEXT: "a text",
        items.PAIR: "a pair of texts",
    }
    what = known.get(kind, f"a {kind} file")
    return InputError(f"Nothing says how {what} becomes the inputs of {subject.name}.", OWN_WAY)
