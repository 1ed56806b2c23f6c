"""The functions of DIOPI, an operator interface for accelerators: forward, backward and optimizers."""

from __future__ import annotations

import csv
import functools
from collections.abc import Iterator, Sequence
from importlib import resources

import torch

from graphcheck.loading import guard
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import PLAIN, Group
from graphcheck.ops.request import FLOATS
from graphcheck.ops.suites import callables, opinfo, random_ops, variants

# Not in DIOPI, though every model uses them.
_ADDED = {"relu": "nn.functional.relu", "abs": "abs", "neg": "neg", "sigmoid": "sigmoid"}
# Their result has another dtype than an integer input.
_PROMOTING = ("sqrt", "rsqrt", "log", "log2", "log10", "exp", "sin", "cos", "sum", "prod", "cumsum", "div")
# Random functions, or parts of them, that no OpInfo has.
_DRAWN = {"random": "random_", "randperm": "randperm", "dropout": "native_dropout"}
_FLAGGED = {"inplace": "inplace", "nhwc": "channels_last"}


@functools.cache
def table() -> dict[str, dict[str, str]]:
    """Return the lines of the table by name: each has a kind, flags, and what it is in torch."""
    text = resources.files(__package__).joinpath("diopi.txt").read_text(encoding="utf-8")
    added = {name: {"kind": "forward", "flags": "inplace", "torch": op} for name, op in _ADDED.items()}
    return {line["name"]: line for line in csv.DictReader(text.splitlines(), delimiter="\t")} | added


def groups(name: str, dtypes: Sequence[str], most: int | None) -> Iterator[Group]:
    """Yield a function's groups. One that has none of the asked dtypes is checked in its own."""
    line = table()[name]
    first = line["torch"].split(",")[0]
    is_opinfo = first in opinfo.database()
    possible = opinfo.dtypes_of(first) if is_opinfo else FLOATS
    usual = [opinfo.usual_dtype(first) if is_opinfo else "float32"]
    # The plain form of a function without an OpInfo is already its in-place one.
    flags = [flag for flag in line["flags"].split(",") if is_opinfo or flag == "nhwc"]
    flagged = [_FLAGGED[flag] for flag in flags if flag in _FLAGGED]
    for dtype in [dtype for dtype in dtypes if dtype in possible] or usual:
        for variant in ["backward"] if line["kind"] == "backward" else [PLAIN, *flagged]:
            yield Group(name, dtype, variant, "diopi", most)
    if name in _PROMOTING and not dtypes:
        yield Group(name, "int32", PLAIN, "diopi", most)


def calls(group: Group, seed: int) -> list[Builder]:
    """List the cases of everything that the function stands for in torch."""
    found = random_ops.builders(_DRAWN.get(group.name, ""), group.dtype, group.variant)
    for name in table()[group.name]["torch"].split(","):
        if name in opinfo.database():
            found += opinfo.builders(name, group.dtype, group.variant, seed, group.recipe)
        elif name in callables.CALLS:
            with guard.seeded(seed):
                found += [functools.partial(_finish, call, group) for call in callables.CALLS[name]()]
    return found


def _finish(call: OpCall, group: Group) -> OpCall:
    call = call.cast(torch.float32, getattr(torch, group.dtype))
    if group.variant == "backward":
        return variants.backward(call, [at == 0 for at in range(len(call.tensors()))])
    return call.channels_last() if group.variant == "channels_last" else call
