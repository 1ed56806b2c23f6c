"""Cases from the calls that a model makes, recorded as a dump would spell them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphcheck.errors import InputError
from graphcheck.loading import failures, guard, models, trees
from graphcheck.ops.model import Group
from graphcheck.ops.request import Request
from graphcheck.ops.suites import operators, replay
from graphcheck.ops.suites.recorded import Record
from graphcheck.options import Options
from graphcheck.results import Gap
from graphcheck.tensors.convert import to_numpy

# A larger tensor is drawn from its range, so that a large model's calls still fit in memory.
_KEPT_ELEMENTS = 1 << 22


class _Recorder(TorchFunctionMode):
    """Records at the level that the exporter starts from: `F.batch_norm`, not the kernel that it picks."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple[str, str], dict[str, Record]] = defaultdict(
            dict
        )  # by op and dtype, then shapes
        self.unknown: set[str] = set()
        self._names = {function: name for name, function in operators.table().items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = self._names.get(func)
        signature = repr(_encode((args, kwargs), lambda x: {"shape": x.shape, "dtype": x.dtype}))
        key = (name or "", str(next((x.dtype for x in trees.tensors((args, kwargs))), "")))
        fresh = name and signature not in self.calls.get(key, ())
        before = _encode((args, kwargs), _tensor) if fresh else None  # the call may change its arguments
        result = func(*args, **kwargs)
        if trees.tensors(result) or name == "Tensor.__setitem__":
            if before:
                self.calls[key][signature] = {"input_args": before[0], "input_kwargs": before[1]}
            elif not name and getattr(func, "__name__", "") != "__get__":
                self.unknown.add(getattr(func, "__name__", str(func)))
        return result


def _encode(value: Any, tensor: Callable[[torch.Tensor], Record]) -> Any:
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, tuple):
        return [_encode(item, tensor) for item in value]
    if isinstance(value, list):
        return {"type": "list", "value": [_encode(item, tensor) for item in value]}
    if isinstance(value, dict):
        return {key: _encode(item, tensor) for key, item in value.items()}
    if isinstance(value, slice):
        parts = value.start, value.stop, value.step
        return {"type": "slice", "value": [None if part is None else int(part) for part in parts]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    kind = type(value)
    return {"type": f"{kind.__module__}.{kind.__name__}".removeprefix("builtins."), "value": str(value)}


def _tensor(tensor: torch.Tensor) -> Record:
    kind = "torch.nn.parameter.Parameter" if isinstance(tensor, torch.nn.Parameter) else "torch.Tensor"
    record = {"type": kind, "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
    if tensor.numel() > _KEPT_ELEMENTS and not tensor.is_complex():
        return {**record, "Min": tensor.min().item(), "Max": tensor.max().item()}
    return {**record, "bytes": replay.inline(to_numpy(tensor))}


def groups(request: Request, options: Options) -> tuple[list[Group], list[str]]:
    """Return a group for each operator of a model, with a case for each distinct way that it is called."""
    subject = models.load(str(request.model), options)
    if subject.module is None:
        raise InputError(f"{subject.name} holds no torch operators.", "give --from a torch model.")
    recorder = _Recorder()
    unread = list(subject.gaps)
    for sample in itertools.chain(subject.samples, subject.more() if subject.more else ()):
        if isinstance(sample, Gap):
            unread.append(sample)
            continue
        copy = trees.copy_sample(sample)
        try:
            with guard.preserved(subject.module, options.seed), recorder:
                subject.module(*copy.args, **copy.kwargs)
        except Exception as error:
            raise failures.forward_failed(subject, sample, error) from error
    found = [
        group
        for (op, _), entries in sorted(recorder.calls.items())
        for group in replay.groups_of(op, op, list(entries.values()), request, None)
    ]
    notices = [*subject.notices, *(f"Passed over {gap.what}: {gap.why}" for gap in unread)]
    if recorder.unknown:
        notices.append(
            f"These are no known torch operators, and were left out: {', '.join(sorted(recorder.unknown))}."
        )
    return found, notices
