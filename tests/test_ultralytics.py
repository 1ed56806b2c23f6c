"""The manual's recipe for Ultralytics works as written, on that package's own exports.

The model is YOLO11n with seeded weights. All of Ultralytics runs in one further process, since importing it
patches torch and Pillow, and that process runs this file.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from PIL import Image

from graphcheck.cli import main

PAGE = Path(__file__).parent.parent / "docs" / "howto-ultralytics.md"
SIZE = 64
FAULTY = "model.6.cv1.conv"


def blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def photos():
    pictures = [Image.open(path).resize((SIZE, SIZE)) for path in sorted(Path("photos").iterdir())]
    return np.stack(pictures).transpose(0, 3, 1, 2).astype(np.float32) / 255


def write_weights():
    """Save weights whose norms fit the photos, and with which a quarter of the anchors find something."""
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    shutil.copytree(ASSETS, "photos")
    torch.manual_seed(0)
    model = YOLO("yolo11n.yaml").model.requires_grad_(False)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.uniform_(0.3, 0.6)
            norm.bias.normal_(0, 0.3)
    images = torch.from_numpy(photos())
    model.train()(torch.cat([images, images.flip(2), images.flip(3)]))

    last_layers = [branch[-1] for branch in model.model[-1].cv3]
    for layer in last_layers:
        layer.bias.zero_()
    scores = model.eval()(images)[0][:, 4:].amax(1)
    for layer in last_layers:
        layer.bias.fill_(torch.tensor(0.25).logit() - scores.quantile(0.75).logit())
    torch.save({"model": model, "train_args": {"imgsz": SIZE}}, "best.pt")


def with_wrong_weight(source, target):
    graph = onnx.load(source)
    (weight,) = (tensor for tensor in graph.graph.initializer if tensor.name.endswith(f"{FAULTY}.weight"))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.02), weight.name))
    onnx.save(graph, target)


def run_graphcheck(words):
    """Return the report of a command line, which runs in this process."""
    with contextlib.suppress(SystemExit):
        main([*words, "--json", "report.json"])
    return json.loads(Path("report.json").read_text(encoding="utf-8"))


def follow_the_recipe():
    """Run the page's blocks, and then its checks on faulty files; save all the reports."""
    from ultralytics.cfg import entrypoint

    write_weights()
    (model_file,) = blocks("python")
    Path("yolo.py").write_text(model_file, encoding="utf-8")
    results, checks = {}, {}
    for name, block in zip(("plain", "nms"), blocks("sh"), strict=True):
        export, check = block.splitlines()
        entrypoint(export)
        _, *checks[name] = shlex.split(check)
        results[name] = run_graphcheck(checks[name])
        with_wrong_weight("best.onnx", "wrong.onnx")
        results[f"wrong {name}"] = run_graphcheck([*checks[name], "--onnx", "wrong.onnx"])
    results["nms left out"] = run_graphcheck(checks["plain"])

    session = onnxruntime.InferenceSession("best.onnx")
    results["detections"] = [
        int((session.run(None, {"images": x[None]})[0][..., 4] > 0).sum()) for x in photos()
    ]
    Path("results.json").write_text(json.dumps(results), encoding="utf-8")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ultralytics")
    # So it installs nothing, sends nothing, and leaves the user's own settings alone.
    sealed = {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder)}
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, cwd=folder, env=os.environ | sealed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "simplifier failure" not in done.stdout + done.stderr
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("export", ["plain", "nms"])
def test_its_own_export_passes(results, export):
    report = results[export]
    assert (report["verdict"], report["findings"], report["gaps"]) == ("pass", [], [])


def test_the_suppression_has_boxes_to_choose_from(results):
    assert min(results["detections"]) > 1


@pytest.mark.parametrize(("export", "module"), [("plain", FAULTY), ("nms", f"model.{FAULTY}")])
def test_a_wrong_weight_is_one_finding_at_its_module(results, export, module):
    report = results[f"wrong {export}"]
    assert report["verdict"] == "mismatch"
    assert [finding["modules"][0] for finding in report["findings"]] == [module]


def test_a_file_with_nms_computes_more_than_the_plain_model(results):
    (finding,) = results["nms left out"]["findings"]
    assert (finding["modules"], finding["op"]) == ([""], None)
    assert "the file computes more than the model" in finding["detail"]
    assert "NonMaxSuppression" in finding["detail"]
    assert results["nms left out"]["next"] is None


if __name__ == "__main__":
    follow_the_recipe()
