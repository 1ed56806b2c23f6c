"""A finding's size says nothing twice."""

import math
import pickle

import pytest

from graphcheck.align.blame import Cause
from graphcheck.report import wording
from graphcheck.results import Comparison, Detail, Finding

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
