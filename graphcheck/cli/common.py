"""What all commands share: `--json`, `--debug`, progress, and errors as exit statuses."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import click

from graphcheck import disk, files
from graphcheck.cli import progress_line, supervise
from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.report.console import make_console, printable
from graphcheck.report.destinations import REPORTS, Destinations, check_report
from graphcheck.results import Comparison

EXIT_STATUS = {"pass": 0, "mismatch": 1, "error": 3}


@dataclass(frozen=True)
class Outcome:
    """What a command's function returns."""

    document: dict[str, Any]  # for --json; has a "format"
    show: Callable[[Any], None]  # prints the result on a rich console
    status: int = 0
    save: Callable[[], None] = lambda: None  # writes its pages; if that fails, the result is still printed


def reporting(function: Callable[..., Outcome]) -> Callable[..., None]:
    """Add `--json` and `--debug` to a command, print its outcome, and exit with its status."""

    @click.option(
        "--json", "json_path", metavar="FILE", help="Write the result as JSON; - is standard output."
    )
    @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(function)
    def run(json_path: str | None, debug: bool, **arguments: Any) -> None:
        command = click.get_current_context().command.name or ""
        # A listing gives no verdict, so it leaves the pages of the last check alone.
        given = {**arguments, "html": None, "junit": None} if arguments.get("only_list") else arguments
        destinations = _destinations(command, {**given, "json": json_path})
        try:
            destinations.check()
            destinations.retract()
            supervise.start()
            # A model file may print; standard output is kept for the result.
            with progress_line.showing(), contextlib.redirect_stdout(sys.stderr):
                outcome = function(**arguments)
            try:
                outcome.save()
            finally:
                # rich exits if its reader has left, as `head` does. The verdict and its report still stand.
                with contextlib.suppress(SystemExit):
                    outcome.show(make_console(stderr=json_path == "-"))
            _write_json(json_path, outcome.document)
        except (BrokenPipeError, click.Abort):
            supervise.settle(1)
            raise
        except Exception as error:
            if debug:
                traceback.print_exception(error)
            _fail(_explain(error), destinations, json_path)
        supervise.leave(outcome.status)

    return run


def refuse(error: click.UsageError, words: list[str]) -> NoReturn:
    """Report a command line that does not parse; the reports that it names still get the error."""
    named: dict[str, Any] = {"others": []}
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag[2:] in REPORTS:
            named[flag[2:]] = value if equals else next(remaining, None)
        else:
            named["others"] += [word, value]
    command = error.ctx.command_path if error.ctx else "graphcheck"
    failure = InputError(error.format_message(), f"see `{command} --help`.")
    name = error.ctx.command.name if error.ctx and error.ctx.parent else None
    _fail(failure, _destinations(name or "", named), named.get("json"))


def _destinations(command: str, arguments: dict[str, Any]) -> Destinations:
    return Destinations(command, {**arguments, "json": None} if arguments.get("json") == "-" else arguments)


def _fail(failure: GraphcheckError, destinations: Destinations, json_path: str | None) -> NoReturn:
    click.echo(f"error: {printable(str(failure), lines=True)}", err=True)
    for problem in destinations.fail(str(failure)):
        if problem != failure.cause:
            click.echo(f"note: a report was not written: {printable(problem)}", err=True)
    if json_path == "-":
        _write_json(json_path, Comparison("error", error=str(failure)).to_dict())
    supervise.leave(failure.exit_status)


def _explain(error: Exception) -> GraphcheckError:
    if isinstance(error, GraphcheckError):
        return error
    if isinstance(error, click.ClickException):
        return InputError(error.format_message())
    return disk.explanation_of(error) or RunError(
        f"graphcheck itself failed: {first_line(error)}", "run again with --debug, and report the traceback."
    )


def _write_json(path: str | None, document: dict[str, Any]) -> None:
    if path == "-":
        click.echo(files.json_text(document), nl=False)
    elif path is not None:
        check_report(path)  # again, since the command may have written a dump there
        files.write_atomically(path, files.json_text(document))
