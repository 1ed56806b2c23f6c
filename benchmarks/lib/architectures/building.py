"""Builds a small model with random weights, and a sample that it takes, from a case's name and a seed."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import timm
import torch
import torchvision
import transformers
from plain import Sample
from torch import nn

from architectures import configs, samples, weights
from architectures.drawing import parameters_in, transformers_types
from architectures.running import Unusable, call, in_brief
from architectures.samples import BATCH


class TooBig(Unusable):
    """The model has too many parameters. No other recipe is tried, so the limit never changes a model."""


def build(case: str, seed: int, max_parameters: float) -> tuple[nn.Module, Sample]:
    """Return a case's model and sample, or raise `Unusable`."""
    library, _, name = case.partition(":")
    recipes = {"transformers": _from_transformers, "timm": _from_timm, "torchvision": _from_torchvision}
    torch.manual_seed(seed)
    model, sample = recipes[library](name, max_parameters)
    weights.enliven(model, sample)
    return model, sample


def _from_transformers(model_type: str, max_parameters: float) -> tuple[nn.Module, Sample]:
    """Return the most shrunken form of the default config that runs."""
    stratum, class_name = transformers_types()[model_type]
    model_class = getattr(transformers, class_name)
    default = transformers.AutoConfig.for_model(model_type)
    problems = []
    for narrow, small_images in [(True, True), (True, False), (False, True), (False, False)]:
        try:
            keys = configs.shrunk(copy.deepcopy(default.to_dict()), narrow=narrow, small_images=small_images)
            config = type(default).from_dict(keys)
            if not isinstance(config, model_class.config_class):
                config = config.get_text_config()
            with torch.device("meta"):
                _refuse_if_big(model_class(copy.deepcopy(config)), max_parameters)
            model = model_class(config).float().eval()
            _batch_experts(model)
            return model, _first_that_runs(model, samples.guesses(model, stratum))
        except TooBig as error:
            problems.append(error)
            break
        except Exception as error:  # a config that does not add up may raise anything
            problems.append(error)
    raise _all_failed(problems)


def _batch_experts(model: nn.Module) -> None:
    """Replace the plain loop over experts, which depends on the data and does not export."""
    try:
        model.set_experts_implementation("batched_mm")
    except Exception as error:  # if it has such a loop, the export will fail or not be confirmed
        print(f"Any experts keep their loop: {in_brief(error)}")


def _from_timm(name: str, max_parameters: float) -> tuple[nn.Module, Sample]:
    """Return the model with the smallest image that it takes. Some must be told its size, and some cannot."""
    usual_size = timm.get_pretrained_cfg(name).input_size[-1]
    problems = []
    for size, is_told in [(64, True), (64, False), (128, True), (128, False), (usual_size, False)]:
        options = {"img_size": size} if is_told else {}
        try:
            model = timm.create_model(name, num_classes=10, **options).eval()
            _refuse_if_big(model, max_parameters)
            return model, _first_that_runs(model, [(torch.randn(BATCH, 3, size, size),)])
        except TooBig:
            raise
        except Exception as error:  # a wrong size may raise anything
            problems.append(error)
    raise _all_failed(problems)


def _from_torchvision(name: str, max_parameters: float) -> tuple[nn.Module, Sample]:
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=5).eval()
    _refuse_if_big(model, max_parameters)
    return model, (torch.randn(BATCH, 3, 64, 64),)


def _refuse_if_big(model: nn.Module, max_parameters: float) -> None:
    count = parameters_in(model)
    if count > max_parameters:
        raise TooBig(f"{count / 1e6:.1f} M parameters, over the limit of {max_parameters / 1e6:g} M")


def _first_that_runs(model: nn.Module, guesses: Iterable[Sample]) -> Sample:
    """Return the first sample that the model takes, or raise what it said of the likeliest."""
    problems = []
    for sample in guesses:
        try:
            call(model, sample)
        except Exception as error:  # a model may raise anything at a wrong guess
            problems.append(error)
        else:
            return sample
    if problems:
        raise problems[0]
    raise Unusable("no recipe for its inputs")


def _all_failed(problems: list[Exception]) -> Unusable:
    distinct = dict.fromkeys(in_brief(problem) for problem in problems)
    return Unusable(" | ".join(distinct))
