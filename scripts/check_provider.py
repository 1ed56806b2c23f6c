"""Proves a provider end to end: correct models pass on it, and a planted 5% fault is one finding.

Usage: .venv/bin/python scripts/check_provider.py qnn
"""

from __future__ import annotations

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import graphcheck
from graphcheck.candidates.onnx.export import export
from graphcheck.errors import GraphcheckError
from graphcheck.loading.models import from_objects, load
from graphcheck.loading.trees import map_tensors
from graphcheck.options import Options
from graphcheck.runtime.providers import resolve

MODELS = Path(__file__).parents[1] / "models"


def exported(module: torch.nn.Module, inputs: Any, folder: Path) -> Path:
    folder.mkdir(parents=True)
    return export(from_objects(module, inputs, Options()), Options(), folder).path


def with_fault(module: torch.nn.Module) -> tuple[torch.nn.Module, str]:
    """Return a copy in which one weight near the middle is 5% larger, and that module's name."""
    faulty = copy.deepcopy(module)
    kinds = (torch.nn.Conv2d, torch.nn.Linear)
    layers = [(name, layer) for name, layer in faulty.named_modules() if type(layer) in kinds]
    name, layer = layers[len(layers) // 2]
    layer.weight.data *= 1.05
    return faulty, name


def check(label: str, culprit: str | None, *arguments: Any, **options: Any) -> bool:
    """Run one comparison, print a line for it, and say whether it came out as it should."""
    start = time.monotonic()
    report = graphcheck.compare(*arguments, **options)
    named = [finding.modules for finding in report.findings]
    if culprit is None:
        right = report.verdict == "pass" and not named
    else:
        right = report.verdict == "mismatch" and len(named) == 1 and culprit in named[0]
    nodes = report.providers.get(resolve(options["ep"]).name, 0)
    right = right and nodes > 0
    print(
        f"{'ok    ' if right else 'FAILED'} {label}: {report.verdict} as {report.precision}, "
        f"findings {named[:4]}, {report.coverage.aligned}/{report.coverage.total} aligned, "
        f"{nodes}/{sum(report.providers.values())} nodes, "
        f"output error {max((output.error for output in report.outputs), default=0):.1e}, "
        f"{time.monotonic() - start:.0f} s",
        flush=True,
    )
    return right


def check_model(name: str, given: argparse.Namespace, folder: Path) -> list[bool]:
    subject = load(str(MODELS / f"{name}.py"), Options())
    module, inputs = subject.module, subject.samples[0].kwargs or subject.samples[0].args
    faulty, culprit = with_fault(module)
    good, bad = exported(module, inputs, folder / "good"), exported(faulty, inputs, folder / "bad")
    results = []
    for variant in [[], *([pair] for pair in given.variant)]:
        settings = dict(pair.split("=", 1) for pair in given.ep_option + variant)
        options = {"ep": given.ep, "ep_python": given.ep_python, "ep_options": settings}
        label = " ".join([name, *variant])
        results.append(check(label, None, module, inputs, onnx=good, **options))
        results.append(check(f"{label}, {culprit} x 1.05", culprit, module, inputs, onnx=bad, **options))
    if device := given.torch_device:
        moved = module.to(device), map_tensors(lambda tensor: tensor.to(device), inputs)
        options["ep_options"] = dict(pair.split("=", 1) for pair in given.ep_option)
        results.append(check(f"{name}, with model and inputs on {device}", None, *moved, **options))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ep")
    parser.add_argument("--ep-python")
    parser.add_argument("--ep-option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--variant", action="append", default=[], metavar="KEY=VALUE", help="also try with this"
    )
    parser.add_argument("--torch-device", help="also try with the model and its inputs on this device")
    parser.add_argument(
        "--model", action="append", help="a name in models/; default resnet18 and transformer"
    )
    given = parser.parse_args()
    results = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name in given.model or ("resnet18", "transformer"):
                results += check_model(name, given, Path(folder) / name)
    except GraphcheckError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
