import pytest

from graphcheck.results import Finding, Gap
from graphcheck.verdict import Evidence, State, verdict

MATCHED = (State.MATCHED,)


def finding(severity):
    return Finding(["fc"], None, None, [], "value", 1.0, 0.1, severity=severity)


@pytest.mark.parametrize(
    ("evidence", "plain", "strict"),
    [
        pytest.param(Evidence(MATCHED), "pass", "pass", id="matched"),
        pytest.param(Evidence((State.IN_DISTRIBUTION,)), "pass", "pass", id="random"),
        pytest.param(Evidence((State.MATCHED, State.WAIVED)), "pass", "pass", id="waived"),
        pytest.param(Evidence((State.MATCHED, State.LEFT_OUT)), "pass", "mismatch", id="left-out"),
        pytest.param(Evidence(MATCHED, gaps=(Gap("a", "b"),)), "pass", "mismatch", id="gap"),
        pytest.param(Evidence(MATCHED, (finding("warning"),)), "pass", "mismatch", id="warning"),
        pytest.param(Evidence(MATCHED, (finding("error"),)), "mismatch", "mismatch", id="finding"),
        pytest.param(Evidence((State.MATCHED, State.WRONG)), "mismatch", "mismatch", id="wrong-no-finding"),
        pytest.param(Evidence((State.MATCHED, State.UNPROVED)), "error", "error", id="unproved"),
        pytest.param(Evidence((State.WRONG, State.UNPROVED)), "mismatch", "mismatch", id="wrong-first"),
        pytest.param(Evidence(()), "error", "error", id="nothing-checked"),
    ],
)
def test_one_sample_decides_whatever_the_others_show(evidence, plain, strict):
    for samples in ([evidence], [Evidence(MATCHED), evidence], [evidence, Evidence(MATCHED)]):
        assert (verdict(samples), verdict(iter(samples), strict=True)) == (plain, strict)


def test_no_evidence_is_no_pass():
    assert verdict([]) == "error"


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        pytest.param([Evidence((State.BLANK, State.LEFT_OUT))], "error", id="blank-or-left-out"),
        pytest.param([Evidence((State.BLANK,)), Evidence(MATCHED)], "pass", id="one-sample-tells"),
        pytest.param([Evidence((State.BLANK, State.EXCUSED))], "pass", id="excused"),
        pytest.param(
            [Evidence((State.BLANK,)), Evidence(MATCHED, secondary=True)], "error", id="only-a-probe"
        ),
        pytest.param(
            [Evidence((State.BLANK,)), Evidence((State.WRONG,), secondary=True)], "mismatch", id="wrong"
        ),
    ],
)
def test_a_pass_needs_an_output_that_was_really_compared(evidence, expected):
    assert verdict(evidence) == expected
