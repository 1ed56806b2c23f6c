"""The standalone reproducer of a random operator, whose values no reference can predict."""

from __future__ import annotations

import inspect
import json
from pathlib import Path

import numpy as np

from graphcheck.files import MARK
from graphcheck.ops import distributions
from graphcheck.ops.pack import Ready
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.tensors.convert import to_numpy

_MAIN = """

if __name__ == "__main__":
    import json
    import sys
    from pathlib import Path

    import onnxruntime

    here = Path(__file__).parent
    case = json.loads((here / "case.json").read_text(encoding="utf-8"))
    feeds = dict(np.load(here / "inputs.npz"))
    providers = [(case["provider"], case["options"])]
    session = onnxruntime.InferenceSession(here / case["graph"], providers=providers)
    if case["provider"] not in session.get_providers():
        sys.exit(f"{case['provider']} is not available")
    runs = [session.run(None, feeds) for _ in range(2)]
    broken = violation(Law(**case["law"]), np.load(here / "torch.npz")["draw"], *runs, case["epsilon"])
    print(f"{case['call']}: {broken or 'the draws agree with torch'}")
    sys.exit(1 if broken else 0)
"""


def write(member: Ready, graph: Path, feeds: dict[str, np.ndarray], options: Options) -> None:
    """Write the script and its data beside the graph."""
    provider = providers.resolve(options.ep[0], options.ep_options, options.ep_python)
    reference = to_numpy(member.expected[0])
    case = {
        "call": str(member.call),
        "graph": graph.name,
        "provider": provider.name,
        "options": dict(provider.options),
        "law": vars(member.call.rule.violation.law),  # type: ignore[union-attr]
        "epsilon": 1e-3 if provider.precision != "fp32" or reference.dtype == np.float16 else 1.2e-7,
    }
    graph.with_name("case.json").write_text(json.dumps(case, indent=2), encoding="utf-8")
    np.savez_compressed(graph.with_name("inputs.npz"), **feeds)  # type: ignore[arg-type]
    np.savez_compressed(graph.with_name("torch.npz"), draw=reference)
    script = f"# {MARK}\n{inspect.getsource(distributions)}{_MAIN}"
    graph.with_name("repro.py").write_text(script, encoding="utf-8")
