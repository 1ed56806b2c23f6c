"""Fixtures that the tests of several rooms use. The folders of tests/ mirror those of graphcheck/."""

import gc
import itertools
import os
import warnings

import onnx
import pytest
import torch

from graphcheck import pipeline
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.reference.model import Reference
from graphcheck.runtime.client import Workers

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_export_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def workers():
    with Workers() as pool:
        yield pool


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def save(model, **options):
        onnx.save(model, path := tmp_path / f"model{next(numbers)}.onnx", **options)
        return path

    return save


@pytest.fixture
def exported(tmp_path):
    """The legacy export, which is quick, as a ModelProto whose nodes are named after their modules."""

    def exported(model, *inputs, **options):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), inputs, tmp_path / "exported.onnx", dynamo=False, **options)
        return onnx.load(tmp_path / "exported.onnx")

    return exported


@pytest.fixture
def check(workers, save):
    """`compare` on a worker that is already running. A ModelProto is checked in place of an export."""

    def check(model, inputs, graph=None, *, depth="stages", export_options=None, **options):
        if graph is not None:
            options["onnx"] = save(graph) if isinstance(graph, onnx.ModelProto) else graph
        options = Options(cache=False, **options)
        subject = models.from_objects(model, inputs, options)
        subject.export_options.update(export_options or {})
        return pipeline.compare(subject, options, workers=workers, depth=depth)

    return check


@pytest.fixture
def record(tmp_path):
    """A model's run on one sample, with its tape. Nothing is exported, and no provider starts."""

    def record(model, inputs):
        return Reference(models.from_objects(model, inputs, Options()), 0, tmp_path).cases[0]

    return record


def pytest_collection_modifyitems(items):
    """The longest files go first, or one worker would run them alone at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_runs.py", "test_manual.py"))


def pytest_collection_finish():
    """What has been imported by now lives to the end, so no collection of garbage need visit it again."""
    gc.freeze()
