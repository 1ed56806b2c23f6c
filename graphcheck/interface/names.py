"""Matches the model's names for inputs and outputs with a candidate's, however each is spelled."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable

# Such a name says nothing about what goes there.
_NUMBERED = re.compile(r"(input|output|args?|onnx::\w+?)?[._ ]?\d+")


def matching(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Return, for each of `theirs` that has one, the same name among `ours`.

    Ever looser spellings are tried. A match counts only where it is the only one on both sides.
    """
    our_names = [name for name in ours if not _NUMBERED.fullmatch(name)]
    their_names = [name for name in theirs if not _NUMBERED.fullmatch(name)]
    matches: dict[str, str] = {}
    for spell in (str, _letters_and_digits, _words_in_any_order, _last_word):
        our_spellings = _unique_spellings(spell, our_names)
        for spelling, their_name in _unique_spellings(spell, their_names).items():
            if spelling and spelling in our_spellings:
                matches[their_name] = our_spellings[spelling]
        our_names = [name for name in our_names if name not in matches.values()]
        their_names = [name for name in their_names if name not in matches]
    return matches


def is_nameless(output: str) -> bool:
    """Say whether an output of the model has only its place in a tuple or a list."""
    return all(word.isdigit() for word in output.removeprefix("output ").split("."))


def _unique_spellings(spell: Callable[[str], str], names: list[str]) -> dict[str, str]:
    spelled = collections.defaultdict(list)
    for name in names:
        spelled[spell(name)].append(name)
    return {spelling: alike[0] for spelling, alike in spelled.items() if len(alike) == 1}


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _words_in_any_order(name: str) -> str:
    return " ".join(sorted(map(_letters_and_digits, name.split("."))))


def _last_word(name: str) -> str:
    word = _letters_and_digits(name.rpartition(".")[2])
    return "" if word.isdigit() else word
