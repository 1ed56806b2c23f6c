"""Reads a zoo's TOML manifest."""

from __future__ import annotations

import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphcheck.errors import InputError, first_line
from graphcheck.loading import specs
from graphcheck.runtime import providers

FORMAT = 1
MAX_BYTES = 16 << 20

_TEXT, _TEXTS, _TABLE = "text", "a list of texts", "a table"
_NUMBER, _WHOLE, _SWITCH = "a number", "a whole number", "true or false"
_TYPES = {
    _TEXT: (str,),
    _TEXTS: (list,),
    _NUMBER: (int, float),
    _WHOLE: (int,),
    _SWITCH: (bool,),
    _TABLE: (dict,),
}
_PROVIDER_KEYS = {"ep_options": _TABLE, "ep_python": _TEXT, "opt_level": _TEXT, "resources": _TABLE}
_SHARED_KEYS = {
    **_PROVIDER_KEYS,
    **dict.fromkeys(
        ("providers", "precisions", "tags", "files", "skip_output", "skip_input", "accept", "metric"), _TEXTS
    ),
    **dict.fromkeys(("exporter", "inputs", "weights", "onnx", "dump", "module", "prompt"), _TEXT),
    **dict.fromkeys(("against", "runtime", "device", "runtime_python"), _TEXT),
    **dict.fromkeys(("timeout", "rtol", "atol", "max_error"), _NUMBER),
    **dict.fromkeys(("opset", "seed", "steps", "samples", "prompt_length"), _WHOLE),
    **dict.fromkeys(("probe", "strict", "chat"), _SWITCH),
    "custom_ops": _TEXTS,
    "arg": _TABLE,
}
_MODEL_KEYS = {**_SHARED_KEYS, "model": _TEXT, "name": _TEXT, "waive": _TEXT, "save": _TEXT}
_CHOICES = ("exporter", "opt_level", "runtime")
_NEVER_EMPTY = ("providers", "precisions")

Table = dict[str, Any]


def read(path: Path) -> tuple[list[Table], dict[str, Table]]:
    """Return each model's keys with the defaults filled in, and the settings of each provider."""
    document = _parse(path)
    if (number := document.get("format", FORMAT)) != FORMAT:
        raise InputError(
            f"{path} has format {number!r}; this graphcheck reads {FORMAT}.",
            "upgrade graphcheck, or correct the number.",
        )
    _refuse_unknown(document, ("format", "defaults", "providers", "models"), str(path))
    listed, devices = document.get("models"), document.get("providers", {})
    if not isinstance(listed, list) or not listed:
        raise InputError(f"{path} lists no model.", 'add a table [[models]] with model = "FILE.py".')
    if not isinstance(devices, dict):
        raise InputError(f"providers in {path} is not a table.", "move the list under [defaults].")
    defaults = _table(document.get("defaults", {}), _SHARED_KEYS, path, "[defaults]")
    entries = []
    for number, table in enumerate(listed, 1):
        entry = _table(table, _MODEL_KEYS, path, f"model {number}")
        if "model" not in entry:
            raise InputError(f"Model {number} of {path} names no model.", 'add model = "FILE.py".')
        arg = defaults.get("arg", {}) | entry.get("arg", {})
        entries.append(defaults | entry | ({"arg": arg} if arg else {}))
    return entries, {
        providers.resolve(name).name: _table(table, _PROVIDER_KEYS, path, f"[providers.{name}]")
        for name, table in devices.items()
    }


def _parse(path: Path) -> Table:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB.", "split the zoo into several manifests.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not TOML: {first_line(error)}", "fix it, and save it as UTF-8."
        ) from error


def _table(table: Any, kinds: dict[str, str], path: Path, title: str) -> Table:
    where = f"{title} of {path}"
    if not isinstance(table, dict):
        raise InputError(f"In {path}, {title} is not a table.", "see the manifest's example in docs/zoo.md.")
    table = {key.lower().replace("-", "_"): value for key, value in table.items()}
    _refuse_unknown(table, kinds, where)
    checked = {}
    for key, value in table.items():
        value = [value] if kinds[key] == _TEXTS and isinstance(value, str) else value
        if not _is(key, value, kinds[key]):
            wanted = "a table of numbers" if key == "resources" else kinds[key]
            raise InputError(f"In {where}, {key} cannot be {value!r}.", f"give {wanted}.")
        checked[key] = _normalized(key, value, path.parent)
    return checked


def _is(key: str, value: Any, kind: str) -> bool:
    if type(value) not in _TYPES[kind]:
        return False
    if kind == _TEXTS:
        return all(isinstance(item, str) for item in value) and (bool(value) or key not in _NEVER_EMPTY)
    if key == "arg":
        return _is_json(value)
    if kind == _TABLE:
        allowed = (int, float) if key == "resources" else (int, float, str, bool)
        return all(type(item) in allowed for item in value.values())
    return kind != _TEXT or bool(value.strip())


def _is_json(value: Any) -> bool:
    """A job crosses to its process as JSON, which has no dates."""
    if isinstance(value, dict | list):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float)


def _normalized(key: str, value: Any, folder: Path) -> Any:
    """Paths count from the manifest's folder; choices go in any letter case, as on the command line."""
    if key in ("files", "custom_ops"):
        return [_located(item, folder) for item in value]
    if key == "precisions":
        return [item.strip().lower() for item in value]
    if key in _CHOICES:
        return value.strip().lower()
    names_no_file = key in ("model", "against") and specs.file_of(value)[0] is None
    if names_no_file or (key == "onnx" and specs.on_hub(value)):
        return value
    if key in ("model", "against", "inputs", "weights", "onnx", "dump", "save") or (
        key in ("ep_python", "runtime_python") and "/" in value
    ):
        return _located(value, folder)
    return value


def _located(text: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(text.strip().replace("\\", "/")))


def _refuse_unknown(table: Table, known: Iterable[str], where: str) -> None:
    known = sorted(known)
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}."
            raise InputError(f"There is an unknown key {key!r} in {where}.", advice)
