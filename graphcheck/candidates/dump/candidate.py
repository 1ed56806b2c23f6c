"""A dump holds one run, has no graph, and may lack layers."""

from __future__ import annotations

import collections
import dataclasses
from dataclasses import dataclass

from graphcheck import layouts
from graphcheck.candidates import Asked, Outputs
from graphcheck.dumps.dump import Dump
from graphcheck.graph.ops import kind_of
from graphcheck.options import Options
from graphcheck.precision import FP32, POLICIES, Tolerance
from graphcheck.results import Gap
from graphcheck.tensors.trace import Trace, Traced

_NEED_A_GRAPH = ("probe", "ep", "ep_options", "ep_python", "opt_level", "exporter", "opset")


@dataclass(frozen=True)
class DumpCandidate:
    """Whatever the sample, it gives the run that it holds."""

    dump: Dump
    label: str
    in_series: bool = False  # it is one of several samples, so its number says which
    provider = None
    runs = False

    @property
    def notices(self) -> list[str]:
        return self.dump.notices

    def tolerance(self, options: Options, sample: Asked | None = None) -> Tolerance:
        policy = POLICIES[self.dump.precision if options.precision == "auto" else options.precision]
        return Tolerance(policy, FP32, options.rtol, options.atol, options.max_error)

    def gaps(self, options: Options) -> list[Gap]:
        """Name the tensors that could not be read, and the options that a dump cannot honour."""
        given = (name for name in _NEED_A_GRAPH if getattr(options, name) != getattr(Options(), name))
        given = (name for name in given if getattr(options, name) is not False)  # --no-probe is honoured
        flags = (name.replace("_options", "_option").replace("_", "-") for name in given)
        why = "a dump holds one run, and cannot be run again"
        return [*self.dump.gaps, *(Gap(f"--{flag}", why) for flag in flags)]

    def outputs(self, sample: Asked) -> Outputs:
        """Return those that the dump marks; most formats mark none."""
        return self.dump.store().results()

    def trace(self, sample: Asked) -> Trace:
        """Give a layout to arrays that name none, where only blocking fits them to the model's tensors."""
        trace, shapes = self.dump.store(), {shape for shape in sample.shapes if len(shape) > 1}
        unnamed = [] if self.dump.names_layouts else [item for item in trace.tensors if not item.layout]
        fitting = {
            device: {
                name for shape in shapes for name in layouts.fitting(device, shape) if layouts.pads(name)
            }
            for device in {item.shape for item in unnamed if len(item.shape) > 3} - shapes
        }
        # One device writes few layouts, so the one that explains most shapes is the likeliest.
        votes = collections.Counter(name for names in fitting.values() for name in names)

        def translated(item: Traced) -> Traced:
            names = fitting.get(item.shape, ())
            likeliest = min(names, key=lambda name: (-votes[name], layouts.NAMES.index(name)), default=None)
            return dataclasses.replace(item, layout=item.layout or likeliest, kind=kind_of(item.op))

        return Trace([*map(translated, trace.tensors)], trace.outputs)

    def close(self) -> None:
        """Nothing is held open."""
