"""What is recorded of each architecture, and what of it counts against `compare`."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

INT8_KINDS = ("dynamic", "static-products", "static-all")
HEALTHY_KINDS = (*INT8_KINDS, "fp16", "int4")
KINDS = (*HEALTHY_KINDS, "gain")
GAIN = 1.05

# Findings of these kinds say what a low precision costs. One of any other kind blames a layer.
COST_FINDINGS = frozenset({"budget", "precision"})


@dataclass(frozen=True)
class Settings:
    """The options that change an outcome. A run goes on only from outcomes with its own."""

    seed: int
    exporter: str | None  # None lets the seed choose
    kinds: list[str]
    probes: bool  # the default ones, or none
    max_parameters: float


@dataclass(frozen=True)
class Finding:
    """The part of a report's finding that is scored, and the rest as a line to read."""

    kind: str
    modules: list[str]
    text: str


@dataclass(frozen=True)
class Gain:
    """Where a gain was planted."""

    weight: str
    modules: list[str]  # a finding at any of these is right
    moved: float  # what the gain alone does to the worst output, in float32


@dataclass
class File:
    """One low-precision file, and what `compare` said of it."""

    kind: str  # of HEALTHY_KINDS: how it was lowered
    moved: float  # its worst output's error, by a plain run
    gain: Gain | None = None
    verdict: str | None = None  # None until `compare` returns, and so for ever if it does not
    error: str | None = None
    findings: list[Finding] = field(default_factory=list)
    seconds: float = 0.0
    defect: str | None = None  # of the tool, as a plain run confirms it; looked for where a layer is blamed

    @property
    def crashed(self) -> bool:
        """Whether `compare` raised, refused the file, died or ran out of time."""
        return self.verdict not in ("pass", "mismatch")

    @property
    def layer_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind not in COST_FINDINGS]

    @property
    def is_judged_rightly(self) -> bool:
        """Whether a healthy file has no layer blamed, and a gain is a mismatch at its module alone.

        A file that its tool has broken is not healthy, and may have findings for that.
        """
        if self.crashed:
            return False
        if self.gain is None:
            return not self.layer_findings or self.defect is not None
        if self.verdict != "mismatch" or len(self.layer_findings) != 1:
            return False
        return any(module in self.gain.modules for module in self.layer_findings[0].modules)


@dataclass
class Outcome:
    """All that became of one architecture. Its files, made or not, go by their names in KINDS."""

    case: str
    settings: Settings
    step: str = "build"  # the last that began
    stopped: str | None = None  # why it got no further
    exporter: str | None = None  # whose file a plain run confirmed
    not_exported: dict[str, str] = field(default_factory=dict)  # why, by exporter
    files: dict[str, File] = field(default_factory=dict)
    not_made: dict[str, str] = field(default_factory=dict)  # why

    @property
    def is_kept(self) -> bool:
        return self.exporter is not None

    @property
    def misjudged(self) -> dict[str, File]:
        return {name: file for name, file in self.files.items() if not file.is_judged_rightly}

    @property
    def is_doubtful(self) -> bool:
        """Whether someone should read it: a file was misjudged, or not all of them were reached."""
        return self.is_kept and bool(self.misjudged or self.stopped)


def append(log: Path, outcome: Outcome) -> None:
    """Add an outcome to the log, as one line."""
    with log.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(dataclasses.asdict(outcome)) + "\n")


def read(log: Path, settings: Settings) -> dict[str, Outcome]:
    """Return the log's outcomes with these settings, by case. A later line replaces an earlier one.

    Raises:
        ValueError: A line is not an outcome.
    """
    if not log.exists():
        return {}
    found = {}
    for number, line in enumerate(log.read_text(encoding="utf-8").splitlines(), start=1):
        try:
            outcome = _outcome_from(json.loads(line))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Line {number} of {log} is not an outcome of this benchmark.") from error
        if outcome.settings == settings:
            found[outcome.case] = outcome
    return found


def _outcome_from(fields: dict[str, Any]) -> Outcome:
    files = {name: _file_from(file) for name, file in fields["files"].items()}
    return Outcome(**fields | {"settings": Settings(**fields["settings"]), "files": files})


def _file_from(fields: dict[str, Any]) -> File:
    gain = Gain(**fields["gain"]) if fields["gain"] else None
    findings = [Finding(**finding) for finding in fields["findings"]]
    return File(**fields | {"gain": gain, "findings": findings})
