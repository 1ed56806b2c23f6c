"""The options of `compare`, for every command that shares some of them."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from graphcheck.backend_registry import BUILT_IN
from graphcheck.errors import InputError
from graphcheck.options import EXPORTERS, OPT_LEVELS, PRECISIONS, RUNTIMES, Options

_STANDARD_OUTPUT = 1  # its descriptor; `sys.stdout` is redirected by now
_SPELLINGS = {"true": "True", "false": "False", "null": "None"}  # as JSON, YAML and TOML have them


def _choice(values: tuple[str, ...]) -> click.Choice:
    return click.Choice(values, case_sensitive=False)


class _Runtime(click.Choice):
    """Lists graphcheck's own runtimes, and leaves any other name to `Options`, as a package may add it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).lower()


FLAGS: dict[str, Callable[[Any], Any]] = {
    "onnx": click.option(
        "--onnx", metavar="PATH", help="Check this file, folder or hf:REPO/PATH in place of exporting."
    ),
    "against": click.option(
        "--against",
        metavar="PATH",
        help="Check this in place of converting: ONNX, .xml, .tflite, .pte, .param, or another MODEL.",
    ),
    "runtime": click.option(
        "--runtime",
        type=_Runtime([*RUNTIMES, *BUILT_IN], case_sensitive=False),
        help="Convert for this runtime, and check that (default onnxruntime).",
    ),
    "device": click.option(
        "--device", metavar="NAME", help="Where that runs, such as torch's cuda or mps, or OpenVINO's GPU."
    ),
    "runtime_python": click.option(
        "--runtime-python", metavar="PATH", help="Run the runtime and its converter in this interpreter."
    ),
    "module": click.option("--module", metavar="NAME", help="The file holds only this submodule."),
    "steps": click.option(
        "--steps",
        type=int,
        metavar="N",
        help="Calls of a model with a cache or state: the prompt, then steps.",
    ),
    "prompt": click.option(
        "--prompt", metavar="TEXT", help="The one prompt, or that for each picture of --inputs."
    ),
    "chat": click.option("--chat", is_flag=True, help="Put each prompt in the model's chat template."),
    "prompt_length": click.option(
        "--prompt-length",
        type=int,
        metavar="N",
        help="Fill or cut each prompt to N tokens, to get past a sliding window or a rotary scaling.",
    ),
    "dump": click.option(
        "--dump", metavar="DIR", help="Check a device's dump in place of running onnxruntime."
    ),
    "ep": click.option(
        "--ep",
        metavar="NAME",
        multiple=True,
        help="Execution provider (default cpu); repeat to check several.",
    ),
    "ep_options": click.option(
        "--ep-option", "ep_options", metavar="KEY=VALUE", multiple=True, help="An option of the provider."
    ),
    "ep_python": click.option("--ep-python", metavar="PATH", help="Run the provider in this interpreter."),
    "custom_ops": click.option(
        "--custom-ops", metavar="LIBRARY", multiple=True, help="A library of onnxruntime's custom operators."
    ),
    "opt_level": click.option(
        "--opt-level", type=_choice(OPT_LEVELS), help="onnxruntime's graph optimization (default all)."
    ),
    "exporter": click.option("--exporter", type=_choice(EXPORTERS), help="Default dynamo."),
    "opset": click.option("--opset", type=int, metavar="N", help="The ONNX opset to export."),
    "inputs": click.option(
        "--inputs",
        metavar="PATH",
        help="A file of arrays, an image, a sound, a .txt with one text a line, or a folder of such files; "
        "or pairs of texts, or pictures with prompts, as .tsv, .csv or .jsonl.",
    ),
    "samples": click.option("--samples", type=int, metavar="N", help="Use at most N samples."),
    "metric": click.option(
        "--metric",
        metavar="NAME[>=X]",
        multiple=True,
        help="Agreement over all samples: top1, top5, kl, cosine, snr, iou, boxes (also of a raw head), "
        "rank (a reranker's order), text or wer (what each side generates). "
        "Put a bound in quotes, as in 'top1>=0.99'.",
    ),
    "arg": click.option(
        "--arg", metavar="KEY=VALUE", multiple=True, help="An argument for the model's constructor."
    ),
    "weights": click.option(
        "--weights", metavar="FILE[:KEY]", help="A state dict, a checkpoint or a folder of shards."
    ),
    "seed": click.option("--seed", type=int, metavar="N", help="Seed of the random generators (default 0)."),
    "precision": click.option(
        "--precision", type=_choice(PRECISIONS), help="The arithmetic that you accept (default auto)."
    ),
    "rtol": click.option(
        "--rtol", type=float, help="One relative limit for all tensors (default: each gets its own)."
    ),
    "atol": click.option("--atol", type=float, help="One absolute limit for all tensors, likewise."),
    "max_error": click.option(
        "--max-error", type=float, metavar="X", help="The relative error that an output may have: its budget."
    ),
    "skip_output": click.option(
        "--skip-output",
        metavar="PATTERN",
        multiple=True,
        help="An output that the file leaves out on purpose.",
    ),
    "skip_input": click.option(
        "--skip-input", metavar="PATTERN", multiple=True, help="An input that the file freezes on purpose."
    ),
    "accept": click.option(
        "--accept", metavar="PATTERN", multiple=True, help="A module or op whose deviation is meant."
    ),
    "probe": click.option(
        "--probe/--no-probe",
        default=None,
        help="Try all extra inputs that may expose a bug, or none (default: a few other sizes and values).",
    ),
    "timeout": click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="For one run of the candidate (default: 120 or more, so that only a hang ends it).",
    ),
    "strict": click.option(
        "--strict", is_flag=True, help="Also fail on a warning, or on anything that was not checked."
    ),
    "no_cache": click.option("--no-cache", is_flag=True, help="Export afresh."),
    "repro": click.option("--repro", metavar="DIR", help="Write a standalone reproducer for each finding."),
    "save": click.option("--save", metavar="FILE", help="Keep the conversion that was checked."),
    "html": click.option("--html", metavar="FILE", help="Write a self-contained report page."),
    "junit": click.option("--junit", metavar="FILE", help="Write JUnit XML."),
}


def flags(*names: str) -> Callable[[Any], Any]:
    """Add the named shared options to a command."""

    def decorate(function: Any) -> Any:
        for name in reversed(names):
            function = FLAGS[name](function)
        return function

    return decorate


def to_options(arguments: dict[str, Any]) -> Options:
    """Build `Options` from a command's arguments; those of other names are passed over."""
    known = {field.name for field in dataclasses.fields(Options)}
    given = {name: value for name, value in arguments.items() if name in known and value not in (None, ())}
    given["ep_options"] = _pairs("--ep-option", given.get("ep_options", ()))
    given["arg"] = {
        key.strip(): _literal(text) for key, text in _pairs("--arg", given.get("arg", ())).items()
    }
    if given.get("metric"):
        _refuse_lost_bound()
    return Options(**given, cache=not arguments.get("no_cache"))


def _refuse_lost_bound() -> None:
    """Unquoted, `top1>=0.98` is a metric with no bound, which always passes, and output to a file `=0.98`."""
    for file in Path().glob("=*"):
        if file.is_file() and os.path.samestat(file.stat(), os.fstat(_STANDARD_OUTPUT)):
            raise InputError(
                f"The shell took the bound of --metric for a redirection to the file {file}.",
                f"quote it, as in --metric 'NAME>{file}', and delete that file.",
            )


def _pairs(flag: str, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair or pair.startswith("="):
            raise InputError(
                f"{flag} {pair} has no {'key' if '=' in pair else 'value'}.", "write it as KEY=VALUE."
            )
    return dict(pair.split("=", 1) for pair in pairs)


def _literal(text: str) -> Any:
    """Read a Python literal. As text, "false" would count as true."""
    try:
        return ast.literal_eval(_SPELLINGS.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError):  # it is a word, such as relu
        return text
