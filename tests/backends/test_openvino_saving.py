"""`--save` of a conversion in two files, which plain OpenVINO must then run."""

import numpy as np
import pytest
import torch
from converters.for_openvino import ov
from torch import nn

import graphcheck
from graphcheck.errors import InputError

X = torch.ones(2, 8)


def test_both_files_are_kept_and_replace_only_an_earlier_save(tmp_path):
    out = tmp_path / "net.xml"
    for width in (16, 4):
        model = nn.Linear(8, width).eval()
        report = graphcheck.compare(model, X, runtime="openvino", save=out, probe=False)
        assert f"Saved the conversion as {out} and {out.with_suffix('.bin')}." in report.notices
        result = ov.compile_model(out, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(X.numpy())[0]
        np.testing.assert_allclose(result, model(X).detach(), atol=1e-2)

    out.with_suffix(".bin").write_bytes(b"the user's own")
    with pytest.raises(InputError, match=r"net\.bin exists, and graphcheck did not write it"):
        graphcheck.compare(model, X, runtime="openvino", save=out)
    assert out.with_suffix(".bin").read_bytes() == b"the user's own"
