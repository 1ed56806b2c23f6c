"""The kinds of candidate, each in a folder of its own: `onnx/`, `backend/`, `dump/` and `torch/`.

A kind implements the protocol of `interface/candidate.py`, which is all that the core knows of it. `kind.py`
says how a kind is opened, and `registry.py` chooses one from the options. Neither imports torch.

A runtime with files of its own needs no new kind, only a folder in `backends/`. For anything else, say that
models are ported to numpy, in files whose `steps(x)` yields each named result, the output last. Three steps
make `--against port.py --runtime numpy` work; tests/candidates/test_new_kind.py runs their code.

1. Write the candidate. Its tensors need not have the model's names, since they are paired by value.

```python
import runpy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphcheck.candidates.kind import Kind
from graphcheck.errors import ProviderError
from graphcheck.interface.candidate import Description, Observation, Refusal, Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.ports import Interface, Origin
from graphcheck.precision import Arithmetic
from graphcheck.results import RuntimeVersion
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Trace, Traced


@dataclass(frozen=True, kw_only=True)
class NumpyCandidate(Runnable):
    path: str
    steps: Callable

    label = "numpy port"
    provider = "numpy"
    arithmetic = Arithmetic()  # plain float32

    @property
    def interface(self):
        ports = [Port("x", np.dtype(np.float32), shape=None)]
        return Interface(self.path, Origin.FOREIGN, ports, outputs=["y"], named_outputs=[], noun="port")

    def run(self, feeds):
        try:
            return Observation({"y": self.tap(feeds, sizes=()).tensors[-1]})
        except ValueError as error:
            return Observation(refusal=Refusal(ProviderError(f"{self.path} raised {error}")))

    def tap(self, feeds, sizes):
        x = feeds.arrays["x"]
        *inner, (last, y) = self.steps(x)
        tensors = [Traced("x", x.shape, x.dtype, x.copy, role="input")]
        for name, array in inner:
            tensors.append(Traced(name, array.shape, array.dtype, array.copy, node=name))
        tensors.append(Traced("y", y.shape, y.dtype, y.copy, node=last))
        return Trace(tensors, outputs=["y"], noun="port")

    def describe(self):
        return Description(RuntimeVersion("numpy", np.__version__))

    def close(self):
        pass
```

2. Write its `Kind`, which opens it from the options.

```python
class NumpyKind(Kind):
    def open(self, setting):
        path = setting.options.against
        candidate = NumpyCandidate(path=path, steps=runpy.run_path(path)["steps"])
        return {candidate.provider: Deployment.whole(candidate)}
```

3. Add "numpy" to `RUNTIMES` in `options.py`, and the `Kind` to `_KINDS` in `registry.py`.

Samples, probes, metrics, `--accept`, `zoo`, `ops` and the page then work. A real kind goes further:

    for blame among look-alikes       `parents` and `kind` of each `Traced`      onnx/taps.py
    a line in its own source          `place` of each `Traced`                   torch/eager_taps.py
    the limits of a low precision     its true `Arithmetic`                      onnx/declared.py
    probes of other sizes             dynamic axes in its `Port`s                onnx/candidate.py
    steps with a cache                `state` in its `Interface`                 torch/opening.py
    stages and reproducers            an `Explainer` from `Kind.explainer`       torch/stages.py
    faults of a fused kernel          a method of `interface/capabilities.py`    onnx/candidate.py
    a crash as a report               a process, ended by `Kind.close`           torch/process.py
    a quick start                     imports inside its `Kind`'s methods        torch/kind.py

In `onnx/`, a contrib op with hidden results is a row of `_INNER_RESULTS` in `fused.py`, and a new layout of a
folder goes in `folder.py`.
"""
