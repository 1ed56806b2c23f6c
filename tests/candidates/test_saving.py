"""`--save` keeps the conversion that was checked. tests/backends has it for other runtimes' files."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import graphcheck
from graphcheck.errors import InputError
from graphcheck.zoo import plan

X = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))


class BranchesOnExport(nn.Module):
    def forward(self, x):
        return x * 2 if torch.jit.is_tracing() else x * 3


def test_the_saved_file_stands_alone_and_computes_the_model(check, tmp_path):
    out = tmp_path / "new" / "model.onnx"
    for model in (nn.Linear(64, 64), nn.Linear(64, 32)):  # the second replaces the first
        report = check(model.eval(), X, save=out, probe=False)
        assert report.verdict == "pass" and f"Saved the conversion as {out}." in report.notices
        assert list(out.parent.iterdir()) == [out]
        session = onnxruntime.InferenceSession(out)
        (result,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
        np.testing.assert_allclose(result, model(X).detach(), atol=1e-5)


def test_a_conversion_that_fails_is_kept_too_and_said_to(check, tmp_path):
    report = check(BranchesOnExport(), X, save=tmp_path / "model.onnx", exporter="legacy")
    assert report.verdict == "mismatch" and any("does not pass" in notice for notice in report.notices)
    assert check(BranchesOnExport(), X, tmp_path / "model.onnx").verdict == "mismatch"


def test_a_file_of_the_users_is_never_replaced(exported, save):
    theirs = save(exported(nn.Linear(64, 4), X))
    before = theirs.read_bytes()
    with pytest.raises(InputError, match="graphcheck did not write it"):
        graphcheck.compare(nn.Linear(64, 4).eval(), X, save=theirs)
    assert theirs.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"onnx": "given.onnx", "save": "a.onnx"}, "converts nothing"),
        ({"runtime": "torch", "save": "a.onnx"}, "converts nothing"),
        ({"save": "a.pt"}, r"end it in \.onnx"),
        ({"runtime": "openvino", "save": "a.onnx"}, r"end it in \.xml"),
    ],
)
def test_a_call_with_nothing_to_save_under_that_name_is_refused(options, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said):
        graphcheck.compare(nn.Linear(64, 4).eval(), X, **options)
    assert not list(tmp_path.iterdir())


def test_a_manifest_saves_each_model_under_a_name_of_its_own(tmp_path):
    entries = [f'[[models]]\nmodel = "{name}.py"\nsave = "out/a.onnx"\n' for name in "ab"]
    (tmp_path / "one.toml").write_text(entries[0])
    (job,) = plan.make_plan(tmp_path / "one.toml", {}).selected
    assert job.options["save"] == str(tmp_path / "out/a.onnx")
    (tmp_path / "two.toml").write_text("".join(entries))
    with pytest.raises(InputError, match="a and b both save"):
        plan.make_plan(tmp_path / "two.toml", {})
