"""Every form of MODEL, loaded into a `Subject`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck import progress
from graphcheck.errors import InputError
from graphcheck.loading import failures, guard, script, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options
from graphcheck.tensors.convert import to_torch


def load(spec: str, options: Options) -> Subject:
    """Load a MODEL as the command line spells it."""
    progress.step(f"loading {spec}")
    with guard.seeded(options.seed):
        path, name = Path(spec), None
        if not path.exists() and ".py:" in spec:
            file, _, name = spec.rpartition(":")
            path = Path(file)
        if not path.is_file():
            raise InputError(f"{path} does not exist.", "check the path.")
        file_ = script.run_file(path)
        model = script.build_model(file_, path, name)
        samples = as_samples(script.call_get_inputs(file_, path), model)
        return _finish(Subject(spec, samples, model, export_options=script.export_options(file_, path)))


def from_objects(model: Any, inputs: Any, options: Options) -> Subject:
    """Wrap a model and inputs of the Python API, leaving both as they are."""
    return _finish(Subject(type(model).__name__, as_samples(inputs, model), model))


def as_samples(inputs: Any, module: Any) -> list[Sample]:
    several = (
        isinstance(inputs, list) and inputs and all(isinstance(i, tuple | list | Mapping) for i in inputs)
    )
    return [_as_sample(item) for item in (inputs if several else [inputs])]


def _as_sample(item: Any) -> Sample:
    if isinstance(item, Mapping):
        return Sample((), dict(item))
    return Sample(tuple(item) if type(item) in (tuple, list) else (item,))


def _finish(subject: Subject) -> Subject:
    if any(module.training for module in subject.module.modules()):
        subject.notices.append("The model was in training mode; it was checked in eval mode.")
    return subject
