"""Dynamic axes: read from either exporter's options, or derived from the samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.errors import InputError, first_line
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject

Axes = dict[str, dict[int, str]]  # input path -> axis -> its name
Dims = dict[tuple[str, int], Any]  # an input's path and an axis -> its entry in `dynamic_shapes`


def of_model(subject: Subject) -> Axes:
    """Return the axes that `EXPORT_OPTIONS` calls dynamic, or else those in which the samples differ."""
    options = subject.export_options
    try:
        if options.get("dynamic_shapes"):
            return from_dynamic_shapes(options["dynamic_shapes"], subject)
        if options.get("dynamic_axes"):
            inputs = trees.named_inputs(subject, subject.samples[0])
            return from_dynamic_axes(
                options, [path for path, leaf in inputs if isinstance(leaf, torch.Tensor)]
            )
    except (TypeError, ValueError, AttributeError) as error:
        raise unfit(subject, error) from error
    return from_samples(subject)


def declared_dims(subject: Subject) -> Dims:
    """Return the entries of the model's own `dynamic_shapes`."""
    shapes = subject.export_options.get("dynamic_shapes")
    return Ranges.of(shapes, subject).dims if shapes else {}


def first_with_long_axes(subject: Subject, axes: Axes) -> int | None:
    """Return the position of the first sample whose dynamic axes are all longer than 1."""
    for position, sample in enumerate(subject.known_samples):
        if not _has_short_axis(subject, sample, axes):
            return position
    return None


def _has_short_axis(subject: Subject, sample: Sample, axes: Axes) -> bool:
    for path, leaf in trees.named_inputs(subject, sample):
        for axis in axes.get(path, ()):
            if axis < leaf.ndim and leaf.shape[axis] <= 1:
                return True
    return False


def from_samples(subject: Subject) -> Axes:
    """Return the axes whose size differs between samples; those that vary together share a name."""
    samples = [dict(trees.named_inputs(subject, sample)) for sample in subject.known_samples]
    names: dict[tuple[int, ...], str] = {}
    found: Axes = {}
    for path, first in samples[0].items():
        leaves = [sample.get(path) for sample in samples]
        if not isinstance(first, torch.Tensor):
            continue
        shapes = [leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim == first.ndim]
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                found.setdefault(path, {})[axis] = names.setdefault(sizes, f"dim{len(names)}")
    return found


def from_dynamic_axes(options: Mapping[str, Any], paths: list[str]) -> Axes:
    """Translate the legacy exporter's `dynamic_axes`, which goes by ONNX input name."""
    given = {k: v for k, v in options["dynamic_axes"].items() if k not in (options.get("output_names") or ())}
    by_name = dict(zip(options.get("input_names") or (), paths, strict=False))
    if not by_name and not given.keys() & set(paths):
        by_name = dict(zip(given, paths, strict=False))
    return {
        by_name.get(name, name): dict(axes) if isinstance(axes, Mapping) else {a: f"{name}_{a}" for a in axes}
        for name, axes in given.items()
        if axes and by_name.get(name, name) in paths
    }


def from_dynamic_shapes(shapes: Any, subject: Subject) -> Axes:
    """Translate `dynamic_shapes` into named axes."""
    found: Axes = {}
    for (path, axis), dim in _dims(shapes, subject).items():
        found.setdefault(path, {})[axis] = _name(dim, path, axis)
    return found


@dataclass(frozen=True)
class Ranges:
    """The sizes that `dynamic_shapes` allows: each within its `Dim`, and derived ones in step with theirs."""

    dims: Dims

    @classmethod
    def of(cls, shapes: Any, subject: Subject) -> Ranges:
        try:
            return cls(_dims(shapes, subject))
        except (TypeError, ValueError, AttributeError) as error:
            raise unfit(subject, error) from error

    def allow(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Say whether the inputs may have these shapes."""
        roots: dict[str, float] = {}
        for (path, axis), dim in self.dims.items():
            if path not in shapes:
                continue
            size: float = shapes[path][axis]
            if hasattr(dim, "root"):  # such as 2 * d + 1
                size, dim = (size - dim.fn(0)) / (dim.fn(1) - dim.fn(0)), dim.root
            lowest, highest = getattr(dim, "min", None), getattr(dim, "max", None)
            if size % 1 or (lowest is not None and size < lowest) or (highest is not None and size > highest):
                return False
            if roots.setdefault(_name(dim, path, axis), size) != size:
                return False
        return True


def unfit(subject: Subject, error: Exception) -> InputError:
    """Return the error for dynamic axes that do not mirror the arguments."""
    return InputError(
        f"The dynamic axes in EXPORT_OPTIONS of {subject.name} do not fit: {first_line(error)}",
        "write them as torch.onnx.export takes them.",
    )


def _dims(shapes: Any, subject: Subject) -> Dims:
    """Return the dynamic entries of `dynamic_shapes`, which mirrors the structure of the arguments."""
    sample = subject.samples[0]
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(subject.module, sample.args, sample.kwargs)
    grouped: dict[str, Any] = {}
    for name, value in trees.arguments(subject.module, sample):
        rest, starred, _ = name.partition(".")
        grouped[rest] = [*grouped.get(rest, ()), value] if starred else value
    found: Dims = {}
    _collect(shapes, grouped, "", found)
    return found


def _collect(spec: Any, value: Any, path: str, found: Dims) -> None:
    if spec is None:
        return
    if isinstance(value, torch.Tensor):
        dims = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        found.update({(path, axis): dim for axis, dim in dims if _is_dynamic(dim)})
    elif node := trees.split(value):
        by_key = {str(k): v for k, v in spec.items()} if isinstance(spec, Mapping) else None
        specs = spec if by_key is None else [by_key.get(key) for key, _ in node[0]]
        for (key, child), child_spec in zip(node[0], specs, strict=False):
            _collect(child_spec, child, ".".join(filter(None, (path, key))), found)


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC)


def _name(dim: Any, path: str, axis: int) -> str:
    return dim if isinstance(dim, str) else getattr(dim, "__name__", f"{path}_{axis}")
