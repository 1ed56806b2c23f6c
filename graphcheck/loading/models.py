"""Every form of MODEL, loaded into a `Subject`."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from graphcheck import progress
from graphcheck.errors import InputError, first_line
from graphcheck.loading import data_files, failures, guard, hooks, hubs, samples, script, specs, stream, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options


def load(spec: str, options: Options) -> Subject:
    """Load a MODEL as the command line spells it."""
    progress.step(f"loading {spec}")
    return _load(spec, None, options)


def from_objects(model: Any, inputs: Any, options: Options) -> Subject:
    """Wrap the model and inputs of the Python API, and leave both as they are.

    The model is a module, an exported program, a function, or a MODEL as the command line spells it.
    """
    if isinstance(model, str | os.PathLike):
        return _load(os.fspath(model), inputs, options)
    if not isinstance(model, torch.nn.Module) and hasattr(model, "graph_signature"):
        subject = _from_program(
            type(model).__name__, copy.deepcopy(model) if options.weights else model, options
        )
    elif isinstance(model, torch.nn.Module):
        own = copy.deepcopy(model) if options.weights is not None or _is_lazy(model) else model
        subject = Subject(type(model).__name__, [], own)
    elif callable(model) and not isinstance(model, type):
        subject = Subject(getattr(model, "__name__", "function"), [], _Function(model))
    else:
        raise InputError(f"The model is a {type(model).__name__}.", "pass an instance of torch.nn.Module.")
    with guard.seeded(options.seed):
        return _finish(subject, inputs, options)


def _load(spec: str, inputs: Any, options: Options) -> Subject:
    path, name = specs.file_of(spec)
    with guard.seeded(options.seed):
        if path is None:
            own_inputs = inputs is None and options.inputs is None
            subject = hubs.load(spec, pretrained=options.weights is None, own_inputs=own_inputs)
            return _finish(subject, inputs, options)
        data_files.check_file(path)
        suffix = path.suffix.lower()
        if suffix == ".onnx":
            return _from_onnx(spec, path, inputs, options)
        if suffix == ".pt2":
            with data_files.reading(path, "a saved exported program"), quiet(), path.open("rb") as file:
                program = torch.export.load(file)
            return _finish(_from_program(spec, program, options), inputs, options)
        if suffix == ".py":
            return _finish(_from_script(spec, path, name, inputs, options), inputs, options)
    advice = "give a .py, .pt2 or .onnx file, or hf:ID, timm:NAME or torchvision:NAME."
    if suffix in (".pt", ".pth", ".safetensors"):
        advice = f"write a model.py that builds the model, and add --weights {path}."
    raise InputError(f"{path} is no known kind of model.", advice)


def _from_script(spec: str, path: Path, name: str | None, inputs: Any, options: Options) -> Subject:
    file = script.run_file(path)
    subject = Subject(spec, [], script.build_model(file, path, name))
    own = hooks.read(vars(file), str(path))
    subject.export_options, subject.state = own.export_options, own.state
    subject.to_onnx_inputs = own.to_onnx_inputs
    # Beside other inputs, the file's own only show how they nest, so it need not have any.
    replaced = inputs is not None or options.inputs is not None
    try:
        origin = f"get_inputs() of {path}"
        found = script.call_get_inputs(file, path)
        if isinstance(found, Iterator):
            _stream(subject, lambda: script.call_get_inputs(file, path), origin, options)
            subject.more = None if replaced else subject.more
        else:
            subject.samples = samples.as_samples(found, subject.module, origin)
    except InputError as error:
        if not replaced:
            raise
        if "get_inputs" in vars(file):
            subject.notices.append(f"The given inputs were not fitted to the file's own: {error.cause}")
    return subject


def _from_program(name: str, program: Any, options: Options) -> Subject:
    if options.weights is not None:
        with torch.no_grad():
            for key, value in data_files.read_weights(options.weights, program.state_dict).items():
                program.state_dict[key].copy_(value)
    notices = []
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


def _from_onnx(spec: str, path: Path, inputs: Any, options: Options) -> Subject:
    from graphcheck.loading import onnx_inputs

    if options.weights is not None:
        raise InputError(f"--weights needs a torch model, and {path} is ONNX.", "leave --weights out.")
    model = onnx_inputs.read_model(path)
    subject = Subject(spec, [onnx_inputs.placeholder(model, path)], onnx=path)
    if inputs is None and options.inputs is None:
        subject.samples = [onnx_inputs.make_up(model, path)]
        made = failures.describe(subject, subject.samples[0])
        subject.notices.append(f"The inputs were made up ({made}); give real ones with --inputs.")
        return subject
    origin = "inputs" if options.inputs is None else str(options.inputs)
    found = inputs if options.inputs is None else data_files.read_inputs(options.inputs)
    subject.samples = samples.fit_all(subject, found, origin)
    for sample in subject.samples:
        onnx_inputs.check_fit(model, path, sample, origin)
    return subject


def _finish(subject: Subject, inputs: Any, options: Options) -> Subject:
    _unwrap(subject)
    if isinstance(inputs, Iterator):
        once = iter([inputs])
        _stream(subject, lambda: next(once, ()), "inputs", options)
    elif inputs is not None:
        subject.samples = samples.as_samples(inputs, subject.module, "inputs")
    if options.inputs is not None:
        subject.samples = samples.fit_all(
            subject, data_files.read_inputs(options.inputs), str(options.inputs)
        )
    if not subject.samples:
        raise InputError(
            f"There are no inputs for {subject.name}.", "give some, for example with --inputs FILE."
        )
    subject.samples = subject.samples[: options.samples]
    if any(module.training for module in subject.module.modules()):
        subject.notices.append("The model was in training mode; it was checked in eval mode.")
    if _is_lazy(subject.module):
        sample = trees.copy_sample(subject.samples[0])
        with failures.blamed_on(subject.name), torch.no_grad():
            subject.module.eval()(*sample.args, **sample.kwargs)
    if options.weights is not None and subject.program is None:
        state = data_files.read_weights(options.weights, subject.module.state_dict(keep_vars=True))
        with failures.blamed_on(f"Loading {options.weights}", "give this model's checkpoint."):
            subject.module.load_state_dict(state, strict=False)
    return subject


def _stream(subject: Subject, make: Callable[[], Any], origin: str, options: Options) -> None:
    def start() -> Iterator[Sample]:
        return (samples.as_samples(item, subject.module, origin)[0] for item in make())

    exporting = options.onnx is None and options.dump is None
    stream.attach(subject, stream.Source(origin, start), options.samples, exporting=exporting)


def _unwrap(subject: Subject) -> None:
    """No exporter takes these wrappers, and they compute nothing."""
    inner = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}
    while (wrapper := type(subject.module).__name__) in inner:
        subject.module = getattr(subject.module, inner[wrapper])
        subject.notices.append(f"The model was taken out of its {wrapper}.")


def _is_lazy(module: torch.nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        self.training = False
