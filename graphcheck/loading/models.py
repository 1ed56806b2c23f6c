"""Every form of MODEL, loaded into a `Subject`."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from graphcheck import progress
from graphcheck.errors import InputError, first_line
from graphcheck.loading import (
    checkpoints,
    construction,
    data_files,
    failures,
    filling,
    guard,
    hooks,
    hub_files,
    hubs,
    look_alikes,
    processors,
    script,
    specs,
    tokenizing,
    trees,
    unfilled,
)
from graphcheck.loading.hooks import Hooks
from graphcheck.loading.inputs import supply
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options


def load(spec: str, options: Options) -> Subject:
    """Load a MODEL as the command line spells it."""
    progress.step(f"loading {spec}")
    return from_objects(spec, None, options)


def from_objects(model: Any, inputs: Any, options: Options, given: Hooks | None = None) -> Subject:
    """Wrap the model and inputs of the Python API, and leave both as they are.

    The model is a module, an exported program, a function, or a MODEL as the command line spells it.
    Hooks that are `given` take the place of a model file's own.
    """
    given = given or Hooks()
    with guard.seeded(options.seed):
        own_inputs = inputs is None and options.inputs is None and not options.asks_for_prompts
        subject, own = _built(model, options, own_inputs=own_inputs)
        if subject.onnx:
            return _finish_onnx(subject, subject.onnx, inputs, options, given)
        return _finish(subject, inputs, options, given.over(own) if own else given)


def without_inputs(model: Any, seed: int) -> Subject:
    """Return any such model with no sample, for a candidate, which gets those of the reference."""
    with guard.seeded(seed):
        subject, _ = _built(model, Options(seed=seed), own_inputs=False)
    return subject


def _built(model: Any, options: Options, *, own_inputs: bool) -> tuple[Subject, Hooks | None]:
    """Return the model before it has its samples, and the hooks of its file if it has one."""
    if isinstance(model, str | os.PathLike):
        with construction.noting():
            return _from_spec(os.fspath(model), options, own_inputs=own_inputs)
    if options.arg:
        raise script.built_already("the given model")
    if isinstance(model, torch.nn.Module):
        will_change = options.weights is not None or guard.is_lazy(model)
        return Subject(type(model).__name__, [], copy.deepcopy(model) if will_change else model), None
    if hasattr(model, "graph_signature"):
        program = copy.deepcopy(model) if options.weights else model
        return _from_program(type(model).__name__, program, options), None
    if callable(model) and not isinstance(model, type):
        return Subject(getattr(model, "__name__", "function"), [], _Function(model)), None
    raise InputError(f"The model is a {type(model).__name__}.", "pass an instance of torch.nn.Module.")


def _from_spec(spec: str, options: Options, *, own_inputs: bool) -> tuple[Subject, Hooks | None]:
    path, name = specs.file_of(spec)
    if module := specs.module_of(spec):
        return _from_code(spec, script.import_module(module), module, name, options)
    if path is None:
        return hubs.load(
            spec, arg=options.arg, with_weights=options.weights is None, own_inputs=own_inputs
        ), None

    if (path / "config.json").is_file():
        raise InputError(f"{path} is a folder.", f"write a transformers model's folder as hf:{path}.")
    data_files.check_file(path)
    suffix = path.suffix.lower()
    if options.arg and suffix in (".onnx", ".pt2"):
        raise script.built_already(str(path))
    if suffix == ".onnx":
        return Subject(spec, [], onnx=path), None
    if suffix == ".pt2":
        look_alikes.refuse(path, unless=look_alikes.Format.PROGRAM)
        reading = data_files.reading(path, "a saved exported program", look_alikes.Format.PROGRAM)
        with reading, quiet(), path.open("rb") as file:
            program = torch.export.load(file)
        return _from_program(spec, program, options), None
    if suffix == ".py":
        return _from_code(spec, script.run_file(path), str(path), name, options)

    look_alikes.refuse(path)
    advice = "give a .py, .pt2 or .onnx file, package.module:Name, hf:ID, timm:NAME or torchvision:NAME."
    advice += " A converted file (.xml, .tflite, .pte, .param) goes with --against."
    if suffix in (".pt", ".pth", ".ckpt", ".tar", ".safetensors"):
        advice = f"write a model.py that builds the model, and add --weights {path}."
    raise InputError(f"{path} is no known kind of model.", advice)


def _from_code(
    spec: str, code: types.ModuleType, origin: str, name: str | None, options: Options
) -> tuple[Subject, Hooks]:
    subject = Subject(spec, [])

    def saved(factory: Any) -> dict[str, Any]:
        """Build a LightningModule as its own `load_from_checkpoint` would."""
        if options.weights is None or not hasattr(factory, "load_from_checkpoint"):
            return {}
        takes = inspect.signature(factory).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in takes.values())
        return checkpoints.hyper_parameters(
            options.weights,
            lambda key: (open_ended or key in takes) and key not in options.arg,
            subject.notices,
        )

    subject.module = script.build_model(code, origin, name, options.arg, saved)
    return subject, hooks.read(vars(code), origin)


def _from_program(name: str, program: Any, options: Options) -> Subject:
    notices: list[str] = []
    if options.weights is not None:
        filling.fill_tensors(program.state_dict, options.weights, notices)
    with quiet():
        module = flat = program.module(check_guards=False)
        # With its hierarchy back, a finding can name the module. Not every program allows that.
        try:
            module = torch.export.unflatten(program)
            forward = module.forward
            module.forward = functools.wraps(flat.forward)(lambda *args, **kwargs: forward(*args, **kwargs))
        except Exception as error:
            notices.append(f"Findings cannot name the program's modules: {first_line(error)}")
    for part in module.modules():
        part.training = False
    examples = [Sample(*program.example_inputs)] if program.example_inputs else []
    return Subject(name, examples, module, program, notices=notices)


def _finish_onnx(subject: Subject, path: Path, inputs: Any, options: Options, given: Hooks) -> Subject:
    from graphcheck.loading import onnx_inputs

    if options.weights is not None:
        raise InputError(f"--weights needs a torch model, and {path} is ONNX.", "leave --weights out.")
    model = onnx_inputs.read_model(path)
    subject.to_onnx_inputs = given.to_onnx_inputs
    subject.state = given.state
    subject.tokenizer_home = tokenizing.home_beside(path, options.onnx)
    if subject.tokenizer_home is None and options.onnx is not None and specs.on_hub(options.onnx):
        home = hub_files.tokenizer_home(options.onnx)
        subject.tokenizer_home, subject.arg = home.source, home.arg
    if inputs is None and options.inputs is None and not options.asks_for_prompts:
        onnx_inputs.adopt(subject, onnx_inputs.make_up(model, path))
        return subject
    declared = onnx_inputs.interface(model, path)
    subject.samples = [onnx_inputs.placeholder(model, path)]
    subject.processor = functools.partial(processors.of_onnx, length=onnx_inputs.fixed_length(declared))
    supply(subject, inputs, given, options, functools.partial(onnx_inputs.check_fit, declared, path))
    return subject


def _finish(subject: Subject, inputs: Any, options: Options, own: Hooks) -> Subject:
    _unwrap(subject)
    subject.export_options, subject.state = dict(own.export_options), own.state
    subject.to_onnx_inputs = own.to_onnx_inputs
    subject.arg = {**options.arg, **subject.arg}  # a hub's model has added its revision
    if subject.tokenizer_home is None:  # a transformers model knows where it was loaded from
        subject.tokenizer_home = getattr(subject.module, "name_or_path", None) or None
    supply(subject, inputs, own, options)
    if not subject.samples:
        if own.origin and inputs is None and options.inputs is None:
            raise InputError(f"{own.origin} defines no get_inputs().", "define it, or give --inputs FILE.")
        raise InputError(
            f"There are no inputs for {subject.name}.", "give some, for example with --inputs FILE."
        )
    if any(module.training for module in subject.module.modules()):
        subject.notices.append("The model was in training mode; it was checked in eval mode.")
    if guard.is_lazy(subject.module):
        sample = trees.copy_sample(subject.samples[0])
        with failures.blamed_on(subject.name), torch.no_grad():
            subject.module.eval()(*sample.args, **sample.kwargs)
    if options.weights is not None and subject.program is None:
        filling.fill(subject.module, options.weights, subject.notices)
    elif subject.unfilled:
        unfilled.settle(subject, subject.unfilled, options)
    return subject


def _unwrap(subject: Subject) -> None:
    """No exporter takes these wrappers, and they compute nothing."""
    inner = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}
    while (wrapper := type(subject.module).__name__) in inner:
        subject.module = getattr(subject.module, inner[wrapper])
        subject.notices.append(f"The model was taken out of its {wrapper}.")


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        self.training = False
