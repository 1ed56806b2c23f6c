import warnings

import onnx
import pytest
import torch

from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.repair import request, run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "fixed.onnx"


@pytest.fixture
def exported(tmp_path):
    """The legacy export with a dynamic batch, names and metadata, as somebody would ship it."""

    def exported(model, *inputs, names=("x",), results=("y",), **options):
        path, axes = tmp_path / "exported.onnx", {name: {0: "batch"} for name in (*names, *results)}
        ports = {"input_names": names, "output_names": results, "dynamic_axes": axes}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), inputs, path, dynamo=False, **ports, **options)
        graph = onnx.load(path)
        onnx.helper.set_model_props(graph, {"labels": "cat,dog"})
        return graph

    return exported


@pytest.fixture
def fix(workers, out):
    """`fix` on a worker that is already running."""

    def fix(model, samples=None, given=None, *, seconds=request.SECONDS, max_size=None, to=out, **options):
        options = Options(cache=False, onnx=given, **options)
        asked = request.FixRequest(to, seconds, max_size)
        return run.fix(models.from_objects(model, samples, options), options, asked, workers)

    return fix
