"""Results that torch leaves open, judged by the properties that it does promise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphcheck.ops.call import Observed, OpCall, Rule
from graphcheck.tensors import ties
from graphcheck.tensors.convert import to_numpy

# A factorization may be this many roundings, or this many times torch's own residual, from exact.
_SLACK = 100


def rule_for(name: str) -> Rule | None:
    """Return the rule of an operator, spelled as in OpInfo, in torch or in aten."""
    for prefix in ("torch.", "Tensor.", "aten.", "_linalg_", "linalg_", "linalg."):
        name = name.removeprefix(prefix)
    return _RULES.get(name.split(".")[0])


def _argument(call: OpCall, position: int, name: str, default: Any) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)


def _wide(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "biu":
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _input(call: OpCall) -> np.ndarray:
    return _wide(to_numpy(call.tensors()[0]))


def _close(left: np.ndarray, right: np.ndarray, epsilon: float) -> bool:
    return ties.close(_wide(left), _wide(right), epsilon)


def _selection(dim_at: int, call: OpCall, seen: Observed) -> str | None:
    """Indices may differ from torch's wherever they point at equal values."""
    source = np.atleast_1d(_input(call))
    dim = _argument(call, dim_at, "dim", -1)
    dim = -1 if dim is None else dim
    expected, actual = (ties.along(source, side[-1], dim) for side in (seen.expected, seen.actual))
    if wrong := ties.invalid(source, actual, dim):
        return wrong
    wanted, picked = (np.take_along_axis(source, indices, dim) for indices in (expected, actual))
    if call.kwargs.get("stable") and not np.array_equal(expected[wanted == picked], actual[wanted == picked]):
        return "the sort is stable, and equal elements changed their order"
    if len(seen.actual) > 1 and not _close(picked, ties.along(source, seen.actual[0], dim), seen.epsilon):
        return "the values are not the input's at the returned indices"
    return ties.wrong_selection(
        source, expected, actual, dim, seen.epsilon, _argument(call, 4, "sorted", True)
    )


def _adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().swapaxes(-1, -2)


def _not_orthonormal(columns: np.ndarray) -> np.ndarray:
    return _adjoint(columns) @ columns - np.eye(columns.shape[-1])


def _eigh(call: OpCall, a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> list[np.ndarray]:
    half = _adjoint(np.triu(a)) if _argument(call, 1, "UPLO", "L").upper() == "U" else np.tril(a)
    a = half + _adjoint(np.tril(half, -1))
    return [_relative(a @ vectors - vectors * values[..., None, :], a), _not_orthonormal(vectors)]


def _eig(call: OpCall, a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> list[np.ndarray]:
    residual = a @ vectors - vectors * values[..., None, :]
    return [_relative(residual, a), np.linalg.norm(vectors, axis=-2) - 1, *_eigvals(call, a, values)]


def _eigvals(call: OpCall, a: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """In any order, the k-th powers of the eigenvalues add up to the trace of the k-th power."""
    scale = np.linalg.norm(a) or 1.0
    return [
        ((values / scale) ** k).sum(-1) - np.trace(np.linalg.matrix_power(a / scale, k), axis1=-2, axis2=-1)
        for k in range(1, a.shape[-1] + 1)
    ]


def _svd(call: OpCall, a: np.ndarray, u: np.ndarray, s: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
    v = _adjoint(v) if "linalg" in call.name else v
    rank = s.shape[-1]
    product = (u[..., :rank] * s[..., None, :]) @ _adjoint(v[..., :rank])
    return [_relative(product - a, a), _not_orthonormal(u), _not_orthonormal(v)]


def _qr(call: OpCall, a: np.ndarray, q: np.ndarray, r: np.ndarray) -> list[np.ndarray]:
    below = _relative(np.tril(r, -1), a)
    if q.ndim < 2:  # mode "r"
        return [_relative(_adjoint(r) @ r - _adjoint(a) @ a, a * a), below]
    return [_relative(q @ r - a, a), _not_orthonormal(q), below]


def _relative(residual: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return residual / (np.abs(scale).max(initial=0) or 1.0)


def _factorization(residuals: Callable[..., list[np.ndarray]], call: OpCall, seen: Observed) -> str | None:
    def worst(outputs: list[np.ndarray]) -> float:
        parts = residuals(call, _input(call), *map(_wide, outputs))
        return float(np.max([0, *(np.abs(part).max(initial=0) for part in parts)]))

    error, limit = worst(seen.actual), _SLACK * max(worst(seen.expected), seen.epsilon)
    return None if error <= limit else f"the factors miss their defining equations by {error:.1e}"


def _uninitialized(call: OpCall, seen: Observed) -> None:
    """Such a tensor has a shape and a dtype, and no values."""


def _resized(call: OpCall, seen: Observed) -> str | None:
    kept = min(call.tensors()[0].numel(), seen.expected[0].size)
    same = _close(seen.expected[0].ravel()[:kept], seen.actual[0].ravel()[:kept], seen.epsilon)
    return None if same else "the elements that resizing keeps have changed"


_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_RULES = {
    **dict.fromkeys(_EMPTY, Rule(_uninitialized)),
    **dict.fromkeys(("resize_", "resize_as_"), Rule(_resized)),
    **dict.fromkeys(("sort", "argsort"), Rule(functools.partial(_selection, 1))),
    "topk": Rule(functools.partial(_selection, 2)),
    # Without `dim`, a median has no second output, and this rule nothing to judge.
    **dict.fromkeys(("median", "nanmedian", "mode"), Rule(functools.partial(_selection, 1), (1,))),
    "kthvalue": Rule(functools.partial(_selection, 2), (1,)),
    "eigh": Rule(functools.partial(_factorization, _eigh), (1,)),
    "eig": Rule(functools.partial(_factorization, _eig)),
    "eigvals": Rule(functools.partial(_factorization, _eigvals)),
    "svd": Rule(functools.partial(_factorization, _svd), (0, 2)),
    "qr": Rule(functools.partial(_factorization, _qr)),
}
