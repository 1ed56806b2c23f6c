"""A loaded MODEL: what every later step works on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphcheck.results import Gap

Preprocess = Callable[[Any], Any]  # from a file's path a line of text or a pair of texts, to a sample


@dataclass(frozen=True)
class Sample:
    """The arguments of one call; tensors may be nested in tuples, dicts, dataclasses and KV caches."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = field(default="", compare=False)  # of the file, or the line, that it was made from
    query: str | None = field(default=None, compare=False)  # the first text, if it was made from a pair


@dataclass(frozen=True)
class Unfilled:
    """The tensors of a pretrained model that did not come from its checkpoint."""

    weights: dict[str, str]  # learned or random ones, each with what is wrong if it is not simply missing
    computed: list[str] = field(default_factory=list)  # those that the class works out by itself
    on_purpose: bool = False  # `--arg` asked for new layers


@dataclass(frozen=True)
class Prompting:
    """How texts become prompts."""

    text: str | None = None  # where no item has one
    chat: bool = False
    length: int | None = None  # in tokens

    @property
    def flags(self) -> list[str]:
        """The options that were given."""
        given = {"--prompt": self.text, "--chat": self.chat, "--prompt-length": self.length}
        return [flag for flag, value in given.items() if value]


@dataclass
class Subject:
    """The reference model with its inputs."""

    name: str  # as the user spelled it
    samples: list[Sample]  # the first is the one exported
    module: Any = None  # a torch.nn.Module; None for `model.onnx`
    program: Any = None  # the ExportedProgram of `model.pt2`; `module` is then its `module()`
    onnx: Path | None = None  # the reference file of `model.onnx`; samples are then kwargs by input name
    export_options: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # Starts a pass over the samples that follow `samples`; an item that cannot be read is a gap.
    more: Callable[[], Iterator[Sample | Gap]] | None = None
    total: int | None = None  # of all samples, where it is known without reading them
    gaps: list[Gap] = field(default_factory=list)  # unreadable items before the last of `samples`
    unlike: list[Sample] = field(default_factory=list)  # of `more`, some with other shapes, for the export
    processor: Callable[[Subject, str], Preprocess] | None = None  # a hub model's own, for a kind of item
    tokenizer_home: str | None = None  # the repository or folder that may hold its tokenizer
    prompting: Prompting = Prompting()
    # Of a vision-language model that was given no samples: yields made-up ones with a picture.
    with_a_picture: Callable[[], Iterator[Sample]] | None = None
    arg: dict[str, Any] = field(default_factory=dict)  # what its constructor was given
    to_onnx_inputs: Callable[..., Any] | None = None
    state: dict[str, str] = field(default_factory=dict)  # the graph's output -> its input at the next step
    made_up: bool = False  # the inputs were drawn at random, for want of any
    unfilled: Unfilled | None = None  # of a hub's model
    prefix: str = ""  # the name of `module` in the whole model, where it is only a part

    @property
    def known_samples(self) -> list[Sample]:
        """Those that have been read, among which is each shape that a conversion must take."""
        return [*self.samples, *self.unlike]

    @property
    def count(self) -> int | None:
        """How many samples there are, if that is known without reading them."""
        if self.total or self.more:
            return self.total or None
        return len(self.samples)
