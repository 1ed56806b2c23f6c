"""Pretrained models by name, with inputs that fit them."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphcheck.errors import InputError, RunError, first_line
from graphcheck.loading import hub_access, pretrained, processors, prompting, prompts, texts, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject

_PACKAGES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}

_TIMM_FOLDER = "local-dir:"
_SENTENCES = (prompting.USUAL_TEXT, "It rained all day.")
_AUDIO_SAMPLES = 16000


def load(spec: str, *, arg: Mapping[str, Any], with_weights: bool, own_inputs: bool = True) -> Subject:
    """Load `hf:ID`, `timm:NAME` or `torchvision:NAME`; the last two download only `with_weights`.

    Without `own_inputs`, the sample that is made only shows how the user's inputs nest.
    """
    hub, _, name = spec.partition(":")
    if not name:
        raise InputError(f"{spec} names no model.", f"write it as {hub}:NAME.")
    with quiet():
        try:
            package = importlib.import_module(_PACKAGES[hub])
        except ImportError as error:
            raise RunError(
                f"{spec} needs {_PACKAGES[hub]}: {first_line(error)}",
                'run `pip install ".[hub]"` in the clone.',
            ) from error
        if hub == "hf":
            home = hub_access.model_home(name, arg)
            subject = _transformers(package, spec, home)
        else:
            subject = (_timm if hub == "timm" else _torchvision)(package, name, arg, with_weights)
    subject.name = spec
    subject.module.eval()
    subject.samples = [processors.in_dtype_of(subject.module, sample) for sample in subject.samples]
    if not own_inputs:
        subject.notices.clear()  # all are about the sample
    if hub == "hf" and home.cached:
        subject.notices.append(home.cached.notice)
    return subject


@contextlib.contextmanager
def _fetching(
    spec: str, arg: Mapping[str, Any], failure: type[InputError | RunError], next_step: str
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refusal := hub_access.refusal(spec, error):
            raise refusal from error
        if isinstance(error.__cause__ or error.__context__, json.JSONDecodeError | UnicodeError):
            failure, next_step = InputError, "make that file valid JSON in UTF-8, in a folder of your own."
        elif arg and isinstance(error, TypeError | ValueError | AssertionError):
            failure, next_step = InputError, "check --arg against the model's constructor."
        raise failure(f"Cannot load {spec}: {first_line(error)}", next_step) from error


def _unknown(hub: str, name: str, known: list[str]) -> InputError:
    close = ", ".join(difflib.get_close_matches(name, known))
    return InputError(f"{hub} has no model {name}.", f"try {close}." if close else "check the name.")


def _timm(timm: Any, name: str, arg: Mapping[str, Any], with_weights: bool) -> Subject:
    if ":" not in name:  # not hf-hub:ID or local-dir:PATH
        known = timm.list_pretrained() if "." in name else timm.list_models()
        if name not in known:
            raise _unknown("timm", name, known)
    source = name
    if name.startswith(_TIMM_FOLDER):
        source = _TIMM_FOLDER + texts.without_marks(name.removeprefix(_TIMM_FOLDER))
    with _fetching(
        f"timm:{name}", arg, RunError, "check the network, or give the weights with --weights FILE."
    ):
        model, unfilled = pretrained.from_timm(timm, source, arg, with_weights)
    channels, *size = model.pretrained_cfg.get("input_size", (3, 224, 224))
    size = arg.get("img_size") or size
    sides = size if isinstance(size, list | tuple) else (size, size)
    subject = Subject(name, [Sample((torch.randn(1, arg.get("in_chans", channels), *sides),))], model)
    subject.processor = processors.of_timm
    subject.unfilled = unfilled
    return subject


def _torchvision(torchvision: Any, name: str, arg: Mapping[str, Any], with_weights: bool) -> Subject:
    models, name = torchvision.models, name.lower()
    if name not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    builder, weights = (
        models.get_model_builder(name),
        getattr(models.get_model_weights(name), "DEFAULT", None),
    )
    task = builder.__module__.split(".")[2]
    keywords = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    with _fetching(
        f"torchvision:{name}", arg, RunError, "check the network, or give the weights with --weights FILE."
    ):
        model = builder(**{"weights": weights if with_weights else None, **keywords, **arg})
    crop = getattr(weights.transforms(), "crop_size", None) if weights else None
    size = (list(crop or (224,)) * 2)[:2]
    if task == "detection":
        sample = Sample(([torch.rand(3, 320, 320)],))
    elif task == "optical_flow":
        sample = Sample((torch.randn(1, 3, 128, 128), torch.randn(1, 3, 128, 128)))
    else:
        sample = Sample((torch.randn(1, 3, *([16] if task == "video" else []), *size),))
    subject = Subject(name, [sample], model)
    subject.processor = functools.partial(processors.of_torchvision, weights=weights, task=task)
    return subject


def _transformers(transformers: Any, spec: str, home: hub_access.ModelHome) -> Subject:
    name, arg = texts.without_marks(home.source, home.arg.get("subfolder")), home.arg
    next_step = "check the model's id, the network, and for a private one HF_TOKEN."
    if home.cached:
        next_step = f"check the network and HF_HUB_OFFLINE. {home.cached.notice}"
    elif os.path.isdir(name):
        next_step = (
            "check that the folder holds a valid config.json and the weights, as save_pretrained writes."
        )
    with _fetching(spec, arg, InputError, next_step):
        model, unfilled = pretrained.from_transformers(transformers, name, arg)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    subject = Subject(name, [], model, unfilled=unfilled, arg=dict(arg), tokenizer_home=name)
    subject.processor = functools.partial(processors.of_transformers, name=name)
    if inputs := _transformers_inputs(subject):
        subject.samples = [Sample((), inputs)]
    return subject


def _token_ids(subject: Subject) -> list[list[int]] | None:
    """Return the tokens of the example sentences, or None if the model comes without a tokenizer."""
    import tokenizers  # AutoTokenizer takes seconds longer
    from transformers.utils import cached_file

    try:
        file = cached_file(subject.name, "tokenizer.json", **pretrained.location(subject.arg))
        tokenizer = tokenizers.Tokenizer.from_file(file)
        tokenizer.no_padding()
        return [tokenizer.encode(sentence).ids for sentence in _SENTENCES]
    except Exception as error:  # the package raises no narrower class
        subject.notices.append(
            f"The tokens are random, since the tokenizer could not be read ({first_line(error)})."
        )
        return None


def _transformers_inputs(subject: Subject) -> dict[str, torch.Tensor]:
    """Make inputs for a text, vision, speech or encoder-decoder model, from its `forward` and config."""
    model = subject.module
    takes = {parameter.name for parameter in trees.parameters(model)}
    inputs: dict[str, torch.Tensor] = {}
    if "input_ids" in takes and (
        model.main_input_name == "input_ids" or hasattr(model.config, "text_config")
    ):
        inputs = _text(model.config.get_text_config(), takes, _token_ids(subject))
    image = (
        getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", None) or model.config
    )
    # A chat model takes an image only where its text has placeholders for one.
    if "pixel_values" in takes and not (inputs and model.can_generate()):
        size = getattr(image, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        frames = [image.num_frames] if hasattr(image, "num_frames") else []
        batch = len(inputs["input_ids"]) if inputs else 1
        inputs["pixel_values"] = torch.randn(batch, *frames, getattr(image, "num_channels", 3), *sides)
    if not inputs:
        inputs = _speech(image, model.main_input_name)
    # A classifier on an encoder-decoder feeds its decoder by itself.
    if (
        inputs
        and "decoder_input_ids" in takes
        and (model.can_generate() or type(model).__name__.endswith("Model"))
    ):
        decoder = getattr(model.config, "decoder", model.config)
        ids = torch.randint(decoder.vocab_size, (len(next(iter(inputs.values()))), 6))
        start = prompts.decoder_start(model)
        ids[:, 0] = start[0]
        # One token alone would leave the decoder's attention untried.
        inputs["decoder_input_ids"] = torch.tensor([start] * len(ids)) if len(start) > 1 else ids
    return inputs


def _text(config: Any, takes: set[str], rows: list[list[int]] | None) -> dict[str, torch.Tensor]:
    config = getattr(config, "encoder", config)
    vocabulary, limit = config.vocab_size, getattr(config, "max_position_embeddings", 0) or 0
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if not rows or max(map(max, rows)) >= vocabulary or 0 < limit < len(rows[0]) + 2:
        last = [end] if isinstance(end, int) and end < vocabulary else []
        longest = min(12, limit - 3) if limit > 4 else 12
        rows = [
            torch.randint(min(4, vocabulary - 1), vocabulary, (n,)).tolist() + last
            for n in (longest, longest // 2)
        ]
    if not isinstance(pad, int) or not 0 <= pad < vocabulary or "attention_mask" not in takes:
        rows, pad = rows[:1], 0
    pad_rows = torch.nn.utils.rnn.pad_sequence
    inputs = {
        "input_ids": pad_rows([torch.tensor(row) for row in rows], batch_first=True, padding_value=pad),
        "attention_mask": pad_rows(
            [torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True
        ),
    }
    if getattr(config, "type_vocab_size", 0):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return {name: value for name, value in inputs.items() if name in takes}


def _speech(config: Any, name: str) -> dict[str, torch.Tensor]:
    bins = getattr(config, "num_mel_bins", None)
    if name == "input_values":  # raw audio, or for a spectrogram transformer its features
        return {name: torch.randn(1, config.max_length, bins) if bins else torch.randn(1, _AUDIO_SAMPLES)}
    if name == "input_features" and bins and hasattr(config, "max_source_positions"):
        return {name: 0.5 * torch.randn(1, bins, 2 * config.max_source_positions)}
    widths = (
        getattr(config, key, None) for key in ("input_feat_per_channel", "feature_projection_input_dim")
    )
    if name == "input_features" and (width := next(filter(None, widths), bins)):
        return {name: torch.randn(1, 100, width)}
    return {}
