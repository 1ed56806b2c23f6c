"""Makes and checks the keywords of `torch.onnx.export`, from the model's `EXPORT_OPTIONS` and the run's."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading.subject import Subject
from graphcheck.options import Options

Keywords = dict[str, Any]

# Options that print, write files or take the weights out, and do not change the graph.
_IGNORED = {
    "artifacts_dir",
    "dump_exported_program",
    "export_params",
    "external_data",
    "f",
    "fallback",
    "profile",
    "report",
    "verbose",
    "verify",
}
_OLDEST_OPSET = 7  # torch exports to no older one


def keywords_for(subject: Subject, options: Options, *, optimize: bool) -> Keywords:
    """Return the model's own keywords, overruled by the run's options. "dynamo" is always among them."""
    keywords = {name: value for name, value in subject.export_options.items() if name not in _IGNORED}
    if options.exporter:
        keywords["dynamo"] = options.exporter == "dynamo"
    else:
        keywords["dynamo"] = bool(keywords.get("dynamo", True))
    if subject.program is not None and not keywords["dynamo"]:
        raise InputError(f"The legacy exporter cannot take {subject.name}.", "leave --exporter out.")
    if options.opset is not None:
        keywords["opset_version"] = options.opset
    if not optimize:
        keywords["optimize" if keywords["dynamo"] else "do_constant_folding"] = False
    return keywords


def exporter_of(keywords: Keywords) -> str:
    """Return the name of the exporter that these keywords choose."""
    return "dynamo" if keywords["dynamo"] else "legacy"


def check(subject: Subject, keywords: Keywords) -> None:
    """Raise `InputError` for a keyword or an opset that does not exist."""
    import onnx

    known = inspect.signature(torch.onnx.export).parameters.keys() - {"model", "args", "kwargs"}
    unknown = sorted(map(str, keywords.keys() - known))
    if unknown:
        raise InputError(
            f"EXPORT_OPTIONS of {subject.name} holds {', '.join(unknown)}, which is no option of the export.",
            "use keywords of torch.onnx.export, such as opset_version or dynamic_shapes.",
        )
    opset = keywords.get("opset_version")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and opset not in range(_OLDEST_OPSET, newest + 1):
        raise InputError(
            f"There is no opset {opset!r} to export to.", f"choose one from {_OLDEST_OPSET} to {newest}."
        )


def split_axes(subject: Subject, keywords: Keywords) -> tuple[Keywords, dynamic.Axes | None]:
    """Return the keywords to pass on, and the dynamic axes that must still be spelled for the exporter.

    Each exporter has its own keyword for dynamic axes. That one stays as the user wrote it. The other's is
    taken out and translated, and with neither, the axes are those in which the samples differ.
    """
    rest = {name: value for name, value in keywords.items() if name not in ("dynamic_shapes", "dynamic_axes")}
    understood = "dynamic_shapes" if keywords["dynamo"] else "dynamic_axes"
    if keywords.get(understood):
        return {**rest, understood: keywords[understood]}, None
    if subject.program is not None:  # its axes were settled when it was captured
        return rest, None
    return rest, dynamic.of_model(subject)
