"""Pure logic: these tests export nothing and start no provider."""

import pytest
import torch

from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.reference.model import Reference


@pytest.fixture
def record(tmp_path):
    torch.manual_seed(0)

    def record(model, inputs):
        return Reference(models.from_objects(model, inputs, Options()), 0, tmp_path).cases[0]

    return record
