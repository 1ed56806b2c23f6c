"""The baseline file: what each job gave when somebody last accepted it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from graphcheck import files, progress
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import InputError, first_line
from graphcheck.precision import POLICIES
from graphcheck.runtime.providers import CPU
from graphcheck.zoo.plan import Key

FORMAT = 1
MAX_BYTES = 64 << 20
# Errors under this are float32's rounding, which differs from machine to machine. They are stored as this.
NOISE = 1e-5

_VERDICTS = ("pass", "mismatch", "error")
# What differs between two runs that fail in the same way: paths, and numbers that are no part of a name.
_INCIDENTAL = re.compile(r"\S*[/\\]\S*|(?<![\w.])-?\d(?:[\w.]|(?<=e)[+-])*")


@dataclasses.dataclass(frozen=True)
class Known:
    """A finding on record."""

    module: str
    kind: str
    severity: str
    error: float
    signature: str | None = None  # tells it from other faults of its module; without one it stands for any


@dataclasses.dataclass(frozen=True)
class BaselineEntry:
    """One job's result, without what varies from run to run.

    A fact that is None is not on record, as in the files of 0.1.0, and is not compared.
    """

    verdict: str
    waiver: str | None = None  # why its failure is accepted
    findings: tuple[Known, ...] = ()
    wrong_outputs: Mapping[str, float] | None = None  # of a mismatch: each one's error
    cause: str | None = None  # of an error
    gaps: tuple[str, ...] | None = None
    unmet: tuple[str, ...] = ()  # the metrics that miss their bound
    losses: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of those, from full agreement
    layer_error: float = NOISE  # the largest own error of a layer that is within its limit
    output_error: float = NOISE
    aligned: int = 0
    total: int = 0
    cpu_nodes: int = 0  # that another provider left to the CPU
    zoo: str = ""  # the folder or manifest that it came from
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_vague(self) -> bool:
        """Whether it lacks a fact that tells its failure from others, and so accepts those too."""
        if self.verdict == "error":
            return self.cause is None
        lacks_a_signature = any(known.signature is None for known in self.findings)
        return lacks_a_signature or any(name not in self.losses for name in self.unmet)


Baseline = dict[Key, BaselineEntry]


def entry_of(key: Key, summary: Mapping[str, Any], zoo: str) -> BaselineEntry:
    """Reduce a job's summary to an entry."""
    findings = (
        Known(next(iter(f["modules"]), ""), f["kind"], f["severity"], _coarse(f["error"]), _signature(f))
        for f in summary["findings"]
    )
    largest, wrong = NOISE, dict[str, float]()
    for output in summary["outputs"]:
        # After a random op or a flip, the error of an output in float32 means nothing.
        has_limit = output["limit"] is not None and not output.get("excuse")
        is_drawn = output["kind"] == "distribution"
        measured = has_limit or (POLICIES[summary["precision"]].lossy and not is_drawn)
        error = _coarse(output["error"]) if measured else NOISE
        largest = max(largest, error)
        if not output["passed"]:
            wrong[output["name"]] = max(wrong.get(output["name"], NOISE), error)
    return BaselineEntry(
        summary["verdict"],
        findings=tuple(findings),
        wrong_outputs=dict(sorted(wrong.items())) if summary["verdict"] == "mismatch" else None,
        cause=_gist(summary["error"] or "") if summary["verdict"] == "error" else None,
        gaps=tuple(sorted({gap["what"] for gap in summary["gaps"]})),
        unmet=tuple(sorted(unmet_metrics(summary))),
        losses={name: _coarse(_loss(metric)) for name, metric in sorted(unmet_metrics(summary).items())},
        layer_error=_coarse((summary["worst_layer"] or {}).get("error", 0)),
        output_error=largest,
        aligned=summary["coverage"]["aligned"],
        total=summary["coverage"]["total"],
        cpu_nodes=0 if key.provider == CPU else summary["providers"].get(CPU, 0),
        zoo=zoo,
        environment=summary["environment"],
    )


def unmet_metrics(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics that miss their bound, under their names in a baseline."""
    missed = (metric for metric in summary["metrics"] if not metric["passed"])
    return {f"{m['name']} of {m['output']}, bound {float(m['bound']):g}": m for m in missed}


def _loss(metric: Mapping[str, Any]) -> float:
    """Return a metric as an error: 0 where both sides agree in full, and larger the worse it is."""
    value = float(metric["value"])
    if metric["at_most"]:
        return value
    if metric["name"] == "snr":  # in dB
        return 10 ** (-value / 20)
    best = max(1.0, float(metric["bound"]))  # 1 for shares and cosines; the user's own may have any scale
    return best - value


def _signature(finding: Mapping[str, Any]) -> str:
    """Take the text of the source line, since its number moves with every edit above it."""
    line_that_ran = finding.get("torch_code") or finding["code"] or ""
    code = " ".join(line_that_ran.partition("#")[0].split())
    what = finding["op"] or _gist(finding["detail"] or "")
    # Whether a layer's error is put down to its grids or to the file is no change of that file.
    is_of_a_grid = finding["kind"] == "value" and finding["stage"] in ("calibration", "quantization")
    stage = "export" if is_of_a_grid else finding["stage"]
    return " | ".join(filter(None, (what, stage, code)))


def _gist(message: str) -> str:
    return _INCIDENTAL.sub("*", message.partition("\n")[0])


def _coarse(error: float | str) -> float:
    return math.inf if math.isnan(float(error)) else float(f"{max(float(error), NOISE):.1e}")


def read(path: Path) -> Baseline:
    """Read a baseline of this format or an earlier one."""
    again = "restore it from version control, or remove it and run with --update-baseline."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, so it is no baseline.", "check the path.")
        document = json.loads(path.read_bytes())
        if (number := document["format"]) != FORMAT:
            raise InputError(
                f"{path} has format {number!r}; this graphcheck reads {FORMAT}.",
                "upgrade graphcheck, or correct the number.",
            )
        pairs = [_read_entry(row, document.get("environment", {})) for row in document["baseline"]]
    except FileNotFoundError as error:
        raise InputError(
            f"The baseline {path} does not exist.", "add --update-baseline to write it."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "check the path.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is no baseline ({first_line(error)}).", again) from error
    if twice := [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]:
        raise InputError(f"{path} lists {twice[0]} twice.", "keep one of the entries.")
    return dict(pairs)


def _read_entry(row: dict[str, Any], environment: dict[str, str]) -> tuple[Key, BaselineEntry]:
    key = Key(*(str(part) for part in (row["name"], row["provider"], row.get("precision", "auto"))))
    if row["verdict"] not in _VERDICTS:
        raise ValueError(f"the verdict of {key} is {row['verdict']!r}")
    findings = (
        Known(str(f["module"]), f["kind"], f["severity"], _coarse(f["error"]), f.get("signature"))
        for f in row.get("findings", ())
    )
    wrong, gaps = row.get("wrong_outputs"), row.get("gaps")
    return key, BaselineEntry(
        row["verdict"],
        str(row.get("waiver") or "") or None,
        tuple(findings),
        wrong_outputs=None if wrong is None else {name: _coarse(error) for name, error in wrong.items()},
        cause=row.get("cause"),
        gaps=None if gaps is None else tuple(map(str, gaps)),
        unmet=tuple(map(str, row.get("unmet", ()))),
        losses={name: _coarse(loss) for name, loss in row.get("losses", {}).items()},
        layer_error=_coarse(row.get("layer_error", NOISE)),
        output_error=_coarse(row.get("output_error", NOISE)),
        aligned=int(row.get("aligned", 0)),
        total=int(row.get("total", 0)),
        cpu_nodes=int(row.get("cpu_nodes", 0)),
        zoo=str(row.get("zoo", "")),
        environment=dict(row.get("environment", environment)),
    )


def read_or_start(path: Path) -> Baseline:
    """Read the baseline that is about to be updated, if there is one."""
    return read(path) if path.exists() and (path.is_dir() or path.stat().st_size) else {}


def update(path: Path, change: Callable[[Baseline], Baseline]) -> None:
    """Rewrite a baseline. Shards may do so at the same time, so it is read again under a lock."""
    with _locked(path):
        # Reading it has shown that it is ours, however an editor has reordered it.
        files.write_atomically(path, _text(change(read_or_start(path))), ours=lambda _: True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with contextlib.ExitStack() as stack:
        try:
            cache_dir("locks").mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(cache_dir("locks") / name))
        except OSError as error:  # a read-only cache must not stop the update
            progress.step(f"updating {path} without a lock against other shards ({error.strerror})")
        yield


def _text(baseline: Baseline) -> str:
    """Versions stand once, at the top; only an entry with others has its own."""
    entries = sorted(baseline.items())
    counts = collections.Counter(tuple(sorted(e.environment.items())) for _, e in entries if e.environment)
    common = dict(max(counts, key=counts.__getitem__, default=()))
    unsaid = {**dataclasses.asdict(BaselineEntry("")), "precision": "auto"}
    rows = []
    for key, entry in entries:
        own = {} if entry.environment == common else dict(sorted(entry.environment.items()))
        row = {**key._asdict(), **dataclasses.asdict(entry), "environment": own}
        row["findings"] = tuple({k: v for k, v in f.items() if v is not None} for f in row["findings"])
        rows.append(
            {name: value for name, value in row.items() if name not in unsaid or value != unsaid[name]}
        )
    return files.json_text({"format": FORMAT, "environment": common, "baseline": rows})
