"""How cases add up, and how each report words the sum."""

from xml.etree import ElementTree

import pytest
from ops.checking import row_of

from graphcheck.ops import known, report
from graphcheck.ops.rows import OpsRun
from graphcheck.report.console import make_console


def shown(run):
    console = make_console()
    with console.capture() as captured:
        report.show(run, console)
    return captured.get()


def junit_of(run):
    return ElementTree.fromstring(report.to_junit(run).encode())[0]


@pytest.mark.parametrize(
    ("row", "status", "standing", "verdict"),
    [
        (row_of("pass", "export_failed"), "pass", "pass", "pass"),
        (row_of("pass", "pass", "rejected"), "pass", "pass", "pass"),
        (row_of("pass", *["invalid"] * 9), "pass", "pass", "pass"),
        (row_of("pass", "pass", *["fell_back"] * 3), "pass", "partial", "pass"),
        (row_of("pass", *["export_failed"] * 4), "pass", "partial", "pass"),
        (row_of("pass", "folded", "shape_only", "reference_failed"), "pass", "partial", "pass"),
        (row_of("pass", *["export_failed", "refused", "rejected"] * 2), "unsupported", "unsupported", "pass"),
        (row_of("shape_only"), "unsupported", "unsupported", "error"),
        (row_of("rejected"), "unsupported", "unsupported", "error"),
        (row_of("pass", "rejected", "runtime_failed"), "error", "error", "error"),
        (row_of("mismatch", *["runtime_failed"] * 9), "mismatch", "mismatch", "mismatch"),
        (row_of("mismatch", known=0), "known", "known", "pass"),
        (row_of("ignored", known=0), "known", "known", "error"),
    ],
)
def test_cases_add_up_to_a_status_and_a_verdict(row, status, standing, verdict):
    assert (row.status, row.standing, OpsRun([row]).verdict) == (status, standing, verdict)


def test_a_partial_row_is_counted_apart_in_every_report():
    run = OpsRun([row_of("pass", "pass", "refused"), row_of("pass", *["folded"] * 4, name="mul")])
    assert "1 pass (1 with some cases unsupported), 1 partial; 3 of 8 cases compared" in shown(run)
    assert "partial     mul (float32, cpu): 1 of 5 cases passes; 4 folded" in shown(run)
    data = run.to_dict()
    assert (data["totals"]["pass"], data["totals"]["partial"], data["summary"]["pass"]) == (1, 1, 2)
    assert [data["ops"][1][key] for key in ("standing", "compared", "reason")] == ["partial", 1, "cause 1"]
    assert [case[0].tag for case in junit_of(run)] == ["system-out", "skipped"]
    assert 'class="partial"' in report.to_html(run)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (row_of("mismatch", *["pass"] * 4), "1 of 5 cases mismatches"),
        (row_of("mismatch", "mismatch", "refused"), "2 of 3 cases mismatch"),
        (row_of("runtime_failed", "rejected", "pass"), "1 of 3 cases could not be run"),
        (row_of("refused", "refused"), "0 of 2 cases pass"),
        (row_of("pass"), "1 of 1 case passes"),
        (row_of("mismatch", "ignored", known=0), "2 of 2 cases are known failures"),
        (row_of(), "no cases"),
    ],
)
def test_every_report_counts_the_cases_that_gave_the_status(row, words):
    run = OpsRun([row], [known.KnownFailure("add", "why")])
    assert words in shown(run) and words in report.to_html(run) and words in junit_of(run)[0][0].text


def test_a_rejection_is_said_beside_a_mismatch_and_among_many_rows():
    many = [row_of("pass", name="abs")] * 100
    run = OpsRun([row_of("mismatch", "rejected"), row_of("pass", "pass", "rejected", name="mul"), *many])
    for text in (shown(run), report.to_html(run), report.to_junit(run)):
        assert all(words in text for words in ("call 0", "call 1", "cause 1", "call 2", "cause 2"))
    assert [row["rejected"] and row["rejected"]["case"] for row in run.to_dict()["ops"][:3]] == [
        "call 1",
        "call 2",
        None,
    ]


def test_a_rejection_fails_under_strict():
    run = OpsRun([row_of("pass", "rejected")], strict=True)
    assert (run.verdict, junit_of(run).get("failures")) == ("mismatch", "1")


@pytest.mark.parametrize(
    ("kind", "status"), [("runtime_failed", "known"), ("rejected", "known"), ("refused", "pass")]
)
def test_a_known_failure_at_run_time_covers_a_rejection(tmp_path, kind, status):
    (tmp_path / "k.toml").write_text(f"format = 1\n[[known]]\nop = 'add'\nkind = '{kind}'\nreason = 'x'")
    entries, row = known.load(tmp_path / "k.toml"), row_of("pass", "rejected")
    row.results = [known.accepted(entries, row.group, result) for result in row.results]
    assert row.status == status
    assert (OpsRun([row], entries, strict=True).verdict == "pass") == (status == "known")
