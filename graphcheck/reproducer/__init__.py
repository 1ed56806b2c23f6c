"""Writes a folder that shows one difference without graphcheck: a script, its data and a graph."""

from __future__ import annotations

import importlib.resources
import inspect
import io
import math
import os
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.reproducer.example import Example, OwnScript, storable
from graphcheck.versions import environment, of_onnx

_NO_TORCH = '    sys.exit("This part of the model cannot be written as torch calls; run without --torch.")'
_BY_VALUE = "difference(expected, np.asarray(run()[0]))"
_FOLDERS = re.compile(r"""(?<=["'=])(?:[A-Za-z]:)?[/\\][^"',;]*[/\\]""")  # of an absolute path
_IMPORTS_OF_OURS = re.compile(r"^from (__future__|graphcheck)\b\S* import .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Judge:
    """A check that takes the place of comparing values."""

    expression: str  # of `expected` and `run()`; it gives what is wrong, or None
    modules: Sequence[ModuleType] = ()  # copied into the script, so they need only numpy and each other


def write(
    home: Path,
    example: Example,
    finding: str,
    *,
    in_torch: tuple[str, Mapping[str, np.ndarray]] | None = None,
    judge: Judge | None = None,
) -> Path:
    """Write a reproducer into `home`, and return its script.

    Args:
        home: A new folder, or an earlier reproducer's.
        example: What the script runs.
        finding: The line that it starts with.
        in_torch: The body of `run_torch(data)`, and the arrays that it reads.
        judge: How a result is judged, if not by its values.
    """
    if home.parent.is_file() or (home.exists() and any(home.iterdir()) and not (home / "repro.py").is_file()):
        raise InputError(f"{home} exists, and graphcheck did not write it.", "give --repro another folder.")
    if example.model is not None:
        from graphcheck.reproducer import graph_file  # imports onnx, which other candidates do without

        graph_file.widen_ports(example)
    body, operands = in_torch or (_NO_TORCH, {})
    arrays = {f"input_{i}": array for i, array in enumerate(example.inputs.values())}
    arrays |= {"expected": example.expected, **operands}
    arrays |= {} if example.actual is None else {"actual": example.actual}
    np.savez_compressed(data := io.BytesIO(), **{name: storable(array) for name, array in arrays.items()})  # type: ignore[arg-type]
    script = _script(example, finding, body, judge or Judge(_BY_VALUE))
    files.write_atomically(home / "repro.py", script)  # first: it is what marks the folder as ours
    files.write_atomically(home / "data.npz", data.getvalue(), lambda _: True)
    if example.model is not None:
        graph_file.save_graph(example.model, home)
    if example.own_script is not None:
        for path in example.own_script.folder.iterdir():
            files.write_atomically(home / path.name, path.read_bytes(), lambda _: True)
    return home / "repro.py"


def _script(example: Example, finding: str, body: str, judge: Judge) -> str:
    own, worker = example.own_script, example.worker
    versions = own.versions if own else of_onnx(worker.version if worker else None, dynamo=example.dynamo)
    constants = {
        "finding": finding,
        "versions": {**environment(), **versions},
        "inputs": list(example.inputs),
        "limit": float(example.limit) if math.isfinite(example.limit) else 0.0,
    }
    return _filled(
        "script.txt",
        constants,
        title=own.title if own else "onnxruntime",
        runtime=_running_its_own_script(own) if own else _running_onnxruntime(example),
        torch=body,
        copies="".join(f"{_standalone(inspect.getsource(each))}\n\n" for each in judge.modules),
        judge=judge.expression,
    )


def _running_onnxruntime(example: Example) -> str:
    worker, level = example.worker, example.opt_level
    outputs = example.model.graph.output if example.model else ()
    constants = {
        "provider": worker and worker.name,
        "plugin": worker and worker.plugin,
        "options": _without_folders(worker.options) if worker else {},
        "libraries": _libraries_for(example),
        "opt_level": "ORT_DISABLE_ALL" if level == "none" else f"ORT_ENABLE_{level.upper()}",
        "outputs": [port.name for at, port in enumerate(outputs) if example.output in (at, None)],
    }
    return _filled("onnxruntime.txt", constants)


def _libraries_for(example: Example) -> list[str]:
    """Return the names of those that its graph needs. They are the user's own, and are not sent along."""
    if example.worker is None or example.model is None:
        return []
    from graphcheck.reproducer import graph_file

    libraries = example.worker.provider.libraries
    return [Path(path).name for path in libraries] if graph_file.has_custom_ops(example.model) else []


def _without_folders(options: Mapping[str, str]) -> dict[str, str]:
    """Return a provider's options with each path of this machine cut to its last part."""
    shared = {}
    for key, value in options.items():
        is_a_path = os.path.isabs(value) or os.path.exists(value)
        shared[key] = Path(value).name if is_a_path else _FOLDERS.sub("", value)  # as within a text of JSON
    return shared


def _running_its_own_script(own: OwnScript) -> str:
    constants = {"arguments": own.arguments, "arrangement": own.arrangement or (None, None)}
    return _filled("backend.txt", constants, source=_standalone(own.source))


def _filled(template: str, constants: Mapping[str, object], **code: str) -> str:
    """Return a template with `constants` as literals, so that no name in them can become code."""
    text = importlib.resources.files(__package__).joinpath(template).read_text(encoding="utf-8")
    literals = {key: ascii(value) for key, value in constants.items()}
    return string.Template(text).substitute(literals, **code)


def _standalone(source: str) -> str:
    return _IMPORTS_OF_OURS.sub("", source)
