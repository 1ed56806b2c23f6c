"""Which cases the user asked for. Imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphcheck.errors import InputError
from graphcheck.ops.model import PLAIN, VARIANTS
from graphcheck.options import ONNXRUNTIME, Options

SUITES = ("opinfo", "core", "diopi", "generated", "random")
PROFILES = {"dev": 100, "ci": 200, "nightly": 1000}
PROFILE_VARIABLE = "GRAPHCHECK_PROFILE"
FLOATS = ("float32", "float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool", "complex64", "complex128")
_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
_ALIASES |= {"float": "float32", "half": "float16", "double": "float64", "long": "int64"}


@dataclass(frozen=True)
class Request:
    """One field for each option of `ops` that chooses cases."""

    names: Sequence[str] = ()
    suite: str | None = None
    dtypes: Sequence[str] = ()
    variants: Sequence[str] = ()
    samples: int | None = None
    profile: str = "dev"
    blob: str | None = None
    minimum: int | None = None
    replay: str | None = None
    model: str | None = None
    casts: Sequence[tuple[str, str]] = ()
    hf32: bool = False
    portable: bool = False  # the cases run on machines that cannot see this one's files

    def __post_init__(self) -> None:
        sources = {"--suite": self.suite, "--replay": self.replay, "--from": self.model}
        if any(name.endswith(".py") for name in self.names) and self.suite != "generated":
            sources["a file of patterns"] = "given"
        if len(given := [flag for flag, value in sources.items() if value]) > 1:
            raise InputError(
                f"{' and '.join(given)} each say where the cases come from.", "give one of them."
            )
        if self.blob and not self.generates:
            raise InputError(
                "--blob replays a generated case.", "add --suite generated and the pattern's name."
            )
        if (self.casts or self.hf32) and not self.is_recorded:
            raise InputError("--cast and --hf32 change recorded calls.", "add --replay or --from.")
        possible: tuple[str, ...] = VARIANTS
        if self.is_recorded or self.generates:
            possible = (PLAIN, "channels_last", *(["backward"] if self.is_recorded else []))
        if "all" in self.variants:
            object.__setattr__(self, "variants", list(possible))
        if wrong := [variant for variant in self.variants if variant not in possible]:
            raise InputError(
                f"These cases have no variant {wrong[0]}.", f"choose from {', '.join(possible)}."
            )

    @property
    def is_recorded(self) -> bool:
        return bool(self.replay or self.model)

    @property
    def generates(self) -> bool:
        return self.suite == "generated" or any(name.endswith(".py") for name in self.names)

    @property
    def uses_opinfo(self) -> bool:
        return not (self.is_recorded or self.generates or self.suite == "random")


def providers_of(options: Options) -> tuple[str, ...]:
    """Return what reports, patterns and known failures call the providers that the options name."""
    return options.ep if options.runtime == ONNXRUNTIME else (options.runtime_and_device,)


def is_on_a_device(options: Options) -> bool:
    """Say whether `--device` names another one than the CPU."""
    return (options.device or "cpu").partition(":")[0] != "cpu"


def dtype_named(spelling: str) -> str:
    """Return torch's name of a dtype."""
    name = spelling.strip().lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in DTYPES:
        raise InputError(f"There is no dtype {spelling!r} to test.", f"choose from {', '.join(DTYPES)}.")
    return name


def profile_named(spelling: str) -> str:
    """Return the name of a profile."""
    if (name := spelling.strip().lower()) not in PROFILES:
        raise InputError(f"There is no profile {spelling!r}.", f"choose from {', '.join(PROFILES)}.")
    return name
