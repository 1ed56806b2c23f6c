"""Tensors' names, as far as they survive Qualcomm's converters and the file system."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

_LEGACY = re.compile(r"(?:(.*?)_)??[A-Z][A-Za-z0-9]*(?:_\d+)?_output_\d+.*")
_REPEATED = re.compile(r"(?<![^_])(.+?)_\1(?=_\d)")


def key(name: str) -> str:
    """QNN turns each odd character into `_`, and puts one before a digit. SNPE makes folders of slashes."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def by_key(names: Iterable[str]) -> dict[str, str]:
    """Index the names that stay distinct."""
    keyed = {name: key(name) for name in names}
    counts = Counter(keyed.values())
    return {mangled: name for name, mangled in keyed.items() if counts[mangled] == 1}


def scope(name: str) -> str | None:
    """Return the key of the module in a legacy export's name: `_a_a_0_Conv_output_0` is in `a.0`."""
    parts = _LEGACY.fullmatch(key(name))
    return parts and _REPEATED.sub(r"\1", parts[1] or "")
