"""The list of accepted failures: a TOML file of conditions, each with a reason."""

from __future__ import annotations

import dataclasses
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.ops import model
from graphcheck.ops.model import Group, Result, Target

FORMAT = 1
_MOST_BYTES = 4 << 20
_KINDS = ("value", "shape", "dtype", "nonfinite", "distribution", "fusion", "kernel", *model.FAILURES)
_CHOICES = {"kind": _KINDS, "skip": ("both", "provider"), "variant": model.VARIANTS}
_EXAMPLE = 'write each entry as [[known]], with op = "NAME" and reason = "why".'


@dataclass(frozen=True)
class KnownFailure:
    """Applies where all of its conditions hold."""

    op: str
    reason: str
    note: str | None = None
    dtype: str | None = None
    provider: str | None = None
    variant: str | None = None
    threads: int | None = None
    case: str | None = None  # a piece of the call's text, in which * stands for anything
    kind: str | None = None  # a kind of mismatch, or a verdict
    skip: str | None = None  # run neither side, or only the reference

    def covers(self, group: Group, target: Target) -> bool:
        """Say whether the entry is about this row."""
        provider = (self.provider or "*").lower().removesuffix("executionprovider")
        return (
            fnmatchcase(group.name, self.op)
            and fnmatchcase(group.dtype, (self.dtype or "*").lower())
            and fnmatchcase(target.provider.lower().removesuffix("executionprovider"), provider)
            and self.variant in (None, group.variant)
            and self.threads in (None, target.threads)
        )

    def covers_case(self, group: Group, target: Target, case: str) -> bool:
        """Say whether the entry is about this call. Brackets are part of shapes, so they match themselves."""
        pattern = f"*{(self.case or '').replace('[', '[[]')}*"
        return self.covers(group, target) and fnmatchcase(case, pattern)


def skipping(entries: Sequence[KnownFailure], group: Group, target: Target, case: str) -> int | None:
    """Return the position of the entry that keeps this call from running."""
    applying = (at for at, e in enumerate(entries) if e.skip and e.covers_case(group, target, case))
    return next(applying, None)


def accepted(entries: Sequence[KnownFailure], group: Group, result: Result) -> Result:
    """Return the result, marked if it is a failure that an entry accepts."""
    if result.verdict in model.FAILURES:
        for at, entry in enumerate(entries):
            fits = not entry.skip and entry.kind in (None, result.kind, result.verdict)
            if fits and entry.covers_case(group, result.target, result.case):
                return dataclasses.replace(result, known=at)
    return result


def load(path: StrPath) -> tuple[KnownFailure, ...]:
    """Read a known-failure file."""
    try:
        if Path(path).stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 4 MB.", "name a list of known failures.")
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "check the path after --known.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.", _EXAMPLE) from error
    document = {key.lower(): value for key, value in document.items()}
    if (number := document.pop("format", FORMAT)) != FORMAT:
        raise InputError(
            f"{path} has format {number!r}, and this graphcheck reads format {FORMAT}.", "upgrade graphcheck."
        )
    tables = document.pop("known", [])
    if document:
        raise InputError(f"{path} has the unknown key {next(iter(document))!r}.", _EXAMPLE)
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"In {path}, `known` is no list of tables.", _EXAMPLE)
    return tuple(_entry(table, f"Entry {number} of {path}") for number, table in enumerate(tables, 1))


def _entry(table: dict[str, Any], where: str) -> KnownFailure:
    keys = [field.name for field in dataclasses.fields(KnownFailure)]
    given: dict[str, Any] = {}
    for spelled, value in table.items():
        key = spelled.lower()
        if key not in keys:
            raise InputError(f"{where} has the unknown key {spelled!r}.", f"use {', '.join(keys)}.")
        wanted, words = (int, "a whole number") if key == "threads" else (str, "text in quotes")
        if type(value) is not wanted:
            raise InputError(f"{where} has {key} = {value!r}.", f"give {words}.")
        given[key] = value.strip() if isinstance(value, str) else value
        if key in _CHOICES:
            given[key] = given[key].lower()
            if given[key] not in _CHOICES[key]:
                raise InputError(
                    f"{where} has {key} = {value!r}.", f"choose from {', '.join(_CHOICES[key])}."
                )
    for key in ("op", "reason"):
        if not given.get(key):
            raise InputError(f"{where} has no {key}.", _EXAMPLE)
    return KnownFailure(**given)
