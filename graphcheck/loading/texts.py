"""Text files that users hand over, which are UTF-8 with or without a byte order mark. Imports no torch."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import os
from pathlib import Path

from graphcheck import files
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import InputError

ENCODING = "utf-8-sig"

# The texts in a model's folder that transformers reads.
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_OTHER_TEXTS = ("*.index.json", "*token*.json", "vocab.*", "merges.txt", "normalizer.json", "chat_template.*")


def require_decodable(path: Path, encoding: str = ENCODING) -> None:
    """Refuse a whole file that is in another encoding, before any of its lines is used."""
    refusal = InputError(
        f"{path} is not UTF-8 text. Windows often saves text as UTF-16 or cp1252 (ANSI).", "save it as UTF-8."
    )
    try:
        with path.open(encoding=encoding) as lines:
            if any("\0" in line for line in lines):  # UTF-16 without its mark can be valid UTF-8
                raise refusal
    except UnicodeError as error:
        raise refusal from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "check its permissions.") from error


def without_marks(source: str, subfolder: str | None = None) -> str:
    """Return a model's folder or id as it is; or, if its files have byte order marks, a twin without them.

    transformers and timm refuse a configuration with a mark, or pass over it, and read the mark of a
    vocabulary as a part of its first token. The twin lies in graphcheck's cache, and links to the rest.
    """
    folder = Path(source, subfolder or "").absolute()
    if not os.path.isdir(folder):
        return source
    for name in _CONFIGS:
        if (folder / name).is_file():
            require_decodable(folder / name)
    try:
        unmarked = _marked_files(folder)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}.", "check its permissions."
        ) from error
    if not unmarked:
        return source

    names = sorted(os.listdir(folder))
    digest = hashlib.sha256(repr((folder, subfolder, names, unmarked)).encode()).hexdigest()
    twin = cache_dir("unmarked") / digest[:32]
    try:
        _lay_out(twin / (subfolder or ""), folder, names, unmarked)
    except OSError as error:
        raise InputError(
            f"{folder / min(unmarked)} starts with a byte order mark, and no copy without one could be "
            f"made in {twin.parent}: {error.strerror}.",
            "save it as UTF-8 without the mark.",
        ) from error
    return str(twin)


def _marked_files(folder: Path) -> dict[str, bytes]:
    """Return each file that starts with a mark, by its name and without the mark."""
    found = {}
    for pattern in (*_CONFIGS, *_OTHER_TEXTS):
        for path in filter(Path.is_file, sorted(folder.glob(pattern))):
            with path.open("rb") as file:
                if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                    found[path.name] = file.read()
    return found


def _lay_out(twin: Path, folder: Path, names: list[str], unmarked: dict[str, bytes]) -> None:
    """Fill a twin, which another run may be doing too."""
    twin.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name not in unmarked:
            with contextlib.suppress(FileExistsError):
                (twin / name).symlink_to(folder / name)
        elif not (twin / name).exists():
            files.write_atomically(twin / name, unmarked[name], ours=lambda _: True)
