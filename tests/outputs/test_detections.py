"""`boxes` and `iou` on each layout of a detector's outputs."""

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from graphcheck.errors import InputError
from graphcheck.outputs.metrics import Sides, Tallies

ANCHORS = 400
BOXES = np.float32([[0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 70]])


def tallied(metric, *samples):
    """Each sample is the two sides' outputs, by name."""
    measures = Tallies([metric])
    for index, (ours, theirs) in enumerate(samples):
        outputs = {name: Sides(ours[name], theirs[name], lambda s: np.ones(s, bool)) for name in ours}
        measures.add(index, "", outputs)
    measures.require_fit()
    return measures


def value(metric, *samples):
    (measured,) = tallied(metric, *samples).metrics()
    return measured.value


def scene(objects, classes=80):
    """Return centred boxes and class scores: faint background, and five anchors on each of these objects."""
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, 640, (ANCHORS, 2)), random.uniform(20, 90, (ANCHORS, 2))])
    scores = random.uniform(0, 0.002, (ANCHORS, classes))
    for number, label in objects.items():
        anchors = slice(10 * number, 10 * number + 5)
        boxes[anchors] = random.normal([60 + 100 * number, 300, 80, 80], 1, (5, 4))
        scores[anchors, label] = [0.9, 0.8, 0.7, 0.6, 0.5]
    return boxes.astype("f4"), scores.astype("f4")


def corners_of(boxes):
    return torchvision.ops.box_convert(torch.from_numpy(boxes), "cxcywh", "xyxy").numpy()


def suppressed(boxes, scores, least=0.25):
    """The oracle's detections, as rows of corners, score and class."""
    rows = np.column_stack([corners_of(boxes), scores.max(1), scores.argmax(1)]).astype("f4")
    rows = torch.from_numpy(rows[rows[:, 4] >= least])
    return rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long(), 0.7)].numpy()


def with_objectness(boxes, scores):
    best = scores.max(1, keepdims=True)
    return np.hstack([boxes, best, scores / np.maximum(best, 1e-30)])


def of_detr(boxes, scores):
    rows = suppressed(boxes, scores, 0)[:100]
    logits = np.zeros((100, scores.shape[1] + 1), "f4")
    logits[:, -1] = 8
    logits[np.arange(100), rows[:, 5].astype(int)] = 16 * rows[:, 4]
    centred = torchvision.ops.box_convert(torch.from_numpy(rows[:, :4]), "xyxy", "cxcywh").numpy()
    hidden = np.random.default_rng(0).standard_normal((1, 100, 16)).astype("f4")
    return {"last_hidden_state": hidden, "logits": logits[None], "pred_boxes": centred[None] / 640}


def of_torchvision(boxes, scores):
    rows = suppressed(boxes, scores, 0.05)
    return {"boxes": rows[:, :4], "labels": rows[:, 5].astype(int), "scores": rows[:, 4]}


def extra(count, low, high):
    return np.random.default_rng(1).uniform(low, high, (ANCHORS, count)).astype("f4")


LAYOUTS = {
    "yolov8": lambda b, s: {"y": np.hstack([b, s]).T[None]},
    "transposed": lambda b, s: {"y": np.hstack([b, s])[None]},
    "in shares of the picture": lambda b, s: {"y": np.hstack([b / 640, s]).T[None]},
    "yolov5": lambda b, s: {"y": with_objectness(b, s)[None]},
    "yolov5 transposed": lambda b, s: {"y": with_objectness(b, s).T[None]},
    "masks": lambda b, s: {
        "y": np.hstack([b, s, extra(32, 0.3, 0.6)]).T[None],
        "prototypes": np.ones((1, 32, 8, 8), "f4"),
    },
    "key points": lambda b, s: {"y": np.hstack([b, s, extra(51, 0, 640)]).T[None]},
    "split": lambda b, s: {"a": b.T[None], "b": s.T[None]},
    "split into rows": lambda b, s: {"boxes": corners_of(b)[None], "scores": s[None]},
    "end to end": lambda b, s: {"y": suppressed(b, s, 0)[None, :300]},
    "detr": of_detr,
    "torchvision": of_torchvision,
}


@pytest.mark.parametrize("classes", [80, 3])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_detections(layout, classes):
    ours = layout(*scene({0: 0, 1: 1, 2: 2, 3: 2}, classes))
    theirs = layout(*scene({0: 0, 1: 2, 2: 2}, classes))  # one has another class, and one is lost
    assert value("boxes", (ours, ours)) == 1
    assert value("boxes", (ours, theirs)) == pytest.approx(4 / 7)


@pytest.mark.parametrize("objects", [{0: 5}, {}], ids=["trained", "no-score-over-the-threshold"])
@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in ("detr", "torchvision")])
def test_a_file_that_zeroes_every_score_fails(name, objects):
    boxes, scores = scene(objects)
    ours = LAYOUTS[name](boxes, scores)
    assert value("boxes", (ours, ours)) == 1
    assert value("boxes", (ours, LAYOUTS[name](boxes, 0 * scores))) == 0


def test_a_noisy_head_has_the_value_that_torchvisions_nms_gives():
    random = np.random.default_rng(2)
    boxes, scores = scene({number: number % 2 for number in range(6)})
    other = boxes + random.normal(0, 12, boxes.shape).astype("f4"), scores * np.float32(0.4)
    ours, theirs = (torch.from_numpy(suppressed(*side)) for side in ((boxes, scores), other))
    overlap = torchvision.ops.box_iou(ours[:, :4], theirs[:, :4]) * (ours[:, 5:] == theirs[:, 5])
    truth = 2 * int((overlap.max(1).values >= 0.5).sum()) / (len(ours) + len(theirs))
    assert 0.1 < truth < 0.9
    sample = LAYOUTS["yolov8"](boxes, scores), LAYOUTS["yolov8"](*other)
    assert value("boxes", sample) == pytest.approx(truth)


def test_rounding_among_tied_scores_loses_nothing_and_moved_boxes_do():
    boxes, _ = scene({})
    jitter = np.random.default_rng(3).uniform(0.9999, 1.0001, (2, ANCHORS, 80)).astype("f4")
    ours, theirs = (LAYOUTS["yolov8"](boxes, 1e-4 * each) for each in jitter)
    assert value("boxes", (ours, theirs)) == 1
    moved = LAYOUTS["yolov8"](boxes + np.float32([50, 0, 0, 0]), 1e-4 * jitter[1])
    assert value("boxes", (ours, moved)) < 0.1


def test_detections_that_were_drawn_from_one_tie_say_nothing_unless_their_scores_are_lost():
    rows = np.column_stack([corners_of(scene({})[0]), np.full(ANCHORS, 1e-4), np.zeros(ANCHORS)])
    ours, theirs = {"y": rows[None, :50]}, {"y": rows[None, 50:100]}
    assert tallied("boxes", (ours, theirs)).unmeasured
    assert value("boxes", (ours, {"y": theirs["y"] * [1, 1, 1, 1, 0, 1]})) == 0


def test_an_angle_between_0_and_1_is_no_class():
    boxes, scores = scene({}, 15)
    ours, theirs = ({"y": np.hstack([boxes, k * scores, extra(1, 0.7, 0.8)]).T[None]} for k in (1, 0))
    assert value("boxes", (ours, theirs)) == 0


def test_empty_pictures_neither_hide_a_loss_nor_make_one():
    empty, full = (LAYOUTS["yolov8"](*scene(objects)) for objects in ({}, {0: 1}))
    blank = LAYOUTS["yolov8"](scene({})[0], 0 * scene({})[1])
    assert value("boxes", *[(empty, empty)] * 5, (full, blank)) == 0
    assert value("boxes", (empty, blank), (full, full), (empty, blank)) == 1
    assert value("boxes", (empty, full), (full, full)) == 0.5


def test_the_reading_of_a_head_is_said():
    head = LAYOUTS["yolov5"](*scene({0: 1}))
    (notice,) = tallied("boxes", (head, head)).notices
    assert "a centre and a size, an objectness, 80 class scores" in notice


def test_boxes_may_differ_in_order_and_number():
    ours, theirs = {"y": BOXES}, {"y": BOXES[[1, 0]] + np.float32([0, 0, 0, 10])}
    assert value("boxes", (ours, theirs)) == 0.8
    assert value("iou", (ours, theirs)) == pytest.approx(1 / 3)
    assert value("boxes", (ours | {"c": np.array([1, 2, 3])}, theirs | {"c": np.array([2, 9])})) == 0.4
    assert value("boxes", ({"y": BOXES[:0]}, ours)) == 0


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.cls = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 6, 1)

    def forward(self, x):
        box = self.box(x).sigmoid() * 640
        return torch.cat([box, (self.cls(x) - 8).sigmoid()], 1).flatten(2)


def test_a_bound_decides_for_a_head_with_random_weights(check, exported):
    model, x = Head(), torch.randn(1, 3, 8, 8)
    assert check(model, x, exported(model, x), metric=["boxes>=0.99"]).verdict == "pass"
    other = Head()
    other.load_state_dict(model.state_dict() | {"cls.bias": torch.full([6], -99.0)})
    report = check(model, x, exported(other, x), metric=["boxes>=0.5"], depth="layers")
    assert (report.verdict, report.metrics[0].value) == ("mismatch", 0)


def test_nothing_on_either_side_is_refused(check, exported):
    model, x = nn.ReLU(), -torch.rand(1, 1, 8, 8)
    with pytest.raises(InputError, match=r"(?s)iou has nothing to measure.*cosine"):
        check(model, x, exported(model, x), metric=["iou>=0.9"])
