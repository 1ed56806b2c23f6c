"""The Python API. Importing it imports neither torch nor onnxruntime."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

from graphcheck import files
from graphcheck.errors import GraphcheckError, first_line
from graphcheck.files import StrPath
from graphcheck.options import Options
from graphcheck.results import Comparison

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Report(Comparison):
    """What `compare` found; its fields are those of the JSON report."""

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
            known = isinstance(error, GraphcheckError)
            for problem in destinations.fail(str(error) if known else first_line(error)):
                if problem not in str(error):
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
    dump: StrPath | None = None,
    ep_options: Mapping[str, Any] | None = None,
    ep_python: StrPath | None = None,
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
    probe: bool = False,
    strict: bool = False,
    no_cache: bool = False,
    html: StrPath | None = None,
    junit: StrPath | None = None,
    repro: StrPath | None = None,
    skip_output: str | Sequence[str] = (),
    module: str | None = None,
    steps: int | None = None,
    samples: int | None = None,
    metric: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] = (),
    arg: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    to_onnx_inputs: Callable[..., Any] | None = None,
    preprocess: Callable[[Any], Any] | None = None,
) -> Report:
    """Compare a model with its ONNX export, a given file or a dump, layer by layer.

    The model, the inputs and the random generators are left as they were.

    Args:
        model: A `torch.nn.Module`, or a MODEL as the command line spells it.
        inputs: A sample (a tensor, a tuple of arguments or a dict of keywords), a list of samples,
            any other iterable of them such as a DataLoader, or a path as for `--inputs`.
        export_options: Keywords for `torch.onnx.export`, as `EXPORT_OPTIONS` in a model file.
        state, to_onnx_inputs, preprocess: As `STATE` and the functions of these names in a model file.
        The others are the options of `graphcheck compare`.

    Raises:
        GraphcheckError: The check could not be made. A mismatch is a result, not an exception.
    """
    import os

    from graphcheck import pipeline
    from graphcheck.loading import hooks, models
    from graphcheck.report import saving
    from graphcheck.runtime.client import Workers

    in_file = isinstance(inputs, str | os.PathLike)
    options = Options(
        onnx=onnx,
        dump=dump,
        ep=(ep,) if isinstance(ep, str) else tuple(ep),
        ep_options={key: str(value) for key, value in (ep_options or {}).items()},
        ep_python=ep_python,
        opt_level=opt_level,
        exporter=exporter,
        opset=opset,
        inputs=inputs if in_file else None,
        weights=weights,
        seed=seed,
        precision=precision,
        rtol=rtol,
        atol=atol,
        max_error=max_error,
        probe=probe,
        strict=strict,
        cache=not no_cache,
        repro=repro,
        pictures=True,
        skip_output=(skip_output,) if isinstance(skip_output, str) else tuple(skip_output),
        module=module,
        steps=steps,
        samples=samples,
        metric=(metric,) if isinstance(metric, str) or callable(metric) else tuple(metric),
        arg=dict(arg or {}),
    )
    with Workers() as workers:
        pipeline.start_workers(options, workers)
        names = {"STATE": state, "to_onnx_inputs": to_onnx_inputs, "preprocess": preprocess}
        given = dataclasses.replace(hooks.read(names, "the call"), origin="")
        subject = models.from_objects(model, None if in_file else inputs, options, given)
        subject.export_options = {**subject.export_options, **(export_options or {})}
        report = Report(**vars(pipeline.compare(subject, options, workers=workers)))
    saving.save(report, html, junit)
    return report


def assert_close(
    model: Any, inputs: Any = None, onnx: StrPath | None = None, ep: Any = "cpu", **options: Any
) -> None:
    """Raise `AssertionError`, with the root causes as its message, unless `compare` passes."""
    __tracebackhide__ = True
    report = compare(model, inputs, onnx, ep, **options)
    if report.verdict != "pass":
        raise AssertionError(str(report))
