"""Runs the real eager model once, and writes each op that it dispatches to a tape."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from graphcheck import progress
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.loading.guard import note_written, preserved
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference import bounds, kinds
from graphcheck.reference.calls import Blank, RecordedCall, Slot, map_leaves, tensors_in
from graphcheck.reference.memory import Memory
from graphcheck.reference.sampling import glimpse_of, plain
from graphcheck.reference.sites import Sites
from graphcheck.reference.tape import Return, Site, Step, Tape, Value, repeating
from graphcheck.reference.watching import Watching
from graphcheck.tensors import heap
from graphcheck.tensors.convert import to_numpy

_COPIES = frozenset({"clone", "contiguous", "lift_fresh_copy", "_unsafe_view"})
_ANSWER_PYTHON = frozenset({"_local_scalar_dense", "equal", "allclose"})  # with a number or a truth value


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, state: Any, others: Any) -> Any:
    while goes_on(*state, *others):
        state = body(*state, *others)
    return tuple(state)


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop}  # seen from inside


class Endless(InputError):
    """The model took more steps than its caller allowed."""


class _Recorder(Watching):
    def __init__(
        self, model: torch.nn.Module, prefix: str, most_steps: float, overruled: Site | None
    ) -> None:
        super().__init__()
        self._overruled = overruled
        self.tape, self._most_steps = Tape(), most_steps
        weights = itertools.chain(model.named_parameters(prefix), model.named_buffers(prefix))
        self.memory = Memory(self.tape, {id(tensor): name for name, tensor in weights})
        self.sites = Sites(model, prefix)
        self._items: dict[float, Value] = {}
        self._last: dict[str, Site] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(self.tape.steps) > self._most_steps:
            raise Endless(f"The model has not ended after {self._most_steps} ops.", "use another input.")
        site = self.sites.current()
        progress.at_layer("recording the reference", site.module)
        name = getattr(op, "overloadpacket", op).__name__
        if getattr(op, "namespace", "") in ("profiler", "prim"):
            return op(*args, **kwargs)
        if getattr(op, "namespace", "") == "higher_order" and name in _CONTROL_FLOW:
            with self:
                return _CONTROL_FLOW[name](*args, **kwargs)
        bounds.require_in_range(op, args)
        writes = written_by(op, args, kwargs)
        call, inputs, written = self._take_out(op, name, args, kwargs, writes, site)
        reshapes = torch.Tag.inplace_view in getattr(op, "tags", ())
        for tensor in () if reshapes else written:
            self.memory.before_write(tensor)
        result, drew = call_noting_draws(op, args, kwargs)
        results = written + [t for t in tensors_in(result) if not any(t is w for w in written)]
        if name == "_local_scalar_dense" and isinstance(result, float) and not result.is_integer():
            self._items[result] = inputs[0]
        aliases = bool(results) and not written and all(map(self.memory.holds, results))
        recast = name == "_to_copy" and results[0].dtype == args[0].dtype
        moves = aliases or reshapes or recast or name in _COPIES or "empty" in name
        run: Any = call
        if drew or name.startswith("as_strided") or name in ("set_", "resize_"):
            if not drew and self._rebind(results, site):
                return result
            run = repeating([t.clone() for t in results])
        label = str(getattr(op, "overloadpacket", name))
        step = self.tape.add_step(label, site, inputs, run, results, moves=moves, draws=drew, call=call)
        for position, (tensor, value) in enumerate(zip(results, step.outputs, strict=True)):
            if position < len(written) and not reshapes:
                self.memory.written(tensor, value, site)
            else:
                self.memory.bind(tensor, value)
            if "empty" in name and not written:
                self.memory.allocated(tensor, step)
            if not moves and not value.opaque:
                value.glimpse = glimpse_of(tensor)
                heap.made(tensor.nbytes)
        self._last[site.module] = site
        if name in _ANSWER_PYTHON:
            return self._answered(result, inputs, site)
        return result

    def _answered(self, answer: Any, operands: list[Value], site: Site) -> Any:
        """Note what Python learns of the inputs, and return the answer that it gets."""
        if not any(value.dynamic for value in operands) or any(value.random for value in operands):
            return answer
        if not isinstance(answer, bool):
            self.tape.read_by_python.update(dict.fromkeys(operands, site))
            return answer
        if site == self._overruled and site not in self.tape.answers:  # only once, or a loop would not end
            answer = not answer
        self.tape.answers.setdefault(site, set()).add(answer)
        self.tape.asked.setdefault(site, []).extend(operands)
        return answer

    @contextlib.contextmanager
    def noting_whole_reads(self) -> Iterator[None]:
        """Note the values that `tolist()` and `numpy()` hand to Python, for which torch dispatches no op."""

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                is_the_models_call = _get_current_dispatch_mode() is self
                if is_the_models_call and self.memory.holds(tensor):
                    with _disable_current_modes():
                        site = self.sites.current()
                        self._answered(None, [self.memory.read(tensor, site)], site)
                return method(tensor, *args, **kwargs)

            return read

        with contextlib.ExitStack() as stack:
            for name in ("tolist", "numpy"):
                stack.callback(_put_back, name, vars(torch.Tensor).get(name))
                setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
            yield

    def _take_out(
        self, op: Any, name: str, args: Any, kwargs: Any, writes: list[torch.Tensor], site: Site
    ) -> tuple[RecordedCall, list[Value], list[torch.Tensor]]:
        """Return the call without its tensors, their values, and those that it writes to."""
        inputs: list[Value] = []
        written: list[torch.Tensor] = []
        shape_only = name.endswith("_like") or name.startswith("new_")

        def slot(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if shape_only and not writes:
                    return Blank(tuple(leaf.shape), leaf.dtype, leaf.device)
                inputs.append(self.memory.read(leaf, site))
                first = any(leaf is w for w in writes) and not any(leaf is w for w in written)
                written.extend([leaf] * first)
                return Slot(len(inputs) - 1, written=first)
            if type(leaf) is float and leaf in self._items:
                inputs.append(self._items[leaf])
                return Slot(len(inputs) - 1, scalar=True)
            return leaf

        return RecordedCall(op, map_leaves(slot, tuple(args)), map_leaves(slot, kwargs)), inputs, written

    def _rebind(self, results: list[torch.Tensor], site: Site) -> bool:
        """Ops that address a storage directly are followed through it, where it is known."""
        if not all(map(self.memory.holds, results)):
            return False
        for tensor in results:
            self.memory.read(tensor, site)
        return True

    def left(self, module: torch.nn.Module, name: str, entered: int, output: Any) -> None:
        """Note which values a module returned."""
        custom = not type(module).__module__.startswith("torch.nn")
        code = getattr(inspect.getattr_static(module, "forward", None), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code and custom else (None, 0)
        start = Site(name, file, line, self.sites.first_path(module))
        with _disable_current_modes():
            for number, tensor in enumerate(filter(self.memory.holds, tensors_in(output))):
                value = self.memory.read(tensor, start)
                through = value.step is None or value.step.index < entered
                entry = Return(
                    name, self._last.get(name, start), len(self.tape.steps), through, custom, number
                )
                self.tape.returns.setdefault(value, []).append(entry)
        if isinstance(module, torch.nn.RNNBase):
            _mark_inner(self.tape.steps[entered:], module.bidirectional)


def record(
    subject: Subject,
    sample: Sample,
    seed: int = 0,
    function: Callable[..., Any] | None = None,
    *,
    whole: bool = False,
    after: Iterable[Sample] = (),
    most_steps: float = math.inf,
    overruled: Site | None = None,
) -> Tape:
    """Run the model, or `function` in its place, on a copy of `sample`. The model's errors pass through.

    With `whole`, no op is recorded, and the model is one step. The calls `after` come first. The first truth
    value that Python reads at the line `overruled` is negated, so the model takes its other branch there.
    """
    sample = trees.copy_sample(sample)
    with preserved(subject.module, seed), warnings.catch_warnings(action="ignore"):
        for earlier in after:
            _run_plainly(subject.module, earlier)
        recorder = _Recorder(subject.module, subject.prefix, most_steps, overruled)
        tape, memory = recorder.tape, recorder.memory
        for path, leaf in trees.named_inputs(subject, sample):
            if isinstance(leaf, torch.Tensor):
                tape.inputs.append(tape.add_value(leaf, data=leaf.detach(), name=path, dynamic=True))
                memory.bind(leaf, tape.inputs[-1], foreign=True)
        try:
            if whole:
                output = _run_plainly(subject.module, sample)
                results = trees.tensors(output)
                step = tape.add_step("forward", Site(), tape.inputs, repeating(results), results)
                for tensor, value in zip(results, step.outputs, strict=True):
                    memory.bind(tensor, value)
            else:
                following = recorder.sites.following(lambda: len(tape.steps), recorder.left)
                with following, recorder.noting_whole_reads(), recorder:
                    output = call_model(subject.module if function is None else function, sample)
            memory.keep_unseen_writes()
            for name, leaf in results_of(output):
                tensor = torch.as_tensor(leaf)
                tape.add_output(name, memory.read(tensor, Site()), tensor, to_numpy(tensor).copy())
                tape.numbers.update(() if isinstance(leaf, torch.Tensor) else tape.outputs[-1:])
            others = [
                pair for pair in _named(output) if not (_is_numeric(pair[1]) or isinstance(pair[1], str))
            ]
            tape.unread = {name: type(leaf).__name__ for name, leaf in others}
        finally:
            note_written(subject.module, memory.written_storages)
            memory.restore()
    return tape


def runs(subject: Subject, samples: Iterable[Sample], seed: int) -> Generator[list[np.ndarray], None, None]:
    """Call the model on one sample after another, unrecorded, and put it back only after the last."""
    with preserved(subject.module, seed), warnings.catch_warnings(action="ignore"):
        for sample in samples:
            output = _run_plainly(subject.module, sample)
            yield [plain(torch.as_tensor(leaf)).copy() for _, leaf in results_of(output)]


def call(
    subject: Subject, sample: Sample, seed: int, after: Iterable[Sample] = ()
) -> tuple[Any, dict[str, Any]]:
    """Call the model unrecorded, `after` other calls. Returns its output, and the leaves by their names."""
    with preserved(subject.module, seed), warnings.catch_warnings(action="ignore"):
        for each in (*after, sample):
            output = _run_plainly(subject.module, each)
        output = trees.map_tensors(torch.clone, output)  # it may be a buffer, which is put back
        return output, dict(results_of(output))


def _named(output: Any) -> Iterator[tuple[str, Any]]:
    for position, (path, leaf) in enumerate(trees.leaves(output)):
        yield path if path and not path.isdigit() else f"output {position}", leaf


def results_of(output: Any) -> list[tuple[str, Any]]:
    """Return the tensors and numbers in what a model returns, by the names that a tape gives them."""
    return [(name, leaf) for name, leaf in _named(output) if _is_numeric(leaf)]


def _is_numeric(leaf: Any) -> bool:
    in_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
    return in_numpy or isinstance(leaf, torch.Tensor | bool | int | float)


def _run_plainly(module: torch.nn.Module, sample: Sample) -> Any:
    with bounds.guarded_off_the_cpu(module, trees.tensors(sample)):
        return call_model(module, trees.copy_sample(sample))


def call_model(function: Callable[..., Any], sample: Sample) -> Any:
    """Call a model. `Sites` looks for the user's line no further up than this frame."""
    return function(*sample.args, **sample.kwargs)


def _mark_inner(steps: list[Step], bidirectional: bool) -> None:
    """Of a recurrent module, ONNX shows each layer's whole output and the last states, and no time step."""
    own = set(steps)
    for step in steps[::-1]:
        # Views pass on whether the module returns them.
        returned = any(all(u in own and u.moves and not u.inner for u in v.users) for v in step.outputs[:1])
        whole = step.name in ("cat", "stack") or kinds.is_recurrent(step)
        step.inner = not (returned or (whole and (step.name == "cat" or not bidirectional)))


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Return the arguments that an op writes to."""
    schema = getattr(op, "_schema", None)
    if schema is not None and schema.name == "aten::native_batch_norm" and args[5]:
        return tensors_in(args[3:5])  # in training it updates the running statistics, and does not say so
    if schema is None or not schema.is_mutable:
        return []
    given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
    return tensors_in([given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])


def call_noting_draws(op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Call the op, and say whether it drew random numbers; attention is tagged random, and seldom is."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return op(*args, **kwargs), False

    def states() -> list[torch.Tensor]:
        return [
            torch.get_rng_state(),
            *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()),
        ]

    before = states()
    result = op(*args, **kwargs)
    own_generator = any(isinstance(a, torch.Generator) for a in (*args, *kwargs.values()))
    return result, own_generator or not all(map(torch.equal, before, states()))


def _put_back(name: str, method: Any) -> None:
    """Restore a method of `torch.Tensor`; None stands for one that it only inherits."""
    if method is not None:
        setattr(torch.Tensor, name, method)
    elif name in vars(torch.Tensor):  # a recording on another thread may have removed it
        delattr(torch.Tensor, name)
