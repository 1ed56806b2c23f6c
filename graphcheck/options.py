"""The options of a comparison, checked once for the command line and the Python API alike."""

from __future__ import annotations

import fnmatch
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from graphcheck import backend_registry
from graphcheck.errors import InputError
from graphcheck.files import StrPath

OPT_LEVELS = ("none", "basic", "extended", "all")
ONNXRUNTIME = "onnxruntime"
# `candidates/registry.py` has the kind of each. All other runtimes are in `backend_registry.py`.
RUNTIMES = (ONNXRUNTIME, "torch", "inductor")
_MODEL_FILES = (".py", ".pt2")
EXPORTERS = ("dynamo", "legacy")
PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4")

# The options that only onnxruntime can honour, with their flags.
OF_ONNXRUNTIME = {
    "ep": "--ep",
    "ep_options": "--ep-option",
    "ep_python": "--ep-python",
    "custom_ops": "--custom-ops",
    "opt_level": "--opt-level",
    "exporter": "--exporter",
    "opset": "--opset",
}


@dataclass(frozen=True)
class Options:
    """One field for each option of `compare` that changes the check."""

    onnx: StrPath | None = None
    dump: StrPath | None = None
    against: Any = None  # another MODEL, a module or a backend's file; an ONNX file moves to `onnx`
    runtime: str = ONNXRUNTIME
    device: str | None = None  # of any other runtime
    runtime_python: StrPath | None = None  # the interpreter that has a backend
    ep: tuple[str, ...] = ("cpu",)
    ep_options: Mapping[str, str] = field(default_factory=dict)
    ep_python: StrPath | None = None
    custom_ops: Sequence[StrPath] = ()  # libraries of onnxruntime's custom operators
    opt_level: str = "all"
    exporter: str | None = None
    opset: int | None = None
    inputs: StrPath | None = None
    weights: StrPath | None = None
    seed: int = 0
    precision: str = "auto"
    rtol: float | None = None
    atol: float | None = None
    max_error: float | None = None
    timeout: float | None = None  # seconds for one run of the candidate; `time_limits` has the default
    probe: bool | None = None  # all probes, or none; by default, a few quick ones
    strict: bool = False
    cache: bool = True
    repro: StrPath | None = None
    save: StrPath | None = None  # where the conversion is kept
    threads: int | None = None  # onnxruntime's intra-op threads
    pictures: bool = False  # gather what the report page draws
    skip_output: Sequence[str] = ()  # globs of outputs that the candidate leaves out on purpose
    skip_input: Sequence[str] = ()  # globs of inputs that it freezes on purpose
    accept: Sequence[str] = ()  # globs of modules and ops whose deviation is meant
    # The CPU provider keeps an fp16 file's results in float32, where a GPU rounds each.
    round_fp16: bool = True
    module: str | None = None  # the one submodule that the file holds
    steps: int | None = None  # calls of a model that carries a cache or state
    prompt: str | None = None  # the one text, or that of each picture
    chat: bool = False  # each prompt is a user's turn in the model's chat template
    prompt_length: int | None = None  # in tokens
    samples: int | None = None  # at most so many
    metric: Sequence[str | Callable[..., Any]] = ()
    arg: Mapping[str, Any] = field(default_factory=dict)  # for the constructor of a MODEL

    def __post_init__(self) -> None:
        choices = {
            "opt_level": OPT_LEVELS,
            "exporter": (None, *EXPORTERS),
            "precision": PRECISIONS,
            "runtime": RUNTIMES if self.runtime in RUNTIMES else (*RUNTIMES, *backend_registry.names()),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                known = ", ".join(filter(None, allowed))
                raise InputError(f"{name} cannot be {getattr(self, name)!r}.", f"choose one of {known}.")
        for name in ("rtol", "atol", "max_error"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} cannot be {value}.", "give a finite number, zero or more.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise InputError(
                f"timeout cannot be {self.timeout}.", "give a number of seconds, more than zero."
            )
        for name in ("steps", "samples", "prompt_length"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"{name} cannot be {count}.", "give a whole number, 1 or more.")
        if self.prompt is not None and not (isinstance(self.prompt, str) and self.prompt.strip()):
            raise InputError(f"prompt cannot be {self.prompt!r}.", "give one text; several go in --inputs.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed cannot be {self.seed}.", "give a number from 0 to 4294967295.")
        if not self.ep:
            raise InputError("No provider was named.", "leave ep out to use the CPU.")
        object.__setattr__(self, "custom_ops", tuple(self.custom_ops))  # a job's JSON makes a list of it
        self._settle_the_candidate()

    def _settle_the_candidate(self) -> None:
        """Read what `against` names, and refuse options that are for another candidate than that."""
        named = [f"--{name}" for name in ("against", "onnx", "dump") if getattr(self, name) is not None]
        if self.against is not None and len(named) > 1:
            raise InputError(f"{' and '.join(named)} each name the thing to check.", "give one of them.")
        if _is_onnx(self.against) and self.runtime not in RUNTIMES:
            raise InputError(
                f"--against names an ONNX file or a folder, which the runtime {self.runtime} does not run.",
                "name the runtime's own file; or, to convert an ONNX file, give it as the MODEL.",
            )
        if _is_onnx(self.against):
            object.__setattr__(self, "onnx", self.against)
            object.__setattr__(self, "against", None)
        elif self.against is not None:
            object.__setattr__(self, "runtime", self._runtime_of_against())

        if self.runtime == ONNXRUNTIME and self.device is not None:
            raise InputError(
                "--device is not for onnxruntime.",
                "add --runtime torch, or another runtime; or name a provider with --ep.",
            )
        if self.runtime in RUNTIMES and self.runtime_python is not None:
            raise InputError(
                f"--runtime-python is not for the runtime {self.runtime}.",
                "leave it out; for a provider of onnxruntime there is --ep-python.",
            )
        if self.runtime != ONNXRUNTIME:
            unfit = [f"--{name}" for name in ("onnx", "dump") if getattr(self, name) is not None]
            unfit += self.flags_of_onnxruntime
            if unfit:
                raise InputError(
                    f"{unfit[0]} is not for the runtime {self.runtime}.", "leave one of them out."
                )

    def _runtime_of_against(self) -> str:
        """Return the runtime of what `against` names, which is no ONNX file."""
        is_a_path = isinstance(self.against, str | os.PathLike)
        may_be_a_backends = is_a_path and not os.fspath(self.against).lower().endswith(_MODEL_FILES)
        backend = backend_registry.name_for(self.against) if may_be_a_backends else None
        if self.runtime == ONNXRUNTIME:  # which is the default, and so says nothing
            return backend or "torch"
        is_a_torch_module = backend is None and not may_be_a_backends
        if backend not in (None, self.runtime) or (is_a_torch_module and self.runtime not in RUNTIMES):
            what = f"a file of {backend}" if backend else "a torch module"
            raise InputError(
                f"--against names {what}, which the runtime {self.runtime} does not run.",
                "leave --runtime out.",
            )
        return self.runtime

    @property
    def flags_of_onnxruntime(self) -> list[str]:
        """Those that were given."""
        defaults: dict[str, Any] = {each.name: each.default for each in fields(self)}
        defaults["ep_options"] = {}
        return [flag for name, flag in OF_ONNXRUNTIME.items() if getattr(self, name) != defaults[name]]

    @property
    def asks_for_prompts(self) -> bool:
        """Whether samples are to be made of texts: those of `inputs`, or else one in place of any other."""
        return bool(self.prompt or self.chat or self.prompt_length)

    @property
    def runtime_and_device(self) -> str:
        """What reports call the provider of any runtime but onnxruntime, such as "torch:cuda"."""
        return f"{self.runtime}:{(self.device or 'cpu').lower()}"


def _is_onnx(against: Any) -> bool:
    """Say whether `--against` names an ONNX file, here or on the hub, or a folder of them."""
    if not isinstance(against, str | os.PathLike):
        return False
    text = os.fspath(against)
    if text.startswith("hf:") and not os.path.isdir(text.removeprefix("hf:")):
        place, _, after = text.strip("/").partition("@")
        has_a_path = place.count("/") > 1 or after.endswith("/onnx")  # which a MODEL on the hub never has
        if has_a_path:
            return True
    return text.lower().endswith(".onnx") or os.path.isdir(against)


def is_skipped(name: str, patterns: Sequence[str]) -> bool:
    """`--skip-output` and `--skip-input` name one by a glob, by its number, or by what holds it."""
    globs = (glob for pattern in patterns for glob in (pattern, f"{pattern}.*", f"output {pattern}"))
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)
