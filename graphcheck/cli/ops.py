"""`graphcheck ops`."""

from __future__ import annotations

from typing import Any

import click

from graphcheck import files
from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.errors import InputError
from graphcheck.ops.model import VARIANTS, Group
from graphcheck.ops.request import PROFILE_VARIABLE, SUITES, Request, dtype_named, profile_named
from graphcheck.report.console import printable


@click.command("ops")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--suite", type=click.Choice(SUITES, case_sensitive=False), help="Default opinfo.")
@click.option("--dtype", "dtypes", metavar="NAME", multiple=True, help="Default float32; repeat for more.")
@click.option(
    "--variant",
    "variants",
    type=click.Choice([*VARIANTS, "all"], case_sensitive=False),
    multiple=True,
    help="How to call the operator (default plain); repeat for more.",
)
@click.option("--threads", type=click.IntRange(1), multiple=True, help="The provider's; repeat for more.")
@click.option("--samples", type=click.IntRange(0), metavar="N", help="At most N cases of each; 0 for all.")
@click.option(
    "--profile",
    metavar="NAME",
    envvar=PROFILE_VARIABLE,
    default="dev",
    help=f"Generated cases of each pattern: dev 100, ci 200, nightly 1000. Also {PROFILE_VARIABLE}.",
)
@click.option("--blob", metavar="TEXT", help="Replay the generated case that a report names.")
@click.option(
    "--min-cases", type=click.IntRange(0), metavar="N", help="Fail an operator with fewer compared."
)
@click.option("--replay", metavar="DUMP", help="Check each call that an msprobe or graphcheck dump recorded.")
@click.option("--from", "model", metavar="MODEL", help="Check the operators and shapes that a model uses.")
@click.option("--cast", "casts", metavar="FROM=TO", multiple=True, help="Change a dtype in recorded calls.")
@click.option("--hf32", is_flag=True, help="Round recorded convolutions' operands as Ascend's HF32 does.")
@click.option("--known", metavar="FILE", help="Accept the failures that this TOML file lists.")
@click.option("--list", "only_list", is_flag=True, help="List what would be checked, and stop.")
@click.option("--jobs", type=click.IntRange(1), default=1, metavar="N", help="Processes (default 1).")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=120,
    metavar="SECONDS",
    help="The time that one case may take (default 120).",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@click.option(
    "--resource", metavar="NAME", multiple=True, help="A Dask resource that each job holds, like GPU."
)
@flags("runtime", "device", "runtime_python")
@flags("ep", "ep_options", "ep_python", "opt_level", "exporter", "opset", "precision", "rtol", "atol")
@flags("inputs", "weights", "seed", "strict", "no_cache", "repro", "html", "junit")
@reporting
def command(threads: tuple[int, ...], **arguments: Any) -> Outcome:
    """Say which torch operators come out right on a provider, or on a device of torch.

    NAME is an operator of the suite (div.floor_rounding), a glob, or a Python file of your own patterns.
    """
    from graphcheck.ops import known, report, rows, run

    options, request = to_options(arguments), _request(arguments)
    if arguments["only_list"]:
        groups = run.list_groups(request, options)
        listed = [{"name": g.name, "dtype": g.dtype, "variant": g.variant, "cases": g.count} for g in groups]
        return Outcome({"format": rows.FORMAT, "listed": listed}, lambda console: _list(groups, console))
    pages = [(arguments["html"], report.to_html), (arguments["junit"], report.to_junit)]
    entries = known.load(arguments["known"]) if arguments["known"] else ()
    resources = dict.fromkeys(arguments["resource"], 1.0)
    machines = run.Machines(arguments["jobs"], arguments["timeout"], arguments["scheduler"], resources)
    result = run.run(request, options, threads, entries, machines)

    def save() -> None:
        for path, render in pages:
            if path:
                files.write_atomically(path, render(result))

    return Outcome(
        result.to_dict(), lambda console: report.show(result, console), EXIT_STATUS[result.verdict], save
    )


def _request(arguments: dict[str, Any]) -> Request:
    if wrong := [cast for cast in arguments["casts"] if cast.count("=") != 1]:
        raise InputError(f"--cast {wrong[0]} does not name two dtypes.", "write it as float32=float16.")
    dtypes = [dtype_named(name) for listed in arguments["dtypes"] for name in listed.split(",")]
    return Request(
        names=arguments["names"],
        suite=arguments["suite"],
        dtypes=list(dict.fromkeys(dtypes)),
        variants=list(dict.fromkeys(arguments["variants"])),
        samples=arguments["samples"],
        profile=profile_named(arguments["profile"]),
        blob=arguments["blob"],
        minimum=arguments["min_cases"],
        replay=arguments["replay"],
        model=arguments["model"],
        casts=[
            (dtype_named(old), dtype_named(new)) for old, new in (c.split("=") for c in arguments["casts"])
        ],
        hf32=arguments["hf32"],
        portable=bool(arguments["scheduler"]),
    )


def _list(groups: list[Group], console: Any) -> None:
    for group in groups:
        console.print(
            printable(f"{group.name}  {group.dtype}  {group.variant}  {group.count}"), soft_wrap=True
        )
