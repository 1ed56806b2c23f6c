"""What all commands share: `--json`, `--debug`, progress, and errors as exit statuses."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import click

from graphcheck import files, progress
from graphcheck.cli import supervise
from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.report.console import make_console, printable
from graphcheck.results import Comparison

EXIT_STATUS = {"pass": 0, "mismatch": 1, "error": 3}


@dataclass(frozen=True)
class Outcome:
    """What a command's function returns."""

    document: dict[str, Any]  # for --json; has a "format"
    show: Callable[[Any], None]  # prints the result on a rich console
    status: int = 0


def reporting(function: Callable[..., Outcome]) -> Callable[..., None]:
    """Add `--json` and `--debug` to a command, print its outcome, and exit with its status."""

    @click.option(
        "--json", "json_path", metavar="FILE", help="Write the result as JSON; - is standard output."
    )
    @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(function)
    def run(json_path: str | None, debug: bool, **arguments: Any) -> None:
        try:
            if json_path not in (None, "-"):
                refused, json_path = str(json_path), None
                files.check_writable(refused)
                json_path = refused
            supervise.start()
            # A model file may print; standard output is kept for the result.
            with _showing_progress(), contextlib.redirect_stdout(sys.stderr):
                outcome = function(**arguments)
            outcome.show(make_console(stderr=json_path == "-"))
            _write_json(json_path, outcome.document)
        except (BrokenPipeError, click.Abort):
            supervise.settle(1)
            raise
        except Exception as error:
            if debug:
                traceback.print_exception(error)
            _fail(_explain(error), json_path)
        supervise.leave(outcome.status)

    return run


def refuse(error: click.UsageError, words: list[str]) -> NoReturn:
    """Report a command line that does not parse; its `--json` file still gets a report."""
    named = [after for word, after in itertools.pairwise(words) if word == "--json"]
    named += [word.removeprefix("--json=") for word in words if word.startswith("--json=")]
    command = error.ctx.command_path if error.ctx else "graphcheck"
    _fail(InputError(error.format_message(), f"see `{command} --help`."), named[-1] if named else None)


def _fail(failure: GraphcheckError, json_path: str | None) -> NoReturn:
    click.echo(f"error: {printable(str(failure), lines=True)}", err=True)
    with contextlib.suppress(GraphcheckError):
        _write_json(json_path, Comparison("error", error=str(failure)).to_dict())
    supervise.leave(failure.exit_status)


def _explain(error: Exception) -> GraphcheckError:
    if isinstance(error, GraphcheckError):
        return error
    if isinstance(error, click.ClickException):
        return InputError(error.format_message())
    return RunError(
        f"graphcheck itself failed: {first_line(error)}", "run again with --debug, and report the traceback."
    )


def _write_json(path: str | None, document: dict[str, Any]) -> None:
    if path == "-":
        click.echo(files.json_text(document), nl=False)
    elif path:
        files.write_atomically(path, files.json_text(document))


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    """One line that rewrites itself on a terminal; a line for each step in a log."""
    stream = sys.stderr
    live = stream.isatty()

    def show(text: str) -> None:
        supervise.note(text)
        stream.write(f"\r\x1b[K{printable(text)[:76]}...\r" if live else f"{printable(text)}...\n")
        stream.flush()

    try:
        with progress.listening(show):
            yield
    finally:
        if live:
            stream.write("\r\x1b[K")
