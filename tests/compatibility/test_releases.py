"""All that a release offered is still there, and the files that it wrote mean the same."""

import json
import shutil
from pathlib import Path

import pytest
from compatibility import released

RELEASE = Path(__file__).with_name("0.1.0")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
REPORTS = {path.stem: json.loads(path.read_text()) for path in sorted(RELEASE.glob("reports/*.json"))}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

# Fields whose values say what a report means. Errors, limits and wording may move.
MEANING = {"format", "verdict", "change", "failed", "waiver", "status", "summary", "counts", "available"}
MEANING |= {"name", "kind", "severity", "precision", "passed", "sample", "shape", "dtype", "role", "side"}
# Tables whose keys are data, and lists whose rows depend on the exporter and on how finely layers align.
TABLES, UNORDERED = {"environment"}, {"layers"}


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_every_flag_is_taken_as_before(command):
    now = released.commands()[command]
    for spelling, before in SURFACE["commands"][command].items():
        assert set(before.get("choices", ())) <= set(now[spelling].get("choices", ())), spelling
        assert {**now[spelling], "choices": None} == {**before, "choices": None}, spelling
    assert not any(flag["required"] for name, flag in now.items() if name not in SURFACE["commands"][command])


@pytest.mark.parametrize("name", SURFACE["names"])
def test_every_public_name_takes_its_arguments_as_before(name):
    before, now = SURFACE["names"][name], released.names()[name]
    positional = [parameter for parameter in before if parameter["kind"] in POSITIONAL]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in before if parameter not in now] == []
    assert all("default" in p or p["kind"].startswith("VAR") for p in now if p not in before)


def test_the_pytest_plugin_keeps_its_options_and_fixtures():
    assert set(SURFACE["plugin"]) <= set(released.plugin())


@pytest.fixture
def folder(tmp_path):
    """The inputs, beside the dumps and the baseline that the release wrote."""
    released.prepare(tmp_path)
    return shutil.copytree(RELEASE / "files", tmp_path, dirs_exist_ok=True)


def differences(before, now, path="", *, meaning=True):
    """Yield each field that is gone, has another type, or means something else."""
    field = path.rpartition(".")[2]
    if meaning and field in MEANING and now != before:
        yield f"{path} was {before!r}, and is {now!r}"
    elif before is not None and not isinstance(now, type(before)):
        yield f"{path} was a {type(before).__name__}, and is {now!r}"
    elif isinstance(before, dict) and field not in TABLES:
        for key, value in before.items():
            inner = f"{path}.{key}"
            yield from differences(value, now[key], inner, meaning=meaning) if key in now else [f"no {inner}"]
    elif isinstance(before, list) and before and isinstance(before[0], dict):
        if not now or (field not in UNORDERED and len(now) != len(before)):
            yield f"{path} had {len(before)} rows, and has {len(now)}"
        elif field in UNORDERED:
            yield from differences(before[0], now[0], f"{path}[0]", meaning=False)
        else:
            for index, rows in enumerate(zip(before, now, strict=True)):
                yield from differences(*rows, f"{path}[{index}]", meaning=meaning)


@pytest.mark.parametrize("name", REPORTS)
def test_a_call_keeps_its_status_its_fields_and_their_meaning(name, folder):
    before = REPORTS[name]
    now = released.call(before["call"], folder)
    assert list(differences(before["report"], now["report"])) == []
    assert now["status"] == before["status"]
    blamed = [[f["modules"][0] for f in each["report"].get("findings", ())] for each in (before, now)]
    assert blamed[0] == blamed[1]


def test_a_new_dump_has_every_field_of_a_stored_one_and_its_values(folder):
    assert released.call("dump sound.py --out new", folder)["status"] == 0
    before, now = (json.loads((folder / name / "manifest.json").read_text()) for name in ("dump", "new"))
    assert list(differences(before, now)) == []
    assert released.call("diff dump new", folder)["status"] == 0
