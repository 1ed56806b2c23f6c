"""Reads a detector's outputs as boxes with scores. No file declares its layout, so the values must tell.

    [N, 4], [4, N]          boxes; their scores, labels or logits may be further outputs, as DETR's are
    [N, 5], [N, 6 + more]   finished detections: a box, its score, and perhaps its class
    [4 + C + more, N]       a raw head, either way round, with or without objectness before its C classes

Each may have a batch axis in front. A layout is read from the reference alone, and applied to both sides.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphcheck.tensors.metrics import as_real, is_exact

_BOX = 4  # columns
_DETECTION = 6  # columns: a box, a score and a class
_MOST = 0.9  # of the boxes must have a size; a head may give a few of its background none
_LEAST_PIXELS = 16  # coordinates that reach this far are no shares of the picture, and no features
_SUM_OF_PROBABILITIES = 0.02  # bfloat16 moves a sum of one by up to this
_COCO_CLASSES = 80
# Most anchors are background. Only classes that are conditional on an objectness have such a sum there.
_CONDITIONAL_SUM = 0.25
_ANOTHER_SCALE = 10  # columns that differ by this factor do not hold the same kind of number
_BACKGROUND_LOGIT = -2.0  # a score of 0.12; heads with a sigmoid keep their background under it
_NAMED_SCORES = re.compile("logit|score|prob|conf|cls|class", re.IGNORECASE)
FEATURES = re.compile("hidden|embed|pooler|attention|feature", re.IGNORECASE)

Others = Mapping[str, np.ndarray]  # one side's further outputs, by name


class Activation(enum.Enum):
    """What makes scores of an output; in words."""

    NONE = "scores"
    SIGMOID = "logits, each for a sigmoid"
    SOFTMAX = "logits for a softmax whose last class is no object"


@dataclass(frozen=True)
class Proposals:
    """All boxes of one image, before any threshold."""

    corners: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N, classes], or [N, 1] beside `given_labels`
    given_labels: np.ndarray | None = None

    @property
    def best(self) -> np.ndarray:
        return self.scores.max(-1)

    @property
    def labels(self) -> np.ndarray:
        return self.scores.argmax(-1) if self.given_labels is None else self.given_labels

    def scores_for(self, label: int) -> np.ndarray:
        """Return each box's score for one class."""
        if self.given_labels is None:
            return self.scores[:, label]
        return np.where(self.given_labels == label, self.best, 0)


@dataclass(frozen=True)
class Layout:
    """Where a detector keeps what."""

    is_transposed: bool  # each box is a column of the output
    width: int  # numbers for each box
    is_centred: bool = False  # a centre and a size, in place of two corners
    is_raw: bool = False  # several boxes stand for one object, until all but the best are suppressed
    score_columns: range = range(0)
    has_objectness: bool = False  # the first of those is a factor of the others
    class_column: int | None = None
    scores_output: str | None = None
    scores_are_transposed: bool = False
    activation: Activation = Activation.NONE
    labels_output: str | None = None

    @property
    def has_scores(self) -> bool:
        return bool(self.score_columns) or self.scores_output is not None

    @property
    def unread(self) -> int:
        """How many numbers of each box are something else, such as mask coefficients or key points."""
        return self.width - _BOX - len(self.score_columns) - (self.class_column is not None)

    @property
    def other_outputs(self) -> list[str]:
        return [name for name in (self.scores_output, self.labels_output) if name is not None]

    def __str__(self) -> str:
        parts = ["a centre and a size" if self.is_centred else "two corners"]
        if self.has_objectness:
            parts.append("an objectness")
        classes = len(self.score_columns) - self.has_objectness
        if classes:
            parts.append("a score" if classes == 1 else f"{classes} class scores")
        if self.class_column is not None:
            parts.append("a class")
        if self.scores_output is not None:
            parts.append(f"{self.scores_output} as its {self.activation.value}")
        if self.labels_output is not None:
            parts.append(f"{self.labels_output} as its class")
        if not self.has_scores:
            parts.append("no score")
        if self.unread:
            parts.append(f"{self.unread} more numbers, which it does not measure")
        return ", ".join(parts)

    def proposals(self, output: np.ndarray, others: Others) -> list[Proposals] | None:
        """Return one side's boxes for each image; None if its outputs do not have this layout."""
        if output.ndim not in (2, 3):
            return None
        table = _table(output, self.is_transposed)
        rows = table.shape[:-1]
        if table.shape[-1] != self.width:
            return None
        scores, labels = self._scores(table, others), self._labels(table, others)
        if scores.shape[:-1] != rows or (labels is not None and labels.shape != rows):
            return None

        corners = table[..., :_BOX]
        if self.is_centred:
            centre, half = table[..., :2], table[..., 2:_BOX] / 2
            corners = np.concatenate([centre - half, centre + half], -1)
        scores = np.nan_to_num(scores)
        if labels is not None:
            scores = scores.max(-1, keepdims=True)
        images = np.ndindex(rows[:-1])
        return [Proposals(corners[i], scores[i], None if labels is None else labels[i]) for i in images]

    def _labels(self, table: np.ndarray, others: Others) -> np.ndarray | None:
        if self.class_column is not None:
            return table[..., self.class_column]
        return None if self.labels_output is None else others[self.labels_output]

    def _scores(self, table: np.ndarray, others: Others) -> np.ndarray:
        if self.score_columns:
            scores = table[..., self.score_columns.start : self.score_columns.stop]
            return scores[..., :1] * scores[..., 1:] if self.has_objectness else scores
        if self.scores_output is None:
            return np.ones((*table.shape[:-1], 1))

        given = others[self.scores_output]
        if given.ndim < table.ndim:
            given = given[..., None]
        scores = _table(given, self.scores_are_transposed)
        if self.activation is Activation.SIGMOID:
            return 1 / (1 + np.exp(-scores))
        if self.activation is Activation.SOFTMAX:
            powers = np.exp(scores - scores.max(-1, keepdims=True))
            return (powers / powers.sum(-1, keepdims=True))[..., :-1]
        return scores


def layout_of(output: np.ndarray, others: Others | None = None) -> Layout | None:
    """Return the layout of the reference's output; None if it holds no boxes."""
    if is_exact(output.dtype) or output.ndim not in (2, 3):
        return None
    as_rows = _read(output, others or {}, is_transposed=False)
    if output.shape[-1] <= _DETECTION or (as_rows and as_rows.class_column is not None):
        return as_rows
    as_columns = _read(output, others or {}, is_transposed=True)
    if as_rows and as_columns:  # a head has more anchors than classes
        return as_rows if as_rows.width < as_columns.width else as_columns
    return as_rows or as_columns


def has_scores_beside_pixels(output: np.ndarray) -> bool:
    """Say whether an output is beyond doubt a detector's: four coordinates in pixels, and then scores."""
    if is_exact(output.dtype) or output.ndim not in (2, 3) or min(output.shape[-2:]) <= _BOX:
        return False
    for table in (output, output.swapaxes(-1, -2)):
        reach = as_real(table[..., :_BOX]).reshape(-1, _BOX).max(0, initial=0)
        if (reach >= _LEAST_PIXELS).all() and 0 < as_real(table[..., _BOX]).max() <= 1:
            return layout_of(output) is not None
    return False


def _table(output: np.ndarray, is_transposed: bool) -> np.ndarray:
    real = as_real(output).astype(np.float64)
    return real.swapaxes(-1, -2) if is_transposed else real


def _read(output: np.ndarray, others: Others, *, is_transposed: bool) -> Layout | None:
    table = _table(output, is_transposed)
    width = table.shape[-1]
    if width < _BOX:
        return None
    rows = table.reshape(-1, width)
    is_padding = (rows[:, :_BOX] == rows[:, :1]).all(-1)
    rows = rows[np.isfinite(rows).all(-1) & ~is_padding]
    if table.size and (_sums_to_one(table, -1) or _sums_to_one(table, -2)):  # a classifier's probabilities
        return None

    bare = Layout(is_transposed, width)
    if width == _BOX:
        layout: Layout | None = _with_other_outputs(bare, table.shape[:-1], others)
    else:
        layout = _as_detections(bare, rows) or _as_head(bare, rows, others)
    return layout and _with_form_of_box(layout, rows)


def _sums_to_one(table: np.ndarray, axis: int) -> bool:
    return bool((np.abs(table.sum(axis) - 1) < _SUM_OF_PROBABILITIES).all())


def _are_scores(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _as_detections(bare: Layout, rows: np.ndarray) -> Layout | None:
    """Return the layout of rows that have a score and a class after the box, in either order."""
    if bare.is_transposed or bare.width < _DETECTION:
        return None
    for score, label in ((_BOX, _BOX + 1), (_BOX + 1, _BOX)):
        if _are_scores(rows[:, score]) and (rows[:, label] == rows[:, label].round()).all():
            return dataclasses.replace(bare, score_columns=range(score, score + 1), class_column=label)
    return None


def _as_head(bare: Layout, rows: np.ndarray, others: Others) -> Layout | None:
    """Return the layout of rows that have a score for each class after the box."""
    scores = rows[:, _BOX : bare.width - _mask_coefficients(bare.width, others)]
    count = _leading_scores(scores)
    if not count:
        return None
    return dataclasses.replace(
        bare,
        is_raw=True,
        score_columns=range(_BOX, _BOX + count),
        has_objectness=_starts_with_objectness(scores[:, :count], bare.is_transposed),
    )


def _mask_coefficients(width: int, others: Others) -> int:
    """Return how many of a head's last columns weigh the prototype masks that another output holds."""
    pictures = [other for other in others.values() if other.ndim == 4]
    if len(pictures) == 1 and pictures[0].shape[1] < width - _BOX:
        return pictures[0].shape[1]
    return 0


def _leading_scores(columns: np.ndarray) -> int:
    """Return how many of the first columns are scores."""
    lows, highs = columns.min(0, initial=1), columns.max(0, initial=0)
    highest = 0.0
    for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
        # An angle may stay within 0..1, and would outvote all classes. The first may be an objectness.
        outvotes_the_classes = index > 1 and low > _ANOTHER_SCALE * highest
        if low < 0 or high > 1 or outvotes_the_classes:
            return index
        highest = max(highest, high)
    return len(lows)


def _starts_with_objectness(scores: np.ndarray, is_transposed: bool) -> bool:
    count = scores.shape[-1]
    if count in (1, _COCO_CLASSES) or not len(scores):
        return False
    if count == _COCO_CLASSES + 1:
        return True
    first, classes = scores[:, 0], scores[:, 1:]
    if np.median(classes.sum(-1)) < _CONDITIONAL_SUM:
        return False
    stands_apart = bool(_ANOTHER_SCALE * np.median(first) < np.median(classes.max(-1)))
    return stands_apart or not is_transposed  # YOLOv5 and its kin give each box a row


def _with_other_outputs(bare: Layout, rows: tuple[int, ...], others: Others) -> Layout:
    """Return the layout of bare boxes, with the outputs that have a label or scores for each of them."""
    labels = [name for name, other in others.items() if other.dtype.kind in "iu" and other.shape == rows]
    layout = dataclasses.replace(bare, labels_output=next(iter(labels), None))

    for name in sorted(others, key=lambda name: not _NAMED_SCORES.search(name)):
        other = others[name]
        if is_exact(other.dtype) or FEATURES.search(name) or "box" in name.lower():
            continue
        if other.shape == rows:
            if _are_scores(as_real(other)):
                return dataclasses.replace(layout, scores_output=name)
            continue
        has_classes = other.ndim == len(rows) + 1 and other.shape[:-2] == rows[:-1]
        if has_classes and rows[-1] in other.shape[-2:] and other.size:
            is_transposed = other.shape[-1 if bare.is_transposed else -2] != rows[-1]
            is_transposed = is_transposed != bare.is_transposed
            activation = _activation_of(_table(other, is_transposed))
            return dataclasses.replace(
                layout,
                scores_output=name,
                scores_are_transposed=is_transposed,
                activation=activation,
                is_raw=activation is Activation.NONE or bare.is_transposed,  # DETR's kin suppress nothing
            )
    return layout


def _activation_of(classes: np.ndarray) -> Activation:
    if _are_scores(classes):
        return Activation.NONE
    last_wins_most = np.mean(classes.argmax(-1) == classes.shape[-1] - 1) > 0.5
    background = _BACKGROUND_LOGIT if last_wins_most else 0.0
    if classes.shape[-1] == 1 or np.median(classes.max(-1)) < background:
        return Activation.SIGMOID
    return Activation.SOFTMAX


def _with_form_of_box(layout: Layout, rows: np.ndarray) -> Layout | None:
    """Return the layout with its form of box; None if the four numbers make boxes in neither form."""
    if not len(rows):
        return layout
    first, second = rows[:, :2], rows[:, 2:_BOX]
    may_be_corners = (second >= first).all(-1).mean() > _MOST
    may_be_centred = (second >= 0).all(-1).mean() > _MOST
    if not may_be_corners:
        return dataclasses.replace(layout, is_centred=True) if may_be_centred else None
    if layout.is_raw and layout.width == _BOX + 1 and not layout.is_transposed:
        return dataclasses.replace(layout, is_raw=False)  # corners and one score are finished detections

    # Large boxes in a small picture are both. But the far corner moves with the near one; a size does not.
    is_size = layout.is_raw and (second - first).var(0).sum() > second.var(0).sum()
    is_of_detr = layout.activation is not Activation.NONE and _are_scores(rows[:, :_BOX])
    return dataclasses.replace(layout, is_centred=bool(may_be_centred and (is_size or is_of_detr)))
