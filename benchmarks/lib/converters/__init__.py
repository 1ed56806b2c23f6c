"""Each runtime as its users script it. Nothing here imports graphcheck, so these serve as its oracle.

A module for each runtime has:

    BUGS                                  the names of its bugs in tests/backends/cases
    convert(model, inputs, folder)        a file at the converter's defaults
    quantize(model, samples, folder)      an int8 file from its own quantizer, calibrated on the samples
    strip(path)                           takes the names of modules and ops out of a file
    run(path, inputs)                     the outputs as a list of arrays, at the runtime's defaults

A model takes its inputs by position, and returns a tensor or a tuple of them; `flat` makes one so.
"""

import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

RUNTIMES = ("openvino", "litert", "executorch", "ncnn")


def tools_of(runtime):
    return importlib.import_module(f"converters.for_{runtime}")


def loaded(path):
    """Return the model of a model file, and its first sample as a tuple or a dict."""
    folder = str(Path(path).parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(str(path), run_name=Path(path).stem)
        torch.manual_seed(0)
        model = names["get_model"]().eval()
        sample = names["get_inputs"]()
    finally:
        sys.path.remove(folder)
    if isinstance(sample, list):
        sample = sample[0]
    return model, (sample,) if isinstance(sample, torch.Tensor) else sample


class _Flat(torch.nn.Module):
    def __init__(self, model, keywords):
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, *inputs):
        output = (
            self.model(**dict(zip(self.keywords, inputs, strict=True)))
            if self.keywords
            else self.model(*inputs)
        )
        tensors = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def flat(model, sample):
    """Return a model that takes a sample's tensors by position, and those."""
    keywords = list(sample) if isinstance(sample, dict) else []
    return _Flat(model, keywords).eval(), tuple(sample.values() if keywords else sample)


def eager(model, inputs):
    """Return a flat model's outputs as a list of arrays."""
    with torch.no_grad():
        output = model(*inputs)
    return [tensor.numpy() for tensor in (output if isinstance(output, tuple) else [output])]


def distance(expected, actual):
    """Return the worst relative error among two lists of outputs; infinity for another size or a new NaN."""
    errors = []
    for ours, theirs in zip(expected, actual, strict=True):
        if ours.size != theirs.size:
            return np.inf
        ours, theirs = (array.astype(np.float64).ravel() for array in (ours, theirs))
        errors.append(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
    return float(np.nan_to_num(errors, nan=np.inf).max())
