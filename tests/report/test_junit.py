import dataclasses
from xml.etree import ElementTree

import pytest
from report import reports

from graphcheck import files
from graphcheck.report import junit
from graphcheck.results import Comparison


def suite_of(comparison):
    return ElementTree.fromstring(junit.render("compare", junit.cases_of(comparison)).encode())[0]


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
    assert len({case.get("name") for case in suite}) == counts[0]


def test_a_failure_names_module_line_and_hint():
    [case] = suite_of(reports.comparison())
    assert (case.get("classname"), case.get("name")) == ("net.py", "blocks.3.mlp.fc")
    assert "net.py:93  x = self.fc(x)" in case[0].text and "only channel 5" in case[0].text


def test_hostile_names_stay_text():
    suite = suite_of(dataclasses.replace(reports.hostile(), sweep=[]))
    assert [case.get("name") for case in suite][:6] == reports.HOSTILE[:6]
    assert {element.tag for element in suite.iter()} == {"testsuite", "testcase", "failure"}


def test_the_file_is_known_as_ours(tmp_path):
    files.write_atomically(
        tmp_path / "a.xml", junit.render("ops", [junit.Case("abs", "skipped", "no kernel")])
    )
    assert files.has_mark(tmp_path / "a.xml")
    assert ElementTree.parse(tmp_path / "a.xml").find("testsuite").get("skipped") == "1"
