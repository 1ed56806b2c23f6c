"""Samples from generators, loaders and data sets."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import graphcheck
from graphcheck.errors import InputError
from graphcheck.loading import hooks, models, stream, trees
from graphcheck.options import Options
from graphcheck.results import Gap

X, LABELS = torch.arange(18.0).reshape(6, 3), torch.arange(6)
FILE = """
import itertools, random, numpy, torch
def get_model(): return torch.nn.Linear(3, 2)
"""


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.fc(x)


class Masked(Net):
    def forward(self, x, mask=None):
        return self.fc(x if mask is None else x * mask)


class Keywords(Net):
    def forward(self, x, labels=None, **others):
        return self.fc(x)


class Whole(Net):
    def forward(self, batch):
        return self.fc(batch["image"])


def wrap(model, inputs, **options):
    return models.from_objects(model, inputs, Options(**options))


def everything(subject):
    return [*subject.gaps, *subject.samples, *(subject.more() if subject.more else ())]


def from_file(tmp_path, text, **options):
    (tmp_path / "model.py").write_text(FILE + text)
    return models.load(str(tmp_path / "model.py"), Options(**options))


def values(items):
    return [[tensor.tolist() for tensor in trees.tensors(item)] for item in items]


def rows(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("model", "inputs", "path", "notice"),
    [
        (Net, DataLoader(X, batch_size=2), "x", None),
        (Net, DataLoader(TensorDataset(X, LABELS), batch_size=2), "x", "last part was left out"),
        (Net, list(DataLoader(TensorDataset(X, LABELS), batch_size=2)), "x", "last part was left out"),
        (Masked, DataLoader(TensorDataset(X, LABELS)), "x", "last part was left out"),
        (Masked, zip(X.split(2), LABELS.split(2), strict=True), "x", "fails otherwise"),
        (Net, DataLoader(rows(x=X, label=LABELS, file="abcdef")), "x", "'label', 'file' were left out"),
        (Net, DataLoader(rows(image=X, label=LABELS)), "x", "'image' was taken for the input"),
        (Net, DataLoader(list(zip(rows(x=X), LABELS, strict=True))), "x", "last part was left out"),
        (Keywords, DataLoader(rows(x=X, labels=LABELS, file="abcdef")), "x", "'labels', 'file' were left"),
        (Whole, DataLoader(rows(image=X)), "batch.image", None),
        (Net, TensorDataset(X, LABELS), "x", "a batch axis was added"),
        (Net, map(np.array, X[:, None].tolist()), "x", None),
    ],
)
def test_a_model_gets_what_it_takes_of_each_item(model, inputs, path, notice):
    subject = wrap(model().eval(), inputs)
    named = [dict(trees.named_inputs(subject, sample)) for sample in everything(subject)]
    assert all(list(sample) == [path] for sample in named)
    assert torch.cat([sample[path] for sample in named]).tolist() == X.tolist()
    assert [notice in text for text in subject.notices] == [True] if notice else not subject.notices


def test_an_optional_input_that_is_no_label_is_kept():
    subject = wrap(Masked(), DataLoader(TensorDataset(X, X > 4), batch_size=3))
    assert [len(sample.args) for sample in everything(subject)] == [2, 2] and subject.total == 2


def test_an_onnx_reference_takes_a_loader(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 18]> g (float[2, 3] a) => (float[2, 3] b) {b = Relu(a)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    *good, short = everything(wrap(tmp_path / "m.onnx", DataLoader(TensorDataset(X[:5], LABELS[:5]), 2)))
    assert [list(sample.kwargs) for sample in good] == [["a"], ["a"]] and "float32[1, 3]" in short.why


def test_every_pass_over_an_endless_generator_is_the_same(tmp_path):
    text = """
def get_inputs():
    offset = random.random()
    return (torch.randn(1, 3) + numpy.random.rand() + offset for _ in itertools.count())
"""
    subject, state = from_file(tmp_path, text, samples=100), torch.get_rng_state()
    first = values(everything(subject))
    assert torch.get_rng_state().equal(state) and len(subject.samples) == 1 and len(first) == 100
    assert values(sample for sample in everything(subject) if torch.rand(1) < 2) == first
    assert values(everything(from_file(tmp_path, text, samples=3))) == first[:3]
    assert values(everything(from_file(tmp_path, text, samples=3, seed=1))) != first[:3]


def test_a_shuffled_loader_keeps_its_order_between_passes():
    subject = wrap(Net(), DataLoader(X, shuffle=True))
    assert values(everything(subject)) == values(everything(subject))


@pytest.mark.parametrize("body", ["return once", "yield from once"])
def test_a_second_pass_over_what_is_used_up_is_a_gap(tmp_path, body):
    subject = from_file(tmp_path, f"once = iter(torch.ones(3, 1, 3))\ndef get_inputs(): {body}")
    assert len(list(subject.more())) == 2
    (gap,) = subject.more()
    assert "only once" in gap.why


@pytest.mark.parametrize(("onnx_file", "most"), [("given.onnx", 1), (None, 1 + stream.AHEAD_SAMPLES)])
def test_only_an_export_reads_ahead(onnx_file, most):
    counter = itertools.count()
    wrap(Net(), (X for _ in counter), onnx=onnx_file)
    assert next(counter) == most


@pytest.mark.parametrize("inputs", [[(X,)] * 5, DataLoader(X), TensorDataset(X), iter([X] * 5)])
def test_samples_limits_every_form(inputs):
    subject = wrap(Net(), inputs, samples=2)
    assert len(everything(subject)) == 2 and subject.total in (None, 2)


class Flaky(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index % 2 == 0:
            raise OSError(f"cannot read {index}")
        return X[index]


@pytest.mark.parametrize("inputs", [Flaky(), DataLoader(Flaky())])
def test_an_item_that_raises_is_a_gap(inputs):
    items = everything(wrap(Net(), inputs))
    assert [isinstance(item, Gap) for item in items] == [True, False, True, False]
    assert items[2].what == "item 2 of inputs" and "cannot read 2" in items[2].why


def test_a_generator_that_raises_leaves_a_gap_for_all_the_rest():
    gap = everything(wrap(Net(), (X * (1 / n) for n in (1, 0, 1))))[-1]
    assert "any after it" in gap.what and "ZeroDivisionError" in gap.why


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(X)


def test_a_loader_need_not_know_its_length():
    subject = wrap(Net(), DataLoader(Unsized(), batch_size=3))
    assert subject.total is None and len(everything(subject)) == 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (iter(()), "gave no sample"),
        ((1 / 0 for _ in "a"), "ZeroDivisionError"),
        (itertools.repeat(None), "gave None"),
    ],
)
def test_a_stream_without_a_sample_is_an_error(inputs, message):
    with pytest.raises(InputError, match=message):
        wrap(Net(), inputs)


def test_a_size_that_the_export_has_not_seen(monkeypatch):
    monkeypatch.setattr(stream, "AHEAD_SAMPLES", 1)
    subject = wrap(Net(), iter([X[:3], X[:3], X[:2], X]))
    _, _, filled, gap = everything(subject)
    assert filled.args[0].equal(X[[0, 1, 0]]) and "short batch" in subject.notices[-1]
    assert gap.what == "sample 3" and "EXPORT_OPTIONS" in gap.why


def test_the_axes_in_which_a_stream_varies_are_exported_as_dynamic():
    report = graphcheck.compare(Net().eval(), DataLoader(TensorDataset(X, LABELS), 4), exporter="legacy")
    assert (report.verdict, report.gaps) == ("pass", []) and not any("short" in n for n in report.notices)


def test_a_dump_says_that_it_holds_one_sample_of_a_stream(tmp_path):
    from graphcheck import dump_command

    (tmp_path / "model.py").write_text(FILE + "def get_inputs(): yield from torch.ones(3, 1, 3)")
    written = dump_command.dump(
        str(tmp_path / "model.py"), Options(), dump_command.DumpRequest(tmp_path / "out")
    )
    assert "The first of the samples was dumped." in written["notices"]


def test_hooks_of_a_file_and_of_a_call(tmp_path):
    text = "STATE = {'h1': 'h0'}\ndef to_onnx_inputs(x): return x\ndef get_inputs(): return torch.ones(3)"
    subject = from_file(tmp_path, text)
    assert subject.state == {"h1": "h0"} and subject.to_onnx_inputs(4) == 4
    subject = models.from_objects(tmp_path / "model.py", None, Options(), hooks.Hooks(state={"a": "b"}))
    assert subject.state == {"a": "b"} and subject.to_onnx_inputs(4) == 4


@pytest.mark.parametrize(
    "text", ["STATE = ['a']", "STATE = {'a': 1}", "STATE = {'a': 'c', 'b': 'c'}", "to_onnx_inputs = 3"]
)
def test_a_bad_hook_is_named(tmp_path, text):
    with pytest.raises(InputError, match=f"{text.split()[0]} of .*model.py"):
        from_file(tmp_path, text)
