"""Runs a float graph in this process, and not in a worker, so that its tensors cross without a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.errors import first_line
from graphcheck.repair import surgery
from graphcheck.repair.surgery import Unfit
from graphcheck.runtime import in_process

Arrays = Mapping[str, np.ndarray]  # by their names in a graph


class FloatSession:
    """A float graph on the CPU, as it is written, with no optimization."""

    def __init__(self, model: ir.Model) -> None:
        sessions = in_process.Sessions()
        sessions.settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy is next

        surgery.prune(model)
        self._input_dtypes = {port.name: port.dtype.numpy() for port in model.graph.inputs}
        self._output_names = [port.name for port in model.graph.outputs]
        try:
            self._session = sessions.open(surgery.as_proto(model).SerializeToString())
        except Exception as error:
            raise Unfit(f"the float graph does not load: {first_line(error)}") from error

    def run(self, feeds: Arrays, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Return the inputs, in the types that this graph takes, and the outputs with these names, or all."""
        names = self._output_names if names is None else list(names)
        inputs = {name: feeds[name].astype(dtype, copy=False) for name, dtype in self._input_dtypes.items()}
        try:
            outputs = in_process.run_limited(self._session, names, inputs, "It")
        except Exception as error:
            raise Unfit(f"the float graph does not run: {first_line(error)}") from error
        return inputs | dict(zip(names, outputs, strict=True))
