"""`graphcheck zoo`."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from graphcheck import files
from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.errors import InputError

_SHARED = ["ep", "ep_options", "ep_python", "opt_level", "exporter", "opset", "seed", "precision"]
_SHARED += ["rtol", "atol", "max_error", "probe", "strict", "samples", "steps", "metric"]
_SHARED += ["skip_input", "accept", "runtime", "device", "runtime_python", "chat", "prompt_length"]
_SHARED += ["custom_ops"]


@click.command("zoo")
@click.argument("path")
@click.option("--baseline", metavar="FILE", help="Fail only on what got worse since this was written.")
@click.option("--update-baseline", is_flag=True, help="Accept this run's results.")
@click.option("--reason", metavar="TEXT", help="With --update-baseline: why new failures are accepted.")
@click.option("--jobs", type=int, default=1, metavar="N", help="How many models at once (default 1).")
@click.option("--shard", metavar="I/N", help="Take the I-th of N shares, counting from 1.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only the manifest's models with this tag.")
@click.option("--only", metavar="PATTERN", multiple=True, help="Only the models whose name matches.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Each job's time limit (default 1800).")
@click.option("--no-resume", is_flag=True, help="Do not take results from an interrupted run.")
@click.option("--markdown", metavar="FILE", help="Write a summary in Markdown.")
@click.option("--html", metavar="FILE", help="Write an index page, and each model's page beside it.")
@flags(*_SHARED, "no_cache", "junit", "repro")
@reporting
def command(path: str, **arguments: Any) -> Outcome:
    """Check every model of a folder or a TOML manifest, each in a process of its own."""
    from graphcheck.zoo import checking, plan, reports

    _check_call(arguments)
    chosen = plan.make_plan(
        path, _overrides(arguments), tags=arguments["tags"], only=arguments["only"], shard=arguments["shard"]
    )
    pages = reports.Pages(arguments["html"]) if arguments["html"] else None
    texts = {arguments["junit"]: reports.junit_text, arguments["markdown"]: reports.markdown_text}
    run = checking.check_zoo(
        chosen,
        baseline_path=Path(arguments["baseline"]) if arguments["baseline"] else None,
        update=arguments["update_baseline"],
        reason=arguments["reason"],
        parallel=arguments["jobs"],
        scheduler=arguments["scheduler"],
        resume=not arguments["no_resume"],
        on_page=pages.add if pages else None,
    )

    def save() -> None:
        for target in filter(None, texts):
            files.write_atomically(target, texts[target](run))
        if pages:
            pages.write_index(run)

    return Outcome(run.to_dict(), functools.partial(reports.show, run), EXIT_STATUS[run.verdict], save)


def _check_call(arguments: dict[str, Any]) -> None:
    if arguments["update_baseline"] and not arguments["baseline"]:
        raise InputError("--update-baseline does not say which file to write.", "add --baseline FILE.")
    if arguments["reason"] and not arguments["update_baseline"]:
        raise InputError("--reason is recorded only in an update.", "add --update-baseline.")
    if arguments["repro"] and arguments["scheduler"]:
        raise InputError(
            "--repro would write on the workers.", "run `graphcheck compare --repro` on that model."
        )


def _overrides(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given, under the manifest's names."""
    options = to_options(arguments)
    source = click.get_current_context().get_parameter_source
    given = {name: getattr(options, name) for name in _SHARED if source(name) != ParameterSource.DEFAULT}
    if "ep" in given:
        given["providers"] = given.pop("ep")
    if "precision" in given:
        given["precisions"] = [given.pop("precision")]
    if "custom_ops" in given:  # a job may run in another folder
        given["custom_ops"] = [os.path.abspath(path) for path in given["custom_ops"]]
    if arguments["timeout"] is not None:
        given["timeout"] = arguments["timeout"]
    if arguments["repro"]:
        given["repro"] = os.path.abspath(arguments["repro"])
    return given | {"cache": options.cache, "pictures": bool(arguments["html"])}
