"""What a zoo run will check: one job for each model, provider and precision."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.options import OF_ONNXRUNTIME, ONNXRUNTIME, RUNTIMES, Options
from graphcheck.runtime import providers
from graphcheck.zoo import manifest

DEFAULT_TIMEOUT = 1800.0
PATH_OPTIONS = ("onnx", "against", "inputs", "weights", "dump")

_MODEL_SUFFIXES = (".py", ".pt2", ".onnx")  # of files with one stem, the first is the model


class Key(NamedTuple):
    """Names a job in reports and baselines."""

    name: str
    provider: str
    precision: str = "auto"

    def __str__(self) -> str:
        precision = "" if self.precision == "auto" else f" in {self.precision}"
        return f"{self.name} on {self._short_provider}{precision}"

    @property
    def test_name(self) -> str:
        """What pytest calls the job, as in "resnet-cpu-fp16"."""
        model = self.name.replace(" on ", "-").replace(" in ", "-")  # a name may be worded like a job
        precision = "" if self.precision == "auto" else f"-{self.precision}"
        return f"{model}-{self._short_provider}{precision}"

    @property
    def _short_provider(self) -> str:
        return self.provider.removesuffix("ExecutionProvider").lower()

    @property
    def file_name(self) -> str:
        """The digest tells apart names that differ only in case, or in what a file name cannot hold."""
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]
        return f"{re.sub(r'[^A-Za-z0-9_]+', '-', str(self))[:80]}-{digest}"


@dataclasses.dataclass(frozen=True)
class ZooJob:
    """One call of `compare`."""

    key: Key
    model: str  # a MODEL, with an absolute path
    options: dict[str, Any]  # keywords of `Options`
    timeout: float = DEFAULT_TIMEOUT
    tags: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # what else the model reads
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)
    waiver: str | None = None
    folder: str | None = None  # that a `package.module:Name` is imported from, unless it is installed


@dataclasses.dataclass(frozen=True)
class Plan:
    """All jobs of a zoo, and those of them that this run takes."""

    origin: str  # the name of the folder, manifest or file
    everything: list[ZooJob]
    selected: list[ZooJob]
    fixed_matrix: bool = False  # the manifest alone chose providers and precisions
    finds_missing: bool = True
    notices: Sequence[str] = ()

    @property
    def whole(self) -> bool:
        return self.finds_missing and len(self.selected) == len(self.everything)

    def gone(self, recorded: Sequence[Key]) -> list[Key]:
        """Return the baseline's keys that this zoo lacks, but for those of providers that it leaves out."""
        keys = {job.key for job in self.everything}
        settings = {key[1:] for key in keys}
        ours = (key for key in recorded if self.finds_missing and (self.fixed_matrix or key[1:] in settings))
        return [key for key in ours if key not in keys]


def make_plan(
    path: str | os.PathLike[str],
    given: Mapping[str, Any],
    *,
    tags: Sequence[str] = (),
    only: Sequence[str] = (),
    shard: str | None = None,
) -> Plan:
    """Read a folder, a manifest or one model file; `given` holds manifest keys that override its own."""
    index, count = _parse_shard(shard)
    path = Path(os.path.abspath(path))
    is_manifest = path.suffix.lower() == ".toml" and not path.is_dir()
    entries, devices = manifest.read(path) if is_manifest else (_entries_of(path), {})
    jobs = sorted(
        (job for entry in entries for job in _jobs({**entry, **given}, devices, path)),
        key=lambda job: job.key,
    )
    if twice := [key for key, n in collections.Counter(job.key for job in jobs).items() if n > 1]:
        raise InputError(f"{path} lists {twice[0]} twice.", "give each entry a name of its own.")
    _refuse_shared_saves(jobs, path)
    chosen = [
        job
        for job in jobs
        if (not tags or set(tags) & set(job.tags))
        and (not only or any(job.key.name == p or fnmatch.fnmatchcase(job.key.name, p) for p in only))
    ]
    if not chosen:
        known = ", ".join(sorted({tag for job in jobs for tag in job.tags})) or "none"
        raise InputError(f"No model of {path} is selected.", f"check --only and --tag (its tags: {known}).")
    return Plan(
        path.name,
        jobs,
        chosen[index - 1 :: count],
        fixed_matrix=is_manifest and not given.keys() & {"providers", "precisions"},
        # One shard reports what is missing, so that a CI matrix says it once.
        finds_missing=index == 1 and not only and (is_manifest or path.is_dir()),
        notices=list(_passed_over(path, entries)) if path.is_dir() else [],
    )


def _refuse_shared_saves(jobs: Sequence[ZooJob], origin: Path) -> None:
    """The jobs of one model share its conversion, but another model's would replace it."""
    savers: dict[str, str] = {}
    for job in jobs:
        if "save" not in job.options:
            continue
        name = savers.setdefault(job.options["save"], job.key.name)
        if name != job.key.name:
            raise InputError(
                f"In {origin}, {name} and {job.key.name} both save {job.options['save']}.",
                "give each a file of its own.",
            )


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", "1/1" if shard is None else shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard cannot be {shard}.", "write I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


def _entries_of(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        raise InputError(f"{path} does not exist.", "name a folder of model files, or a .toml manifest.")
    listed = sorted(path.iterdir()) if path.is_dir() else [path]
    by_stem: dict[str, Path] = {}
    for suffix, file in itertools.product(_MODEL_SUFFIXES, listed):
        if file.suffix.lower() == suffix and _may_be_a_model(file):
            by_stem.setdefault(file.stem, file)
    if not by_stem:
        raise InputError(
            f"{path} holds no model.", "name a folder with .py, .pt2 or .onnx files, or a .toml manifest."
        )
    return [{"name": name, "model": str(file)} for name, file in by_stem.items()]


def _may_be_a_model(file: Path) -> bool:
    return file.suffix.lower() in _MODEL_SUFFIXES and not _is_a_helper(file) and not file.is_dir()


def _is_a_helper(path: Path) -> bool:
    return path.name.startswith(("_", "."))


def _passed_over(folder: Path, entries: list[dict[str, Any]]) -> Iterator[str]:
    """Yield what in a folder looks like a model and gets no job, so that nobody takes it to be guarded."""
    models = {entry["name"]: Path(entry["model"]) for entry in entries}
    for path in sorted(folder.iterdir()):
        if _may_be_a_model(path) and path != models[path.stem]:
            yield (
                f"Not checked: {path.name}, since {models[path.stem].name} is the model of that name. "
                "A manifest can list both, or check one against the other."
            )
        elif _is_a_folder_of_models(path):
            yield f"Not checked: the subfolder {path.name}. A manifest can list its models."


def _is_a_folder_of_models(path: Path) -> bool:
    if _is_a_helper(path) or not path.is_dir():
        return False
    inside = list(path.glob("*"))
    is_a_package = path / "__init__.py" in inside  # that the models import
    return not is_a_package and any(map(_may_be_a_model, inside))


def _jobs(entry: dict[str, Any], devices: Mapping[str, Mapping[str, Any]], origin: Path) -> list[ZooJob]:
    file, attribute = specs.file_of(entry["model"])
    name = entry.get("name") or (
        entry["model"] if file is None else file.stem + f":{attribute}" * bool(attribute)
    )
    timeout = entry.get("timeout", DEFAULT_TIMEOUT)
    if not 0 < timeout < math.inf:
        raise InputError(f"The time limit of {name} cannot be {timeout}.", "give a number of seconds.")
    jobs, folder = {}, _folder_of(entry["model"], origin.parent)
    for ep, precision in itertools.product(
        entry.get("providers", ["cpu"]), entry.get("precisions", ["auto"])
    ):
        try:
            provider, options = _options_on(ep, {**entry, "precision": precision}, devices)
        except InputError as error:
            raise InputError(f"{name} in {origin}: {error.cause}", error.next_step) from error
        device = devices.get(provider, {})
        key = Key(name, provider, precision)
        if "repro" in options:
            options["repro"] = os.path.join(options["repro"], key.file_name)
        resources = {**device.get("resources", {}), **entry.get("resources", {})}
        tags, files = tuple(entry.get("tags", ())), tuple(entry.get("files", ()))
        jobs[key] = ZooJob(
            key, entry["model"], options, timeout, tags, files, resources, entry.get("waive"), folder
        )
    return list(jobs.values())


def _options_on(
    ep: str, entry: dict[str, Any], devices: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """Return the name of a job's provider, and its keywords of `Options`.

    One manifest may serve several runtimes, so a job gets only the keys that its own can honour.
    """
    fields = {field.name for field in dataclasses.fields(Options)}
    options = {key: value for key, value in entry.items() if key in fields}
    named = Options(**{key: options[key] for key in ("against", "onnx", "dump") if key in options})
    if named.onnx or named.dump:  # the entry names a candidate of its own
        options = {key: value for key, value in options.items() if key not in ("runtime", "device")}
    elif named.runtime not in RUNTIMES:  # a backend's file, which only that backend runs
        options["runtime"] = named.runtime
    runtime = options.get("runtime", named.runtime)
    if runtime in RUNTIMES:
        options.pop("runtime_python", None)
    if runtime != ONNXRUNTIME:
        options = {key: value for key, value in options.items() if key not in OF_ONNXRUNTIME}
        return Options(**options).runtime_and_device, options

    provider = providers.resolve(ep).name
    device = devices.get(provider, {})
    options = {key: value for key, value in device.items() if key in fields} | options
    options["ep"] = (provider,)
    options["ep_options"] = {**device.get("ep_options", {}), **entry.get("ep_options", {})}
    Options(**options)
    providers.resolve(ep, options["ep_options"])
    return provider, options


def _folder_of(model: str, manifest_folder: Path) -> str | None:
    top = (specs.module_of(model) or "").partition(".")[0]
    places = (manifest_folder, Path.cwd()) if top else ()
    return next((str(p) for p in places if (p / top).is_dir() or (p / f"{top}.py").is_file()), None)
