"""Plain result types, shared by every command."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from graphcheck.files import strict_json

REPORT_FORMAT = 1
# The hint of a file that holds the model and more. Nothing in such a file is known to need a repair.
WRAP_THE_MODEL = "if that is meant, wrap the model in a module that does the same, and check that"
# The hint of a file from another checkpoint. A repair would replace its weights, which may be the right ones.
CHECK_THE_WEIGHTS = "give the model the checkpoint that was converted, with --weights FILE or FILE:KEY"


def spelled_module(path: str) -> str:
    """Return a module's path for a text. That of a layer of a bare `nn.Sequential` would read as a number."""
    return f"module {path}" if path[:1].isdigit() else path


class Detail(str):
    """The text of a `detail` that repeats other fields of its finding, which a report then prints only once.

    Attributes:
        opens_with_kind: It starts with the finding's `kind`, as "shape [2], where ..." does.
        without_figures: The same text, but for the finding's `error` and `limit`.
    """

    opens_with_kind: bool
    without_figures: str

    def __new__(cls, text: str, *, opens_with_kind: bool = False, without_figures: str | None = None) -> Self:
        detail = super().__new__(cls, text)
        detail.opens_with_kind = opens_with_kind
        detail.without_figures = str(text) if without_figures is None else without_figures
        return detail

    @staticmethod
    def of(text: str) -> Detail:
        """Return any detail as one of these. Plain text repeats nothing."""
        return text if isinstance(text, Detail) else Detail(text)

    @staticmethod
    def contrasting(kind: str, actual: object, expected: object) -> Detail:
        """Return the detail of a wrong shape or dtype."""
        return Detail(f"{kind} {actual}, where the reference has {expected}", opens_with_kind=True)

    def about(self, output: str) -> Detail:
        """Return the detail after the name of its output."""
        return Detail(f"{output}: {self}", without_figures=f"{output}: {self.without_figures}")

    def adding(self, remark: str) -> Detail:
        """Return the detail with a further remark at its end."""
        return Detail(
            f"{self}; {remark}",
            opens_with_kind=self.opens_with_kind,
            without_figures=f"{self.without_figures}; {remark}",
        )


@dataclass(frozen=True)
class Element:
    """The element that differs most."""

    index: tuple[int, ...]
    expected: float  # an int, and exact, in a tensor of integers
    actual: float


@dataclass(frozen=True)
class Excuse:
    """Why something that is over its limit is not wrong. `verdict/excuses.py` has all the reasons."""

    reason: str
    amount: float  # what it covers, in its own measure: an error, or a share of flipped choices
    most: float | None  # that it could have covered; None where the user set no bound
    place: str | None = None  # the op or the layer


@dataclass(frozen=True)
class Place:
    """Where a fault lies in a candidate that has source code of its own, as a port by hand does."""

    modules: list[str]  # by the candidate's own names, likeliest first
    op: str | None
    source: str | None
    code: str | None


@dataclass(frozen=True)
class RuntimeVersion:
    """What ran the candidate."""

    name: str
    version: str


@dataclass(frozen=True)
class Finding:
    """One root cause."""

    modules: list[str]  # likeliest first, three at most; "" is the model itself
    op: str | None
    source: str | None  # "resnet.py:93"
    nodes: list[str]
    kind: str  # value, shape, dtype, nonfinite, precision, distribution, interface, state or budget
    error: float
    limit: float
    stage: str | None = None
    provider: str | None = None
    sample: int = 0
    severity: str = "error"
    hint: str | None = None
    detail: str | None = None  # what differs, where the numbers alone do not say
    code: str | None = None  # the text of the source line
    worst: Element | None = None
    workaround: str | None = None  # only one that was seen to work
    probe: str | None = None  # the derived input that showed it
    repro: str | None = None  # path of the standalone script
    layer: int | None = None  # the position of the row that shows it, among the report's layers
    step: int | None = None  # the first call that shows it, of a model that carries a cache; 0 is the prompt
    file: str | None = None  # the one of a folder's files that shows it
    sample_name: str | None = None  # of the file, or the line, that the sample was made from
    leniency: str | None = None  # why it is only a warning
    against: Place | None = None  # the same place on the other side
    effect: float | None = None  # the error of an output's worst part, if nothing else were wrong or rounded
    module_class: str | None = None  # of the first of `modules`, such as "Linear"
    # torch's own line, where none of the user's ran; `source` is then the line that built the layer, or None
    torch_code: str | None = None


@dataclass(frozen=True)
class Gap:
    """Something that was not checked."""

    what: str
    why: str

    @staticmethod
    def about_input(path: str) -> str:
        """Return the `what` of a gap in one of the model's inputs."""
        return f"the input {path}"


@dataclass(frozen=True)
class Binding:
    """An input or output of the model, and the graph's that it met."""

    role: str  # input or output
    model: str | None  # None for an input that got its usual default
    graph: str
    file: str | None = None  # of a folder


@dataclass(frozen=True)
class Scored:
    """One sample's value of a metric."""

    sample: int
    name: str  # its file's, or else "sample 3"
    value: float
    expected: str | None = None  # for `text` and `wer`, what the reference generated
    actual: str | None = None


@dataclass(frozen=True)
class Cost:
    """What one layer's own error, with the rounding of its weights and its result, does to an output."""

    modules: list[str]
    nodes: list[str]
    error: float  # its own
    effect: float  # the relative error of the output's worst part, if no other layer lost anything
    without: float | None = None  # the same if only this layer lost nothing; an estimate
    file: str | None = None  # of a folder
    op: str | None = None


@dataclass(frozen=True)
class Metric:
    """How well one output agrees with the reference's, over all samples."""

    name: str
    output: str
    value: float
    bound: float | None = None
    passed: bool = True
    worst: list[Scored] = field(default_factory=list)
    at_most: bool = False  # the bound is an upper one
    rows: int = 0  # that the value is the mean of
    layers: list[Cost] = field(default_factory=list)  # those that cost most, on the worst examined sample
    provider: str | None = None
    more_tied: int = 0  # the samples that `worst` has no room for, and that are as bad as its last


@dataclass(frozen=True)
class Picture:
    """A layer's values, small enough for a page with thousands of layers."""

    low: float  # range of the two value histograms
    high: float
    expected: list[int]
    actual: list[int]
    peak: float  # the largest finite difference
    error_map: list[list[int]]  # channel groups by position groups, in the shades of tensors/picture.py
    shape: tuple[int, ...]
    axis: int | None  # of the channels; a vector has none
    worst: tuple[int, int] | None  # the channel and position that differ most, if any does
    nonfinite: tuple[int, int]  # the NaNs and infinities of each side, which no bin holds
    of_operand: bool = False  # it shows what the layer read, and not its result


@dataclass(frozen=True)
class Layer:
    """One aligned tensor."""

    modules: list[str]  # all that ran in its span
    value: str  # its name on the other side
    error: float  # its own
    limit: float
    inherited: float | None = None  # against the plain reference run; an estimate, and at least `error`
    op: str | None = None
    source: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    provider: str | None = None  # who ran its node
    picture: Picture | None = field(default=None, repr=False, compare=False)  # for the page; not in JSON
    nodes: list[str] = field(default_factory=list)  # those of its span, on the other side
    sample: int = 0
    probe: str | None = None
    step: int | None = None
    file: str | None = None
    excuse: Excuse | None = None  # some elements flipped at near ties, and `error` is that of the others
    ops: list[str] = field(default_factory=list)  # all of its span; `op` is the one that a finding would name
    sources: list[str] = field(default_factory=list)  # likewise
    incomparable: str | None = None  # why its `error` of 0 shows nothing, as "its operands are NaN"


@dataclass(frozen=True)
class Output:
    """One output of the model on one sample, as deployed."""

    name: str
    sample: int
    error: float
    limit: float | None  # None where it was judged by its distribution
    passed: bool = True  # it is within its limit, or has an excuse
    kind: str = "value"
    detail: str | None = None
    provider: str | None = None
    step: int | None = None
    file: str | None = None
    sample_name: str | None = None
    count: int = 1  # in a long stream, the samples that are not listed, and of which this is the worst
    excuse: Excuse | None = None
    incomparable: str | None = None  # why its `error` of 0 shows nothing, as "it is empty on both sides"


@dataclass(frozen=True)
class Coverage:
    """How many of the reference's operations were checked, of those that compute something."""

    aligned: int = 0  # each has a tensor of its own on the other side
    total: int = 0
    with_neighbour: int = 0  # has none, and was checked as a step towards one that has
    incomparable: int = 0  # was not checked, since neither side holds a number there

    @property
    def checked(self) -> int:
        return self.aligned + self.with_neighbour


@dataclass(frozen=True)
class Sizes:
    """The sizes at which one dynamic axis of the candidate was run."""

    input: str
    axis: int
    tried: list[int]  # in rising order, with the first sample's
    file: str | None = None


@dataclass(frozen=True)
class Change:
    """One thing that `fix` did to a file."""

    modules: list[str]
    nodes: list[str]
    what: str
    why: str
    code: str | None = None  # for the user's own export or quantization script


@dataclass(frozen=True)
class Attempt:
    """One file that `fix` tried, or failed to make."""

    what: str
    outcome: str
    error: float | None = None  # of its worst output


@dataclass(frozen=True)
class Figures:
    """What a low-precision file gives, and what it costs."""

    error: float  # of the worst output, on the samples of the search
    held_out: float | None  # the same on the others
    low_share: float  # of the multiply-adds
    bytes: int
    seconds: float | None  # for one run of the first sample


@dataclass(frozen=True)
class Repair:
    """How the search of `fix` went."""

    written: str | None  # None where no repair passed
    tried: list[Attempt] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # what only the user can do
    before: Figures | None = None
    after: Figures | None = None
    in_float: list[str] = field(default_factory=list)  # the products that are not in low precision
    held_out: int = 0  # samples that the search did not see
    script_error: float | None = None  # of the worst output, with every `code` of the changes and no more
    first_findings: list[Finding] = field(default_factory=list)  # of the file as it was, if one was written
    first_outputs: list[Output] = field(default_factory=list, repr=False)  # likewise


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`, `diff` or `fix`."""

    verdict: str  # pass, mismatch or error
    precision: str = "fp32"
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list, repr=False)
    outputs: list[Output] = field(default_factory=list, repr=False)
    coverage: Coverage = Coverage()
    providers: dict[str, int] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    model: str = ""  # what was checked
    against: str = ""  # "dynamo export", or the path of a file or dump
    notices: list[str] = field(default_factory=list)
    cached: bool = False  # the export came from the cache
    error: str | None = None  # why the verdict is `error`
    sweep: list[dict[str, Any]] = field(default_factory=list)  # with several providers: a summary of each
    gaps: list[Gap] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list, repr=False)
    budget: float | None = None  # for each output's relative error: `--max-error`, or the precision's default
    metrics: list[Metric] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    repair: Repair | None = None
    cumulative: bool = False  # each layer's error includes all that came before it, as between two dumps
    probes: int = 0  # how many ran
    sizes: list[Sizes] = field(default_factory=list)  # of each dynamic axis, if probes ran
    frozen: dict[str, float] = field(default_factory=dict)  # Python numbers that the graph has no input for
    runtime: RuntimeVersion | None = None  # None for a dump
    costs: list[Cost] = field(default_factory=list)  # the layers whose low precision costs the outputs most
    next: str | None = None  # the command to try next

    def to_dict(self) -> dict[str, Any]:
        """Return the report as strict JSON data."""
        bare = dataclasses.replace(self, layers=[])
        layers = []
        for layer in self.layers:
            fields = {name: value for name, value in vars(layer).items() if name != "picture"}
            fields["excuse"] = layer.excuse and dataclasses.asdict(layer.excuse)
            layers.append(fields)
        return strict_json({"format": REPORT_FORMAT, **dataclasses.asdict(bare), "layers": layers})
