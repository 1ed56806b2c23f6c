"""A reproducer of a whole call, where `compare` cannot cut one out: random draws, or a missing node."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.explain.torch_code import storable
from graphcheck.export import export
from graphcheck.files import MARK
from graphcheck.ops import distributions
from graphcheck.ops.judge import feeds_of
from graphcheck.ops.model import Result
from graphcheck.ops.pack import Ready, subject_of
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.metrics import as_real

_JUDGE_DRAWS = """

def judge(case, expected, run):
    return violation(Law(**case["law"]), expected, run(), run(), case["epsilon"])
"""
_JUDGE_VALUES = """import numpy as np


def judge(case, expected, run):
    actual = run()[case["output"]]
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype} {actual.shape}, where torch has {expected.dtype} {expected.shape}"
    allowed = case["limit"] * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    wrong = ~np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    return f"{actual[wrong][:4]}, where torch has {expected[wrong][:4]}" if wrong.any() else None
"""
_MAIN = """

if __name__ == "__main__":
    import importlib
    import json
    import sys
    from pathlib import Path

    import onnxruntime

    here = Path(__file__).parent
    case = json.loads((here / "case.json").read_text(encoding="utf-8"))
    feeds = dict(np.load(here / "inputs.npz"))
    name, settings = case["provider"], onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, case["level"])
    providers = [(name, case["options"])]
    if case["plugin"]:
        library = importlib.import_module(case["plugin"]).get_library_path()
        onnxruntime.register_execution_provider_library(name, library)
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
        settings.add_provider_for_devices(devices[:1], case["options"])
        providers = None
    session = onnxruntime.InferenceSession(here / case["graph"], settings, providers)
    if name not in session.get_providers():
        print(name, "did not load", file=sys.stderr)
        sys.exit(3)
    wrong = judge(case, np.load(here / "torch.npz")["expected"], lambda: session.run(None, feeds))
    print(f"{case['call']}: {wrong or 'no difference'}")
    sys.exit(1 if wrong else 0)
"""


def write(member: Ready, failure: Result, options: Options, workers: Workers) -> Path:
    """Write the graph, its data and the script into `options.repro`, and return the script."""
    provider = providers.resolve(options.ep[0], options.ep_options, options.ep_python)
    subject = subject_of([member])
    exported = export(subject, options, Path(str(options.repro), "whole"))
    position = len(member.expected) - 1 if failure.output is None else failure.output
    expected = to_numpy(member.expected[position])
    level = "DISABLE_ALL" if options.opt_level == "none" else f"ENABLE_{options.opt_level.upper()}"
    case: dict[str, Any] = {"call": str(member.call), "graph": exported.path.name, "level": f"ORT_{level}"}
    case |= {"provider": provider.name, "plugin": provider.entry.plugin}
    case |= {"options": dict(workers.get(provider).options)}
    if law := member.call.rule and getattr(member.call.rule.violation, "law", None):
        coarse = provider.precision != "fp32" or expected.dtype == np.float16
        case |= {"law": vars(law), "epsilon": 1e-3 if coarse else 1.2e-7}
    else:
        case |= {"output": position, "limit": failure.limit or 0.0}
    beside = exported.path.with_name
    beside("case.json").write_text(json.dumps(case, indent=2), encoding="utf-8")
    np.savez_compressed(beside("inputs.npz"), **feeds_of(subject, exported))  # type: ignore[arg-type]
    real = as_real(expected) if expected.dtype.kind == "c" else expected
    np.savez_compressed(beside("torch.npz"), expected=storable(real))
    judge = inspect.getsource(distributions) + _JUDGE_DRAWS if law else _JUDGE_VALUES
    beside("repro.py").write_text(f"# {MARK}\n{judge}{_MAIN}", encoding="utf-8")
    return beside("repro.py")
