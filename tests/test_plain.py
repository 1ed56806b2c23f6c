"""The oracle that may skip a test sees faults that no upstream fix can remove, and only faults."""

import ast
from pathlib import Path

import plain
import pytest
import torch

TESTS = Path(__file__).parent
X = torch.tensor([[0.5, -1.0, 2.0], [1.5, 0.25, -3.0]])
MASK = torch.tensor([0, 0, -1e9])


def fault(right, exported, samples=(X,)):
    graph = plain.export(plain.Function(exported), (X,), dynamo=False)
    return plain.fault(plain.Function(right), [(x,) for x in samples], plain.open_session(graph))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param(torch.tanh, lambda x: x.tanh() * 1.001, id="slightly-off"),
        pytest.param(lambda x: x * 1e-9, lambda x: x * 2e-9, id="tiny-values"),
        pytest.param(lambda x: x + MASK, lambda x: x * 1.01 + MASK, id="beside-a-mask"),
        pytest.param(torch.sqrt, lambda x: x.abs().sqrt(), id="nan"),
        pytest.param(lambda x: x.argmax(1), lambda x: x.argmin(1), id="integers"),
        pytest.param(torch.neg, lambda x: -x[None], id="shape"),
        pytest.param(torch.neg, lambda x: -x.double(), id="dtype"),
        pytest.param(lambda x: (-x, x + 1), lambda x: (x + 1, -x), id="order"),
        pytest.param(lambda x: (-x, x + 1), torch.neg, id="left-out"),
        pytest.param(lambda x: x + torch.rand_like(x), lambda x: x + 0.5, id="not-random"),
    ],
)
def test_a_wrong_graph_has_a_fault_and_its_twin_has_none(right, wrong):
    assert fault(right, wrong) is not None
    assert fault(right, right) is None


def test_a_refused_sample_is_a_fault():
    assert fault(torch.neg, torch.neg, [X, X[:1]]).startswith("sample 1 raises")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cases/traced_batch_len", "output 0 differs on sample 1"),
        ("situations/input_names_swapped", "output 0 differs on sample 0"),
    ],
)
def test_a_model_file_is_exported_with_its_options_and_fed_by_name(name, expected):
    assert plain.fault_of(TESTS / f"{name}.py") == expected


@pytest.mark.parametrize("name", ["plain", "oracle", "random_models", "repair_checks", "repair_oracle"])
def test_an_oracle_imports_nothing_of_graphcheck(name):
    nodes = list(ast.walk(ast.parse((TESTS.parent / "benchmarks" / "lib" / f"{name}.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "graphcheck" not in {module.partition(".")[0] for module in modules}
