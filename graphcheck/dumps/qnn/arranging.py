"""Gives bare files a shape, an order of axes and a place, from the tensors of the other side.

This only decides how a file is read. Whether it agrees is judged afterwards, as for any dump.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphcheck.dumps.dump import Dump, Entry, lost, tried
from graphcheck.dumps.qnn import names, shapes
from graphcheck.layouts import Shape
from graphcheck.tensors.metrics import HUGE, is_exact

Sampler = Callable[[np.ndarray], np.ndarray]

_SAMPLES = 512  # unrelated tensors then correlate by less than 0.15
_KEPT = 16  # likely places of one file
# Likeness is correlation plus nearness, so 2 at most. After a gross fault it says little, and hints decide.
_ALIKE = 1.6
_SAME_MODULE, _AN_OUTPUT, _USUAL_LAYOUT = 0.5, 0.4, 0.2
_IN_ORDER = 0.75  # of neighbours, before a listed order is taken for the order of execution
# What a `_native.raw` file may hold, by the kind of its tensor. Unsigned integers for reals are quantized.
_NATIVE = {False: ("float16", "float32", "uint16", "uint8"), True: ("int32", "int64", "bool")}


@dataclass(frozen=True)
class Template:
    """A tensor of the other side."""

    name: str
    shape: Shape
    exact: bool  # of integers or booleans
    sample: np.ndarray
    role: str = "result"  # or "input", or "output" for a result that the model returns
    modules: tuple[str, ...] = ()


class _Option(NamedTuple):
    """One way to read a file."""

    likeness: float
    hints: float
    place: int
    layout: str | None
    dtype: np.dtype


def sample(array: np.ndarray) -> np.ndarray:
    """Return the same scattered elements of every tensor of one shape, with 0 for masks and NaN."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(array.flat[_positions(array.size)].real, np.float64)
    return np.where(np.abs(values) < HUGE, values, 0.0)


@functools.lru_cache(1024)
def _positions(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SAMPLES else np.random.default_rng(0).integers(size, size=_SAMPLES)


def arranged(dump: Dump, templates: Sequence[Template], other: str, sampler: Sampler = sample) -> Dump:
    """Return the dump as `templates`, in execution order, explain it. `other` says what they are of."""
    index = _Index(templates, sampler)
    options = {entry: index.options(entry) for entry in dump.entries}
    chosen = _choose(options, templates)
    if 2 * len(chosen) < len(options):  # where most sizes fit nothing, the others fit by accident
        chosen = {entry: option for entry, option in chosen.items() if option.likeness > _ALIKE}
    entries = {
        entry: _read_as(entry, chosen[entry], index) if entry in chosen else index.unplaced(entry, other)
        for entry in dump.entries
        if entry in chosen or entry.role != "input"
    }
    sure = [chosen[entry].place for entry in entries if entry in chosen and chosen[entry].likeness > _ALIKE]
    rising = sum(a <= b for a, b in itertools.pairwise(sure))
    order = list(entries)
    if not (dump.ordered and rising >= _IN_ORDER * (len(sure) - 1)):
        order.sort(key=lambda entry: chosen[entry].place if entry in chosen else -1)
    renamed = {entry.name: new.name for entry, new in entries.items()}
    return dump.but(
        entries=[entries[entry] for entry in order],
        outputs=[renamed[name] for name in dump.outputs if name in renamed],
        ordered=True,
        arranged=True,
    )


class _Index:
    """The templates, by their sizes and names."""

    def __init__(self, templates: Sequence[Template], sampler: Sampler) -> None:
        self.templates, self._sampler = templates, sampler
        self._by_size: dict[int, dict[tuple[Shape, bool], list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, template in enumerate(templates):
            self._by_size[math.prod(template.shape)][template.shape, template.exact].append(place)
        places = {template.name: place for place, template in enumerate(templates)}
        self._by_key = {key: places[name] for key, name in names.by_key(places).items()}
        self._scopes = [{names.key(module) for module in template.modules} for template in templates]
        self._every_scope = set[str]().union(*self._scopes)
        self._tables: dict[tuple[int, ...], np.ndarray] = {}

    def namesake(self, entry: Entry) -> int | None:
        """A numbered name may mean another tensor in another export."""
        place = self._by_key.get(names.key(entry.name))
        if place is None or (self.templates[place].role == "input") != (entry.role == "input"):
            return None
        return place

    def options(self, entry: Entry) -> list[_Option]:
        """Return the likeliest ways to read a file: as its namesake, unless it is plainly another tensor."""
        scope, namesake, found = names.scope(entry.name), self.namesake(entry), []
        for read, places in self._readings(entry):
            stored = read.raw()
            logical = np.moveaxis(stored, -1, 1) if read.layout else stored
            for place, likeness in zip(places, self._likeness(places, logical), strict=True):
                template = self.templates[place]
                hints = _SAME_MODULE * (place == namesake or scope in self._scopes[place])
                hints += _AN_OUTPUT * (template.role == "output" and scope is None)
                # Integers that resemble nothing are no sign of quantization.
                scaled = entry.bare == "dtype" and read.dtype == np.uint16 and likeness < _ALIKE / 2
                if (template.role == "input") == (entry.role == "input") and not scaled:
                    found.append(_Option(float(likeness), hints, place, read.layout, read.dtype))
        if namesake is not None:
            own = [option for option in found if option.place == namesake]
            best = max((option.likeness for option in own), default=0.0)
            found = own if best > _ALIKE else own + [option for option in found if option.likeness > _ALIKE]
        elif scope in self._every_scope and not any(scope in self._scopes[o.place] for o in found):
            found = [option for option in found if option.likeness > _ALIKE]  # its size fits by accident
        return sorted(found, key=lambda option: -option.likeness - option.hints)[:_KEPT]

    def _readings(self, entry: Entry) -> Iterator[tuple[Entry, list[int]]]:
        held = dataclasses.replace(entry, load=functools.cache(entry.raw))
        size = math.prod(entry.stored_shape) * entry.dtype.itemsize
        for exact in (False, True):
            for dtype in map(np.dtype, _NATIVE[exact]) if entry.bare == "dtype" else [entry.dtype]:
                groups = self._by_size.get(size // dtype.itemsize, {}) if size % dtype.itemsize == 0 else {}
                for (shape, kind), places in groups.items():
                    for layout in shapes.layouts_of(shape, shapes.device_shape(entry)) * (kind == exact):
                        yield shapes.reshaped(held, shape, layout, dtype), places

    def _likeness(self, places: list[int], array: np.ndarray) -> np.ndarray:
        if (key := tuple(places)) not in self._tables:
            self._tables[key] = np.nan_to_num([self.templates[place].sample for place in places])
        table, ours = self._tables[key], np.nan_to_num(self._sampler(array))
        norm = functools.partial(np.linalg.norm, axis=-1)
        with np.errstate(all="ignore"):
            a, b = table - table.mean(axis=-1, keepdims=True), ours - ours.mean()
            correlation = np.nan_to_num(np.abs(a @ b) / (norm(a) * norm(b)), posinf=0)
            distance = np.nan_to_num(norm(table - ours) / norm(table), posinf=1)
        return np.where(distance == 0, 2.0, correlation + 1 - np.minimum(distance, 1))

    def unplaced(self, entry: Entry, other: str) -> Entry:
        """A file that fits nothing is a gap, unless its own shape is known and shows it to be whole."""
        if entry.bare not in ("shape", "dtype"):
            return entry
        place = self.namesake(entry)
        expected = f"no tensor of {other} that it could be has that size"
        if place is not None:
            expected = f"in {other} it has the shape {self.templates[place].shape}"
        return lost(entry, shapes.misfit(entry, expected))


def _choose(options: dict[Entry, list[_Option]], templates: Sequence[Template]) -> dict[Entry, _Option]:
    """Give each template to the likeliest file. Those left over, such as transposed copies, share one."""
    best = (max(each, key=lambda option: option.likeness) for each in options.values() if each)
    sure = [(option, templates[option.place].shape) for option in best if option.likeness > _ALIKE]
    votes = Counter((len(shape), o.layout) for o, shape in sure if len(shapes.layouts_of(shape)) > 1)

    def merit(option: _Option) -> float:
        if option.likeness > _ALIKE:
            return option.likeness + _SAME_MODULE + _AN_OUTPUT + _USUAL_LAYOUT
        shape = templates[option.place].shape
        usual = max(
            shapes.layouts_of(shape), key=lambda n: (votes[len(shape), n], n == shapes.usual_layout(shape))
        )
        return option.likeness + option.hints + _USUAL_LAYOUT * (option.layout == usual)

    offers = [(entry, option) for entry, each in options.items() for option in each]
    offers.sort(key=lambda offer: (-merit(offer[1]), -offer[1].hints, offer[1].place))
    sure_of = {entry for entry, option in offers if option.likeness > _ALIKE}
    chosen: dict[Entry, _Option] = {}
    taken: set[int] = set()
    for entry, option in offers:
        if entry not in chosen and (
            option.place not in taken or (entry in sure_of and option.likeness > _ALIKE)
        ):
            chosen[entry] = option
            taken.add(option.place)
    return dict(reversed(offers)) | chosen


def _read_as(entry: Entry, option: _Option, index: _Index) -> Entry:
    template = index.templates[option.place]
    read = shapes.reshaped(entry, template.shape, option.layout, option.dtype)
    if (namesake := index.namesake(entry)) is not None:
        read.name = index.templates[namesake].name
    if is_exact(read.dtype) and not template.exact:
        return tried(dataclasses.replace(read, bare="scale")) if entry.bare == "dtype" else read
    if template.exact and not is_exact(read.dtype):  # the runner widens integers to float32 too
        values = read.raw()
        if np.isfinite(values).all() and np.array_equal(values, values.round()):
            return dataclasses.replace(
                read, dtype=np.dtype(np.int64), load=lambda: read.raw().astype(np.int64)
            )
    return read
