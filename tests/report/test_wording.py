"""What reports say needs no other page, and says nothing twice."""

import ast
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import graphcheck
from graphcheck.align.blame import Cause
from graphcheck.report import terminal, wording
from graphcheck.results import Comparison, Detail, Excuse, Figures, Finding, Repair
from graphcheck.tensors.metrics import nonfinite_detail
from graphcheck.verdict import excuses

SHAPES = Detail.contrasting("shape", [2], [3])
FLAT = Detail("error 9.0e-01, limit 5.0e-01: it is flat", without_figures="it is flat").about("y")


@pytest.mark.parametrize(
    ("kind", "error", "detail", "expected"),
    [
        pytest.param("value", 0.9, None, "9.0e-01, limit 5.0e-01: late", id="figures"),
        pytest.param("shape", math.inf, "no node", "shape: no node; late", id="kind"),
        pytest.param(
            "shape", math.inf, SHAPES, "shape [2], where the reference has [3]; late", id="kind-once"
        ),
        pytest.param("budget", 0.9, FLAT, "9.0e-01, limit 5.0e-01: y: it is flat; late", id="figures-once"),
    ],
)
def test_a_size_holds_after_a_further_remark_and_a_pickle(kind, error, detail, expected):
    finding = Finding(["fc"], None, None, [], kind, error, 0.5, detail=detail)
    finding = pickle.loads(pickle.dumps(Cause(finding).adding("late").finding))
    report = Comparison("mismatch", findings=[finding])
    assert wording.size(finding, report) == ("error", expected)
    assert type(report.to_dict()["findings"][0]["detail"]) is str


# The words of docs/method.md. "span" and "grid" are left out, as the page's markup has them.
METHOD_WORDS = re.compile(
    r"\b(aligned|(un)?tap(s|ped|ping)?|partners?|tape|drift|rung|shadow|adopted"
    r"|proof|proving|excused as|own error)\b",
    re.IGNORECASE,
)


def sentences_of(path):
    """Yield the text of each string in a source file that has a few words, and is no docstring."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and id(node) not in docstrings and node.value.count(" ") > 1:
            yield node.value


def test_no_message_needs_the_method_page():
    package = Path(graphcheck.__file__).parent
    sentences = [sentence for path in package.rglob("*.py") for sentence in sentences_of(path)]
    assert len(sentences) > 1000
    assert [sentence for sentence in sentences if METHOD_WORDS.search(sentence)] == []


@pytest.mark.parametrize(
    ("expected", "actual", "said"),
    [
        ([-math.inf, -math.inf, 1], [0, 0, 1], "2 of 3 values are finite where the reference is infinite"),
        ([0, 1], [math.nan, 1], "1 of 2 values is NaN where the reference is finite"),
        (
            [math.inf, 1],
            [1, math.inf],
            "1 of 2 values is infinite where the reference is finite, and "
            "1 of 2 values is finite where the reference is infinite",
        ),
        (
            [math.inf],
            [-math.inf],
            "its infinite or huge values have other places or signs than the reference's",
        ),
    ],
)
def test_only_the_nan_and_infinite_values_that_differ_are_counted(expected, actual, said):
    assert nonfinite_detail(np.float32(expected), np.float32(actual)) == said


def test_each_excuse_is_a_sentence_that_shows_its_bound():
    reasons = [value for name, value in vars(excuses).items() if name.isupper() and isinstance(value, str)]
    said = {reason: wording.excuse(Excuse(reason, 0.01, 0.02, "head")) for reason in reasons}
    assert said.pop(excuses.NEAR_TIE) == (
        "allowed because rounding flipped 1% of the choices in head between nearly equal values "
        "(at most 2% may pass)"
    )
    assert said.pop(excuses.METRIC).startswith("but your --metric bound decides")
    assert len(said) >= 7 and all("0.01" in text and "at most 0.02" in text for text in said.values())


def test_a_repair_says_what_its_figures_measure():
    before, after = (Figures(0.1, None, share, 1000, None) for share in (1.0, 0.6))
    text = terminal.as_text(Comparison("pass", "int8", repair=Repair("a.onnx", before=before, after=after)))
    assert "low precision  100.0% -> 60.0%  (the share of the multiply-adds; the others run in float)" in text


def test_a_finding_is_put_in_words():
    finding = Finding(["model.19"], None, None, [], "value", 0.9, 0.5)
    assert wording.what_is_wrong(finding) == "wrong values in model.19"
