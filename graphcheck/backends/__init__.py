"""A folder for each runtime that has its own converter and files. Start with `driver.py`, which each fulfils.

All but a folder's `__init__.py` runs in the worker, whose environment may hold only numpy and that runtime.

A built-in runtime is a folder here and a line in `backend_registry.py`. Another package adds one through an
entry point. Say that a `.mlp` file is an `.npz` archive of matrices, each followed by a ReLU:

```toml
[project.entry-points."graphcheck.runtimes"]
mlp = "mlp_runtime:BACKEND"
```

```python
import numpy as np

from graphcheck.backends.driver import Backend, Driver, Executable, NodeResult, Op, Port, TappedRun, Traits

BACKEND = Backend(title="MLP", suffixes=(".mlp",), install="pip install mlp", driver="mlp_runtime:MlpDriver")


class MlpDriver(Driver):
    def version(self):
        return np.__version__

    def load(self, path, *, plain):
        return Mlp(list(np.load(path).values()))


class Mlp(Executable):
    def __init__(self, matrices):
        self.matrices = matrices

    def traits(self):
        x = Port("x", np.dtype("float32"), ("batch", self.matrices[0].shape[1]))
        return Traits(inputs=[x], outputs=["y"])

    def run(self, feeds):
        return {"y": self.steps(feeds["x"])[-1].values}

    def tap(self, feeds, only=None):
        steps = self.steps(feeds["x"])
        return TappedRun(steps, outputs={"y": steps[-1].name})

    def steps(self, x):
        steps, last = [], "x"
        for number, matrix in enumerate(self.matrices):
            x = x @ matrix.T
            steps.append(NodeResult(f"product{number}", x, "MatMul", [last], Op.PRODUCT))
            x, last = np.maximum(x, 0), f"relu{number}"
            steps.append(NodeResult(last, x, "Relu", [steps[-1].name]))
        return steps
```

`graphcheck compare model.py --against model.mlp` now names a wrong layer. The module with `BACKEND` is
imported in graphcheck's own process, so import the runtime itself only in the driver's module.
"""
