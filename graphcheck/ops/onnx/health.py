"""Tells a provider's answer about a case from the provider's own failure."""

from __future__ import annotations

import re

import numpy as np
import onnx

from graphcheck import disk
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.runtime.client import Workers
from graphcheck.runtime.providers import Provider

# How onnxruntime's executor passes on the error of a kernel. A full disk, say, is not worded so.
_FROM_KERNEL = re.compile(r"Non-zero status code returned while running \S+ node")
_CONTROL = """
<ir_version: 8, opset_import: ["" : 17]>
control (float[1, 4] x) => (float[1, 4] y) { y = Add(x, x) }
"""


class LoadRefusal(ProviderError):
    """A healthy provider would not load the graph."""


class Rejection(ProviderError):
    """A healthy provider loaded the graph, and one of its kernels would not take the inputs."""


def of_loading(error: ProviderError, workers: Workers, provider: Provider) -> ProviderError:
    """Return what an error of loading a graph means."""
    if isinstance(error, ProviderCrash):
        return error
    return _breakdown(error, workers, provider) or LoadRefusal(error.cause)


def of_running(error: ProviderError, workers: Workers, provider: Provider) -> ProviderError:
    """Return what an error of running a graph means."""
    if isinstance(error, ProviderCrash):
        return error
    meaning = Rejection(error.cause) if _FROM_KERNEL.search(error.cause) else error
    return _breakdown(error, workers, provider) or meaning


def _breakdown(error: ProviderError, workers: Workers, provider: Provider) -> ProviderCrash | None:
    """A provider that can no longer add would refuse every later case too, so it gets a fresh process."""
    if (symptom := _symptom(workers, provider)) is None:
        return None
    workers.close()
    return ProviderCrash(f"{error.cause} After that, a single Add failed too: {symptom}")


def _symptom(workers: Workers, provider: Provider) -> str | None:
    """Only whether it runs counts: the limits of a provider's values are not this module's business."""
    with disk.scratch_folder() as folder:
        onnx.save(onnx.parser.parse_model(_CONTROL), path := folder / "control.onnx")
        try:
            with workers.get(provider).open(path, threads=1, require_nodes=False) as session:
                session.run({"x": np.ones((1, 4), np.float32)}, folder)
        except ProviderError as error:
            return error.cause
    return None
