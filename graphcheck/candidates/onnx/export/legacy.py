"""The exporter that is built on TorchScript tracing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.onnx.export.adapting import adapted, refill
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading import trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject

_TRACED = torch.Tensor | bool | int | float  # the tracer makes an input of each Python number


def run(
    subject: Subject, sample: Sample, keywords: dict[str, Any], axes: dynamic.Axes | None, path: Path
) -> tuple[dict[str, str], Callable[[], Callable[..., Any]]]:
    """Export; return the path of each ONNX input, and a maker of the traced module's callable."""
    import onnx

    module = subject.module
    named = trees.named_inputs(subject, sample)
    if _needs_flattening(subject, sample):
        named = [(name, leaf) for name, leaf in named if isinstance(leaf, torch.Tensor)]
        args, unpack = tuple(leaf for _, leaf in named), _unpacker(subject, sample)
    else:
        args, unpack = tuple(value for _, value in trees.arguments(module, sample)), None
        named = [(name, leaf) for name, leaf in named if isinstance(leaf, _TRACED)]
    defaults = [] if unpack else _numeric_defaults(module, len(args))
    # Unused inputs vanish from the graph, so only names tell which ones are left.
    given = list(keywords.get("input_names") or ())
    names = given + [name for name, _ in named + defaults][len(given) :]
    paths = {name: pair[0] for name, pair in zip(names, named, strict=False)}
    keywords = {**keywords, "input_names": names}
    if axes:
        keywords["dynamic_axes"] = {name: axes[source] for name, source in paths.items() if source in axes}
    with quiet(), adapted(module, unpack, registered=False):
        torch.onnx.export(module, args, str(path), kwargs={}, **keywords)
    model = onnx.load(path, load_external_data=False)
    present = [value.name for value in model.graph.input]
    if left := {n: v for n, (_, v) in zip(names[len(named) :], defaults, strict=False) if n in present}:
        _freeze(model, left)
        onnx.save(model, path)
    # An input that is also an output gets a suffix.
    sources = {name: paths.get(name, paths.get(name.rpartition(".")[0])) for name in present}
    return {name: source for name, source in sources.items() if source}, lambda: _trace(subject, sample)


def _needs_flattening(subject: Subject, sample: Sample) -> bool:
    """The exporter passes everything by position, defaults too, which many a `forward` cannot take."""
    if isinstance(subject.module, torch.jit.ScriptModule):
        return False
    variadic = any(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in trees.parameters(subject.module))
    return bool(sample.kwargs) or variadic or not trees.is_plain(sample.args, registered=False)


def _unpacker(subject: Subject, sample: Sample) -> Callable[[Sample], Sample]:
    def unpack(given: Sample) -> Sample:
        paths = [path for path, leaf in trees.named_inputs(subject, sample) if isinstance(leaf, torch.Tensor)]
        values = dict(zip(paths, given.args, strict=False))
        return trees.map_inputs(values.get, subject, sample)

    return unpack


def _numeric_defaults(module: Any, given: int) -> list[tuple[str, Any]]:
    omitted = [p for p in trees.parameters(module)[given:] if p.default is not p.empty]
    return [pair for p in omitted for pair in trees.leaves(p.default, p.name) if isinstance(pair[1], _TRACED)]


def _freeze(model: Any, values: dict[str, Any]) -> None:
    """Give the inputs that stand for `forward`'s defaults their values."""
    import onnx

    for value in [value for value in model.graph.input if value.name in values]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(values[value.name], dtype), value.name)
        )
        model.graph.input.remove(value)


class _Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, sample: Sample) -> None:
        super().__init__()
        self.model, self.sample = model, sample

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sample = refill(self.sample, values)
        return tuple(trees.tensors(self.model(*sample.args, **sample.kwargs)))


def _trace(subject: Subject, sample: Sample) -> Callable[..., Any]:
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    example = trees.copy_sample(subject.samples[0])
    traced = set_onnx_exporting_flag(torch.jit.trace)(
        _Flat(subject.module, sample), tuple(trees.tensors(example)), check_trace=False, strict=False
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return traced(*trees.tensors(Sample(args, {name: kwargs[name] for name in sample.kwargs})))

    return call
