"""The standalone reproducer of a random operator, whose values no reference can predict."""

from __future__ import annotations

import inspect
import json
from pathlib import Path

import numpy as np

from graphcheck.export import export
from graphcheck.files import MARK
from graphcheck.ops import distributions
from graphcheck.ops.judge import feeds_of
from graphcheck.ops.pack import Ready, subject_of
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers
from graphcheck.tensors.convert import to_numpy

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
    runs = [session.run(None, feeds) for _ in range(2)]
    broken = violation(Law(**case["law"]), np.load(here / "torch.npz")["draw"], *runs, case["epsilon"])
    print(f"{case['call']}: {broken or 'the draws agree with torch'}")
    sys.exit(1 if broken else 0)
"""


def write(member: Ready, options: Options, workers: Workers) -> Path:
    """Write the graph, its data and the script into `options.repro`, and return the script."""
    provider = providers.resolve(options.ep[0], options.ep_options, options.ep_python)
    subject = subject_of([member])
    exported = export(subject, options, Path(str(options.repro)))
    graph, feeds = exported.path, feeds_of(subject, exported)
    reference = to_numpy(member.expected[0])
    case = {
        "call": str(member.call),
        "graph": graph.name,
        "provider": provider.name,
        "plugin": provider.entry.plugin,
        "options": dict(workers.get(provider).options),
        "law": vars(member.call.rule.violation.law),  # type: ignore[union-attr]
        "epsilon": 1e-3 if provider.precision != "fp32" or reference.dtype == np.float16 else 1.2e-7,
    }
    graph.with_name("case.json").write_text(json.dumps(case, indent=2), encoding="utf-8")
    np.savez_compressed(graph.with_name("inputs.npz"), **feeds)  # type: ignore[arg-type]
    np.savez_compressed(graph.with_name("torch.npz"), draw=reference)
    script = f"# {MARK}\n{inspect.getsource(distributions)}{_MAIN}"
    graph.with_name("repro.py").write_text(script, encoding="utf-8")
    return graph.with_name("repro.py")
