"""A graph that is loaded ahead is used only as it was asked for."""

import numpy as np
import pytest
from runtime.graphs import node, save

from graphcheck.errors import ProviderError
from graphcheck.runtime import head_start
from graphcheck.runtime.head_start import Loading
from graphcheck.runtime.providers import resolve


@pytest.fixture
def cpu(workers):
    return workers.get(resolve("cpu"))


X = np.ones(3, np.float32)


def test_the_session_is_handed_over_once(cpu, tmp_path):
    loading = Loading(save(tmp_path, [node("Neg", "x", "y")], {"x": X}), "all", None)
    head_start.begin(cpu, loading)
    assert head_start.claim(cpu, loading).run({"x": X}, tmp_path)["y"].read().tolist() == [-1, -1, -1]
    assert head_start.claim(cpu, loading) is None


def test_another_level_does_not_get_it(cpu, tmp_path):
    loading = Loading(save(tmp_path, [node("Neg", "x", "y")], {"x": X}), "all", None)
    head_start.begin(cpu, loading)
    assert head_start.claim(cpu, loading._replace(opt_level="none")) is None


def test_a_refusal_is_raised_when_the_graph_is_needed(cpu, tmp_path):
    loading = Loading(save(tmp_path, [node("Unheard", "x", "y")], {"x": X}), "all", None)
    head_start.begin(cpu, loading)
    with pytest.raises(ProviderError, match="Unheard"):
        head_start.claim(cpu, loading)
