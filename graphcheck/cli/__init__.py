"""The command line: one thin file per command, imported only when it is asked for."""

from __future__ import annotations

import importlib
import io
import sys

import click

from graphcheck._version import __version__

_COMMANDS = ("compare", "fix", "dump", "inspect", "diff", "ops", "zoo", "providers")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if isinstance(
            sys.stdout, io.TextIOWrapper
        ):  # redirected on Windows, it has a code page of 256 letters
            sys.stdout.reconfigure(errors="backslashreplace")
        words = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            from graphcheck.cli.common import refuse

            refuse(error, words)

    def invoke(self, ctx: click.Context) -> object:
        words = list(ctx.args)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            from graphcheck.cli.common import refuse

            refuse(error, words)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            importlib.import_module(f"graphcheck.cli.{cmd_name}").command if cmd_name in _COMMANDS else None
        )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="graphcheck")
def main() -> None:
    """Find the one layer of a PyTorch model that ONNX export or a device got wrong.

    Exit status: 0 pass, 1 mismatch, 2 wrong call or input file, 3 could not run.
    """
