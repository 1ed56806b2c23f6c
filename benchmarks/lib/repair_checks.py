"""Confirms a repaired file with plain onnxruntime and eager torch, and nothing of graphcheck."""

import runpy

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

_VARIANTS = 4  # of each sample


def interface(path):
    """Return all that a file declares to its users."""
    model = onnx.load(path, load_external_data=False)
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [port for port in (*model.graph.input, *model.graph.output) if port.name not in weights]
    notes = {entry.key: entry.value for entry in model.metadata_props}
    return (
        [onnx.helper.printable_value_info(port) for port in ports],
        notes,
        model.doc_string,
        model.producer_name,
    )


def disagreement(case, path, given=None):
    """Return how a file differs from a model file's model, on its samples and on others like them."""
    if given and interface(given) != interface(path):
        return f"it declares {interface(path)}, and the given file {interface(given)}"
    names = runpy.run_path(str(case))
    samples = names["get_inputs"]()
    return difference(names["get_model"](), [samples] if isinstance(samples, tuple) else samples, path)


def difference(model, samples, path):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ports, generator = [port.name for port in session.get_inputs()], torch.Generator().manual_seed(7)
    others = [tuple(_like(x, generator) for x in sample) for sample in samples for _ in range(_VARIANTS)]
    for index, sample in enumerate([*samples, *others]):
        with torch.no_grad():
            expected = [x.numpy() for x in tree_leaves(model(*(x.clone() for x in sample)))]
        actual = session.run(None, {name: x.numpy() for name, x in zip(ports, sample, strict=True)})
        if len(expected) != len(actual) or not all(map(_agree, expected, actual)):
            return f"it differs on input {index} of {len(samples)} samples and {len(others)} others"
    return None


def _like(tensor, generator):
    """The same elements in other places; floats are scaled too."""
    shuffled = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].reshape(tensor.shape)
    return (
        shuffled * (0.7 + 0.6 * torch.rand((), generator=generator))
        if tensor.is_floating_point()
        else shuffled
    )


def _agree(expected, actual):
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind == "f":
        return np.allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    return np.array_equal(actual, expected)
