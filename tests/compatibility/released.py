"""What a release offers and writes, seen from outside.

To store a release, run this file with that release's package on the path:

    PYTHONPATH=CLONE python -P tests/compatibility/released.py tests/compatibility/VERSION-COMMIT

The folder names the commit too, since two releases called themselves 0.1.0. Stored calls read `inputs/`,
so a file there is never changed: a new call gets a new one.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import runpy
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner

import graphcheck
from graphcheck import pytest_plugin
from graphcheck.cli import main

HERE = Path(__file__).parent
ZOO = "zoo files.toml --only gap --only waived --only r* --baseline baseline.json"
FIX = "fix sound.py --onnx wrong.onnx --out fixed.onnx"

# These write the files that the others read.
WRITING = [
    "dump sound.py --out dump",
    "dump wrong.py --out wrong-dump --side onnx",
    f"{ZOO} --update-baseline --reason planted",
    "dump sound.py --out stats-dump --stats",
    f"{FIX} --junit junit.xml",
]
STORED = ["dump", "wrong-dump", "stats-dump", "baseline.json", "junit.xml"]
STORED += ["wrong.onnx", "heads.onnx", "fixed.onnx"]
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
    "compare-gap": "compare heads.py --onnx heads.onnx --arg classes=3 --samples 2 --metric top1>=0.9",
    "compare-gap-strict": "compare heads.py --onnx heads.onnx --strict",
    "compare-skip-output": "compare heads.py --onnx heads.onnx --strict --skip-output boxes",
    "compare-probe": "compare sound.py --probe",
    "compare-module": "compare sound.py --module 0 --exporter legacy",
    "compare-steps": "compare recurrent.py --steps 2",
    "compare-fixed": "compare sound.py --onnx fixed.onnx --junit junit.xml",  # it replaces a stored report
    "diff-stats": "diff stats-dump dump",
    "fix": FIX,  # it replaces a stored repair
}


def prepare(folder):
    shutil.copytree(HERE / "inputs", folder, dirs_exist_ok=True)


def export_given_files(folder):
    """Write the ONNX files that a user brings, with plain torch and the weights that seed 0 gives."""
    with (
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(action="ignore"),
    ):
        patch.syspath_prepend(folder)
        example = (torch.zeros(3, 4),)
        torch.manual_seed(0)
        torch.onnx.export(runpy.run_path("wrong.py")["get_model"](), example, "wrong.onnx", dynamo=False)
        heads = runpy.run_path("heads.py")["Model"]()
        heads.register_forward_hook(lambda module, inputs, outputs: outputs["logits"])
        torch.onnx.export(
            heads, example, "heads.onnx", dynamo=False, input_names=["x"], output_names=["logits"]
        )


def call(line, folder):
    with contextlib.chdir(folder):
        done = CliRunner().invoke(main, [*line.split(), "--json", "-"], prog_name="graphcheck")
    return {"status": done.exit_code, "report": json.loads(done.stdout)}


def commands():
    context = click.Context(main)
    found = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {
        name: {
            spelling: _flag(p, command) for p in command.params for spelling in (*p.opts, *p.secondary_opts)
        }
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
    return {path: _parameters(value) for path, value in found.items()}


def _parameters(value):
    is_warning = inspect.isclass(value) and issubclass(value, Warning)  # which has no signature
    if is_warning or not callable(value):
        return []
    return [_parameter(each) for each in inspect.signature(value).parameters.values()]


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
        os.environ["GRAPHCHECK_CACHE_DIR"] = str(Path(folder, "cache"))
        prepare(folder)
        export_given_files(folder)
        for line in WRITING:
            assert call(line, folder)["status"] == 0, line
        (destination / "files").mkdir()
        for name in STORED:
            copy = shutil.copytree if Path(folder, name).is_dir() else shutil.copy
            copy(Path(folder, name), destination / "files" / name)
        for name, line in CALLS.items():
            save(f"reports/{name}.json", {"call": line, **call(line, folder)})
    for path in filter(Path.is_file, destination.rglob("*")):
        for local in (folder, sys.prefix, Path(graphcheck.__file__).parent, HERE):
            assert os.fsencode(local) not in path.read_bytes(), f"{path} holds the path {local}"


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
