"""The Python API. Importing it imports neither torch nor onnxruntime."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from graphcheck import files
from graphcheck.errors import GraphcheckError, GraphcheckWarning, InputError, first_line
from graphcheck.files import StrPath
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.repair import request
from graphcheck.results import Comparison

if TYPE_CHECKING:
    import numpy as np

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Report(Comparison):
    """What `compare` or `fix` found; its fields are those of the JSON report."""

    __slots__ = ("_kept",)  # no field, so copies, pickles and `vars` hold plain data alone

    def tensors(self, name: str, *, own: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's and the other side's values for one layer, in torch's layout.

        Args:
            name: A module, for what it returns; or the `value` or a node of one of the `layers`.
            own: Compute the model's side from the other side's operands, so that no error is inherited.

        Raises:
            GraphcheckError: No layer has that name, or the model has been changed since.
        """
        if (kept := getattr(self, "_kept", None)) is None:
            raise InputError(
                "Only the report that compare() itself returned has tensors.",
                "compare the file, and ask that report.",
            )
        return kept.tensors(name, own=own)

    def to_pandas(self) -> Any:
        """Return the layers as a `pandas.DataFrame`."""
        from graphcheck.report import notebook

        return notebook.table(self)

    def _repr_html_(self) -> str:
        from graphcheck.report import notebook

        return notebook.framed(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def to_json(self) -> str:
        """Return the report as strict JSON."""
        return files.json_text(self.to_dict())

    def save_html(self, path: StrPath) -> None:
        """Write the report as one self-contained page."""
        from graphcheck.report import destinations, html

        destinations.check_report(path)
        files.write_atomically(path, html.render(self))

    def __str__(self) -> str:
        from graphcheck.report import terminal

        return terminal.as_text(self)


def _reporting(function: Callable[_Arguments, Report]) -> Callable[_Arguments, Report]:
    """Guard the files that a call writes, and put its error in them, as the command line does."""

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Report:
        from graphcheck.report.destinations import Destinations

        positional = dict(zip(inspect.signature(function).parameters, args, strict=False))
        destinations = Destinations(function.__name__, positional | kwargs)
        try:
            destinations.check()
            destinations.retract()
            return function(*args, **kwargs)
        except Exception as error:
            cause = error.cause if isinstance(error, GraphcheckError) else None
            for problem in destinations.fail(first_line(error) if cause is None else str(error)):
                if problem != cause:
                    error.add_note(f"A report was not written: {problem}")
            raise

    return run


@_reporting
def compare(
    model: Any,
    inputs: Any = None,
    onnx: StrPath | None = None,
    ep: str | Sequence[str] = "cpu",
    *,
    against: Any = None,
    runtime: str = ONNXRUNTIME,
    device: Any = None,
    runtime_python: StrPath | None = None,
    dump: StrPath | None = None,
    ep_options: Mapping[str, Any] | None = None,
    ep_python: StrPath | None = None,
    custom_ops: StrPath | Sequence[StrPath] = (),
    opt_level: str = "all",
    exporter: str | None = None,
    opset: int | None = None,
    export_options: Mapping[str, Any] | None = None,
    weights: StrPath | None = None,
    seed: int = 0,
    precision: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    probe: bool | None = None,
    timeout: float | None = None,
    strict: bool = False,
    no_cache: bool = False,
    html: StrPath | None = None,
    junit: StrPath | None = None,
    repro: StrPath | None = None,
    save: StrPath | None = None,
    skip_output: str | Sequence[str] = (),
    skip_input: str | Sequence[str] = (),
    accept: str | Sequence[str] = (),
    module: str | None = None,
    steps: int | None = None,
    prompt: str | None = None,
    chat: bool = False,
    prompt_length: int | None = None,
    samples: int | None = None,
    metric: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] = (),
    arg: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    to_onnx_inputs: Callable[..., Any] | None = None,
    preprocess: Callable[[Any], Any] | None = None,
) -> Report:
    """Compare a model with its ONNX export, a given file, another module or a dump, layer by layer.

    The model, the inputs and the random generators are left as they were.

    Args:
        model: A `torch.nn.Module`, or a MODEL as the command line spells it.
        inputs: A sample (a tensor, a tuple of arguments or a dict of keywords), a list of samples,
            any other iterable of them such as a DataLoader, or a path as for `--inputs`.
        against: What to check: a file of any runtime, or another module or MODEL, which gets the same inputs.
        probe: True for all probes, and False for none. By default a few other sizes and values are tried.
        export_options: Keywords for `torch.onnx.export`, as `EXPORT_OPTIONS` in a model file.
        state, to_onnx_inputs, preprocess: As `STATE` and the functions of these names in a model file.
        The others are the options of `graphcheck compare`.

    Raises:
        GraphcheckError: The check could not be made. A mismatch is a result, not an exception; so is the
            verdict "error", of a run that had nothing to compare.
    """
    call = dict(locals())

    from graphcheck import pipeline
    from graphcheck.explain.keeping import Kept
    from graphcheck.report import next_command

    options, kept = _options(call), Kept()

    def work(subject: Any, kind: Any) -> Comparison:
        comparison = pipeline.compare(subject, options, kind=kind, kept=kept)
        return next_command.with_next(comparison, model, options) if _fits_a_command(call) else comparison

    try:
        report = _run(call, options, work)
    except BaseException:
        kept.discard()
        raise
    object.__setattr__(report, "_kept", kept)
    return report


@_reporting
def fix(
    model: Any,
    inputs: Any = None,
    onnx: StrPath | None = None,
    ep: str | Sequence[str] = "cpu",
    *,
    out: StrPath,
    time_limit: float = request.SECONDS,
    max_size: float | None = None,
    **options: Any,
) -> Report:
    """Write an ONNX file to `out` that passes `compare`, and return its report with the `changes`.

    With no repair nothing is written, and the report is the first file's, with the verdict "mismatch".

    Args:
        out: The file to write; if `onnx` is a folder, the folder.
        time_limit: Seconds for the search.
        max_size: The most megabytes that the result may take.
        The others are those of `compare`.

    Raises:
        GraphcheckError: The check could not be made, or `out` holds a file that graphcheck did not write.
    """
    bound = inspect.signature(compare).bind(model, inputs, onnx, ep, **options)
    bound.apply_defaults()
    settings = _options(bound.arguments)
    asked = request.FixRequest(Path(out), time_limit, max_size)
    asked.check(model, settings)

    from graphcheck.runtime import default_build

    default_build.imported()  # whose quantizer `run` imports
    from graphcheck.repair import run

    return _run(
        bound.arguments,
        settings,
        lambda subject, kind: run.fix(subject, settings, asked, kind.workers),
    )


def _options(call: Mapping[str, Any]) -> Options:
    """Read the arguments of `compare`."""

    def several(given: Any) -> tuple[Any, ...]:
        return (given,) if isinstance(given, str | os.PathLike) or callable(given) else tuple(given)

    fields = {field.name: call[field.name] for field in dataclasses.fields(Options) if field.name in call}
    for name in ("ep", "custom_ops", "skip_output", "skip_input", "accept", "metric"):
        fields[name] = several(call[name])
    fields["ep_options"] = {key: str(value) for key, value in (call["ep_options"] or {}).items()}
    fields["inputs"] = call["inputs"] if isinstance(call["inputs"], str | os.PathLike) else None
    fields["device"] = None if call["device"] is None else str(call["device"])
    fields["arg"] = dict(call["arg"] or {})
    return Options(**fields, cache=not call["no_cache"], pictures=True)


def _fits_a_command(call: Mapping[str, Any]) -> bool:
    """Say whether a call names its model and its inputs as the command line does, and adds no code."""
    names_model = isinstance(call["model"], str | os.PathLike)
    names_inputs = isinstance(call["inputs"], str | os.PathLike | None)
    adds_code = any(call[name] for name in ("export_options", "state", "to_onnx_inputs", "preprocess"))
    return names_model and names_inputs and not adds_code


def _run(call: Mapping[str, Any], options: Options, work: Callable[[Any, Any], Comparison]) -> Report:
    """Load the model, do the `work` with it and the kind of candidate, and save the reports."""
    from graphcheck import preflight
    from graphcheck.loading import hooks, models
    from graphcheck.report import saving
    from graphcheck.runtime.client import Workers

    with Workers() as workers:
        kind = preflight.start(options, workers)
        names = {"STATE": call["state"], **{name: call[name] for name in ("to_onnx_inputs", "preprocess")}}
        given = dataclasses.replace(hooks.read(names, "the call"), origin="")
        inputs = call["inputs"] if options.inputs is None else None
        subject = models.from_objects(call["model"], inputs, options, given)
        subject.export_options = {**subject.export_options, **(call["export_options"] or {})}
        report = Report(**vars(work(subject, kind)))
    saving.save(report, call["html"], call["junit"])
    return report


def assert_close(
    model: Any, inputs: Any = None, onnx: StrPath | None = None, ep: Any = "cpu", **options: Any
) -> None:
    """Raise `AssertionError`, with the root causes as its message, unless `compare` passes.

    A pass raises a `GraphcheckWarning` for each of its warnings and gaps, since it returns no report to read.
    """
    __tracebackhide__ = True
    report = copy.copy(compare(model, inputs, onnx, ep, **options))  # a traceback keeps no tensors alive
    if report.verdict != "pass":
        raise AssertionError(str(report))

    from graphcheck.report import wording

    for caveat in wording.caveats(report):
        warnings.warn(caveat, GraphcheckWarning, stacklevel=2)
