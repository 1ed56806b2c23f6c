"""All that each release offered is still there, and the files that it wrote mean the same.

Old calls must keep working. Defaults, help texts and wording may change.
"""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from compatibility import released

import graphcheck

HERE = Path(__file__).parent
SURFACES = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("*/surface.json"))}
REPORTS = [(release, path.stem) for release in SURFACES for path in sorted(HERE.glob(f"{release}/reports/*"))]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

# Fields whose values say what a report means. Errors, limits and wording may move.
MEANING = {"format", "verdict", "change", "failed", "waiver", "status", "summary", "counts", "available"}
MEANING |= {"name", "kind", "severity", "precision", "passed", "sample", "shape", "dtype", "role", "side"}
# Tables whose keys are data, and lists whose rows depend on the exporter and on how finely layers align.
TABLES, UNORDERED = {"environment"}, {"layers"}
NULLABLE = {"workaround"}  # by the manual; a release may stop giving advice that does not work
GROWING = {"outputs"}  # a new check may add rows after the old ones


def each(part):
    return [(release, name) for release, surface in SURFACES.items() for name in surface[part]]


def test_every_release_is_stored():
    releases = {"0.1.0-b92ed7d", "0.1.0-6aa6f87", "0.2.0-a0a35cb", "0.3.0-596547f", "0.4.0-64ea8ef"}
    releases |= {"0.5.0-caee1a5", "0.6.0-d44b46b"}
    assert {release for release, _ in REPORTS} == releases


@pytest.mark.parametrize(("release", "command"), each("commands"))
def test_every_flag_is_taken_as_before(release, command):
    flags, now = SURFACES[release]["commands"][command], released.commands()[command]
    for spelling, before in flags.items():
        assert set(before.get("choices", ())) <= set(now[spelling].get("choices", ())), spelling
        for fact in ("multiple", "nargs", "is_flag", "envvar", "position"):
            assert now[spelling].get(fact) == before.get(fact), spelling
    was_required = {spelling for spelling, flag in flags.items() if flag["required"]}
    assert {spelling for spelling, flag in now.items() if flag["required"]} <= was_required


def spellings(parameters):
    return [(parameter["name"], parameter["kind"]) for parameter in parameters]


def required(parameters):
    return {p["name"] for p in parameters if "default" not in p and not p["kind"].startswith("VAR")}


@pytest.mark.parametrize(("release", "name"), each("names"))
def test_every_public_name_takes_its_arguments_as_before(release, name):
    before, now = SURFACES[release]["names"][name], released.names()[name]
    positional = [parameter for parameter in before if parameter["kind"] in POSITIONAL]
    assert spellings(now[: len(positional)]) == spellings(positional)
    assert set(spellings(before)) <= set(spellings(now))
    assert required(now) <= required(before)


@pytest.mark.parametrize("release", SURFACES)
def test_the_pytest_plugin_keeps_its_options_and_fixtures(release):
    assert set(SURFACES[release]["plugin"]) <= set(released.plugin())


def lay_out(release, folder):
    """Put the inputs in a folder, beside the files that the release wrote."""
    released.prepare(folder)
    return shutil.copytree(HERE / release / "files", folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def call_today(tmp_path_factory):
    """Make a release's call. One that names none of its stored files is made once for all releases."""
    results = {}

    def call_today(release, line):
        names_a_stored_file = any((HERE / release / "files" / word).exists() for word in line.split())
        key = (line, release if names_a_stored_file else None)
        if key not in results:
            results[key] = released.call(line, lay_out(release, tmp_path_factory.mktemp("call")))
        return results[key]

    return call_today


def differences(before, now, path="", *, meaning=True):
    """Yield each field that is gone, has another type, or means something else."""
    field = path.rpartition(".")[2]
    if meaning and field in MEANING and now != before:
        yield f"{path} was {before!r}, and is {now!r}"
    elif field in NULLABLE and now is None:
        return
    elif before is not None and not isinstance(now, type(before)):
        yield f"{path} was a {type(before).__name__}, and is {now!r}"
    elif isinstance(before, dict) and field not in TABLES:
        for key, value in before.items():
            inner = f"{path}.{key}"
            yield from differences(value, now[key], inner, meaning=meaning) if key in now else [f"no {inner}"]
    elif isinstance(before, list) and before and isinstance(before[0], dict):
        if field in GROWING:
            now = now[: len(before)]
        if not now or (field not in UNORDERED and len(now) != len(before)):
            yield f"{path} had {len(before)} rows, and has {len(now)}"
        elif field in UNORDERED:
            yield from differences(before[0], now[0], f"{path}[0]", meaning=False)
        else:
            for index, rows in enumerate(zip(before, now, strict=True)):
                yield from differences(*rows, f"{path}[{index}]", meaning=meaning)


@pytest.mark.parametrize(("release", "name"), REPORTS)
def test_a_call_keeps_its_status_its_fields_and_their_meaning(release, name, call_today):
    before = json.loads((HERE / release / "reports" / f"{name}.json").read_text())
    now = call_today(release, before["call"])
    assert list(differences(before["report"], now["report"])) == []
    assert now["status"] == before["status"]
    blamed = [[f["modules"][0] for f in run["report"].get("findings", ())] for run in (before, now)]
    assert blamed[0] == blamed[1]


@pytest.mark.parametrize("release", SURFACES)
def test_a_new_dump_has_every_field_of_a_stored_one_and_its_values(release, tmp_path):
    folder = lay_out(release, tmp_path)
    assert released.call("dump sound.py --out new", folder)["status"] == 0
    before, now = (json.loads((folder / name / "manifest.json").read_text()) for name in ("dump", "new"))
    assert list(differences(before, now)) == []
    assert released.call("diff dump new", folder)["status"] == 0


@pytest.mark.parametrize("release", SURFACES)
def test_a_python_call_may_spell_out_the_old_defaults(release):
    parameters = SURFACES[release]["names"]["graphcheck.compare"]
    keywords = {p["name"]: ast.literal_eval(p["default"]) for p in parameters if "default" in p}
    keywords |= {"inputs": torch.ones(3, 4), "exporter": "legacy"}
    assert graphcheck.compare(torch.nn.Linear(4, 2).eval(), **keywords).verdict == "pass"
