"""Numbers, names and places, as every part of a report spells them."""

from __future__ import annotations

from collections.abc import Sequence

from graphcheck.results import (
    Finding,
    Layer,
    Output,
    Place,
    spelled_module,
)

MODEL_IN_WORDS = "the model itself"
MODEL = f"({MODEL_IN_WORDS})"
RANKED_LAYERS = 3


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def scientific(number: float | str) -> str:
    """JSON holds a number that is not finite as a string."""
    return f"{float(number):.1e}" if number else "0"


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def modules(names: Sequence[str]) -> list[str]:
    return [spelled_module(name) or MODEL for name in names]


def culprits(finding: Finding) -> list[str]:
    """Name a finding's modules. One that has only a number gets its class too, as "module 1 (Linear)"."""
    names = modules(finding.modules)
    if not names:
        return ["(unknown module)"]
    is_numbered = finding.modules[0][:1].isdigit()
    if is_numbered and finding.module_class:
        names[0] += f" ({finding.module_class})"
    return names


def first_and_others(names: Sequence[str]) -> tuple[str, str]:
    """Return the first of some modules' names, and what follows it, as " (with norm, act)"."""
    if len(names) == 1:
        return names[0], ""
    first, *others = (MODEL_IN_WORDS if name == MODEL else name for name in names)
    return first, f" (with {', '.join(others)})"


def place(of: Place) -> str:
    """Say where a fault lies in the candidate's own code."""
    first, others = first_and_others(modules(of.modules))
    return "  ".join(filter(None, (first + others, of.source, of.code)))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def occasion(shown: Finding | Output | Layer, *, always: bool = False) -> str:
    """Say where it shows, as in "sample 3 (cat.png), step 2, in decoder.onnx"; empty for the only sample."""
    name = None if isinstance(shown, Layer) else shown.sample_name
    sample = f"sample {shown.sample}" + f" ({name})" * bool(name)
    if not isinstance(shown, Output) and shown.probe:
        sample = f"probe '{shown.probe}'"
    elif not (always or shown.sample or name):
        sample = ""
    step = "" if shown.step is None else f"step {shown.step}" if shown.step else "the prompt (step 0)"
    return ", ".join(filter(None, (sample, step, shown.file and f"in {shown.file}")))
