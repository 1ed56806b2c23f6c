"""The files that one call writes: none replaces an input, and none keeps an earlier run's verdict."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.results import Comparison

REPORTS = ("json", "html", "junit", "markdown")
_FILES = (*REPORTS, "save")
_FOLDERS = ("out", "repro")
OUTPUTS = (*_FILES, *_FOLDERS)

_UNFINISHED = "The run did not finish: it was stopped, or is still going."
_BASELINE = re.compile(rb'"baseline"\s*:\s*\[')


class Destinations:
    """What a call writes, by its arguments' names. Any other argument that names a file is an input."""

    def __init__(self, command: str, arguments: Mapping[str, Any]) -> None:
        self._title = f"graphcheck {command}".strip()
        self._outputs = {name: Path(arguments[name]) for name in OUTPUTS if arguments.get(name)}
        self._pages = None
        self._new_baseline = arguments.get("baseline") if arguments.get("update_baseline") else None
        self._folders = ("repro",) if command == "fix" else _FOLDERS
        if command == "zoo" and "html" in self._outputs:
            self._outputs["html"], self._pages = index_and_pages(arguments["html"])
        self._inputs = [
            path
            for name, value in arguments.items()
            for path in _paths(value)
            if name not in OUTPUTS and (name == "baseline" or os.path.exists(path))  # it may be yet to write
        ]

    def check(self) -> None:
        """Refuse a destination before the slow work, not after it."""
        named: dict[str, Path] = {}
        for name, path in self._outputs.items():
            self._check(name, path)
            files.check_place(path, is_folder=name in self._folders)
            if twin := next((other for other in named if _same_file(named[other], path)), None):
                raise InputError(f"--{twin} and --{name} both name {path}.", "give each a file of its own.")
            named[name] = path
        if self._pages:
            files.check_place(self._pages, is_folder=True)
        if self._new_baseline:
            files.check_place(self._new_baseline)

    def retract(self) -> None:
        """Take back an earlier run's reports, so that not even a killed run leaves them standing."""
        for name, path in self._outputs.items():
            if name in REPORTS and os.path.isfile(path) and path.stat().st_size:
                self._write(name, path, _UNFINISHED)

    def fail(self, error: str) -> list[str]:
        """Put an error in every report. Return why, for those that could not be written."""
        reports = [(name, path) for name, path in self._outputs.items() if name in REPORTS]
        if self._pages and os.path.isdir(self._pages):
            reports += [("html", page) for page in self._pages.glob("*.html")]
        problems = []
        for name, path in reports:
            try:
                self._write(name, path, error)
            except InputError as problem:
                problems.append(problem.cause)
        return problems

    def _check(self, name: str, path: Path) -> None:
        if name in REPORTS:
            check_report(path)
        replaces = _holds if name in self._folders else _same_file
        if read := next((given for given in self._inputs if replaces(path, given)), None):
            raise InputError(f"--{name} would replace {read}, an input of this call.", "choose another name.")

    def _write(self, name: str, path: Path, error: str) -> None:
        self._check(name, path)
        if "out" in self._outputs and _same_file(self._outputs["out"], path):
            raise InputError(f"--out and --{name} both name {path}.")
        files.write_atomically(path, _text(name, self._title, error))


def index_and_pages(html: str) -> tuple[Path, Path]:
    """Return where a zoo's index goes, and the folder of its models' pages."""
    is_folder = os.path.isdir(html) or html.endswith(("/", "\\"))
    index = Path(html, "index.html") if is_folder else Path(html)
    return index, index.with_name(f"{index.stem}_models")


def check_report(path: files.StrPath) -> None:
    """A report replaces only a report: baselines, dumps and tensors are inputs of later calls."""
    files.check_writable(path)
    if os.path.isfile(path):
        head = files.head(Path(path))
        if _BASELINE.search(head) or head.startswith(b"\x93NUMPY") or _in_dump(Path(path).resolve()):
            raise InputError(f"{path} is a baseline, a tensor or part of a dump.", "choose another name.")


def _text(name: str, title: str, error: str) -> str:
    result = Comparison("error", error=error, model="" if name == "json" else title)
    if name == "html":
        from graphcheck.report import html

        return html.render(result)
    if name == "junit":
        from graphcheck.report import junit

        return junit.render(title, junit.cases_of(result))
    if name == "markdown":
        from graphcheck.report.markdown import literal

        return f"<!-- {files.MARK} -->\n## {title}\n\n**ERROR**\n\n{literal(error)}\n"
    return files.json_text(result.to_dict())


def _paths(value: Any) -> Iterator[Path]:
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str | os.PathLike) and (path := specs.file_of(os.fspath(item))[0]):
            yield path


def _same_file(one: Path, other: Path) -> bool:
    """A device, such as /dev/null, loses nothing by being named twice."""
    if os.path.exists(one) and os.path.exists(other):
        return one.is_file() and one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def _holds(folder: Path, given: Path) -> bool:
    """Say whether a file belongs to an earlier dump or reproducer that writing to `folder` replaces."""
    folder, file = Path(os.path.realpath(folder)), Path(os.path.realpath(given))
    if folder == file.parent.parent and any(map(files.has_mark, file.parent.glob("*.py"))):
        return True
    return folder in file.parents[:2] and _in_dump(file)


def _in_dump(file: Path) -> bool:
    return file.name in files.listed_in(file.parent)
