"""Loads the model, and writes each side that was asked for."""

from __future__ import annotations

import dataclasses
import fnmatch
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcheck import disk, progress, time_limits
from graphcheck._version import __version__
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.dump_command.torch_side import TorchSide
from graphcheck.dumps import Dump, open_dump
from graphcheck.dumps.diff import diff
from graphcheck.dumps.writer import Writer, destination, staged
from graphcheck.errors import GraphcheckError, InputError
from graphcheck.loading.failures import forward_failed
from graphcheck.loading.models import load
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.reference.record import record
from graphcheck.reference.tape import Tape
from graphcheck.results import Comparison

REPORT_FORMAT = 1


@dataclass(frozen=True)
class DumpRequest:
    """What to write, and where."""

    folder: Path
    sides: tuple[str, ...] = ("torch",)
    layout: str | None = None
    only: tuple[str, ...] = ()
    values: bool = True
    optimized: bool = False  # tap the graph that onnxruntime's optimizer makes, not the one that was written

    def wants(self, name: str, op: str, modules: list[str]) -> bool:
        """A pattern picks a module with all inside it, or is a glob of names, ops or modules."""
        paths = [module.rsplit(".", up)[0] for module in modules for up in range(module.count(".") + 1)]
        texts = (name, op, op.removeprefix("aten."), *paths)
        return any(
            text == pattern or fnmatch.fnmatchcase(text, pattern) for text in texts for pattern in self.only
        )


def dump(spec: str, options: Options, request: DumpRequest) -> dict[str, Any]:
    """Write the first sample's run, and return what was written."""
    with staged(request.folder, request.sides) as folders:
        return dump_into(folders, spec, options, request)


def dump_into(folders: dict[str, Path], spec: str, options: Options, request: DumpRequest) -> dict[str, Any]:
    """Do the same, for a caller who has `staged` the folders of the sides."""
    subject = load(spec, options)
    if subject.module is None and "torch" in request.sides:
        raise InputError(f"{spec} has no torch side.", "give --side onnx.")
    if len(options.ep) > 1:
        raise InputError("A dump holds one provider's run.", "give one --ep.")
    notices, sides = list[str](), []
    if len(subject.samples) > 1 or subject.more:
        count = subject.total if subject.more else len(subject.samples)
        notices.append(f"The first of {count or 'the'} samples was dumped.")
    notices += [f"Passed over {gap.what}: {gap.why}" for gap in subject.gaps]
    for side, folder in folders.items():
        writer = Writer(folder, request.layout, request.values)
        notices += _write_side(side, subject, options, request, writer)
        path = destination(request.folder, side, request.sides)
        sides.append({"side": side, "path": str(path), "tensors": len(writer.records)})
    notices = [*subject.notices, *notices]  # only now, as a run may have replaced made-up inputs
    return {"format": REPORT_FORMAT, "model": spec, "sides": sides, "notices": list(dict.fromkeys(notices))}


def compare_statistics(subject: Subject, options: Options, candidate: Dump) -> Comparison:
    """Check a dump that has no values to adopt, against the statistics of the reference's own run."""
    side = "onnx" if subject.module is None else "torch"
    with disk.scratch_folder() as folder:
        request = DumpRequest(folder, (side,), values=False)
        plain = dataclasses.replace(options, dump=None, opt_level="none")
        notices = _write_side(side, subject, plain, request, Writer(request.folder, values=False))
        gaps = DumpCandidate(candidate, options).gaps
        comparison = diff(open_dump(folder), candidate, options, gaps, left_is_temporary=True)
    notices = [*subject.notices, *notices, *comparison.notices]
    return dataclasses.replace(comparison, model=subject.name, notices=notices)


def _write_side(
    side: str, subject: Subject, options: Options, request: DumpRequest, writer: Writer
) -> list[str]:
    wanted = request.wants if request.only else None
    header: dict[str, Any]
    notices: list[str]
    if side == "torch":
        progress.step("dumping the torch side")
        written = TorchSide(_record(subject, options), writer, wanted)
        written.write()
        header, notices = {"outputs": written.outputs, "calls": written.calls}, []
    else:
        from graphcheck.dump_command import candidate_side

        with time_limits.for_runs(options.timeout):
            header, notices = candidate_side.write(subject, options, writer, wanted, request.optimized)
    if not writer.records:
        raise InputError(
            f"No tensor of the {side} side matches --only {' '.join(request.only)}.",
            "give a module's name or a glob, such as 'layer1.*'.",
        )
    host = sum(not record["layout"] for record in writer.records)
    if writer.layout and host:
        notices.append(
            f"{host} {side} tensors have a rank that {writer.layout} is not for, and stay in host order."
        )
    versions = {
        "graphcheck": __version__,
        "torch": importlib.metadata.version("torch"),
        **header.pop("environment", {}),
    }
    writer.finish(model=subject.name, side=side, seed=options.seed, environment=versions, **header)
    return notices


def _record(subject: Subject, options: Options) -> Tape:
    try:
        return record(subject, subject.samples[0], options.seed)
    except GraphcheckError:
        raise
    except Exception as error:
        raise forward_failed(subject, subject.samples[0], error) from error
