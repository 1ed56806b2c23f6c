"""The exporter that is built on TorchScript tracing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.onnx.export.adapting import adapted, refill
from graphcheck.candidates.onnx.export.export_options import Keywords
from graphcheck.candidates.onnx.export.exported import Exported
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading import trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject

_TRACED = torch.Tensor | bool | int | float  # the tracer makes an input of each Python number


@dataclasses.dataclass(frozen=True)
class _TracerCall:
    """How a sample is given to the tracer, and which inputs the tracer makes of it."""

    args: tuple[Any, ...]
    paths: list[str]  # of the sample's leaves that become inputs, in order
    # The numbers and tensors among `forward`'s defaults, by path. They become the inputs after those.
    defaults: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    unpack: Callable[[Sample], Sample] | None = None  # turns `args` into the model's own arguments


def run(
    subject: Subject, sample: Sample, keywords: Keywords, axes: dynamic.Axes | None, path: Path
) -> Exported:
    """Export one sample to `path`, with these dynamic axes unless the keywords have their own."""
    import onnx

    call = _flat_call(subject, sample) if _needs_flattening(subject, sample) else _plain_call(subject, sample)
    # Unused inputs vanish from the graph, so only names tell which ones are left.
    names = _input_names(call, list(keywords.get("input_names") or ()))
    leaf_paths = dict(zip(names, call.paths, strict=False))
    keywords = {**keywords, "input_names": names}
    if axes:
        keywords["dynamic_axes"] = {name: axes[leaf] for name, leaf in leaf_paths.items() if leaf in axes}
    with quiet(), adapted(subject.module, call.unpack, registered=False):
        torch.onnx.export(subject.module, call.args, str(path), kwargs={}, **keywords)

    model = onnx.load(path, load_external_data=False)
    present = [graph_input.name for graph_input in model.graph.input]
    defaults = {}
    for name, (_, value) in zip(names[len(call.paths) :], call.defaults, strict=False):
        if name in present:
            defaults[name] = value
    if defaults:
        _freeze(model, defaults)
        onnx.save(model, path)
    return Exported(
        path, "legacy", _input_paths(present, leaf_paths), captured=lambda: _trace(subject, sample)
    )


def _needs_flattening(subject: Subject, sample: Sample) -> bool:
    """Say whether the tracer must be given bare tensors.

    The exporter passes everything by position, defaults too, which many a `forward` cannot take.
    """
    if isinstance(subject.module, torch.jit.ScriptModule):
        return False
    kinds = {parameter.kind for parameter in trees.parameters(subject.module)}
    has_keywords_only = Parameter.KEYWORD_ONLY in kinds or Parameter.VAR_KEYWORD in kinds
    return bool(sample.kwargs) or has_keywords_only or not trees.is_plain(sample.args, registered=False)


def _plain_call(subject: Subject, sample: Sample) -> _TracerCall:
    """Return a call that passes the model's own arguments."""
    paths = [path for path, leaf in trees.named_inputs(subject, sample) if isinstance(leaf, _TRACED)]
    args = tuple(value for _, value in trees.arguments(subject.module, sample))
    return _TracerCall(args, paths, defaults=_traced_defaults(subject.module, len(args)))


def _flat_call(subject: Subject, sample: Sample) -> _TracerCall:
    """Return a call that passes only the sample's tensors, one after the other."""
    leaves = trees.named_inputs(subject, sample)
    paths = [path for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
    tensors = tuple(leaf for _, leaf in leaves if isinstance(leaf, torch.Tensor))

    def unpack(flat: Sample) -> Sample:
        by_path = dict(zip(paths, flat.args, strict=False))
        return trees.map_inputs(by_path.get, subject, sample)

    return _TracerCall(tensors, paths, unpack=unpack)


def _traced_defaults(module: Any, given: int) -> list[tuple[str, Any]]:
    """Return the path and value of each number or tensor in the defaults after the `given` arguments."""
    defaults = []
    for parameter in trees.parameters(module)[given:]:
        if parameter.default is not parameter.empty:
            leaves = trees.leaves(parameter.default, parameter.name)
            defaults += [(path, leaf) for path, leaf in leaves if isinstance(leaf, _TRACED)]
    return defaults


def _input_names(call: _TracerCall, given: list[str]) -> list[str]:
    """Return a name for each of the tracer's inputs: the user's as far as they go, and then the paths."""
    paths = call.paths + [path for path, _ in call.defaults]
    return given + paths[len(given) :]


def _input_paths(present: list[str], leaf_paths: dict[str, str]) -> dict[str, str]:
    """Return the path in the sample for each input of the graph that has one."""
    input_paths = {}
    for name in present:
        # An input that is also an output gets a suffix.
        given_name = name if name in leaf_paths else name.rpartition(".")[0]
        if leaf_paths.get(given_name):
            input_paths[name] = leaf_paths[given_name]
    return input_paths


def _freeze(model: Any, defaults: dict[str, Any]) -> None:
    """Turn the inputs that stand for `forward`'s defaults into constants."""
    import onnx

    for graph_input in list(model.graph.input):
        if graph_input.name in defaults:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(graph_input.type.tensor_type.elem_type)
            value = np.asarray(defaults[graph_input.name], dtype)
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, graph_input.name))
            model.graph.input.remove(graph_input)


class _Flat(torch.nn.Module):
    """A model that takes and returns bare tensors, as `torch.jit.trace` needs."""

    def __init__(self, model: torch.nn.Module, sample: Sample) -> None:
        super().__init__()
        self.model = model
        self.sample = sample

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sample = refill(self.sample, values)
        return tuple(trees.tensors(self.model(*sample.args, **sample.kwargs)))


def _trace(subject: Subject, sample: Sample) -> Callable[..., Any]:
    """Trace the model as the exporter did, and return the trace as a function of the model's arguments."""
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    example = trees.copy_sample(subject.samples[0])
    traced = set_onnx_exporting_flag(torch.jit.trace)(
        _Flat(subject.module, sample), tuple(trees.tensors(example)), check_trace=False, strict=False
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        in_traced_order = {name: kwargs[name] for name in sample.kwargs}
        with torch.jit.optimized_execution(False):
            return traced(*trees.tensors(Sample(args, in_traced_order)))

    return call
