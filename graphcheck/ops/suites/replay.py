"""Cases from the calls that a dump recorded."""

from __future__ import annotations

import base64
import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from graphcheck import dumps
from graphcheck.dumps.dump import tried
from graphcheck.errors import InputError
from graphcheck.loading import guard
from graphcheck.ops import unspecified
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import PLAIN, Group
from graphcheck.ops.request import Request
from graphcheck.ops.suites import operators, recorded, variants
from graphcheck.ops.suites.recorded import Record
from graphcheck.options import Options
from graphcheck.tensors.convert import to_torch

_MSPROBE_SUFFIX = re.compile(r"\.\d+\.forward$")
_HF32_OPS = ("conv1d", "conv2d")
# Their further outputs are state for the backward pass, whose shape and values torch leaves to each backend.
_STATEFUL = re.compile(r"aten\..*(batch_norm|group_norm|layer_norm|attention|embedding_bag)")

_open = functools.cache(dumps.open_dump)


def groups(request: Request, options: Options) -> tuple[list[Group], list[str]]:
    """Return a group for each recorded call of an operator."""
    dump = _open(request.replay)
    dump = dump.but(entries=[*map(tried, dump.entries)])
    recorded_calls = [(key, entry) for key, entry in dump.calls if not key.startswith(("Module.", "Cell."))]
    if not recorded_calls:
        raise InputError(
            f"{request.replay} records no operator's arguments.",
            "give an msprobe dump of level L1 or mix, or one from `graphcheck dump --side torch`.",
        )
    found: list[Group] = []
    seen: Counter[str] = Counter()
    lost = _Lost(dump)
    for key, entry in recorded_calls:
        op = _MSPROBE_SUFFIX.sub("", key)
        name = key if op != key else f"{key}.{seen[key]}"
        seen[key] += 1
        unread, needed = lost.of(key, entry)
        for record in recorded.tensor_records(arguments_of(entry)):
            record.pop("bytes", None)
            if request.portable and not needed and (data := _data(dump, record)) is not None:
                record["bytes"] = inline(data)
        for group in groups_of(name, op, [entry], request, None if request.portable else request.replay):
            lacking = Group(name, group.dtype, group.variant, reason=f"its argument {needed} cannot be read")
            found.append(dataclasses.replace(lacking if needed else group, unread=unread))
    notices = list(dump.notices)
    if modules := len(dump.calls) - len(recorded_calls):
        notices.append(f"{modules} records of modules were left out: they lack the modules' settings.")
    return found, notices


class _Lost:
    """A dump's unread tensors, by their names and by their calls."""

    def __init__(self, dump: dumps.Dump) -> None:
        self._unread = list(zip(dump.unread, dump.gaps, strict=True))
        self._by_name: dict[str | None, list[int]] = defaultdict(list)
        self._by_node: dict[str, list[int]] = defaultdict(list)
        for place, entry in enumerate(dump.unread):
            self._by_name[entry.name].append(place)
            self._by_node[entry.node].append(place)

    def of(self, key: str, call: Record) -> tuple[list[tuple[str, str]], str | None]:
        """Return a call's tensors that cannot be read, with the causes, and the first argument among them."""
        if not self._unread:
            return [], None
        arguments, results = (
            {record.get("data_name") for record in recorded.tensor_records(part)}
            for part in (arguments_of(call), call.get("output"))
        )
        places = set(self._by_node[key]).union(*(self._by_name[name] for name in arguments | results))
        own = [self._unread[place] for place in sorted(places)]
        needed = (e.name for e, _ in own if e.name in arguments or (e.node == key and e.role != "result"))
        return [(gap.what, gap.why) for _, gap in own], next(needed, None)


def arguments_of(entry: Record) -> list[Any]:
    """Return the recorded positional and keyword arguments."""
    return [entry.get("input_args") or [], entry.get("input_kwargs") or {}]


def inline(array: np.ndarray) -> str:
    """Return an array's values as text that travels in a record."""
    return base64.b64encode(array.tobytes()).decode()


def groups_of(
    name: str, op: str, entries: list[Record], request: Request, dump: str | None
) -> Iterator[Group]:
    """Yield the groups of some calls of one operator: forward, and backward where gradients were on."""
    records = recorded.tensor_records([*arguments_of(entries[0]), entries[0].get("output")])
    dtypes = [str(record.get("dtype")).removeprefix("torch.") for record in records]
    dtype = next((dtype for dtype in dtypes if "float" in dtype), dtypes[0] if dtypes else "float32")
    dtype = dict(request.casts).get(dtype, dtype)
    if request.dtypes and dtype not in request.dtypes:
        return
    if op not in operators.table():
        yield Group(name, dtype, reason="it is no torch operator that graphcheck knows, so it was not called")
        return
    recipe = {"op": op, "entries": entries, "dump": dump, "casts": request.casts, "hf32": request.hf32}
    for variant in request.variants or [PLAIN, *(["backward"] if _trains(entries[0]) else [])]:
        yield Group(name, dtype, variant, "replay", recipe, len(entries))


def _trains(entry: Record) -> bool:
    return any(record.get("requires_grad") for record in recorded.tensor_records(entry.get("output")))


def calls(group: Group, seed: int) -> list[Builder]:
    """List the recorded calls of a group."""
    return [functools.partial(_call, group, entry, seed) for entry in group.recipe["entries"]]


def _call(group: Group, entry: Record, seed: int) -> OpCall:
    recipe, op = group.recipe, group.recipe["op"]
    records = recorded.tensor_records(arguments_of(entry))

    def is_weight(record: Record) -> bool:  # with autograd off, only weights still require a gradient
        return record["type"].endswith("Parameter") or bool(
            record.get("requires_grad") and not _trains(entry)
        )

    foldable = all(map(is_weight, records))  # then the exporter would compute the call, not the provider
    load = functools.partial(_load, recipe["dump"])
    with guard.seeded(seed):
        args, kwargs = recorded.decode(arguments_of(entry), load, lambda r: is_weight(r) and not foldable)
    function = _first_output(op) if _STATEFUL.match(op) else operators.table()[op]
    call = OpCall(op, function, args, kwargs, rule=unspecified.rule_for(op.removeprefix("Torch.")))
    for old, new in recipe["casts"]:
        call = call.cast(getattr(torch, old), getattr(torch, new))
    if recipe["hf32"] and op.rpartition(".")[2] in _HF32_OPS:
        call = call.map_tensors(recorded.round_to_hf32)
    if group.variant == "backward":
        floats = [tensor.is_floating_point() for tensor in call.tensors()]
        wanted = [bool(record.get("requires_grad")) for record in records]
        with guard.seeded(seed):
            return variants.backward(dataclasses.replace(call, rule=None), wanted if any(wanted) else floats)
    return call.channels_last() if group.variant == "channels_last" else call


def _first_output(op: str) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        result = operators.table()[op](*args, **kwargs)
        return result[0] if isinstance(result, tuple) and "backward" not in op else result

    return function


def _data(dump: dumps.Dump, record: Record) -> np.ndarray | None:
    name = record.get("data_name") or record.get("datapath")
    return dump.read(name) if isinstance(name, str) and name in dump.data else None


def _load(dump: str | None, record: Record) -> torch.Tensor | None:
    if record.get("bytes"):
        flat = torch.frombuffer(bytearray(base64.b64decode(record["bytes"])), dtype=recorded.dtype_of(record))
        return flat.reshape(record["shape"])
    data = _data(_open(dump), record) if dump else None
    return None if data is None else to_torch(data).reshape(record["shape"]).clone()
