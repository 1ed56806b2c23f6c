"""Reads from compiled code which names it spells and which modules it imports, without running it."""

from __future__ import annotations

import dis
import types
from collections.abc import Iterable, Iterator

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from with_nested(constant)


def words_in(codes: Iterable[types.CodeType]) -> set[str]:
    """Return the names that some code spells, and its strings that could be names, as for `getattr`."""
    words: set[str] = set()
    for code in codes:
        words.update(code.co_names)
        for constant in code.co_consts:
            if type(constant) is str and constant.isidentifier():
                words.add(constant)
    return words


def modules_imported_by(code: types.CodeType, package: str | None) -> list[str]:
    """Return the full name of every module that an import in this code, which lies in `package`, may mean.

    An import may be relative, so its name is also tried in that package and in each one above.
    """
    if _IMPORT_NAME not in code.co_code[::2]:
        return []
    prefixes = [""]
    if package:
        for part in package.split("."):
            prefixes.append(f"{prefixes[-1]}{part}.")
    modules: list[str] = []
    for index in _arguments_of(_IMPORT_NAME, code):
        name = code.co_names[index]  # empty in `from . import x`
        top_package = name.partition(".")[0]
        spellings = [f"{prefix}{name}".rstrip(".") for prefix in prefixes]
        modules += dict.fromkeys([top_package, *spellings])
    return modules


def _arguments_of(operation: int, code: types.CodeType) -> list[int]:
    """Return the arguments of one operation. `dis.get_instructions` would double the time of a digest."""
    arguments = []
    high_bytes = 0
    for opcode, low_byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = high_bytes | low_byte
        if opcode == operation:
            arguments.append(argument)
        high_bytes = argument << 8 if opcode == dis.EXTENDED_ARG else 0
    return arguments
