"""Gives a subject its samples: those of `--inputs`, of the API's caller, or of `get_inputs()`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from graphcheck.errors import InputError
from graphcheck.loading import (
    batches,
    data_files,
    failures,
    guard,
    items,
    iterables,
    pairs,
    picture_tables,
    pictures,
    processors,
    prompting,
    samples,
    stream,
    tables,
    tokenizing,
)
from graphcheck.loading.hooks import Hooks
from graphcheck.loading.subject import Preprocess, Prompting, Sample, Subject
from graphcheck.options import Options
from graphcheck.results import Gap
from graphcheck.tensors import asked

Check = Callable[[Sample, str], None]  # refuses a sample, of this origin, that an ONNX reference cannot take


def supply(subject: Subject, given: Any, hooks: Hooks, options: Options, check: Check | None = None) -> None:
    """Replace the subject's own sample, which until then shows how the model's inputs nest."""
    subject.prompting = Prompting(options.prompt, options.chat, options.prompt_length)
    if options.prompt_length:
        context = prompting.context_of(getattr(subject.module, "config", None))
        prompting.require_within(options.prompt_length, context, subject)
    has_inputs = given is not None or options.inputs is not None
    replaced = has_inputs or options.asks_for_prompts
    if hooks.get_inputs:
        try:
            _own_inputs(subject, hooks, dataclasses.replace(options, samples=1) if replaced else options)
        except InputError as error:
            if not replaced:
                raise
            subject.notices.append(f"The given inputs were not fitted to the file's own: {error.cause}")
    if replaced:
        subject.gaps, subject.total = [], None
        supplier = _Supplier(subject, hooks, options, str(options.inputs or "inputs"), check)
        if options.inputs is not None:
            supplier.from_path(Path(options.inputs))
        elif given is not None:
            supplier.from_objects(given, None)
        else:
            supplier.from_prompt()
        supplier.require_prompts()
    subject.samples = subject.samples[: options.samples]
    has_the_users_samples = has_inputs or (hooks.get_inputs is not None and not replaced)
    if not has_the_users_samples and pictures.token_of(subject.module) is not None:
        subject.with_a_picture = functools.partial(pictures.made_up, subject)


def _own_inputs(subject: Subject, hooks: Hooks, options: Options) -> None:
    origin, before = f"get_inputs() of {hooks.origin}", guard.Randomness()

    def call() -> Any:
        with failures.blamed_on(f"get_inputs() of {Path(hooks.origin).name}"):
            return hooks.get_inputs and hooks.get_inputs()

    def again() -> Any:
        with before.copy().resumed():
            return call()

    _Supplier(subject, hooks, options, origin, None).from_objects(call(), again)


class _Supplier:
    def __init__(
        self, subject: Subject, hooks: Hooks, options: Options, origin: str, check: Check | None
    ) -> None:
        self._subject, self._options, self._origin, self._check = subject, options, origin, check
        self._pattern = dataclasses.replace(
            subject
        )  # it keeps the subject's own sample, and shares its notices
        self._own_preprocess = hooks.preprocess
        self._makers: dict[str, Callable[[Any], Sample]] = {}
        self._kinds: set[str] = set()  # of the items that were made samples
        self._is_from_prompt = False

    def from_objects(self, found: Any, again: Callable[[], Any] | None) -> None:
        pattern, origin = self._pattern, self._origin
        if self._as_pictured(found) and not isinstance(found, list):
            found = [found]
        elif isinstance(found, tuple) and found and self._takes_texts:
            if pairs.as_pair(found):
                found = [found]
            elif all(map(pairs.as_pair, found)):
                found = list(found)
        if iterables.is_stream(found):
            self._attach(iterables.source(found, again, self._reader(found), origin))
        elif isinstance(found, list) and found and all(map(self._is_raw, found)):
            self._attach(iterables.source(found, None, self._reader(found), origin))
        elif pattern.module is None:
            self._subject.samples = self._fitted(found)
        else:
            listed = samples.as_samples(found, pattern.module, origin)
            several = isinstance(found, list) and all(isinstance(i, tuple | list | Mapping) for i in found)
            if several and len(listed) == len(found) and not samples.binds(pattern.module, listed[0]):
                listed = list(map(batches.Reader(pattern, origin, labelled=True), found))
            self._subject.samples = listed

    def from_prompt(self) -> None:
        """Make the one sample of `--prompt`, or of a made-up text."""
        subject, asked = self._subject, self._subject.prompting
        self._is_from_prompt = True
        try:
            make = self._maker(items.TEXT)
        except tokenizing.NoTokenizer as error:
            own = subject.samples[0].kwargs if subject.samples else {}
            if not asked.length or len(asked.flags) > 1 or "input_ids" not in own or not subject.module:
                raise
            samples.note(subject, f"The prompt's tokens are random. {error.cause}")
            given = {name: value[:1] for name, value in own.items()}
            for name in own.keys() & prompting.PER_TOKEN:
                given[name] = given[name][:, :1].repeat(1, asked.length)
            given["input_ids"] = torch.tensor([prompting.random_tokens(subject, asked.length)])
            subject.samples = [Sample((), given)]
            self._kinds.add(items.TEXT)
        else:
            subject.samples = [make(asked.text or prompting.USUAL_TEXT)]
        subject.more = None

    def require_prompts(self) -> None:
        """Raise for an option on prompts that the samples gave nothing to act on."""
        asked = self._subject.prompting
        has_pictures = self._takes_pictures and not self._kinds.isdisjoint((items.IMAGE, items.PICTURED))
        if asked.text and not (has_pictures or self._is_from_prompt):
            raise InputError(
                f"--prompt goes alone, or with pictures for a vision-language model, and {self._origin} "
                "gives other samples.",
                "leave one of them out.",
            )
        shaping = [flag for flag in asked.flags if flag != "--prompt"]
        if shaping and self._own_preprocess:
            raise InputError(f"{shaping[0]} cannot change what preprocess() makes.", "leave one of them out.")
        if shaping and not (has_pictures or items.TEXT in self._kinds):
            raise InputError(
                f"{shaping[0]} is for prompts, and {self._origin} gives other samples.",
                "give a .txt with one prompt a line, or --prompt TEXT.",
            )

    def from_path(self, path: Path) -> None:
        table = self._table(path)
        if table is not None:
            self._attach_listing(table)
            return
        kind = items.kind_of(path)
        raw = kind in (items.IMAGE, items.SOUND, items.TEXT) or self._own_preprocess is not None
        if data_files.holds_tensors(path) or not (raw or path.is_dir()):
            self._subject.samples = self._fitted(data_files.read_inputs(path))
            return
        self._attach_listing(items.listing(path, any_kind=self._own_preprocess is not None))

    def _table(self, path: Path) -> items.Listing | None:
        """Return the texts of a file that is a table of them; None for any other."""
        suffix = path.suffix.lower()
        if not path.is_file():
            return None
        if suffix == ".txt":  # its lines are texts, tabs and all, unless the model is known to take pairs
            is_of_pairs = self._ranks and self._own_preprocess is None and pairs.is_tabbed(path)
            return pairs.listing(path) if is_of_pairs else None
        if suffix not in tables.SUFFIXES or (suffix == ".json" and not self._takes_texts):
            return None

        data_files.check_file(path)
        if self._takes_pictures and (pictured := picture_tables.listing(path)):
            return pictured
        listing = pairs.listing(path)
        if self._own_preprocess is not None:  # which gets the path of any other table
            return listing if listing and listing.kind == items.PAIR else None
        if listing is None and suffix != ".json":
            unreadable = next((record for record in tables.records(path) if isinstance(record, Gap)), None)
            why = f" {unreadable.what}: {unreadable.why}" if unreadable else ""
            raise InputError(
                f"{path} holds no texts.{why}",
                "give a query and a passage in each row; for other tables, define preprocess(item).",
            )
        return listing

    @property
    def _takes_texts(self) -> bool:
        return bool(self._own_preprocess or self._pattern.tokenizer_home)

    @functools.cached_property
    def _takes_pictures(self) -> bool:
        """Whether pictures and texts go through the processor of a vision-language model."""
        return self._own_preprocess is None and pictures.token_of(self._pattern.module) is not None

    def _as_pictured(self, item: Any) -> pictures.Pictured | None:
        return picture_tables.as_pictured(item) if self._takes_pictures else None

    @property
    def _ranks(self) -> bool:
        """Whether the model is a reranker: it gives one score, or the user asks for its order."""
        gives_one_score = getattr(getattr(self._pattern.module, "config", None), "num_labels", None) == 1
        is_classifier = type(self._pattern.module).__name__.endswith("SequenceClassification")
        asks_for_rank = any(each.name == "rank" for each in asked.parse(self._options.metric))
        return (gives_one_score and is_classifier) or asks_for_rank

    def _attach_listing(self, listing: items.Listing) -> None:
        if listing.notice:
            self._subject.notices.append(listing.notice)
        make = self._maker(listing.kind)

        def start() -> Iterator[stream.Item]:
            for entry in listing.entries():
                if isinstance(entry, Gap):
                    yield entry
                else:
                    yield stream.attempt(entry[0], functools.partial(_named, make, *entry))

        self._attach(stream.ItemSource(self._origin, start, listing.total))

    def _attach(self, source: stream.ItemSource) -> None:
        options, subject = self._options, self._subject
        exporting = options.onnx is None and options.dump is None and subject.module is not None
        stream.attach(subject, source, options.samples, exporting=exporting and subject.program is None)

    def _fitted(self, found: Any) -> list[Sample]:
        fitted = samples.fit_all(self._pattern, found, self._origin)
        if self._check:
            for sample in fitted:
                self._check(sample, self._origin)
        return fitted

    def _settled(self, sample: Sample) -> Sample:
        """An ONNX reference takes its inputs by name."""
        return self._fitted(sample.args or sample.kwargs)[0] if self._pattern.module is None else sample

    def _is_raw(self, item: Any) -> bool:
        """A path, a text or a pair of texts is for `preprocess`, where there is one."""
        if self._as_pictured(item):
            return True
        is_raw = isinstance(item, str | os.PathLike) or pairs.as_pair(item) is not None
        return is_raw and (self._takes_texts or self._pattern.processor is not None)

    def _reader(self, found: Any) -> Callable[[Any], Sample]:
        single = iterables.holds_single_items(found)
        labelled = single or isinstance(found, DataLoader)
        reader = batches.Reader(self._pattern, self._origin, labelled=labelled, single=single, cast=labelled)

        def read(item: Any) -> Sample:
            if not self._is_raw(item):
                return self._settled(reader(item))
            if pictured := self._as_pictured(item):
                names = [os.fspath(each) for each in pictured.pictures if isinstance(each, Path)]
                return _named(self._maker(items.PICTURED), ", ".join(names), pictured)
            if isinstance(item, str):
                return self._maker(items.TEXT)(item)
            if pair := pairs.as_pair(item):
                return _named(self._maker(items.PAIR), "", pair)
            return _named(self._maker(items.kind_of(Path(item))), os.fspath(item), Path(item))

        return read

    def _maker(self, kind: str) -> Callable[[Any], Sample]:
        """Return what makes a sample of a file or a line of this kind."""
        if kind not in self._makers:
            preprocess = self._own_preprocess
            if preprocess is None and kind == items.ARRAY:
                return self._from_arrays
            origin = "preprocess()" if preprocess else self._origin
            self._makers[kind] = functools.partial(
                self._processed, preprocess or self._processor(kind), batches.Reader(self._pattern, origin)
            )
            self._kinds.add(kind)
        return self._makers[kind]

    def _processor(self, kind: str) -> Preprocess:
        pattern = self._pattern
        asked = pattern.prompting
        if kind == items.PAIR and (asked.chat or asked.length):
            raise InputError(
                "--chat and --prompt-length are for single texts, and not for pairs.", "leave them out."
            )
        # Such a model's template comes with its processor, and not always with its tokenizer.
        if self._takes_pictures and (
            kind in (items.IMAGE, items.PICTURED) or (kind == items.TEXT and asked.chat)
        ):
            return pictures.preprocess_for(pattern)
        if kind == items.IMAGE and not (pattern.processor or pattern.samples):
            pattern.samples = processors.likely_image(pattern.module, self._options.onnx)
        if kind in (items.TEXT, items.PAIR) and pattern.tokenizer_home and not pattern.processor:
            return processors.of_transformers(pattern, kind, pattern.tokenizer_home)
        return (pattern.processor or processors.plain)(pattern, kind)

    def _processed(self, preprocess: Preprocess, reader: batches.Reader, item: Any) -> Sample:
        return self._settled(reader(preprocess(item)))

    def _from_arrays(self, path: Path) -> Sample:
        fitted = samples.fit_all(self._pattern, data_files.read_inputs(path), self._origin)
        if len(fitted) > 1:
            raise InputError(f"It holds {len(fitted)} samples, and a folder's files hold one each.")
        sample = samples.batched_like(self._pattern, fitted[0], self._origin)
        return self._settled(sample)


def _named(make: Callable[[Any], Sample], name: str, item: Any) -> Sample:
    query = item[0] if isinstance(item, tuple) else None
    return dataclasses.replace(make(item), name=name, query=query)
