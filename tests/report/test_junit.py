import dataclasses
import re
from xml.etree import ElementTree

import pytest
from report import reports

from graphcheck import files
from graphcheck.ops import report as ops_report
from graphcheck.ops import rows
from graphcheck.ops.model import Group, Result, Target
from graphcheck.report import junit
from graphcheck.results import Comparison, Gap, Metric

# What Jenkins's junit-10.xsd allows of our elements: required and optional attributes, children.
SCHEMA = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "time skipped", "testcase"),
    "testcase": ("name", "time classname", "failure error skipped system-out"),
    **dict.fromkeys(("failure", "error", "skipped"), ("", "message type", "")),
    "system-out": ("", "", ""),
}
NON_LATIN = ["编码器.层0", "слой.1", "طبقة", "🙂"]
NAMES = [*NON_LATIN, *reports.HOSTILE, "".join(map(chr, range(0xA0))), "\ufffe"]


def valid(text):
    """Return the suite of a document that follows the schema, and whose totals are true."""
    root = ElementTree.fromstring(text.encode())
    for element in root.iter():
        required, optional, children = (set(words.split()) for words in SCHEMA[element.tag])
        assert required <= element.attrib.keys() <= required | optional
        assert {child.tag for child in element} <= children
        assert re.fullmatch(r"\d+(\.\d{1,3})?", element.get("time", "0"))
        assert not children or not (element.text or "").strip()
    [suite] = root
    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    assert all(int(suite.get(key)) == len(suite.findall(path)) for key, path in totals.items())
    assert len({(case.get("classname"), case.get("name")) for case in suite}) == len(suite)
    return suite


def suite_of(comparison):
    return valid(junit.render("compare", junit.cases_of(comparison)))


@pytest.mark.parametrize(
    ("verdict", "severities", "counts"),
    [
        pytest.param("pass", [], (1, 0, 0), id="a-pass-is-one-case"),
        pytest.param("pass", ["warning"], (1, 0, 0), id="a-warning-passes"),
        pytest.param("mismatch", ["warning"], (1, 1, 0), id="but-not-under-strict"),
        pytest.param("mismatch", ["error", "warning", "error"], (3, 2, 0), id="one-case-for-each-finding"),
        pytest.param("mismatch", [], (1, 1, 0), id="a-mismatch-with-no-finding-fails"),
        pytest.param("error", [], (1, 0, 1), id="could-not-run"),
    ],
)
def test_the_counts_follow_the_verdict(verdict, severities, counts):
    suite = suite_of(Comparison(verdict, findings=[reports.finding(severity=s) for s in severities]))
    assert tuple(int(suite.get(key)) for key in ("tests", "failures", "errors")) == counts


def test_a_failure_names_module_line_and_hint():
    [case] = suite_of(reports.comparison())
    assert (case.get("classname"), case.get("name")) == ("net.py", "blocks.3.mlp.fc")
    assert "net.py:93  x = self.fc(x)" in case[0].text and "only channel 5" in case[0].text


def test_hostile_names_stay_text():
    suite = suite_of(dataclasses.replace(reports.hostile(), sweep=[]))
    assert [case.get("name") for case in suite][:6] == reports.HOSTILE[:6]
    tags = {element.tag for element in suite.iter()}
    assert tags == {"testsuite", "testcase", "failure", "skipped", "system-out"}


@pytest.mark.parametrize("status", ["pass", "mismatch", "error", "skipped"])
def test_any_text_gives_a_valid_file_and_other_scripts_stay_readable(status):
    for name in NAMES:
        [case] = valid(junit.render(name, [junit.JunitCase(name, status, name, name, 1234.56789)]))
        if name in NON_LATIN:
            assert case.get("name") == case.get("classname") == case[0].text == name


def test_no_case_hides_behind_another_of_its_name():
    names = ["a", "a (2)", "a", "a", "a (3)", "\\x00", "\x00"]
    suite = valid(junit.render("zoo", [junit.JunitCase(name, "pass") for name in names]))
    assert [case.get("name") for case in suite][:4] == ["a", "a (2)", "a (3)", "a (4)"]


def test_a_huge_text_is_cut_below_the_parsers_limit():
    huge = "\U000e0001" * 2_000_000
    assert len(junit.render(huge, [junit.JunitCase(huge, "error", huge)]).encode()) < 10_000_000


def test_an_unmet_metric_does_not_make_a_gap_fail():
    metric = Metric("top1", "logits", 0.5, 0.9, passed=False)
    suite = suite_of(Comparison("mismatch", gaps=[Gap("a probe", "it timed out")], metrics=[metric]))
    assert suite[0][0].tag == "skipped" and suite[-1][0].tag == "failure"


def test_the_rows_of_ops_are_valid_under_any_name():
    cpu = Target("cpu")
    found = [
        rows.OpRow(Group(name, "float32"), cpu, [Result(0, cpu, verdict, name, reason=name)])
        for name in NAMES
        for verdict in ("pass", "mismatch", "runtime_failed", "refused")
    ]
    suite = valid(ops_report.to_junit(rows.OpsRun(found)))
    assert {suite.get(key) for key in ("failures", "errors", "skipped")} == {str(len(NAMES))}


def test_the_file_is_known_as_ours(tmp_path):
    files.write_atomically(
        tmp_path / "a.xml", junit.render("ops", [junit.JunitCase("abs", "skipped", "no kernel")])
    )
    assert files.has_mark(tmp_path / "a.xml")
    assert ElementTree.parse(tmp_path / "a.xml").find("testsuite").get("skipped") == "1"
