"""What a release offers and writes, seen from outside.

To store a release, run this file with that release's package on the path:

    PYTHONPATH=CLONE python -P tests/compatibility/released.py tests/compatibility/VERSION
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from graphcheck import pytest_plugin
from graphcheck.cli import main

HERE = Path(__file__).parent
KNOWN = HERE.parent / "ops" / "samples" / "known-format-1.toml"
ZOO = "zoo zoo.toml --only sound --only w* --only raises --only dumped --baseline baseline.json"

# These write the files that the others read.
WRITING = [
    "dump sound.py --out dump",
    "dump wrong.py --out wrong-dump --side onnx",
    f"{ZOO} --update-baseline --reason planted",
]
CALLS = {
    "compare-pass": "compare sound.py",
    "compare-mismatch": "compare wrong.py",
    "compare-dump": "compare sound.py --dump dump",
    "compare-bad-input": "compare raises.py",
    "compare-bad-call": "compare sound.py --no-such-flag",
    "compare-cannot-run": "compare sound.py --ep cann",
    "dump": "dump sound.py --out new-dump",
    "diff": "diff dump wrong-dump",
    "inspect-dump": "inspect dump",
    "inspect-tensor": "inspect dump 1",
    "providers": "providers --ep cpu",
    "ops": "ops patterns.py --known known.toml",
    "zoo": ZOO,
}


def prepare(folder):
    shutil.copytree(HERE / "inputs", folder, dirs_exist_ok=True)
    shutil.copy(KNOWN, Path(folder, "known.toml"))


def call(line, folder):
    with contextlib.chdir(folder):
        done = CliRunner().invoke(main, [*line.split(), "--json", "-"], prog_name="graphcheck")
    return {"status": done.exit_code, "report": json.loads(done.stdout)}


def commands():
    context = click.Context(main)
    found = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {
        name: {spelling: _flag(p, command) for p in command.params for spelling in p.opts}
        for name, command in {"": main, **found}.items()
    }


def _flag(parameter, command):
    facts = parameter.to_info_dict()
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    kept = {key: facts.get(key) for key in ("required", "multiple", "nargs", "is_flag", "envvar", "default")}
    kept |= {"choices": list(facts["type"].get("choices", ()))}
    kept |= {"position": arguments.index(parameter) if parameter in arguments else None}
    return {key: value for key, value in kept.items() if value not in (None, False, []) or key == "required"}


def names():
    modules = map(importlib.import_module, ("graphcheck", "graphcheck.ops", "graphcheck.layouts"))
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for path, value in list(found.items()):
        members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
        found |= {f"{path}.{name}": member for name, member in members if not name.startswith("_")}
    return {
        path: [_parameter(p) for p in inspect.signature(value).parameters.values()] if callable(value) else []
        for path, value in found.items()
    }


def _parameter(parameter):
    default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
    return {"name": parameter.name, "kind": parameter.kind.name, **default}


def plugin():
    """Return the plugin's options, its settings and its fixtures."""

    @dataclasses.dataclass
    class Parser:
        added: list

        def getgroup(self, _):
            return self

        def addoption(self, name, *_, **__):
            self.added.append(name)

        addini = addoption

    pytest_plugin.pytest_addoption(parser := Parser([]))
    fixture = type(pytest.fixture(lambda: None))
    return parser.added + [name for name, value in vars(pytest_plugin).items() if isinstance(value, fixture)]


def store(destination):
    def save(name, value):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_text(json.dumps(value, indent=1) + "\n")

    save("surface.json", {"commands": commands(), "names": names(), "plugin": plugin()})
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder)
        for line in WRITING:
            assert call(line, folder)["status"] == 0, line
        for name in ("dump", "wrong-dump"):
            shutil.copytree(Path(folder, name), destination / "files" / name)
        shutil.copy(Path(folder, "baseline.json"), destination / "files")
        for name, line in CALLS.items():
            save(f"reports/{name}.json", {"call": line, **call(line, folder)})


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
