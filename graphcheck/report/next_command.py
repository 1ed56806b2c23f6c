"""The command that a report suggests: the same check, as a call of `graphcheck fix`."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

from graphcheck.files import StrPath, command_line
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.report.destinations import OUTPUTS
from graphcheck.results import CHECK_THE_WEIGHTS, WRAP_THE_MODEL, Comparison

# Options with no flag, and the files that the earlier call wrote.
_LEFT_OUT = ("threads", "pictures", "round_fp16", *OUTPUTS)
# Reports get passed round, so they repeat no access token of the hub. HF_TOKEN serves as well.
_SECRET_ARGUMENTS = ("token", "use_auth_token")
_WORDS_WITH_A_VALUE = ("true", "false", "null", "none")  # to --arg, in any letter case


class _OnlyInPython(Exception):
    """An option holds an object, such as a function, that no flag can spell."""


def with_next(comparison: Comparison, model: StrPath, options: Options) -> Comparison:
    """Return a report with its `next`, if `fix` may repair what it found. It repairs only ONNX."""
    is_onnx = options.runtime == ONNXRUNTIME and not options.dump
    if comparison.verdict != "mismatch" or not comparison.findings or not is_onnx:
        return comparison
    if any(finding.hint in (WRAP_THE_MODEL, CHECK_THE_WEIGHTS) for finding in comparison.findings):
        return comparison  # a repair would take out what the file may rightly have: its NMS, or its weights
    try:
        flags = list(_flags(options))
    except _OnlyInPython:
        return comparison
    words = ["graphcheck", "fix", os.fspath(model), *flags, "--out", _unused_name(comparison, options)]
    return dataclasses.replace(comparison, next=command_line(words))


def _flags(options: Options) -> Iterator[str]:
    """Yield the words of a command line that give these options."""
    defaults = Options()
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in _LEFT_OUT and value != getattr(defaults, field.name):
            yield from _words(field.name, value)


def _words(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif name == "ep_options":
        for key, text in value.items():
            yield from ("--ep-option", f"{key}={text}")
    elif name == "arg":
        for key, argument in value.items():
            if key not in _SECRET_ARGUMENTS:
                yield from ("--arg", f"{key}={_literal(argument)}")
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _words(name, each)
    elif isinstance(value, str | os.PathLike | int | float):
        yield from (f"--{flag}", str(value))
    else:
        raise _OnlyInPython


def _literal(argument: Any) -> str:
    """Return the text that `--arg` reads as this value."""
    if isinstance(argument, str) and argument.isidentifier() and argument.lower() not in _WORDS_WITH_A_VALUE:
        return argument
    try:
        ast.literal_eval(repr(argument))
    except (ValueError, SyntaxError) as error:
        raise _OnlyInPython from error
    return repr(argument)


def _unused_name(comparison: Comparison, options: Options) -> str:
    """Return a name for the repaired file; for a model in several files, that of a folder."""
    has_several_files = len({binding.file for binding in comparison.bindings}) > 1
    suffix = "" if has_several_files or os.path.isdir(options.onnx or "") else ".onnx"
    names = (f"fixed{number or ''}{suffix}" for number in itertools.count())
    return next(name for name in names if not os.path.exists(name))
