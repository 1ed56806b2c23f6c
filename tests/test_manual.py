"""The tutorial's commands run and print what it shows, and the manual's links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
STEP = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def rounded(text):
    """Errors move with the machine, and the last digits of a value too."""
    return " ".join(re.sub(r"\d\.\de-\d\d|(?<=\.\d{4})\d+", "#", text).split())


def the_exporter_gets_the_window_right():
    class Windowed(torch.nn.Module):
        def forward(self, x):
            return x * torch.hamming_window(400)

    program = torch.onnx.export(Windowed().eval(), (torch.ones(400),), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (window,) = session.run(None, {"x": np.ones(400, np.float32)})
    return np.allclose(window, torch.hamming_window(400), atol=1e-4)


def test_the_tutorial_does_what_it_shows(tmp_path):
    if the_exporter_gets_the_window_right():
        pytest.skip("The exporter's hamming_window is fixed, so the tutorial needs another bug.")
    (tmp_path / "models").mkdir()
    shutil.copy(ROOT / "models" / "keyword_spotter.py", tmp_path / "models")
    install, *steps = STEP.findall((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8"))
    assert "pip install ." in install[1]  # scripts/test has done so
    printed = []
    for language, code, shown in steps:
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == shown.startswith("MISMATCH"), done.stderr
        printed.append(rounded(done.stdout))
        assert shown, f"The tutorial shows no output of {code}"
        for line in shown.splitlines():
            assert rounded(line) in rounded(done.stdout)
    _, _, in_the_readme = STEP.findall((ROOT / "README.md").read_text(encoding="utf-8"))[0]
    assert in_the_readme and rounded(in_the_readme) == printed[0]  # the same example, shown whole
    assert "Show layer" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "fixed.onnx").exists()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+/(?:\w+\.py)?)`", page)) - {"candidates/numpy/kind.py"}
    homes = [ROOT, ROOT / "graphcheck", ROOT / "graphcheck" / "candidates"]
    assert named
    assert not [path for path in named if not any((home / path).exists() for home in homes)]
