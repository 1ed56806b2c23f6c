"""Made-up and stored comparisons, and a model file, for the tests of the report writers."""

import dataclasses
import json

import numpy as np

from graphcheck.report import html
from graphcheck.results import (
    Binding,
    Comparison,
    Cost,
    Coverage,
    Element,
    Finding,
    Gap,
    Layer,
    Metric,
    Output,
    Scored,
)
from graphcheck.tensors.picture import picture
from graphcheck.zoo import baseline, changes
from graphcheck.zoo import reports as zoo_reports
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key, ZooJob

MODEL_FILE = """import torch

def get_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 3)).eval()

def get_inputs():
    return (torch.ones(2, 6),)
"""
HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<!--<script>",
    '"><img src=x onerror="window.hacked=1">',
    "' onmouseover='window.hacked=1",
    "{{ 7 * 7 }}${window.hacked=1}",
    "__proto__.constructor",
    "]]>&amp;\x00\x1b[2J\u202e\u2028\ud800\uffff",
    "x" * 5000,
]


def finding(**changes):
    base = Finding(
        ["blocks.3.mlp.fc"], "aten.addmm", "net.py:93", ["node_Gemm_7"], "value", 2e-2, 4e-6,
        stage="translation", provider="CPUExecutionProvider", hint="only channel 5 differs",
        code="x = self.fc(x)", worst=Element((0, 5, 1, 2), 1.0, 1.02), workaround="--exporter legacy",
    )  # fmt: skip
    return dataclasses.replace(base, **changes)


def comparison(count=40, faulty=14):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(1, 24, 8, 8))
    wrong = expected.copy()
    wrong[:, 5] *= 1.02
    pictures = [picture(expected, x) for x in (expected + rng.normal(size=expected.shape) * 1e-7, wrong)]
    layers = [
        Layer(
            [f"blocks.{i // 4}.{('norm', 'attn.qkv', 'mlp.fc', 'mlp.act')[i % 4]}"], f"val_{i}",
            2e-2 if i == faulty else float(rng.uniform(1e-8, 5e-7)), 4e-6, 1e-2 if i >= faulty else 3e-7,
            "aten.addmm", f"net.py:{90 + i % 4}", expected.shape, "float32", "CPUExecutionProvider",
            pictures[i == faulty],
        )
        for i in range(count)
    ]  # fmt: skip
    return Comparison(
        "mismatch", "fp32", [finding(modules=layers[faulty].modules)], layers,
        [Output("logits", 0, 1e-2, 6e-6, passed=False)], Coverage(count, count + 2),
        {"CPUExecutionProvider": count}, {"torch": "2.14.1"}, "net.py", "dynamo export",
    )  # fmt: skip


def stored(path):
    """Read a report as the first release wrote it, with no field that came later."""
    fields = json.loads(path.read_text())["report"]
    del fields["format"], fields["written_by_graphcheck"]
    findings = [Finding(**f | {"worst": f["worst"] and Element(**f["worst"])}) for f in fields["findings"]]
    parts = {"findings": findings, "coverage": Coverage(**fields["coverage"])}
    parts |= {
        key: [kind(**row) for row in fields[key]] for key, kind in (("layers", Layer), ("outputs", Output))
    }
    return Comparison(**fields | parts)


def hostile():
    base = comparison()
    texts = (
        "op",
        "source",
        "kind",
        "provider",
        "severity",
        "hint",
        "detail",
        "code",
        "probe",
        "repro",
    )
    fields = ("value", "op", "source", "dtype", "provider")
    return dataclasses.replace(
        base,
        findings=[finding(modules=[n, n], nodes=[n], **dict.fromkeys(texts, n)) for n in HOSTILE],
        layers=[
            dataclasses.replace(base.layers[14], modules=[n], **dict.fromkeys(fields, n)) for n in HOSTILE
        ],
        outputs=[Output(n, 0, 1.0, None, False, n, n, n, step, n, n) for step, n in enumerate(HOSTILE)],
        providers=dict.fromkeys(HOSTILE[:-1], 1),
        environment={name: name for name in HOSTILE},
        sweep=[
            {"provider": name, "verdict": name, "precision": name, "nodes": {}, "error": None}
            for name in HOSTILE[:-1]
        ],
        gaps=[Gap(name, name) for name in HOSTILE],
        bindings=[Binding("input", name, name, name) for name in HOSTILE],
        metrics=[
            Metric(n, n, 0.5, 0.9, False, worst=[Scored(0, n, 0.1)], layers=[Cost([n], [n], 0.1, 0.1)])
            for n in HOSTILE
        ],
        model="</title>" + HOSTILE[0],
        against=HOSTILE[2],
        notices=HOSTILE,
        error=HOSTILE[0],
    )


def write_zoo(index, results, waiver=None):
    """`results` has each model's comparison in the baseline, and now."""
    pages, rows = zoo_reports.Pages(str(index)), []
    for name, (before, now) in results.items():
        job = ZooJob(
            Key(name, "CPUExecutionProvider"),
            f"{name}.py",
            {},
            waiver=waiver if now.verdict != "pass" else None,
        )
        rows.append(changes.judge(job, summarize(now), baseline.entry_of(job.key, summarize(before), "zoo")))
        pages.add(job.key, html.render(now))
    pages.write_index(zoo_reports.ZooRun("zoo", rows, has_baseline=True))
