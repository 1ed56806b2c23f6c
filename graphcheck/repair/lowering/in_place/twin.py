"""The given files in float, with the rounding of each weight and of each operand behind a switch.

A weight is an input, and is fed rounded or not. An operand goes through an `If` that rounds it or not. The
operands are outputs too, even from within a branch, so the twin also shows what each matrix is multiplied by.

The invariant: with every switch off, the matrices are the reference's. So all that a run differs by comes
from the switches that are on.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphcheck.repair import surgery
from graphcheck.repair.lowering import switches
from graphcheck.repair.lowering.calibration import ChannelStatistics
from graphcheck.repair.lowering.calls import KeptCall, Play
from graphcheck.repair.lowering.float_session import Arrays, FloatSession
from graphcheck.repair.lowering.in_place import tapping
from graphcheck.repair.lowering.in_place.blocks import Operands
from graphcheck.repair.lowering.in_place.grids import AS_GIVEN
from graphcheck.repair.lowering.in_place.matrices import Matrix
from graphcheck.repair.lowering.in_place.uses import WeightUse
from graphcheck.repair.lowering.in_place.workpiece import Workpiece
from graphcheck.repair.lowering.scoring import run_deployed
from graphcheck.repair.lowering.trials import Trials
from graphcheck.repair.surgery import Editor

_MOST_VECTORS = 2048  # of one matrix's operands that are kept; each more tells less, and all take memory


class ErrorSource(NamedTuple):
    """One source of error, in a matrix's first form."""

    matrix: Matrix
    of_operand: bool  # or else of the matrix itself


class _Switch(NamedTuple):
    """An input of a twin."""

    matrix: Matrix
    use: WeightUse  # in the given file
    role: str | int  # "weight", "rounds" or "factors"; or the position of a companion


class _TwinFile:
    """One file's twin."""

    def __init__(self, edit: Editor, uses: Sequence[tuple[WeightUse, Matrix]]) -> None:
        self._edit = edit
        self._outputs = list(edit.graph.outputs)
        self.switches: dict[str, _Switch] = {}
        self.taps: dict[str, list[_Switch]] = collections.defaultdict(
            list
        )  # who multiplies each tapped operand
        self._inputs: dict[tuple[object, ...], ir.Value] = {}

        operands = [self._put_in_float(use, matrix) for use, matrix in uses]
        owners = tapping.owners_of_bodies(edit.graph)
        tapped: dict[tuple[ir.Value, ir.Graph], str] = {}
        for (use, matrix), copy in zip(uses, operands, strict=True):
            if copy is not None:
                operand = copy.inputs[0], copy.graph  # as the other uses have left it
                if operand not in tapped:
                    tapped[operand] = tapping.tap(edit, copy.outputs[0], use.float_type, owners) or ""
                if tapped[operand]:
                    self.taps[tapped[operand]].append(_Switch(matrix, use, "operand"))

        self._outputs = list(edit.graph.outputs)[: len(self._outputs)]
        self.output_names = [value.name for value in self._outputs]
        self.behind_labels = self._tap_floats_behind_labels()
        surgery.prune_with_weights(edit.model)
        self.session = FloatSession(edit.model)

    def _put_in_float(self, use: WeightUse, matrix: Matrix) -> ir.Node | None:
        """Replace a use, and return the node that copies its operand; None for a table."""
        edit = self._edit
        weight = self._input(_Switch(matrix, use, "weight"), use.float_type)
        companions = [
            self._input(_Switch(matrix, use, n), use.float_type) for n in range(len(matrix.companions))
        ]
        with edit.beside(use.node):
            operand = copy = use.operand if use.is_a_table else edit.add("Identity", [use.operand], use.name)
            if use.rounds_operand:
                is_on = self._input(_Switch(matrix, use, "rounds"), np.dtype(bool))
                factors = self._input(_Switch(matrix, use, "factors"), use.float_type)
                operand = switches.rounded_if(
                    edit, is_on, operand, functools.partial(_add_grid, factors=factors)
                )
            results = use.in_float(edit, operand, weight, companions)
        use.replace_by(results)
        return None if use.is_a_table else copy.producer()

    def _input(self, switch: _Switch, dtype: np.dtype) -> ir.Value:
        key = switch.matrix, switch.role, switch.use.layout
        if key not in self._inputs:
            value = ir.val(self._edit.fresh_name(f"switch_{switch.role}"), surgery.dtype_of(dtype))
            if switch.role == "weight":  # some operators' shape inference asks for these
                value.shape = ir.Shape(switch.use.layout.shape_of(*switch.matrix.shape))
            elif isinstance(switch.role, int):
                value.shape = ir.Shape(switch.matrix.companions[switch.role].shape)
            self._edit.graph.inputs.append(value)
            self._inputs[key] = value
            self.switches[value.name] = switch
        return self._inputs[key]

    def _tap_floats_behind_labels(self) -> dict[str, list[str]]:
        """Return for each output the floats that show how it moves. Labels and indices seldom do."""
        shown = {}
        for output in self._outputs:
            floats = switches.last_floats([output]) if output.dtype and output.dtype.is_integer() else ()
            self._edit.graph.outputs.extend([value for value in floats if not value.is_graph_output()])
            shown[output.name] = sorted(value.name for value in floats)
        return shown


def _add_grid(edit: Editor, value: ir.Value, *, factors: ir.Value) -> ir.Value:
    """Add nodes that round a value as an integer product does, with its outliers moved."""
    smoothed = edit.add("Div", [value, factors], value.name)
    grid = edit.add("DynamicQuantizeLinear", [smoothed], value.name, results=3).producer()
    return edit.add("Mul", [edit.add("DequantizeLinear", grid.outputs, value.name), factors], value.name)


class Twin:
    """The twins of all files that have a matrix. Any other file runs as it was given."""

    def __init__(self, workpiece: Workpiece, trials: Trials) -> None:
        self._given = trials.given
        self._check_time = trials.shop.check_time
        self._files = {part: _TwinFile(edit, uses) for part, edit, uses in workpiece.copies()}
        self._exact: dict[tuple[object, ...], np.ndarray] = {}  # shared by the files
        self._off = {part: self._feeds_for_off(file) for part, file in self._files.items()}
        self._unswitched: dict[KeptCall, Arrays] = {}

    def _feeds_for_off(self, file: _TwinFile) -> dict[str, np.ndarray]:
        feeds = {}
        for name, (matrix, use, role) in file.switches.items():
            if role == "weight":
                key = matrix, use.layout
                if key not in self._exact:
                    self._exact[key] = use.layout.arrange(matrix.original.read()).astype(
                        use.float_type, copy=False
                    )
                feeds[name] = self._exact[key]
            elif isinstance(role, int):
                feeds[name] = matrix.companions[role]
            else:
                feeds[name] = np.array(False if role == "rounds" else 1.0)
        return feeds

    def _feeds_for_on(self, file: _TwinFile, roundings: Collection[ErrorSource]) -> dict[str, np.ndarray]:
        feeds = {}
        for name, (matrix, use, role) in file.switches.items():
            if ErrorSource(matrix, of_operand=role in ("rounds", "factors")) not in roundings:
                continue
            if role == "weight":
                feeds[name] = use.layout.arrange(matrix.values_in(matrix.first_form)).astype(
                    use.float_type, copy=False
                )
            elif role == "rounds":
                feeds[name] = np.array(True)
            elif role == "factors" and matrix.factors is not None:
                feeds[name] = matrix.factors.reshape(use.channel_shape)
            elif isinstance(role, int) and matrix.first_form == AS_GIVEN:
                feeds[name] = matrix.uses[0].companions()[role].values
        return feeds

    # What the matrices are multiplied by.

    def observe(self, samples: Sequence[Play]) -> None:
        """Give each matrix its work on these samples, and what rounding it needs to know of its operands."""
        vectors: dict[Matrix, list[np.ndarray]] = collections.defaultdict(list)
        most_per_sample = math.ceil(_MOST_VECTORS / len(samples))
        for sample in samples:
            self._check_time()
            of_sample: dict[Matrix, list[np.ndarray]] = collections.defaultdict(list)
            for use, matrix, operand in self._operands_on(sample):
                matrix.work += operand.size // operand.shape[use.channel_axis] * math.prod(matrix.shape)
                if use.rounds_operand:
                    channels = ChannelStatistics.of(operand, use.channel_axis)
                    matrix.channels = channels if matrix.channels is None else matrix.channels + channels
                elif matrix.first_form.block:
                    of_sample[matrix].append(operand.reshape(-1, matrix.shape[1]))
            for matrix, pieces in of_sample.items():
                rows = np.concatenate(pieces, dtype=np.float32)
                rows = rows[:: math.ceil(len(rows) / most_per_sample)]
                vectors[matrix].append(rows[np.isfinite(rows).all(axis=1)])

        while vectors:
            matrix, pieces = vectors.popitem()
            if any(map(len, pieces)):
                matrix.operands = Operands(np.concatenate(pieces))

    def _operands_on(self, sample: Play) -> Iterator[tuple[WeightUse, Matrix, np.ndarray]]:
        def run(call: KeptCall, feeds: Arrays) -> Arrays:
            file = self._files.get(call.part)
            return self._run(call, feeds, switched={}, further=file.taps if file else ())

        for call, outputs in sample.on(run):
            taps = self._files[call.part].taps if call.part in self._files else {}
            for name, readers in taps.items():
                if outputs[name].size:  # and not from a branch that was not taken
                    yield from ((use, matrix, outputs[name]) for matrix, use, _ in readers)

    # What a rounding does.

    def outputs(
        self, samples: Sequence[Play], roundings: Collection[ErrorSource]
    ) -> Iterator[tuple[KeptCall, Arrays]]:
        """Yield each call with its outputs and the floats behind its labels, with only these roundings."""
        switched = {part: self._feeds_for_on(file, roundings) for part, file in self._files.items()}
        for sample in samples:
            is_untouched = True  # as the encoder is by the decoder's switches

            def run(call: KeptCall, feeds: Arrays) -> Arrays:
                nonlocal is_untouched
                is_untouched = is_untouched and not switched.get(call.part)
                if is_untouched and call in self._unswitched:
                    return self._unswitched[call]
                further = [name for names in self.behind_labels(call).values() for name in names]
                outputs = self._run(call, feeds, switched.get(call.part, {}), further)
                if is_untouched:
                    self._unswitched[call] = outputs
                return outputs

            yield from sample.on(run)

    def behind_labels(self, call: KeptCall) -> Mapping[str, list[str]]:
        """Return for each integer output of a call's file the names of the floats that it is chosen from."""
        return self._files[call.part].behind_labels if call.part in self._files else {}

    def _run(self, call: KeptCall, feeds: Arrays, switched: Arrays, further: Collection[str]) -> Arrays:
        if call.part not in self._files:
            return run_deployed(self._given, call, feeds)
        file = self._files[call.part]
        names = list(dict.fromkeys([*file.output_names, *further]))
        outputs = file.session.run({**feeds, **self._off[call.part], **switched}, names)
        return {name: outputs[name] for name in names if isinstance(outputs[name], np.ndarray)}
