"""What Ascend's tools share: the fields of a file's name, `mapping.csv`, and the names of formats."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from graphcheck import layouts
from graphcheck.dumps import checks, scopes, tables
from graphcheck.dumps.dump import Entry, unread
from graphcheck.errors import InputError

MAPPING = "mapping.csv"
# A name that is too long for the file system becomes a hash or a time, of more digits than any count has.
_SHORT = re.compile(r"([0-9]{13,})(\.\w+)?")
_NUMBER = re.compile(r"([0-9]{1,64}(?:\.[0-9]{0,64})?(?:[eE]\+?[0-9]{1,2})?)(\.[A-Za-z]\w*)?")
_OP = re.compile(r"([^.]+)\.(.+?)((?:\.[0-9]{1,20}){2,})")
_PLAIN = ("DEFAULTFORMAT", "DEFAULT", "NC", "NCL", "RESERVED", "", "-", *layouts.HOST)
_ALIASES = {"FRACZ": "FRACTAL_Z", "NC1HWC0_C04": "NC1HWC0"}
_WEIGHT = re.compile(r"(weight|bias|gamma|beta|moving_mean|moving_variance|embedding_table)$")
_ONE_ACTIVATION = ("BatchNorm", "FusedBatchNorm", "BNTrainingUpdate")


class AscendOp(NamedTuple):
    """One execution of an op."""

    kind: str
    name: str
    when: int


class AscendTensor(NamedTuple):
    when: int
    is_output: bool
    slot: list[str | int]
    entry: Entry


def op_of(text: str) -> AscendOp | None:
    """Read `type.name.<numbers>`. Ids stand before the timestamp, and in some versions after it too."""
    if not (parts := _OP.fullmatch(text)):
        return None
    numbers = parts[3][1:].split(".")
    at = max(range(len(numbers)), key=lambda i: (len(numbers[i]), i))
    # Only a parameter's name keeps its dots, and so may end in a number; a task and a stream follow it.
    own = numbers[: max(at - 2, 0)] if parts[1] == "Parameter" else []
    return AscendOp(parts[1], ".".join([parts[2], *own]), int(numbers[at]))


def is_shortened(name: str) -> bool:
    return bool(_SHORT.fullmatch(name))


def full_names(folder: str, names: list[str]) -> dict[str, str | InputError]:
    """Return the full name of each file, or why it is not known."""
    short = list(filter(is_shortened, names))
    try:
        rows = _mapping(folder) if short else []
    except checks.UnsafeFile:
        raise
    except InputError as error:
        return {name: error if is_shortened(name) else name for name in names}
    exact = dict(rows)
    return {name: exact.get(name) or _rounded(folder, name, short, rows) for name in names}


def absent(folder: str) -> list[Entry]:
    """Return an unread entry for each file that the folder's mapping lists, and that is not there."""
    names = set(os.listdir(folder))
    if MAPPING not in map(str.lower, names):
        return []
    try:
        rows = _mapping(folder)
    except InputError as error:  # each shortened file has said so already
        return [] if any(map(is_shortened, names)) else [unread(MAPPING, error, "unknown")]
    stems = {name.partition(".")[0] for name in names}
    left = list(filter(is_shortened, names - {short for short, _ in rows}))
    return [
        unread(full, InputError(f"{folder} has no file {short}, which {MAPPING} lists.", checks.COPY_AGAIN))
        for short, full in rows
        if _NUMBER.fullmatch(short) and full not in names and short.partition(".")[0] not in stems
        if not any(_stands_for(short, name) for name in left)
    ]


def _mapping(folder: str) -> list[tuple[str, str]]:
    name = next((name for name in os.listdir(folder) if name.lower() == MAPPING), None)
    if name is None:
        raise InputError(f"{folder} has no {MAPPING}, which gives this file's name.", checks.COPY_AGAIN)
    table = tables.read(checks.inside(folder, name))
    filled = ([cell for cell in row if cell] for row in table.rows.values())
    # The full name has the most fields, wherever it stands, and an index may stand beside the two.
    rows = (sorted(row, key=lambda cell: (cell.count("."), len(cell))) for row in filled if len(row) > 1)
    return [(table.number(row[-2].lstrip("'")), row[-1]) for row in rows]


def _rounded(folder: str, name: str, short: list[str], rows: list[tuple[str, str]]) -> str | InputError:
    """A spreadsheet takes a name of digits for a number, and keeps 15 of them, or 6 and an exponent."""
    if not is_shortened(name):
        return name
    listing, found = os.path.join(folder, MAPPING), [row for row in rows if _stands_for(row[0], name)]
    if not found:
        return InputError(f"{listing} has no row for {name}.", checks.COPY_AGAIN)
    if len(set(found)) > 1 or sum(_stands_for(found[0][0], other) for other in short) > 1:
        return InputError(
            f"{listing} has {found[0][0]} for {name}, rounded so that it fits other files too.",
            "use the file as the tool wrote it, not as a spreadsheet saved it.",
        )
    return found[0][1]


def _stands_for(cell: str, name: str) -> bool:
    written, own = _NUMBER.fullmatch(cell), _SHORT.fullmatch(name)
    if not (written and own) or written[2] != own[2]:
        return False
    number = int(Decimal(written[1]))
    zeros = len(str(number)) - len(str(number).rstrip("0"))
    return number > 0 and abs(number - int(own[1])) < 10**zeros and len(str(number)) >= len(str(int(own[1])))


def layout_of(name: str, file: str) -> str | None:
    """Return the layout that a format's name stands for; None for the logical order."""
    key = re.sub(r"^FORMAT_|(?<=^FRACTAL_NZ)_C0_\d+$", "", name.upper())
    try:
        return None if key in _PLAIN else layouts.canonical(_ALIASES.get(key, key))
    except layouts.LayoutError:
        raise InputError(
            f"{file} is in the unknown layout {name}.",
            "dump in the host's format (trans_flag, in MindSpore).",
        ) from None


def placed(entry: Entry, op: AscendOp, side: str, slot: str) -> AscendTensor:
    """Name an entry as an input or output of its op."""
    is_output = side.lower() == "output"
    entry.name, entry.node, entry.op = f"{op.name}.{side.lower()}.{slot}", op.name, op.kind
    entry.modules = scopes.from_mindspore(op.name)
    if op.kind == "Parameter":  # the network's inputs are parameters too
        entry.role = "constant" if _WEIGHT.search(op.name) else "operand"
    elif not is_output:
        entry.role = "operand"
    elif slot != "0" and op.kind.startswith(_ONE_ACTIVATION):
        entry.role = "scratch"
    return AscendTensor(op.when, is_output, checks.natural(slot), entry)


def in_order(tensors: Iterable[AscendTensor]) -> list[Entry]:
    """Every tensor may have its own timestamp, and streams interleave: gather each execution of an op."""
    running: dict[str, dict[str, AscendTensor]] = {}
    groups = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.entry.op == "Parameter", tensor.when)):
        entry = tensor.entry
        if entry.node not in running or entry.name in running[entry.node]:
            running[entry.node] = {}
            groups.append(running[entry.node])
        running[entry.node][entry.name] = tensor
    executions = [sorted(group.values(), key=lambda tensor: tensor[1:3]) for group in groups]
    return [tensor.entry for tensor in itertools.chain(*executions)]
