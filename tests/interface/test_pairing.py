"""Outputs are paired by name before value."""

import torch
from small_models import Lambda

from graphcheck.interface import pairing
from graphcheck.interface.names import matching
from graphcheck.tensors.trace import Traced

X = torch.randn(8, 10, generator=torch.Generator().manual_seed(1))


def paired(case, chosen=(), skip=(), **arrays):
    outputs = {name: Traced(name, a.shape, a.dtype, a.view) for name, a in arrays.items()}
    return pairing.pair(case.tape, outputs, chosen, ordered=False, skip=skip)


def test_outputs_pair_by_name_and_a_contradiction_is_kept(record):
    case = record(Lambda(lambda x: {"start": x.sin(), "end": x.sin() * 1.001}), X)
    start, end = case.tape.results
    assert paired(case, ["end", "start"], end=end, start=start) == pairing.Pairing({0: "start", 1: "end"})
    assert paired(case, ["end", "start"], end=start, start=end).misnamed == {0: "start", 1: "end"}
    assert paired(case, a=end, b=start) == pairing.Pairing({0: "b", 1: "a"}, reordered=True)


def test_an_output_is_left_out_only_if_the_file_has_no_stranger(record):
    case = record(Lambda(lambda x: (x.sin().cos(), x.sum(1))), X)
    first = case.tape.results[0]
    assert paired(case, a=first).names == {0: "a"}
    assert paired(case, a=first, b=X.sum(0).numpy()).names == {0: "a", 1: "b"}
    assert paired(case, skip={1}, a=first, b=X.sum(0).numpy()).names == {0: "a"}


def test_names_match_however_they_are_spelled():
    ours = ["inputIds", "past.decoder.0.key", "past.encoder.0.key", "batch.mask", "hidden.0", "output 1"]
    theirs = ["input_ids", "past.0.decoder.key", "mask", "present.0", "output1"]
    assert matching(ours, theirs) == dict(zip(theirs[:3], ["inputIds", ours[1], "batch.mask"], strict=True))


def test_a_left_over_output_that_is_taken_for_another_is_said_to_be(check, exported):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.pooler = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
            self.pools = True

        def forward(self, x):
            hidden = self.body(x)
            return {"hidden": hidden, "pooled": self.pooler(hidden) if self.pools else hidden.softmax(-1)}

    model, x = Encoder(), torch.randn(2, 8)
    model.pools = False
    graph = exported(model, x, output_names=["hidden", "embedding"])
    model.pools = True
    report = check(model, x, graph, depth="layers")
    (notice,) = report.notices
    assert report.verdict == "mismatch"
    assert "embedding was taken for the model's pooled" in notice
    assert check(model, x, graph, skip_output=("pooled",), depth="layers").verdict == "pass"
